"""Building a fit and training it."""
