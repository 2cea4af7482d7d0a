"""Let large temporaries share one allocation when their live ranges do not overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tensorir import arith
from tensorir.analysis.escapes import Escape
from tensorir.analysis.sites import leaves
from tensorir.arith import Facts, Poly
from tensorir.ir import (
    HANDLE,
    INT64,
    Allocate,
    Assert,
    Bind,
    Body,
    Buffer,
    DeclBuffer,
    Expr,
    IntImm,
    PrimFunc,
    Select,
    Stmt,
    Var,
    build,
)
from tensorir.ir.rewrite import Substitution, map_bodies, updated
from tensorir.ir.traverse import substmts, used_buffers, variables
from tensorir.lowering.common.conditional_allocations import arithmetic_key, is_arithmetic
from tensorir.lowering.common.memory_planning import Placement, linear_scan, live_ranges

_LEAST_BYTES = 8 << 10  # A smaller buffer costs little, and may stay in registers if not shared.
_TYPICAL_SIZE = 1024  # the value of every symbolic size, for choosing among free slots


@dataclass
class _Slot:
    """One allocation, made before the statement at `start`, and sized for its largest buffer."""

    start: int
    buffers: list[Buffer]
    typical_bytes: int = 0


def reuse_memory(func: PrimFunc) -> PrimFunc:
    def visit(body: Body) -> Body:
        return _shared(tuple(map_bodies(stmt, visit) for stmt in body))

    return updated(func, body=visit(func.body))


def _shared(body: Body) -> Body:
    if sum(isinstance(x, Allocate) and _can_share(x.buffer) for x in body) < 2:
        return body
    homes: dict[Buffer, Buffer] = {}
    arrivals: dict[int, list[Stmt]] = {}
    for slot in (slot for slot in _slots(body) if len(slot.buffers) > 1):
        widest = max(slot.buffers, key=lambda buffer: buffer.dtype.bytes)
        whole = replace(widest, shape=(_largest(slot.buffers, widest.dtype.bytes),))
        arrivals.setdefault(slot.start, []).append(Allocate(whole))
        for dtype in dict.fromkeys(buffer.dtype for buffer in slot.buffers):
            alike, view = [buffer for buffer in slot.buffers if buffer.dtype is dtype], whole
            if dtype is not whole.dtype:
                view = replace(alike[0], shape=(_largest(alike, dtype.bytes),), data=whole.data)
                arrivals[slot.start].append(DeclBuffer(view))
            homes |= dict.fromkeys(alike, view)
    if not homes:
        return body
    result: list[Stmt] = []
    rewriter = Substitution({}, homes)
    for position, stmt in enumerate(body):
        result += arrivals.get(position, ())
        if not isinstance(stmt, Allocate) or stmt.buffer not in homes:
            result += rewriter.stmt(stmt)
    return tuple(result)


def _can_share(buffer: Buffer) -> bool:
    (size,) = buffer.shape
    if isinstance(size, IntImm):
        return size.value * buffer.dtype.bytes >= _LEAST_BYTES and buffer.dtype is not HANDLE
    return is_arithmetic(size) and buffer.dtype is not HANDLE


def _slots(body: Body) -> list[_Slot]:
    earliest = _earliest_allocations(body)
    buffers = [buffer for buffer in used_buffers(body) if buffer in earliest]
    lives = live_ranges(body, buffers, Escape.PASSED)
    slots: list[_Slot] = []

    def best_fit(buffer: Buffer, live: Sequence[Placement]) -> Placement:
        """Addresses are slot numbers."""
        busy, size = {other.start.const for other in live}, _typical_bytes(buffer)
        misfits = {
            number: abs(slot.typical_bytes - size)
            for number, slot in enumerate(slots)
            if number not in busy and earliest[buffer] <= slot.start
        }
        best = min(misfits, key=misfits.__getitem__, default=len(slots))
        if best == len(slots):
            slots.append(_Slot(lives[buffer].start, []))
        slots[best].buffers.append(buffer)
        slots[best].typical_bytes = max(slots[best].typical_bytes, size)
        return Placement(buffer, Poly.of(best), Poly.of(1))

    linear_scan(lives, best_fit)
    return slots


def _earliest_allocations(body: Body) -> dict[Buffer, int]:
    """The first position at which each buffer that can share memory could be allocated. A symbolic
    size stays after the lets that it uses, and after any assertion or jump that may limit it."""
    earliest: dict[Buffer, int] = {}
    defined: dict[Var, int] = {}
    checked = 0
    for position, stmt in enumerate(body):
        if isinstance(stmt, Bind):
            defined[stmt.var] = position + 1
        elif isinstance(stmt, Allocate) and _can_share(stmt.buffer):
            after = (max(checked, defined.get(var, 0)) for var in variables(*stmt.buffer.shape))
            earliest[stmt.buffer] = max(after, default=0)
        elif leaves(stmt) or any(isinstance(inner, Assert) for inner in substmts((stmt,))):
            checked = position + 1
    return earliest


def _typical_bytes(buffer: Buffer) -> int:
    (size,) = buffer.shape
    while isinstance(size, Select):
        size = size.true_value
    poly = arith.index_poly(size, Facts())
    return poly.evaluate(dict.fromkeys(poly.variables, _TYPICAL_SIZE)) * buffer.dtype.bytes


def _largest(buffers: Sequence[Buffer], element_bytes: int) -> Expr:
    """The number of elements that holds any one of the buffers. It only divides their sizes, so
    that it overflows only if one of them does."""
    constants: list[int] = []
    sizes: dict[object, Expr] = {}
    for buffer in buffers:
        (size,), ratio = buffer.shape, element_bytes // buffer.dtype.bytes
        if isinstance(size, IntImm):
            constants.append(-(-size.value // ratio))
        else:
            size = build.cast(INT64, size)
            size = size if ratio == 1 else (size - 1) // ratio + 1
            sizes.setdefault(arithmetic_key(size), size)
    least = [IntImm(max(constants), INT64)] if constants else []
    return reduce(lambda a, b: build.binary("max", a, b), [*sizes.values(), *least])
