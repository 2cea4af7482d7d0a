"""Split a function into instructions, and assign each to a unit that can run it.

An instruction is a call of an intrinsic, a vectorized loop, or another statement that accesses
memory. The sequencer runs the loops and conditions around instructions; they depend on no data.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensorir import arith
from tensorir.errors import BuildError
from tensorir.ir import (
    HANDLE,
    Allocate,
    Attr,
    Bind,
    Block,
    Body,
    Broadcast,
    Buffer,
    Call,
    Evaluate,
    Expr,
    FloatImm,
    For,
    IntImm,
    Load,
    PrimFunc,
    Select,
    Stmt,
    Store,
    StringImm,
    build,
)
from tensorir.ir.rewrite import Substitution, map_bodies, map_stmts, updated
from tensorir.ir.traverse import (
    body_exprs,
    defined_buffers,
    defined_variables,
    own_exprs,
    subexprs,
    substmts,
    used_buffers,
)
from tensorir.target.accelerator import GLOBAL, Accelerator, ComputeUnit, CopyEngine, Unit

UNIT = "unit"  # on an intrinsic's root block, and as the key of the `Attr` around an instruction


def unit_name(stmt: Stmt) -> str | None:
    """The unit of a statement that is an instruction."""
    return _text(stmt.value) if isinstance(stmt, Attr) and stmt.key == UNIT else None


def _text(value: object) -> str:
    return value.value if isinstance(value, StringImm) else str(value)


def mark_intrinsics(func: PrimFunc) -> PrimFunc:
    """Mark each intrinsic as an instruction. Runs while blocks still have their annotations."""

    def marked(stmt: Stmt) -> Body:
        if isinstance(stmt, Block) and UNIT in stmt.annotations:
            return (Attr(0, UNIT, _text(stmt.annotations[UNIT]), (stmt,)),)
        return (stmt,)

    return updated(func, body=map_stmts(func.body, marked))


def assign_units(func: PrimFunc, machine: Accelerator) -> PrimFunc:
    for buffer in func.buffers:
        if buffer.scope != GLOBAL:
            cause = f'the parameter {buffer.name} is in scope "{buffer.scope}"'
            raise BuildError(cause, hint="An accelerator's arguments are in global memory.")
    for call in (node for node in body_exprs(func.body) if isinstance(node, Call)):
        if call.op == "call_func":
            raise BuildError(
                f'{func.name} calls another function, which "{machine.name}" cannot do'
            )
        if any(x.dtype is HANDLE and not isinstance(x, StringImm) for x in call.args):
            raise BuildError(
                f"{func.name} passes a pointer to T.{call.op}, which the simulator cannot follow",
                hint="Replace the call with loops, loads and stores.",
            )

    def assigned(body: Body, named: str | None = None) -> Attr:
        return Attr(0, UNIT, _unit_for(body, machine, named).name, map_stmts(body, _plain))

    def sequenced(body: Body) -> Iterator[Stmt]:
        end, body = 0, _with_scalars_in_memory(body)
        for position, stmt in enumerate(body):
            if position < end:
                continue
            if (named := unit_name(stmt)) is not None:
                yield assigned(stmt.bodies[0], named)
            elif not _is_instruction(stmt):
                yield from _plain(map_bodies(stmt, lambda inner: tuple(sequenced(inner))))
            elif isinstance(stmt, Bind):  # Its value stays in the unit for as long as it is used.
                end = _end_of_uses(body, position)
                yield assigned(body[position:end])
            else:
                yield assigned((stmt,))

    return replace(func, body=tuple(sequenced(func.body)))


def _with_scalars_in_memory(body: Body) -> Body:
    """A scalar variable that outlives an instruction cannot be one of a unit's registers."""
    own = [x.buffer for x in body if isinstance(x, Allocate) and x.buffer.scope == "local"]
    moved = {x: replace(x, scope=GLOBAL) for x in own if all(build.equals(n, 1) for n in x.shape)}
    return Substitution({}, moved).body(body) if moved else body


def _end_of_uses(body: Body, start: int) -> int:
    """The first position after `start` from which nothing defined in between is used."""
    defined, end = set[object](), start
    for position in range(start, len(body)):
        here = body[position : position + 1]
        if position == start or not defined.isdisjoint((*body_exprs(here), *used_buffers(here))):
            for stmt in body[end : position + 1]:
                defined.update(defined_variables((stmt,)), defined_buffers(stmt))
            end = position + 1
    return end


def _is_instruction(stmt: Stmt) -> bool:
    if isinstance(stmt, For) and stmt.kind == "vectorized":
        return True
    return isinstance(stmt, Store | Evaluate) or _has_loads(*own_exprs(stmt))


