"""Random arguments, and comparing the results of two programs."""
