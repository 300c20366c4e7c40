"""The rungs that take a model whole, as it is written: one sparse Gaussian, and then NUTS."""
