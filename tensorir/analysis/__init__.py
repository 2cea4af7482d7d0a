"""Analyses of which memory a program accesses, in what order, and the resulting dependences."""
