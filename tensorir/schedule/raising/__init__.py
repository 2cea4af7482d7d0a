"""The rewrites of which `raise_loops` consists."""
