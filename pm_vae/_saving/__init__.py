"""The file that holds a fit."""
