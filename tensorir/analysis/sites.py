"""Points in a program: when they run, under which conditions, and what their names mean."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from functools import cached_property
from typing import NamedTuple

from tensorir import arith
from tensorir.arith import Facts, Guard, Poly
from tensorir.ir import (
    HANDLE,
    INT64,
    Address,
    Allocate,
    Bind,
    Block,
    Body,
    Buffer,
    DeclBuffer,
    Expr,
    For,
    If,
    Jump,
    PrimFunc,
    Stmt,
    Var,
    While,
)
from tensorir.ir.pointers import pointer_targets
from tensorir.ir.traverse import body_exprs, substmts

EVERY_BLOCK = range(2**62)  # as a set of ids
_MAX_CLAUSES = 200  # Longer guards cost more than they prove.

# The entries of `Site.time` that are neither a statement's position nor a loop's variable.
OPERANDS = -1  # A statement evaluates its expressions first.
EFFECT = 0  # Then it stores, calls, or enters its loop or block.
CALL_WRITES = 1  # A call writes after it has read.
RETEST = 2**31  # After the last statement of its body, a while tests its condition again.
INIT, BODY = 0, 1  # which of a block's bodies


class Memory(NamedTuple):
    """One allocation or parameter. Its cells last as long as the first `born` entries of the
    time stay the same."""

    owner: Buffer
    born: int
    is_temporary: bool


class Placement(NamedTuple):
    """Where a buffer's elements are: at `origin` in `base`, or somewhere in memory if that is None.

    `base` is a buffer with a layout of its own: an allocation, a parameter or a declared alias.
    """

    memory: Memory
    base: Buffer
    origin: tuple[Poly, ...] | None
    matched_by: Block | None = None


class Site(NamedTuple):
    """The place of a statement.

    `time` orders all executions of all statements: it holds a position for each enclosing body
    and a variable for each enclosing loop. A loop of one iteration is only a name for its start.
    `guard` is exactly the condition for reaching the place, loop bounds included.
    """

    facts: Facts
    guard: Guard
    time: tuple[int | Var, ...]
    path: tuple[Stmt, ...]
    scope: _Scope

    @staticmethod
    def of(func: PrimFunc, framed: Container[int] = ()) -> Site:
        """The start of a function.

        An iterator normally stands for its binding. Those of the blocks whose ids are `framed`
        are variables in their own right instead, and range like loops over what is bound to them.
        """
        facts = Facts()
        guard: list[Poly] = []
        for size in dict.fromkeys(size for buffer in func.buffers for size in buffer.shape):
            guard += [poly] if (poly := arith.index_poly(size, facts)).terms else []
            if isinstance(size, Var):
                facts = facts.with_range(size, Poly.of(0), Poly.of(size.dtype.limits[1]))
        scope = _Scope(func, framed)
        for buffer in func.buffers:
            scope.define(buffer, Memory(buffer, 0, is_temporary=False))
        composite = [poly for poly in guard if poly.atom is None]
        return Site(facts.assuming(composite), tuple(guard), (), (), scope)

    @property
    def loops(self) -> tuple[Var, ...]:
        return tuple(entry for entry in self.time if isinstance(entry, Var))

    @property
    def slot(self) -> int | Var:
        """For a statement directly inside a block or a branch, which of its bodies holds it."""
        return self.time[-2]

    def at(self, moment: int) -> Site:
        """A moment within the statement that is here."""
        return self._replace(time=(*self.time, moment))

    def placement(self, target: Buffer | Var) -> Placement:
        return self.scope.find(target)

    def framing(self, block: Block) -> Site:
        """This site, from which a walk frames one more block."""
        scope = copy.copy(self.scope)
        scope.also_framed = block.id
        return self._replace(scope=scope)

    def assuming(self, guard: Guard) -> Site:
        if not guard:
            return self
        if len(self.guard) > _MAX_CLAUSES:
            return self if self.guard[-1] is None else self._replace(guard=(*self.guard, None))
        return self._replace(facts=arith.assume(self.facts, guard), guard=self.guard + guard)

    def given(self, condition: Expr, holds: bool = True) -> Site:
        return self.assuming(arith.read_guard(condition, self.facts, holds))

    def ranging(self, var: Var, low: Poly, extent: Poly) -> Site:
        """With a variable that takes each value of a range, in no particular order."""
        high, value = low + extent - 1, arith.variable(var)
        facts = self.facts.with_range(var, low, high)
        return self._replace(facts=facts, guard=(*self.guard, value - low, high - value))

    def statements(self, body: Body) -> Iterator[tuple[Stmt, Site]]:
        """The statements of a body that starts here, each with its site."""
        facts, guard, time, path, scope = self
        for position, stmt in enumerate(body):
            site = Site(facts, guard, (*time, position), path, scope)
            yield stmt, site
            if isinstance(stmt, Bind) and stmt.var.dtype is HANDLE:
                for target, _ in pointer_targets(stmt.value):
                    scope.places[stmt.var] = scope.find(target)._replace(origin=None)
            elif isinstance(stmt, Bind) and stmt.var.dtype.is_integer:
                if not (value := arith.data_poly(stmt.value, facts)).is_data:
                    facts = facts.with_values({stmt.var: value})
            elif isinstance(stmt, Allocate):
                scope.define(stmt.buffer, Memory(stmt.buffer, len(time), is_temporary=True))
            elif scope.has_jumps and leaves(stmt):
                guard = (*guard, None)
            elif isinstance(stmt, DeclBuffer):
                scope.alias(stmt.buffer)

    def inside(self, stmt: Stmt, slot: int = -1) -> Site:
        """The start of one of the bodies of the statement that is here; by default, the last."""
        slot %= len(stmt.bodies)
        site = self._replace(path=(*self.path, stmt))
        if isinstance(stmt, For | While):
            site = site.at(EFFECT)._iterating(stmt)
            jumps = self.scope.has_jumps and any(map(leaves, stmt.body))
            return site.assuming((None,)) if jumps else site
        if isinstance(stmt, If):
            site = site.given(stmt.condition, holds=slot == 0)
        elif isinstance(stmt, Block):
            site = site._entering(stmt)
            if slot == INIT:
                site = site.assuming(first_step(stmt, site.facts))
        return site._replace(time=(*site.time, slot))

    def _iterating(self, loop: For | While) -> Site:
        if isinstance(loop, While):
            var = Var("iteration", INT64)
            site = self.ranging(var, Poly.of(0), Poly.of(2**40)).given(loop.condition)
            return site.assuming((None,))._replace(time=(*self.time, var))
        low, extent = (arith.index_poly(bound, self.facts) for bound in (loop.min, loop.extent))
        if extent == 1:
            return self._replace(facts=self.facts.with_values({loop.loop_var: low}))
        return self.ranging(loop.loop_var, low, extent)._replace(time=(*self.time, loop.loop_var))

    def _entering(self, block: Block) -> Site:
        site = self.given(block.predicate)
        values = {it.var: arith.index_poly(it.binding, site.facts) for it in block.iter_vars}
        site = site.at(EFFECT)
        if block.id in self.scope.framed or block.id == self.scope.also_framed:
            site = site._framing(values)
        else:
            site = site._replace(facts=site.facts.with_values(values))
        facts = site.facts
        for buffer in block.alloc_buffers:
            self.scope.define(buffer, Memory(buffer, len(site.time), is_temporary=True))
        for view in block.match_buffers:
            outer = self.placement(view.source.buffer)
            start = [arith.index_poly(span.min, facts) for span in view.source.region]
            origin = None if outer.origin is None else offset(outer.origin, start)
            placement = outer._replace(origin=origin, matched_by=block)
            self.scope.places[view.buffer] = self.scope.places[view.buffer.data] = placement
            self.scope.buffers[view.buffer.data] = view.buffer
            extents = [span.extent for span in view.source.region]
            for size, extent in zip(view.buffer.shape[::-1], extents[::-1], strict=False):
                if isinstance(size, Var) and size not in facts.ranges and size not in facts.values:
                    facts = facts.with_values({size: arith.index_poly(extent, facts)})
        return site._replace(facts=facts)

    def _framing(self, bindings: dict[Var, Poly]) -> Site:
        site = self
        for var, binding in bindings.items():
            low, high = arith.bounds(binding, set(self.loops), self.facts)
            if low is None or high is None:
                low, high = map(Poly.of, INT64.limits)
            site = site.ranging(var, low, high - low + 1)._replace(time=(*site.time, var))
        return site


class _Scope:
    """What buffers and pointers refer to. A walk shares one, since each is defined once, before
    its uses; ask about a buffer while the walk is inside its definition."""

    def __init__(self, func: PrimFunc, framed: Container[int]) -> None:
        self.func = func
        self.has_jumps = any(isinstance(stmt, Jump) for stmt in substmts(func.body))
        self.framed = framed
        self.also_framed: int | None = None
        self.places: dict[Buffer | Var, Placement] = {}
        self.buffers: dict[Var, Buffer] = {}

    def carried_to(self, other: _Scope) -> _Scope:
        """These definitions, in the function of another walk."""
        scope = _Scope.__new__(_Scope)
        vars(scope).update(vars(other), places=self.places, buffers=self.buffers)
        return scope

    @cached_property
    def pointed_at(self) -> set[Var]:
        """The memory whose place and layout the program can observe other than through a view."""
        nodes = list(body_exprs(self.func.body))
        pointers = {node for node in nodes if isinstance(node, Var) and node.dtype is HANDLE}
        return pointers | {node.buffer.data for node in nodes if isinstance(node, Address)}

    def define(self, buffer: Buffer, memory: Memory) -> None:
        placement = Placement(memory, buffer, (Poly.of(0),) * len(buffer.shape))
        self.places[buffer] = self.places[buffer.data] = placement
        self.buffers[buffer.data] = buffer

    def alias(self, buffer: Buffer) -> None:
        outer = self.find(buffer.data)
        origin = None if outer.origin is None else (Poly.of(0),) * len(buffer.shape)
        self.places[buffer] = Placement(outer.memory, buffer, origin)

    def find(self, target: Buffer | Var) -> Placement:
        if target not in self.places:
            if isinstance(target, Buffer):
                self.alias(target)
            else:  # A pointer from outside: memory of unknown size.
                stand_in = Buffer(target.name, HANDLE, (), target)
                self.define(stand_in, Memory(stand_in, 0, is_temporary=False))
        return self.places[target]


def offset(origin: tuple[Poly, ...], indices: list[Poly]) -> tuple[Poly, ...]:
    """Indices into a view as indices into its base, which may have more leading axes."""
    extra = len(origin) - len(indices)
    return *origin[:extra], *(a + b for a, b in zip(origin[extra:], indices, strict=True))


def first_step(block: Block, facts: Facts) -> Guard:
    """The condition for a block's init to run."""
    gaps = [
        arith.index_poly(it.var, facts) - arith.index_poly(it.dom.min, facts)
        for it in block.iter_vars
        if it.kind == "reduce"
    ]
    return tuple(side for gap in gaps if gap != 0 for side in (gap, -gap))


def leaves(stmt: Stmt) -> bool:
    """Whether control can jump out of a statement."""
    if isinstance(stmt, For | While):
        return any(isinstance(s, Jump) and s.kind == "return" for s in substmts(stmt.body))
    return isinstance(stmt, Jump) or any(leaves(s) for body in stmt.bodies for s in body)


def walk(body: Body, start: Site) -> Iterator[tuple[Stmt, Site]]:
    """Every statement at any depth, in the written order, with its site."""
    for stmt, site in start.statements(body):
        yield stmt, site
        for slot, inner in enumerate(stmt.bodies):
            if inner:
                yield from walk(inner, site.inside(stmt, slot))


def site_of(func: PrimFunc, path: tuple[Stmt, ...], framed: Container[int] = ()) -> Site:
    """The site of the last statement of a path from the function's body."""
    site, body = Site.of(func, framed), func.body
    for parent, child in zip((None, *path), path, strict=False):
        if parent is not None:
            slot = next(i for i, inner in enumerate(parent.bodies) if child in inner)
            site, body = site.inside(parent, slot), parent.bodies[slot]
        site = next(found for stmt, found in site.statements(body) if stmt is child)
    return site
