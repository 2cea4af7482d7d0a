"""The rules for GPUs. Each stage of a function, or each chain over the same rows, is one kernel."""

from tensorir.auto.gpu.rules import schedule_kernels

__all__ = ["schedule_kernels"]
