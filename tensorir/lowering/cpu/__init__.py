"""Lowering for CPUs. `passes.py` lists the passes."""

from tensorir.lowering.cpu.passes import lower_function

__all__ = ["lower_function"]
