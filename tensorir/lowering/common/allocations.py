"""Allocate each temporary in the innermost possible loop, shrunk to what one iteration accesses.

This gives each iteration of a concurrent loop its own scratch memory, and turns a cache of a whole
matrix into a tile that fits in registers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.accesses import accesses_of, by_memory
from tensorir.analysis.allocation import ALIGNMENT, Storage, is_movable, plan_storage
from tensorir.analysis.effects import Context
from tensorir.arith import Poly
from tensorir.ir import (
    INT64,
    Allocate,
    Block,
    Body,
    Buffer,
    BufferRegion,
    Expr,
    For,
    Load,
    PrimFunc,
    Range,
    Stmt,
    Store,
    Var,
)
from tensorir.ir.rewrite import Rewriter, updated
from tensorir.ir.traverse import substmts
from tensorir.lowering.common.open_blocks import shifted

Alignments = Mapping[Var, Mapping[int, tuple[int, int]]]  # data -> axis -> (factor, offset)
Private = dict[Var, set[int]]  # data -> ids of the loops whose iterations need their own copies


def requested_alignments(func: PrimFunc) -> Alignments:
    """The alignments from `storage_align`. They are hints, so a malformed one is ignored."""
    found: dict[Var, dict[int, tuple[int, int]]] = {}
    for block in (stmt for stmt in substmts(func.body) if isinstance(stmt, Block)):
        entries = block.annotations.get(ALIGNMENT)
        for entry in entries if isinstance(entries, tuple) else ():
            match entry:
                case int(n), int(axis), int(factor), int(offset) if (
                    0 <= n < len(block.writes) and 0 < factor <= 2**16
                ):
                    found.setdefault(block.writes[n].buffer.data, {})[axis] = factor, offset
    return found


def place_allocations(
    func: PrimFunc, context: Context, alignments: Alignments, private: Private
) -> PrimFunc:
    plans: dict[Buffer, Storage] = {}
    for memory, accesses in by_memory(accesses_of(func, context)).items():
        loops = private.get(memory.owner.data, set())
        plan = plan_storage(accesses, None, loops) if is_movable(accesses[0]) else None
        plans |= {memory.owner: plan} if plan else {}
        site = accesses[0].site
        depth = site.time.index(plan.loop.loop_var) + 1 if plan and plan.loop else memory.born
        inside = [x for x in site.path if isinstance(x, For) and x.loop_var in site.time[depth:]]
        assert loops.isdisjoint(x.id for x in inside), "the race check relied on a private copy"
    return follow_plans(func, plans, alignments)


def follow_plans(func: PrimFunc, plans: dict[Buffer, Storage], alignments: Alignments) -> PrimFunc:
    return updated(func, body=_Placer(plans, alignments).body(func.body))


def _padded_strides(
    shape: Sequence[Poly], wanted: Mapping[int, tuple[int, int]]
) -> tuple[Expr, ...]:
    strides = []
    stride = Poly.of(1)
    for axis in reversed(range(len(shape))):
        factor, offset = wanted.get(axis, (1, 0))
        stride += arith.floormod(-stride + offset, Poly.of(factor), arith.Facts())
        strides.append(arith.to_expr(stride, INT64))
        stride *= shape[axis]
    return tuple(reversed(strides))


class _Placer(Rewriter):
    def __init__(self, plans: dict[Buffer, Storage], alignments: Alignments) -> None:
        super().__init__()
        self.origins: dict[Buffer, list[Expr]] = {}
        self.arrivals: dict[int, list[Stmt]] = {}
        self.moved: set[Buffer] = set()
        for buffer, plan in plans.items():
            new = replace(buffer, shape=tuple(arith.to_expr(size, INT64) for size in plan.shape))
            if buffer.data in alignments and not buffer.strides:
                new = replace(new, strides=_padded_strides(plan.shape, alignments[buffer.data]))
            self.buffers[buffer] = new
            self.origins[new] = [arith.to_expr(-start, INT64) for start in plan.origin]
            if plan.loop is not None:
                self.arrivals.setdefault(plan.loop.id, []).append(Allocate(new))
                self.moved.add(new)

    def rebased(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        if buffer not in self.origins:
            return tuple(indices)
        return tuple(map(shifted, indices, self.origins[buffer]))

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return updated(node, indices=self.rebased(node.buffer, node.indices))
        return node

    def region(self, region: BufferRegion) -> BufferRegion:
        new = super().region(region)
        starts = self.rebased(new.buffer, [span.min for span in new.region])
        spans = (Range(start, span.extent) for start, span in zip(starts, new.region, strict=True))
        return BufferRegion(new.buffer, tuple(spans))

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        if isinstance(new, Store):
            new = updated(new, indices=self.rebased(new.buffer, new.indices))
        elif isinstance(new, For) and new.id in self.arrivals:
            new = replace(new, body=(*self.arrivals[new.id], *new.body))
        elif isinstance(new, Block):
            kept = tuple(buffer for buffer in new.alloc_buffers if buffer not in self.moved)
            new = updated(new, alloc_buffers=kept)
        elif isinstance(new, Allocate) and new.buffer in self.moved:
            return ()
        return (new,)
