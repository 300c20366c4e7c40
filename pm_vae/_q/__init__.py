"""Variational distributions, and the terms of the bound that they give."""
