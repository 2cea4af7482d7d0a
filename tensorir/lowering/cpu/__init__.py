"""The passes for CPUs. `passes.py` lists them."""

from tensorir.lowering.cpu.passes import lower_function

__all__ = ["lower_function"]
