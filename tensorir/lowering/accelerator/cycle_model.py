"""Instrument a lowered function to model its cycles and count the bytes that it moves.

Each unit runs its instructions in order, and all units run concurrently. An instruction starts when
its unit is free, its operands have been written, and its destinations are no longer in use. To
track that, each scratchpad is cut into segments at the ends of its buffers; a global buffer is one
segment.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensorir.ir import (
    INT64,
    Binary,
    Body,
    Buffer,
    Call,
    DType,
    Evaluate,
    Expr,
    For,
    If,
    IntImm,
    Load,
    Select,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import map_stmts
from tensorir.ir.traverse import own_exprs, subexprs
from tensorir.lowering.accelerator.instructions import operands, unit_name
from tensorir.lowering.accelerator.passes import Lowered
from tensorir.target.accelerator import GLOBAL, Accelerator, CopyEngine, Unit

_FLOAT64 = DType("float64")
_MATH_OPERATIONS = 8  # the cost of a call such as exp or tanh

Key = tuple[object, ...]


class Meter:
    """`func` takes one more argument: `len(cells)` zeros, in which it leaves these counts.

    ("busy", unit): the cycles that a unit worked. ("free", unit): when it finished.
    ("moved", source, destination): the bytes copied. ("global",): those of global memory.
    """

    def __init__(self, lowered: Lowered, machine: Accelerator) -> None:
        self.machine, self.placements = machine, lowered.placements
        self.cells: dict[Key, int] = {}
        self.counts = build.new_buffer("counts", INT64, [Var("cells", INT64)])
        self.segments: dict[str, list[int]] = {}
        for x in self.placements.values():
            ends = {*self.segments.get(x.buffer.scope, ()), *range(x.start, x.end + 1, x.size)}
            self.segments[x.buffer.scope] = sorted(ends)
        for scope, starts in self.segments.items():  # A scope's counters must be adjacent.
            for event in "read", "written":
                for start in starts:
                    self.position(event, scope, start)
        body = map_stmts(lowered.func.body, self.metered)
        self.func = replace(lowered.func, params=(*lowered.func.params, self.counts), body=body)

    def position(self, *key: object) -> IntImm:
        return IntImm(self.cells.setdefault(key, len(self.cells)), INT64)

    def get(self, *key: object) -> Expr:
        return Load(self.counts, (self.position(*key),))

    def set(self, key: Key, value: Expr | int) -> Stmt:
        return Store(self.counts, (self.position(*key),), _wide(value))

    def add(self, key: Key, amount: Expr | int) -> Stmt:
        return self.set(key, self.get(*key) + _wide(amount))

    def metered(self, stmt: Stmt) -> Body:
        if (name := unit_name(stmt)) is None:
            return (stmt,)
        unit, (reads, writes) = self.machine.unit(name), operands(stmt.bodies[0])
        is_copy = isinstance(unit, CopyEngine)
        path = (reads[0].scope, writes[0].scope) if is_copy else None
        outside = {buffer for buffer in (*reads, *writes) if buffer.scope == GLOBAL}

        def counted(stmt: Stmt) -> Body:
            values = own_exprs(stmt)
            stored = stmt.value.dtype.bytes if isinstance(stmt, Store) else 0
            amounts: dict[Key, Expr | int] = {
                ("work",): stored if is_copy else _operations(stmt),
                ("global",): sum(_loaded(value, outside) for value in values)
                + (stored if isinstance(stmt, Store) and stmt.buffer in outside else 0),
            }
            if path is not None:
                amounts["moved", *path] = sum(_loaded(value, {*reads}) for value in values)
            nonzero = {k: n for k, n in amounts.items() if not build.equals(_wide(n), 0)}
            return *(self.add(key, amount) for key, amount in nonzero.items()), stmt

        timing = If(self.get("work") > 0, tuple(self.timed(unit, reads, writes)))
        return self.set(("work",), 0), *map_stmts(stmt.bodies[0], counted), timing

    def timed(self, unit: Unit, reads: list[Buffer], writes: list[Buffer]) -> Iterator[Stmt]:
        clock = "free", unit.name
        for event, buffers in ("written", [*reads, *writes]), ("read", writes):
            yield from (self.advance(clock, event, buffer, waits=True) for buffer in buffers)
        work = build.cast(_FLOAT64, self.get("work")) / build.const(unit.speed, _FLOAT64)
        cycles = build.cast(INT64, Call("ceil", (work,), _FLOAT64)) + unit.setup
        yield self.add(clock, cycles)
        yield self.add(("busy", unit.name), cycles)
        for event, buffers in ("read", reads), ("written", writes):
            yield from (self.advance(clock, event, buffer, waits=False) for buffer in buffers)

    def advance(self, clock: Key, event: str, buffer: Buffer, waits: bool) -> For:
        """For each segment of a buffer, take the later of the clock and the end of its last event.
        Store that in the clock if the unit `waits`, and otherwise as the end of the event."""
        if (x := self.placements.get(buffer.data)) is None:
            first: Expr = self.position(event, buffer.data)
            stop = first + 1
        else:
            addresses = range(x.start, x.end + 1, x.size)
            ends = [self.position(event, buffer.scope, address) for address in addresses]
            first = x.turn * (ends[1] - ends[0]) + ends[0]
            stop = x.turn * (ends[-1] - ends[1]) + ends[1]
        segment = Var("segment", INT64)
        later = build.binary("max", self.get(*clock), Load(self.counts, (segment,)))
        store = self.set(clock, later) if waits else Store(self.counts, (segment,), later)
        return For(segment, first, stop - first, (store,))


def _wide(value: Expr | int) -> Expr:
    return IntImm(value, INT64) if isinstance(value, int) else value


def _loaded(value: Expr, buffers: set[Buffer]) -> Expr:
    """The bytes that an expression loads. A constant used as padding counts as none."""
    if isinstance(value, Select) and _is_scalar_test(value.condition):
        chosen, otherwise = (_loaded(side, buffers) for side in value.children[1:])
        return build.select(value.condition, chosen, otherwise)
    loads = (node for node in subexprs(value) if isinstance(node, Load) and node.buffer in buffers)
    return _wide(sum(node.dtype.bytes for node in loads))


def _is_scalar_test(condition: Expr) -> bool:
    return not any(isinstance(x, Load | Call) or x.dtype.lanes > 1 for x in subexprs(condition))


def _operations(stmt: Stmt) -> int:
    """Arithmetic on data, for each lane; a statement that stores does at least one."""
    total = 0
    for node in subexprs(*own_exprs(stmt)):
        if isinstance(node, Binary) and not node.a.is_index and node.a.dtype.kind != "bool":
            total += node.dtype.lanes
        elif isinstance(node, Call):
            total += node.dtype.lanes * (_MATH_OPERATIONS if node.dtype.is_float else 1)
    least = stmt.value.dtype.lanes if isinstance(stmt, Store | Evaluate) else 0
    return max(total, least)
