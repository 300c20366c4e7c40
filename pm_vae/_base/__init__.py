"""What every layer may use: versions of PyMC, noise, limits and checks of options."""
