"""From an optimised graph to kernels, memory and one native function. Start at `build.py`."""
