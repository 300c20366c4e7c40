"""Integrating out the local variables, and drawing them, at given global values."""
