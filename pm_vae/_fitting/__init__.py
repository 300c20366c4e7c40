"""Putting a model, its data and its q together, and training them."""
