"""One emitter of C for GPUs, in two dialects: CUDA and OpenCL."""

from tensorir.codegen.c.module import write_program

__all__ = ["write_program"]
