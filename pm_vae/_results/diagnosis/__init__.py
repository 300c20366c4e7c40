"""The checks behind `diagnose`."""
