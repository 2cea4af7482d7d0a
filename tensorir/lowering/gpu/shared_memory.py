"""Lay out a kernel's shared memory. Buffers with disjoint live ranges may share addresses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorir import arith
from tensorir.analysis import threads
from tensorir.arith import Facts, Poly
from tensorir.errors import BuildError
from tensorir.ir import (
    INT64,
    Address,
    Allocate,
    Bind,
    Body,
    Buffer,
    DeclBuffer,
    DType,
    For,
    PrimFunc,
    Stmt,
    build,
)
from tensorir.ir.rewrite import Substitution, map_stmts
from tensorir.ir.traverse import defined_variables, variables
from tensorir.lowering.common.memory_planning import (
    Placement,
    aligned_bytes,
    first_fit,
    linear_scan,
    live_ranges,
)
from tensorir.lowering.gpu.common import allocated
from tensorir.lowering.gpu.kernels import map_kernels
from tensorir.target import Target

_ROW_BYTES = 128  # Each buffer starts in the first bank.
_MOST_STATIC_BYTES = 48 << 10  # CUDA provides more only as dynamic shared memory.


def plan_shared_memory(func: PrimFunc, target: Target) -> PrimFunc:
    return map_kernels(func, lambda kernel, body: _planned(kernel, body, target))


def _planned(kernel: For, body: Body, target: Target) -> Body:
    buffers = [b for b in allocated(body) if threads.scope_level(b.scope) == "shared"]
    if not buffers:
        return body
    inner = set(defined_variables((kernel,)))
    for buffer in buffers:
        if not buffer.shape[0].is_index or not inner.isdisjoint(variables(*buffer.shape)):
            raise BuildError(f"the size of {buffer.name} must be known before its kernel starts")
    body = map_stmts(
        body, lambda s: () if isinstance(s, Allocate) and s.buffer in buffers else (s,)
    )
    lives = live_ranges(body, buffers)
    placed = linear_scan(lives, lambda b, live: first_fit(b, aligned_bytes(b, _ROW_BYTES), live))
    end = Poly.of(0)
    for placement in placed:
        end = arith.maximum(end, placement.end, Facts())
    _require_room(end, placed, target)
    body = _with_barriers(body, placed, lives)
    is_dynamic = end.value is None or any(buffer.scope == "shared.dyn" for buffer in buffers)
    is_dynamic |= target.kind == "cuda" and end.const > _MOST_STATIC_BYTES
    scope = "shared.dyn" if is_dynamic else "shared"
    overlap = end != sum((placement.size for placement in placed), Poly.of(0))
    if len(buffers) == 1 or not (is_dynamic or overlap):
        renamed = {buffer: replace(buffer, scope=scope) for buffer in buffers}
        head: list[Stmt] = [*map(Allocate, renamed.values())]
        return *head, *Substitution({}, renamed).body(body)
    arena = build.new_buffer("arena", DType("uint8"), [arith.to_expr(end, INT64)], scope)
    head = [Allocate(arena)]
    for placement in placed:
        start = Address(arena, (arith.to_expr(placement.start, INT64),))
        head += Bind(placement.buffer.data, start), DeclBuffer(placement.buffer)
    return *head, *body


def _with_barriers(body: Body, placed: list[Placement], lives: Mapping[Buffer, range]) -> Body:
    """All threads must have finished with a buffer before another buffer reuses its memory."""
    barriers = {position for position, stmt in enumerate(body) if threads.is_barrier(stmt)}
    stmts: list[Body] = [(stmt,) for stmt in body]
    for new in placed:
        first = lives[new.buffer].start
        ends = [lives[old.buffer].stop for old in placed if not Facts().at_most(old.end, new.start)]
        freed = [end for end in ends if end <= first]
        if freed and barriers.isdisjoint(range(max(freed), first + 1)):
            barriers.add(first)
            stmts[first] = threads.barrier(), body[first]
    return tuple(stmt for group in stmts for stmt in group)


def _require_room(size: Poly, placed: list[Placement], target: Target) -> None:
    assert target.gpu is not None
    if size.value is not None and size.value > target.gpu.max_shared_bytes:
        parts = ", ".join(f"{x.buffer.name} {x.size.const:,}" for x in placed)
        raise BuildError(
            f'a block needs {size.value:,} bytes of shared memory ({parts}), and "{target}" '
            f"allows {target.gpu.max_shared_bytes:,}",
            hint="Use smaller tiles, or compute them in an inner loop with compute_at.",
        )
