"""Describing a function as stages, for the rules of every target."""
