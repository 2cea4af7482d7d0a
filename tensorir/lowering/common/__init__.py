"""Passes that more than one target runs."""
