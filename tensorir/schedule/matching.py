"""Matching a tile against an intrinsic's description.

Both are read as loops and statements, with iterators replaced by their bindings and loops of one
iteration dropped. Indices are compared as polynomials, and operands of commutative operators in
either order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import element_polys
from tensorir.analysis.sites import Site, first_step
from tensorir.arith import Guard, Poly, variable
from tensorir.arith.guards import map_guard
from tensorir.ir import (
    Binary,
    Bind,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    For,
    If,
    Load,
    Not,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    structural_equal,
)
from tensorir.ir.traverse import defined_variables, subexprs, variables

STEP = 1000  # Matching progress is counted as STEP per statement and 1 per operand.
_OPERATIONS = Binary, Call, Cast, Not, Select
COMMUTATIVE = frozenset({"+", "*", "min", "max", "&", "|", "^", "==", "!="})


class Operand(NamedTuple):
    """A buffer of the description corresponds to `buffer`, starting at `origin`. `axes` maps each
    of its axes that a loop varies to the axis of `buffer`."""

    buffer: Buffer
    origin: tuple[Poly, ...]
    axes: Mapping[int, int]


@dataclass(frozen=True)
class Match:
    """The mapping from the description's names to the tile's."""

    integers: Mapping[Var, Poly] = field(default_factory=dict)
    values: Mapping[Var, Expr] = field(default_factory=dict)
    operands: Mapping[Buffer, Operand] = field(default_factory=dict)
    elements: tuple[tuple[Load | Store, Buffer], ...] = ()  # the tile's, each with its operand


class Mismatch(NamedTuple):
    cause: str
    place: object = None
    hint: str = ""


class _Step(NamedTuple):
    """A loop or a simple statement, with the conditions on it that its loops do not imply."""

    stmt: Stmt
    site: Site
    guard: Guard
    depth: int


def _steps(body: Body, start: Site, guard: Guard = (), depth: int = 0) -> Iterator[_Step]:
    for stmt, site in start.statements(body):
        if isinstance(stmt, Block) and not (stmt.alloc_buffers or stmt.match_buffers):
            stated = arith.read_guard(stmt.predicate, site.facts)
            own = tuple(clause for clause in stated if not arith.proves(site.facts, (clause,)))
            inside = site.inside(stmt)
            first = first_step(stmt, inside.facts)
            yield from _steps(stmt.init, inside, guard + own + first, depth)
            yield from _steps(stmt.body, inside, guard + own, depth)
        elif isinstance(stmt, For):
            inside = site.inside(stmt)
            is_step = stmt.loop_var in inside.time
            if is_step:
                yield _Step(stmt, site, (), depth)
            yield from _steps(stmt.body, inside, guard, depth + 1 if is_step else depth)
        elif isinstance(stmt, If) and None not in (
            own := arith.read_guard(stmt.condition, site.facts)
        ):
            yield from _steps(stmt.then_case, site.inside(stmt, 0), guard + own, depth)
            otherwise = arith.read_guard(stmt.condition, site.facts, holds=False)
            yield from _steps(stmt.else_case, site.inside(stmt, 1), guard + otherwise, depth)
        else:
            yield _Step(stmt, site, guard, depth)


class Matcher:
    """After `match` fails, `mismatch` is the difference found by the attempt that got furthest.

    With `any_extents`, a loop that differs only in extent matches, and is recorded in `misfits`.
    """

    def __init__(self, desc: PrimFunc, body: Body, site: Site, any_extents: bool = False) -> None:
        self.any_extents = any_extents
        self.misfits: dict[Var, Expr] = {}
        self.ours = list(_steps(body, site))
        self.inner = set(defined_variables(body))
        sizes = variables(*(size for buffer in desc.buffers for size in buffer.shape))
        self.unknowns = {*sizes, *(param for param in desc.params if isinstance(param, Var))}
        # A loop of symbolic extent may match a unit loop, which has no step.
        choices = itertools.islice(itertools.product((False, True), repeat=len(sizes)), 64)
        start = Site.of(desc)
        for is_one in (*choices, [False] * len(sizes)):
            self.ones = {size: Poly.of(1) for size in itertools.compress(sizes, is_one)}
            site = start._replace(facts=start.facts.with_values(self.ones))
            self.theirs = list(_steps(desc.body, site))
            if self.is_arranged_alike():
                break
        self.loops = {s.stmt.loop_var for s in self.theirs if isinstance(s.stmt, For)}
        self.mismatch = Mismatch("")
        self.progress = -1
        self.position = 0

    def is_arranged_alike(self) -> bool:
        theirs, ours = ([(type(s.stmt), s.depth) for s in x] for x in (self.theirs, self.ours))
        return theirs == ours

    def match(self) -> Match | None:
        if not self.is_arranged_alike():
            self.mismatch = self.shape_mismatch()
            return None
        return next(self.steps(0, Match(self.ones)), None)

    def shape_mismatch(self) -> Mismatch:
        sides = self.theirs, self.ours
        loops = [[s.stmt for s in side if isinstance(s.stmt, For)] for side in sides]
        stated, counted = (sum(not isinstance(s.stmt, For) for s in side) for side in sides)
        initializes, is_guarded = (any(step.guard for step in side) for side in sides)
        if is_guarded and counted > stated:
            hint = "Use decompose_reduction first."
            return Mismatch("the tile has an init, and the intrinsic has none", None, hint)
        if initializes and not is_guarded:
            cause = "the intrinsic initializes its result, but the tile accumulates into it"
            return Mismatch(cause, None, "The tile must contain the whole reduction and its init.")
        if len(loops[0]) != len(loops[1]):
            wanted, found = (" x ".join(str(x.extent) for x in side) or "none" for side in loops)
            cause = f"the tile's loops are {found}, and the intrinsic's are {wanted}"
            hint = "Choose another loop, or split and reorder until the tile is innermost."
            return Mismatch(cause, None, hint)
        cause = f"the tile's {counted} statements are not arranged as the intrinsic's {stated} are"
        return Mismatch(cause)

    def fail(self, match: Match, cause: str, place: object, hint: str = "") -> Iterator[Match]:
        progress = self.position * STEP + len(match.operands) + len(match.values)
        if progress > self.progress:
            self.progress, self.mismatch = progress, Mismatch(cause, place, hint)
        return iter(())

    def steps(self, position: int, match: Match) -> Iterator[Match]:
        if position == len(self.ours):
            yield match
            return
        for further in self.step(position, match):
            yield from self.steps(position + 1, further)

    def step(self, position: int, match: Match) -> Iterator[Match]:
        self.position = position
        theirs, ours = self.theirs[position], self.ours[position]
        sites = theirs.site, ours.site
        a, b = theirs.stmt, ours.stmt
        if isinstance(a, For) and isinstance(b, For):
            yield from self.loop(a, b, sites, match)
        elif not self.same_guard(theirs, ours, match):
            cause, hint = "the conditions differ", "Leave the init in the block."
            if len(ours.guard) > len(theirs.guard):
                cause = "the tile is guarded by a condition, as a partial tile is"
                hint = "pad_einsum rounds the sizes up, so that every tile is full."
            yield from self.fail(match, cause, b, hint)
        elif isinstance(a, Store) and isinstance(b, Store):
            for further in self.element(a, b, sites, match):
                yield from self.expr(a.value, b.value, sites, further)
        elif isinstance(a, Bind) and isinstance(b, Bind):
            for further in self.expr(a.value, b.value, sites, match):
                yield replace(further, values={**further.values, a.var: b.var})
        else:
            yield from self.fail(match, "only loops, blocks, lets and stores can be matched", b)

    def translated(self, poly: Poly, match: Match, ours: Site) -> Poly:
        return arith.substitute(poly, match.integers, ours.facts)

    def same_guard(self, theirs: _Step, ours: _Step, match: Match) -> bool:
        wanted = map_guard(theirs.guard, lambda poly: self.translated(poly, match, ours.site))
        return None not in ours.guard and set(wanted) == set(ours.guard)

    def loop(self, a: For, b: For, sites: tuple[Site, Site], match: Match) -> Iterator[Match]:
        extent, size = sites[0].poly(a.extent), sites[1].poly(b.extent)
        integers = dict(match.integers)
        unknown = extent.atom and extent.atom.var
        if unknown in self.unknowns and unknown is not None and not size.varies(self.inner):
            integers.setdefault(unknown, size)
        fits = arith.substitute(extent, integers, sites[1].facts) == size
        if not fits and self.any_extents:
            self.misfits[b.loop_var] = a.extent
        elif not fits:
            name, wanted = b.loop_var.name, a.extent
            cause = f"loop {name} has extent {b.extent}, and the intrinsic's has {wanted}"
            hint = f"Split it so that the inner loop has extent {wanted}."
            return self.fail(match, cause, b, hint)
        shift = sites[0].poly(a.min) - sites[1].poly(b.min)
        integers[a.loop_var] = variable(b.loop_var) + shift
        return iter([replace(match, integers=integers)])

    def expr(self, a: Expr, b: Expr, sites: tuple[Site, Site], match: Match) -> Iterator[Match]:
        if a.dtype is not b.dtype:
            cause = f"{b} is {b.dtype}, and the intrinsic has {a.dtype} there"
            yield from self.fail(match, cause, b)
        elif a in match.values:
            if structural_equal(match.values[a], b):  # type: ignore[index]
                yield match
        elif isinstance(a, Var) and a in self.unknowns and a not in match.integers:
            if all(not isinstance(n, Load | Call) and n not in self.inner for n in subexprs(b)):
                yield replace(match, values={**match.values, a: b})
            else:
                cause = f"{b} varies within the tile, but {a} must be invariant"
                yield from self.fail(match, cause, b)
        elif a.is_index and b.is_index:
            wanted = self.translated(arith.data_poly(a, sites[0].facts), match, sites[1])
            if wanted == arith.data_poly(b, sites[1].facts):
                yield match
            else:
                yield from self.differs(a, b, match)
        elif isinstance(a, Load) and isinstance(b, Load):
            yield from self.element(a, b, sites, match)
        elif type(a) is not type(b) or getattr(a, "op", None) != getattr(b, "op", None):
            yield from self.differs(a, b, match)
        elif isinstance(a, _OPERATIONS) and len(a.children) == len(b.children):
            yield from self.each(a.children, b.children, sites, match)
            if isinstance(a, Binary) and a.op in COMMUTATIVE:
                yield from self.each(a.children, b.children[::-1], sites, match)
        elif structural_equal(a, b):
            yield match
        else:
            yield from self.differs(a, b, match)

    def differs(self, a: Expr, b: Expr, match: Match) -> Iterator[Match]:
        return self.fail(match, f"the tile computes {b} where the intrinsic computes {a}", b)

    def each(
        self, a: Sequence[Expr], b: Sequence[Expr], sites: tuple[Site, Site], match: Match
    ) -> Iterator[Match]:
        if not a:
            yield match
            return
        for further in self.expr(a[0], b[0], sites, match):
            yield from self.each(a[1:], b[1:], sites, further)

    def element(
        self, a: Load | Store, b: Load | Store, sites: tuple[Site, Site], match: Match
    ) -> Iterator[Match]:
        name = b.buffer.name
        if a.buffer.dtype is not b.buffer.dtype:
            cause = f"{name} is {b.buffer.dtype}, "
            cause += f"and the intrinsic's {a.buffer.name} is {a.buffer.dtype}"
            return self.fail(match, cause, b)
        wanted, _, lanes = element_polys(a, sites[0])
        found, _, our_lanes = element_polys(b, sites[1])
        is_masked = a.predicate is not None or b.predicate is not None
        if lanes or our_lanes or is_masked or any(index.is_data for index in found):
            return self.fail(
                match, f"{name} is not accessed by plain indices", b, "Call reindex on it first."
            )
        moving = [axis for axis, index in enumerate(wanted) if index.varies(self.loops)]
        known = match.operands.get(a.buffer)
        if known is None:
            ours = [axis for axis, index in enumerate(found) if index.varies(self.inner)]
            axes = dict(zip(moving, ours, strict=False))
        else:
            axes = dict(known.axes)
        origin = list(found)
        for axis, index in enumerate(wanted):
            if axis in axes and axes[axis] < len(origin):
                origin[axes[axis]] -= self.translated(index, match, sites[1])
        stays = [axis for axis in range(len(wanted)) if axis not in axes]
        operand = Operand(b.buffer, tuple(origin), axes)
        if any(x.varies(self.inner) for x in origin) or any(wanted[axis] != 0 for axis in stays):
            along = [self.translated(x, match, sites[1]).split(self.inner)[0] for x in wanted]
            needed = f"its last axes to run as [{', '.join(str(arith.to_expr(p)) for p in along)}]"
            cause = f"{name} is not laid out as the intrinsic's {a.buffer.name}: it needs {needed}"
            return self.fail(match, cause, b, f"transform_layout or reindex can rearrange {name}.")
        if known is not None and known != operand:
            cause = f"the intrinsic reuses {a.buffer.name} where the tile uses a different element"
            return self.fail(match, cause, b)
        operands, elements = {**match.operands, a.buffer: operand}, (*match.elements, (b, a.buffer))
        return iter([replace(match, operands=operands, elements=elements)])
