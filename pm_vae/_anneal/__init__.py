"""Integrals of many densities at once, each from its log density and gradient alone."""
