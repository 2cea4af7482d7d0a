"""The scheduling rules for CPUs, driven by a block's structure and the machine's parameters."""
