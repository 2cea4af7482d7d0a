"""Compile a model's main function, and join it with the kernels that it calls."""

from __future__ import annotations

from collections.abc import Sequence

from tensorir.codegen.llvm import CpuProgram, jit
from tensorir.codegen.llvm.aliasing import PointerUse
from tensorir.codegen.llvm.frame import Program
from tensorir.codegen.llvm.functions import write_function, write_packed
from tensorir.codegen.llvm.writer import Module
from tensorir.ir import IRModule, PrimFunc
from tensorir.runtime import Signature
from tensorir.runtime.cpu.interface import Interface, Public
from tensorir.target import Target


def compile_main(
    main: PrimFunc, written: frozenset[int], kernels: Sequence[CpuProgram], target: Target
) -> CpuProgram:
    output, use = Module(target), PointerUse(frozenset(), call_depth=2, may_be_aliased=True)
    program = Program(IRModule({main.name: main}), output, {main.name: use})
    write_function(program, main, is_public=True)
    public = Public(Signature(main, written), write_packed(program, main), is_brief=False)
    externs = sorted({name for kernel in kernels for name in kernel.externs})
    support = sorted(output.support.union(*(kernel.support for kernel in kernels)))
    # Optimising a list of calls gains nothing, and takes longer than in proportion to the list.
    text = jit.with_attributes(output.text(), "noinline optnone")
    interface, code = (
        Interface({main.name: public}, {}, main.name),
        jit.plain_object_code(text, target),
    )
    return CpuProgram(target, interface, text, code, (*externs,), (*support,), (*kernels,))
