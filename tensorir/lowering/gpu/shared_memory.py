"""Lay out a kernel's shared memory. A buffer may take the place of those that are done with."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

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
from tensorir.ir.traverse import defined_variables, substmts, variables
from tensorir.lowering.common.memory_reuse import lifetimes
from tensorir.lowering.gpu.kernels import map_kernels
from tensorir.target import Target

_ROW_BYTES = 128  # Each buffer starts in the first bank.
_MOST_STATIC_BYTES = 48 << 10  # CUDA gives more only to a kernel that asks at its launch.


class _Tenant(NamedTuple):
    buffer: Buffer
    start: Poly
    size: Poly
    last: int  # the position of the last statement that uses it


def plan_shared_memory(func: PrimFunc, target: Target) -> PrimFunc:
    return map_kernels(func, lambda kernel: _planned(kernel, target))


def _planned(kernel: For, target: Target) -> For:
    body = threads.launch_nest(kernel)[1]
    buffers = [
        stmt.buffer for stmt in substmts(body) if _is_shared(stmt) and isinstance(stmt, Allocate)
    ]
    if not buffers:
        return kernel
    inner = set(defined_variables((kernel,)))
    for buffer in buffers:
        if not buffer.shape[0].is_index or not inner.isdisjoint(variables(*buffer.shape)):
            raise BuildError(f"the size of {buffer.name} must be known before its kernel starts")
    body = map_stmts(body, lambda stmt: () if _is_shared(stmt) else (stmt,))
    tenants, waits = _laid_out(body, buffers)
    end = Poly.of(0)
    for tenant in tenants:
        end = arith.maximum(end, tenant.start + tenant.size, Facts())
    _require_room(end, tenants, target)
    body = tuple(
        new
        for position, stmt in enumerate(body)
        for new in ((threads.barrier(), stmt) if position in waits else (stmt,))
    )
    is_dynamic = end.value is None or any(buffer.scope == "shared.dyn" for buffer in buffers)
    is_dynamic |= target.kind == "cuda" and end.const > _MOST_STATIC_BYTES
    scope = "shared.dyn" if is_dynamic else "shared"
    overlap = end != sum((tenant.size for tenant in tenants), Poly.of(0))
    if len(buffers) == 1 or not (is_dynamic or overlap):
        renamed = {buffer: replace(buffer, scope=scope) for buffer in buffers}
        head: list[Stmt] = [*map(Allocate, renamed.values())]
        return threads.with_thread_body(kernel, (*head, *Substitution({}, renamed).body(body)))
    arena = build.new_buffer("arena", DType("uint8"), [arith.to_expr(end, INT64)], scope)
    head = [Allocate(arena)]
    for tenant in tenants:
        start = Address(arena, (arith.to_expr(tenant.start, INT64),))
        head += Bind(tenant.buffer.data, start), DeclBuffer(tenant.buffer)
    return threads.with_thread_body(kernel, (*head, *body))


def _is_shared(stmt: Stmt) -> bool:
    return isinstance(stmt, Allocate) and threads.scope_level(stmt.buffer.scope) == "shared"


def _laid_out(body: Body, buffers: list[Buffer]) -> tuple[list[_Tenant], set[int]]:
    """Each buffer's place, and the statements that need a barrier before they use it."""
    lives = lifetimes(body, buffers)
    tenants: list[_Tenant] = []
    barriers = {position for position, stmt in enumerate(body) if threads.is_barrier(stmt)}
    waits: set[int] = set()
    for buffer in sorted(buffers, key=lambda buffer: lives[buffer][0]):
        first, facts = lives[buffer][0], Facts()
        size = arith.maximum(arith.index_poly(buffer.shape[0], facts), Poly.of(1), facts)
        size = arith.ceildiv(size * buffer.dtype.bytes, Poly.of(_ROW_BYTES), facts) * _ROW_BYTES
        start = Poly.of(0)
        living = [tenant for tenant in tenants if tenant.last >= first]
        if not all(facts.at_most(size, other.start) for other in living):
            for other in living:
                start = arith.maximum(start, other.start + other.size, facts)
        before = [
            t.last for t in tenants if t.last < first and not facts.at_most(t.start + t.size, start)
        ]
        if before and not any(max(before) < position <= first for position in barriers | waits):
            waits.add(first)
        tenants.append(_Tenant(buffer, start, size, lives[buffer][-1]))
    return tenants, waits


def _require_room(size: Poly, tenants: list[_Tenant], target: Target) -> None:
    assert target.gpu is not None
    if size.value is not None and size.value > target.gpu.max_shared_bytes:
        parts = ", ".join(f"{tenant.buffer.name} {tenant.size.const:,}" for tenant in tenants)
        raise BuildError(
            f'a block needs {size.value:,} bytes of shared memory ({parts}), and "{target}" '
            f"allows {target.gpu.max_shared_bytes:,}",
            hint="Use smaller tiles, or compute them further in with compute_at.",
        )
