"""The rules for CPUs. Each reads a block's structure and the machine's data, and takes steps."""
