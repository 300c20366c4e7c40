"""The posterior of the global values, with the local variables integrated out."""
