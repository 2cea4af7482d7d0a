"""The CPU code generator. It emits LLVM IR as text, then compiles and links it with llvmlite."""

from tensorir.codegen.llvm.compile import CpuProgram, compile_module, load_program

__all__ = ["CpuProgram", "compile_module", "load_program"]
