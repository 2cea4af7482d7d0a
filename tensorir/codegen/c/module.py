"""Generate the GPU source of a lowered module, and the host code of each function."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tensorir.analysis import threads
from tensorir.analysis.accesses import accesses_of
from tensorir.artifact.device_program import Check, DeviceProgram, HostFunction, Launch
from tensorir.codegen.c.kernels import KernelWriter, Outside
from tensorir.codegen.c.names import Names
from tensorir.codegen.c.prelude import Prelude
from tensorir.ir import Allocate, Bind, Body, Buffer, For, IntImm, IRModule, PrimFunc, Stmt, Var
from tensorir.ir.traverse import callees
from tensorir.runtime.cpu.abi import implicit_sizes
from tensorir.target import Target


def write_program(lowered: IRModule, target: Target, imported: Sequence[str] = ()) -> DeviceProgram:
    """`imported` are texts in the target's C, which go before the kernels."""
    everything = tuple(stmt for func in lowered.functions.values() for stmt in func.body)
    macros = re.findall(r"#\s*define\s+(\w+)", "\n".join(imported))
    prelude = Prelude(target)
    names = Names([*callees(everything, "call_extern", "call_pure_extern"), *macros])
    checks: list[Check] = []
    texts, hosts = [], {}
    for name, func in lowered.functions.items():
        writes = [access for access in accesses_of(func) if access.is_write]
        outside = _outside(func, {access.memory.owner.data for access in writes})
        launches: dict[int, Launch] = {}
        alignments: dict[Var, int] = {}
        for nest in threads.kernels(func.body):
            kernel = names.fresh(name, "_kernel")
            own = {a.memory.owner.data for a in writes if nest in a.site.path}
            with names.scope():
                writer = KernelWriter(nest, prelude, names, checks)
                text, launches[nest.id] = writer.write(kernel, outside._replace(written=own))
            texts.append(text)
            for data, size in writer.exprs.alignments.items():
                alignments[data] = max(alignments.get(data, 1), size)
        params = [(i, p) for i, p in enumerate(func.params) if isinstance(p, Buffer)]
        written = frozenset(i for i, param in params if param.data in outside.written)
        hosts[name] = HostFunction(func, launches, written, alignments)
    hidden = "\n".join(f"#undef {name}" for name in sorted(names.like_macros))
    source = "\n\n".join(filter(None, [prelude.text(), *imported, hidden, *texts])) + "\n"
    entry = lowered.entry.name if lowered.entry else None
    return DeviceProgram(target, source, hosts, entry, tuple(checks))


def _host_statements(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        if not threads.is_bound(stmt):
            yield stmt
            for inner in stmt.bodies:
                yield from _host_statements(inner)


def _outside(func: PrimFunc, written: set[Var]) -> Outside:
    arrays = {buffer.data: buffer for buffer in func.buffers}
    scalars: dict[Var, tuple[int, int] | None] = dict.fromkeys(
        [*(param for param in func.params if isinstance(param, Var)), *implicit_sizes(func)]
    )
    for size in (size for buffer in func.buffers for size in buffer.shape):
        if isinstance(size, Var):
            scalars[size] = 0, size.dtype.limits[1]
    for stmt in _host_statements(func.body):
        match stmt:
            case Allocate(buffer):
                arrays[buffer.data] = buffer
            case For(var, IntImm(start), IntImm(extent)):
                scalars[var] = start, start + max(extent - 1, 0)
            case For(var) | Bind(var):
                scalars[var] = None
    return Outside(arrays, scalars, written)
