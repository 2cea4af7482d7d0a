"""Whether one array may be passed as both an input and an output."""

from __future__ import annotations

from dataclasses import replace

from tensorir.analysis.accesses import accesses_of
from tensorir.analysis.dependences import may_precede
from tensorir.ir import Buffer, PrimFunc


def is_safe_in_place(func: PrimFunc, source: int, output: int) -> bool:
    """Whether no element of parameter `output` is written before the same element of parameter
    `source` is read. Passing one array for both then gives the same result as passing a copy."""
    read, written = func.params[source], func.params[output]
    if not isinstance(read, Buffer) or not isinstance(written, Buffer):
        return False
    accesses = accesses_of(func)
    reads = [access for access in accesses if access.memory.owner is read]
    writes = [a for a in accesses if a.memory.owner is written and a.is_write]
    if any(a.is_write or a.buffer is not read for a in reads) or len(read.shape) != len(
        written.shape
    ):
        return False
    return not any(
        may_precede(write, replace(access, memory=write.memory, buffer=written))
        for write in writes
        for access in reads
    )
