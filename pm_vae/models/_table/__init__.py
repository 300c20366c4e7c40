"""`tabular_vae`: an autoencoder for a table whose columns are of different kinds."""

# Importing it lets a saved fit find its declarer.
from pm_vae.models._table import former  # noqa: F401
