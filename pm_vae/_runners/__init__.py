"""Compilers of finished graphs. No mathematics lives here."""
