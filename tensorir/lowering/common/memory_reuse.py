"""Give a large temporary the memory of one that is no longer needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorir.ir import (
    HANDLE,
    Address,
    Allocate,
    Bind,
    Body,
    Buffer,
    Call,
    IntImm,
    PrimFunc,
    Stmt,
    Var,
)
from tensorir.ir.rewrite import Substitution, map_bodies, updated
from tensorir.ir.traverse import body_exprs, substmts, used_buffers

_LEAST_BYTES = 8 << 10  # A smaller one costs little, and may live in registers if it is left alone.


@dataclass
class _Slot:
    size: int
    tenants: list[Buffer]
    busy_until: int  # the position of the last statement that uses it


def reuse_memory(func: PrimFunc) -> PrimFunc:
    # Through a pointer, memory may be used where its buffer is not named.
    nodes = list(body_exprs(func.body))
    hints = {node.args[0] for node in nodes if isinstance(node, Call) and node.op == "prefetch"}
    pinned = {node for node in nodes if isinstance(node, Var)}
    pinned |= {n.buffer.data for n in nodes if isinstance(n, Address) and n not in hints}

    def visit(body: Body) -> Body:
        return _shared(tuple(map_bodies(stmt, visit) for stmt in body), pinned)

    return updated(func, body=visit(func.body))


def _shared(body: Body, pinned: set[Var]) -> Body:
    """A buffer is live from the first statement of its body that uses it to the last."""
    sizes = {
        stmt.buffer: size.value
        for stmt in body
        if isinstance(stmt, Allocate) and stmt.buffer.data not in pinned
        if isinstance(size := stmt.buffer.shape[0], IntImm)
        and size.value * stmt.buffer.dtype.bytes >= _LEAST_BYTES
    }
    if len(sizes) < 2:
        return body
    lives: dict[Buffer, list[int]] = {}
    for position, stmt in enumerate(body):
        for buffer in (buffer for buffer in used_buffers((stmt,)) if buffer in sizes):
            lives.setdefault(buffer, []).append(position)

    slots: list[_Slot] = []
    for buffer, uses in lives.items():
        free = [s for s in slots if s.busy_until < uses[0] and s.tenants[0].dtype is buffer.dtype]
        if not free:
            slots += (free := [_Slot(0, [], 0)])
        slot = min(free, key=lambda slot: abs(slot.size - sizes[buffer]))
        slot.size, slot.busy_until = max(slot.size, sizes[buffer]), uses[-1]
        slot.tenants.append(buffer)

    homes: dict[Buffer, Buffer] = {}
    for slot in (slot for slot in slots if len(slot.tenants) > 1):
        first = slot.tenants[0]
        home = replace(first, shape=(IntImm(slot.size, first.shape[0].dtype),))
        homes |= dict.fromkeys(slot.tenants, home)
    result: list[Stmt] = []
    rewriter, allocated = Substitution({}, homes), set()
    for stmt in body:
        if not isinstance(stmt, Allocate) or stmt.buffer not in homes:
            result += rewriter.body((stmt,))
        elif homes[stmt.buffer] not in allocated:
            allocated.add(homes[stmt.buffer])
            result.append(Allocate(homes[stmt.buffer]))
    return tuple(result)


def lifetimes(body: Body, buffers: Sequence[Buffer]) -> dict[Buffer, range]:
    """The statements of a body from the first that uses each buffer to the last. One that a pointer
    leads to may be used anywhere."""
    if not buffers:
        return {}
    uses: dict[Var, list[int]] = {}
    for position, stmt in enumerate(body):
        for buffer in used_buffers((stmt,)):
            uses.setdefault(buffer.data, []).append(position)
    lets = [stmt for stmt in substmts(body) if isinstance(stmt, Bind) and stmt.var.dtype is HANDLE]
    escaped = {*body_exprs(body), *(buffer.data for buffer in used_buffers(tuple(lets)))}
    always = [0, len(body)]
    spans = {b: always if b.data in escaped else uses.get(b.data, always) for b in buffers}
    return {buffer: range(span[0], span[-1] + 1) for buffer, span in spans.items()}