def _has_loads(*roots: Expr) -> bool:
    return any(isinstance(node, Load) for node in subexprs(*roots))


def _plain(stmt: Stmt) -> Body:
    """Make loops serial, since there is one sequencer, and unwrap nested instructions."""
    if isinstance(stmt, For) and stmt.kind != "unroll":
        return (replace(stmt, kind="serial", thread=""),)
    return (stmt,) if unit_name(stmt) is None else stmt.bodies[0]


def operands(body: Body) -> tuple[list[Buffer], list[Buffer]]:
    """What an instruction reads and what it writes, apart from its own temporaries."""
    reads, writes, own = list[Buffer](), list[Buffer](), set[Buffer]()
    for stmt in substmts(body):
        own.update(defined_buffers(stmt))
        reads += [node.buffer for node in subexprs(*own_exprs(stmt)) if isinstance(node, Load)]
        writes += [stmt.buffer] if isinstance(stmt, Store) else []
    inputs, outputs = ([x for x in dict.fromkeys(side) if x not in own] for side in (reads, writes))
    return inputs, outputs


def is_copy(body: Body) -> bool:
    """Whether each store only copies an element, or writes a constant as padding."""

    def moves(value: Expr) -> bool:
        while isinstance(value, Select) and not _has_loads(value.condition):
            if not moves(value.false_value):
                return False
            value = value.true_value
        if isinstance(value, Load):
            return not _has_loads(*value.children)
        return isinstance(value.value if isinstance(value, Broadcast) else value, IntImm | FloatImm)

    return all(
        moves(stmt.value) and not _has_loads(*stmt.indices)
        if isinstance(stmt, Store)
        else not _has_loads(*own_exprs(stmt))
        for stmt in substmts(body)
    )


def _unit_for(body: Body, machine: Accelerator, named: str | None) -> Unit:
    reads, writes = operands(body)
    sources, destinations = ({buffer.scope for buffer in side} for side in (reads, writes))
    scopes = sources | destinations
    for scope in sorted(scopes - {GLOBAL}):
        machine.memory(scope)
    path = (*sources, *destinations) if len(sources) == len(destinations) == 1 else None
    path = path if is_copy(body) else None

    def can_run(unit: Unit) -> bool:
        if isinstance(unit, CopyEngine):
            return path in unit.paths
        is_asked = named is not None or not unit.only_intrinsics
        return is_asked and scopes <= set(unit.scopes)

    offered = machine.units if named is None else [machine.unit(named)]
    engines_first = sorted(offered, key=lambda unit: isinstance(unit, ComputeUnit))
    if found := next(filter(can_run, engines_first), None):
        return found
    if named is not None:
        raise BuildError(f'unit "{named}" cannot compute {_listed(writes)} from {_listed(reads)}')
    if path is not None and path[0] != path[1]:
        raise BuildError(
            f'"{machine.name}" has no path from "{path[0]}" to "{path[1]}", '
            f"to copy {_listed(reads)} to {_listed(writes)}",
            hint=_route_hint(machine, path[0], path[1]),
        )
    what = f"compute {_listed(writes)} from {_listed(reads)}" if reads else f"set {_listed(writes)}"
    units = [unit for unit in machine.units if isinstance(unit, ComputeUnit)]
    places = "; ".join(f"{unit.name} works in {', '.join(unit.scopes)}" for unit in units)
    hint = f"Stage the operands with cache_read and cache_write: {places}."
    if near := next((x for x in units if scopes <= set(x.scopes)), None):
        hint = (
            f'"{near.name}" runs only its intrinsics, so tensorize this; an init needs one of its '
            f'own. TensorIntrin.available("{machine.name}") lists them.'
        )
    raise BuildError(f'no unit of "{machine.name}" can {what}', hint=hint)


def _listed(buffers: list[Buffer]) -> str:
    def described(buffer: Buffer) -> str:
        size = arith.Poly.of(buffer.dtype.bytes)
        for extent in buffer.shape:
            size *= arith.index_poly(extent, arith.Facts())
        known = "" if size.value is None else f", {size.value:,} bytes"
        return f'{buffer.name} ("{buffer.scope}"{known})'

    return " and ".join(map(described, buffers)) or "nothing"


def _route_hint(machine: Accelerator, source: str, destination: str) -> str:
    paths = machine.paths
    routes = [[source]]
    for route in routes:
        if route[-1] == destination:
            return f"Copy it in steps: {' to '.join(route)}."
        routes += [[*route, to] for start, to in paths if start == route[-1] and to not in route]
    return f"The paths are {', '.join(' to '.join(path) for path in paths)}."
