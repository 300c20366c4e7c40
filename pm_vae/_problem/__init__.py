"""A model and its rows, read once, and where any method starts on them."""
