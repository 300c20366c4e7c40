"""The posterior of the global variables, with each row's local ones integrated out."""
