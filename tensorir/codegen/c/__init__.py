"""The GPU code generator, which emits CUDA C or OpenCL C."""

from tensorir.codegen.c.module import write_program

__all__ = ["write_program"]
