"""Give each buffer a scratchpad address. Buffers with disjoint live ranges may share addresses.

A double buffer gets two address ranges, and alternates between them each time it is allocated. That
is all that double buffering needs, since a unit waits only for the addresses that it uses.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir.arith import Poly
from tensorir.errors import BuildError
from tensorir.ir import (
    INT64,
    Address,
    Allocate,
    Bind,
    Block,
    Body,
    Buffer,
    DeclBuffer,
    DType,
    Expr,
    For,
    IntImm,
    PrimFunc,
    Stmt,
    Var,
    build,
)
from tensorir.ir.rewrite import map_bodies
from tensorir.ir.traverse import substmts
from tensorir.lowering.accelerator.instructions import unit_name
from tensorir.lowering.common.memory_planning import (
    Placement,
    aligned_bytes,
    first_fit,
    linear_scan,
    live_ranges,
)
from tensorir.target.accelerator import GLOBAL, Accelerator

_DOUBLE_BUFFER = "double_buffer_scope"  # on a block: the position of a buffer among its writes


class Allocation(NamedTuple):
    buffer: Buffer
    start: int
    size: int  # of one copy, aligned
    copies: int
    turn: Expr  # which copy is in use

    @property
    def end(self) -> int:
        return self.start + self.size * self.copies

    def __str__(self) -> str:
        return f"{self.buffer.name} {'2 x ' * (self.copies == 2)}{self.size:,}"


def double_buffered(func: PrimFunc) -> set[Var]:
    found = set()
    for block in (stmt for stmt in substmts(func.body) if isinstance(stmt, Block)):
        position = block.annotations.get(_DOUBLE_BUFFER)
        if isinstance(position, int | IntImm) and 0 <= int(position) < len(block.writes):
            found.add(block.writes[int(position)].buffer.data)
    return found


def assign_addresses(
    func: PrimFunc, machine: Accelerator, doubled: Collection[Var]
) -> tuple[PrimFunc, dict[Var, Allocation]]:
    planner = _Planner(machine, doubled)
    body = planner.body(func.body, [], None)
    return replace(func, body=(*map(Allocate, planner.pads.values()), *body)), planner.placements


class _Planner:
    def __init__(self, machine: Accelerator, doubled: Collection[Var]) -> None:
        self.machine, self.doubled = machine, doubled
        self.pads: dict[str, Buffer] = {}
        self.placements: dict[Var, Allocation] = {}

    def body(self, body: Body, outer: Sequence[Placement], count: Expr | None) -> Body:
        """`outer` are live throughout. `count` numbers the executions of the body."""
        allocated = (stmt.buffer for stmt in body if isinstance(stmt, Allocate))
        lives = live_ranges(body, [buffer for buffer in allocated if buffer.scope != GLOBAL])
        own = linear_scan(lives, lambda buffer, live: self.place(buffer, [*outer, *live], count))
        result: list[Stmt] = []
        for position, stmt in enumerate(body):
            if isinstance(stmt, Allocate) and stmt.buffer in lives:
                found = self.placements[stmt.buffer.data]
                offset = found.turn * found.size + found.start
                start = Address(self.pads[found.buffer.scope], (offset,))
                result += Bind(found.buffer.data, start), DeclBuffer(found.buffer)
            elif unit_name(stmt) is not None:
                result.append(self.instruction(stmt))
            else:
                live = [x for x in own if position in lives[x.buffer]]
                result.append(self.inside(stmt, [*outer, *live], count))
        return tuple(result)

    def inside(self, stmt: Stmt, outer: Sequence[Placement], count: Expr | None) -> Stmt:
        if isinstance(stmt, For):
            count = stmt.loop_var if count is None else count * stmt.extent + stmt.loop_var
        return map_bodies(stmt, lambda body: self.body(body, outer, count))

    def instruction(self, stmt: Stmt) -> Stmt:
        """An instruction's own temporaries are the unit's registers, and take no scratchpad."""
        scopes = {memory.scope for memory in self.machine.memories}
        for inner in substmts(stmt.bodies[0]):
            if isinstance(inner, Allocate) and inner.buffer.scope in scopes:
                cause = f'{inner.buffer.name} ("{inner.buffer.scope}") lives within one instruction'
                raise BuildError(cause, hint='Compute it at an outer loop, or in scope "local".')
        return stmt

    def place(self, buffer: Buffer, live: Sequence[Placement], count: Expr | None) -> Placement:
        memory = self.machine.memory(buffer.scope)
        if (size := aligned_bytes(buffer, memory.alignment).value) is None:
            raise BuildError(
                f'the size of {buffer.name} in "{memory.scope}" is not a constant',
                hint="Split the loops that use it, and compute it in the outer one.",
            )
        copies, turn = 1, build.const(0, INT64)
        if count is not None and buffer.data in self.doubled:
            copies, turn = 2, count % 2
        others = [x for x in live if x.buffer.scope == memory.scope]
        new = first_fit(buffer, Poly.of(size * copies), others)
        self.placements[buffer.data] = Allocation(buffer, new.start.const, size, copies, turn)
        if new.end.const > memory.capacity:
            together = [*sorted(others, key=lambda x: x.start.const), new]
            parts = ", ".join(str(self.placements[x.buffer.data]) for x in together)
            raise BuildError(
                f'"{memory.scope}" would have to hold {new.end.const:,} bytes ({parts}), '
                f'and on "{self.machine.name}" it holds {memory.capacity:,}',
                hint="Use smaller tiles, or compute them in an inner loop with compute_at.",
            )
        if memory.scope not in self.pads:
            name, shape = memory.scope.replace(".", "_"), [IntImm(memory.capacity, INT64)]
            self.pads[memory.scope] = build.new_buffer(name, DType("uint8"), shape, memory.scope)
        return new
