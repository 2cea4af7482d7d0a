"""Scheduling plain loop nests: raise them to blocks, and plan what the other rules cannot."""
