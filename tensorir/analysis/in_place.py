"""Whether one array may be passed as both an input and an output."""

from __future__ import annotations

from dataclasses import replace

from tensorir.analysis.dependences import may_precede
from tensorir.analysis.summaries import model_of
from tensorir.ir import Buffer, IRModule


def is_safe_in_place(module: IRModule, name: str, source: int, output: int) -> bool:
    """Whether no element of parameter `output` is written before the same element of parameter
    `source` is read. Passing one array for both then gives the same result as passing a copy."""
    read, written = module[name].params[source], module[name].params[output]
    if not isinstance(read, Buffer) or not isinstance(written, Buffer):
        return False
    accesses = model_of(module).accesses(name)
    reads = [access for access in accesses if access.memory.owner is read]
    writes = [a for a in accesses if a.memory.owner is written and a.is_write]
    is_only_read = all(a.buffer is read and not a.is_write for a in reads)
    if not is_only_read or len(read.shape) != len(written.shape):
        return False
    return not any(
        may_precede(write, replace(access, memory=write.memory, buffer=written))
        for write in writes
        for access in reads
    )
