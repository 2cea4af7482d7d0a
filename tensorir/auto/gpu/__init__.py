"""The rules for GPUs. Each stage of a function, or each chain over the same rows, is one kernel."""
