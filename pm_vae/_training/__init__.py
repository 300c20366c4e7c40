"""Objectives, the step graph and the loop that repeats it."""
