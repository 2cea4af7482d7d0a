"""Let large temporaries share one allocation when their live ranges do not overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorir.analysis.escapes import Escape
from tensorir.arith import Poly
from tensorir.ir import Allocate, Body, Buffer, IntImm, PrimFunc, Stmt
from tensorir.ir.rewrite import Substitution, map_bodies, updated
from tensorir.ir.traverse import used_buffers
from tensorir.lowering.common.memory_planning import Placement, linear_scan, live_ranges

_LEAST_BYTES = 8 << 10  # A smaller buffer costs little, and may stay in registers if not shared.


def reuse_memory(func: PrimFunc) -> PrimFunc:
    def visit(body: Body) -> Body:
        return _shared(tuple(map_bodies(stmt, visit) for stmt in body))

    return updated(func, body=visit(func.body))


def _shared(body: Body) -> Body:
    sizes = {
        stmt.buffer: size.value
        for stmt in body
        if isinstance(stmt, Allocate) and isinstance(size := stmt.buffer.shape[0], IntImm)
        if size.value * stmt.buffer.dtype.bytes >= _LEAST_BYTES
    }
    if len(sizes) < 2:
        return body
    slots: dict[int, list[Buffer]] = {}

    def best_fit(buffer: Buffer, live: Sequence[Placement]) -> Placement:
        """Addresses are slot numbers. A slot is one allocation, sized for its largest buffer."""
        busy = {other.start.const for other in live}
        misfits = {
            number: abs(max(sizes[other] for other in slot) - sizes[buffer])
            for number, slot in slots.items()
            if number not in busy and slot[0].dtype is buffer.dtype
        }
        best = min(misfits, key=misfits.__getitem__, default=len(slots))
        slots.setdefault(best, []).append(buffer)
        return Placement(buffer, Poly.of(best), Poly.of(1))

    buffers = [buffer for buffer in used_buffers(body) if buffer in sizes]
    linear_scan(live_ranges(body, buffers, Escape.PASSED), best_fit)
    homes: dict[Buffer, Buffer] = {}
    for slot in (slot for slot in slots.values() if len(slot) > 1):
        size = IntImm(max(sizes[buffer] for buffer in slot), slot[0].shape[0].dtype)
        homes |= dict.fromkeys(slot, replace(slot[0], shape=(size,)))
    result: list[Stmt] = []
    rewriter, allocated = Substitution({}, homes), set()
    for stmt in body:
        if not isinstance(stmt, Allocate) or stmt.buffer not in homes:
            result += rewriter.body((stmt,))
        elif homes[stmt.buffer] not in allocated:
            allocated.add(homes[stmt.buffer])
            result.append(Allocate(homes[stmt.buffer]))
    return tuple(result)
