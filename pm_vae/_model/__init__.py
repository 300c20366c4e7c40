"""Reading a PyMC model into graphs that hold for any number of rows."""
