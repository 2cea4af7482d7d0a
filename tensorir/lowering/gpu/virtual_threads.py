"""Interleave the iterations of each loop that is bound to a virtual thread.

The loop is sunk to the statements that depend on it, so that a cooperative fetch inside it runs
once for all its iterations. If that cannot be proved correct, it stays a plain loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorir.analysis import threads
from tensorir.analysis.accesses import Access, accesses_of, by_memory
from tensorir.analysis.dependences import carried_by, conflicting_pairs, forced_equal
from tensorir.analysis.divergence import Variation
from tensorir.ir import (
    Allocate,
    Attr,
    Bind,
    Body,
    Buffer,
    DeclBuffer,
    For,
    If,
    IntImm,
    PrimFunc,
    Stmt,
    Var,
)
from tensorir.ir.rewrite import fresh_copy
from tensorir.ir.traverse import substmts
from tensorir.lowering.gpu.allreduce import is_collective
from tensorir.lowering.gpu.common import has_jumps, spliced
from tensorir.lowering.gpu.kernels import thread_variables
from tensorir.lowering.gpu.multibuffer import CopyChooser, can_be_copied, with_copies

_MOST_UNROLLED = 64


def interleave_virtual_threads(func: PrimFunc) -> PrimFunc:
    for kernel in threads.kernels(func.body):
        loops = [s for s in substmts(kernel.body) if threads.is_bound(s) and threads.is_virtual(s)]
        if loops:  # The innermost first, so that the outermost stays outermost.
            func = _interleaved(func, loops[-1], thread_variables(kernel))
            return interleave_virtual_threads(func)
    return func


def _interleaved(func: PrimFunc, loop: For, lanes: Sequence[Var]) -> PrimFunc:
    accesses = [access for access in accesses_of(func) if loop in access.site.path]
    is_small = isinstance(loop.extent, IntImm) and 1 < loop.extent.value <= _MOST_UNROLLED
    plain = replace(loop, kind="unroll" if is_small else "serial", thread="")
    new: Body = (plain,)
    if is_small and loop.min.is_index and _can_interleave(loop, accesses, lanes):
        new = _Sinker(plain, accesses).body(loop.body)
    return spliced(func, loop, new)


def _can_interleave(loop: For, accesses: Sequence[Access], lanes: Sequence[Var]) -> bool:
    if has_jumps(loop.body) or any(map(threads.is_barrier, substmts(loop.body))):
        return False
    for memory, uses in by_memory(accesses).items():
        if memory.born > uses[0].site.time.index(loop.loop_var):
            if not can_be_copied(uses):
                return False
            continue
        if threads.level_of(memory) in ("global", "shared"):
            pairs = list(conflicting_pairs(uses, uses))
            depth = uses[0].site.time.index(lanes[0]) if lanes else 0
            if lanes and all(loop.loop_var in forced_equal(a, b, depth) for a, b in pairs):
                continue
            uses = [threads.in_lockstep(use, lanes) for use in uses]
        if any(carried_by(a, b, loop.loop_var) for a, b in conflicting_pairs(uses, uses)):
            return False
    return True


class _Sinker:
    def __init__(self, loop: For, accesses: Sequence[Access]) -> None:
        self.loop = loop
        self.variation = Variation(loop.body, [loop.loop_var], accesses)
        self.varying = {memory.owner for memory in self.variation.memories}
        self.larger: dict[Buffer, Buffer] = {}

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        for position, stmt in enumerate(body):
            if isinstance(stmt, Allocate) and stmt not in self.variation.heads:
                if stmt.buffer in self.varying:
                    self.larger[stmt.buffer] = with_copies(stmt.buffer, self.loop.extent)
                result.append(Allocate(self.larger.get(stmt.buffer, stmt.buffer)))
            elif not self.variation.within(stmt):
                result.append(stmt)
            elif isinstance(stmt, Bind | DeclBuffer | Allocate):
                return *result, self.looped(body[position:])
            elif self.can_enter(stmt):
                result.append(stmt.with_bodies([*map(self.body, stmt.bodies)]))
            else:
                result.append(self.looped((stmt,)))
        return tuple(result)

    def can_enter(self, stmt: Stmt) -> bool:
        if isinstance(stmt, Attr):
            return not is_collective(stmt)
        is_vector = isinstance(stmt, For) and stmt.kind == "vectorized"
        return isinstance(stmt, For | If) and not is_vector and stmt not in self.variation.heads

    def looped(self, body: Body) -> Stmt:
        copy = self.loop.loop_var - self.loop.min
        chooser = CopyChooser({old: (new, copy) for old, new in self.larger.items()})
        return fresh_copy((replace(self.loop, body=chooser.body(body), annotations={}),))[0]
