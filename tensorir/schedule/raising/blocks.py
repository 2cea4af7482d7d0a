"""Completing the blocks of `raise_loops`: rectangular loops, inits, iterators and names."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import Access, block_accesses, nested_accesses
from tensorir.analysis.dependences import conflicting_pairs, may_meet
from tensorir.analysis.reductions import reduction_of
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site
from tensorir.arith import Poly, variable
from tensorir.arith.guards import guard_expr, split_min_max
from tensorir.ir import (
    TRUE,
    Block,
    Body,
    Expr,
    For,
    IterKind,
    IterVar,
    Range,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import Substitution
from tensorir.ir.traverse import substmts, variables
from tensorir.schedule import nests
from tensorir.schedule.program import Change, Program
from tensorir.schedule.raising.if_conversion import with_masked_term
from tensorir.schedule.raising.nests import is_index_condition
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.verify.reordered import Postponed

_MOST_TAPS = 256


def completed(program: Program, old: Container[int]) -> tuple[Program, list[Change]]:
    """`old` has the ids of the blocks that are not new."""
    boxes = _Boxes(old)
    program = program.with_func(boxes.function(program.func, program.context))
    names = {x.name_hint for x in substmts(program.func.body) if isinstance(x, Block)}
    func = _Iterators(old, names, boxes.terms).function(program.func, program.context)
    return program.with_func(func), boxes.changes


class _Nest(NamedTuple):
    loops: list[For]
    block: Block


def _new_nest(stmt: Stmt, old: Container[int]) -> _Nest | None:
    """The loops of a perfect nest around one new block."""
    loops = nests.chain_from(stmt) if isinstance(stmt, For) else []
    match loops[-1].body if loops else (stmt,):
        case (Block() as block,) if block.id not in old:
            return _Nest(loops, block)
    return None


class _Structure(SiteRewriter):
    """Rewrites the statements outside the blocks, and no expressions."""

    def __init__(self, old: Container[int]) -> None:
        super().__init__()
        self.old = old

    def stmt(self, stmt: Stmt) -> Body:
        if not any(isinstance(x, Block) and x.id not in self.old for x in substmts((stmt,))):
            return (stmt,)
        return (stmt.with_bodies([self.nested(stmt, slot) for slot in range(len(stmt.bodies))]),)


# Loops and inits


class _Boxes(_Structure):
    def __init__(self, old: Container[int]) -> None:
        super().__init__(old)
        self.changes: list[Change] = []
        self.terms: set[int] = set()  # the ids of the loops that an init starts

    def stmt(self, stmt: Stmt) -> Body:
        nest = _new_nest(stmt, self.old)
        if nest is None:
            return super().stmt(stmt)
        (box,) = _rectangular(nest, self.site)
        return _padded(_new_nest(box, self.old) or nest, self.site)

    def body(self, body: Body) -> Body:
        placed = list(self.site.statements(super().body(body)))
        result: list[Stmt | None] = [stmt for stmt, _ in placed]
        accesses: dict[int, list[Access]] = {}

        def of(position: int) -> list[Access]:
            if position not in accesses:
                accesses[position] = nested_accesses(*placed[position])
            return accesses[position]

        for position, (stmt, site) in enumerate(placed):
            nest = _new_nest(stmt, self.old)
            if nest is None or not _is_reduction(nest, site):
                continue
            write = next(access for access in of(position) if access.is_write)
            users = (
                n for n in range(position)[::-1] if any(a.memory == write.memory for a in of(n))
            )
            if (first := next(users, None)) is None or result[first] is not placed[first][0]:
                continue
            others = [a for n in range(first + 1, position + 1) for a in of(n)]
            others = [a for a in others if not (a.reduction and a.under(nest.block))]
            change, start = Postponed(of(first), others), _new_nest(placed[first][0], self.old)
            init = start and not change.conflict and _as_init(start, nest, site)
            if init and not site.scope.has_jumps:
                (result[position],) = nests.nest(nest.loops, (replace(nest.block, init=(init,)),))
                result[first] = None
                self.terms.update(loop.id for loop in _reducing(nest, site))
                self.changes.append(change)
        return tuple(stmt for stmt in result if stmt is not None)


def _rectangular(nest: _Nest, site: Site) -> Body:
    """Bounds that depend on other loops of the nest become a predicate, so that the loops can be
    reordered. Lowering turns it back into bounds."""
    own = {loop.loop_var for loop in nest.loops}
    if not all(loop.min.is_index and loop.extent.is_index for loop in nest.loops):
        return nests.nest(nest.loops, (nest.block,))
    loops, limits, shifts = [], list[Poly](), Substitution({})
    for loop in nest.loops:
        var = loop.loop_var
        low, extent = site.polys(map(shifts.expr, (loop.min, loop.extent)))
        if low.varies(own) or extent.varies(own):
            first, _ = arith.bounds(low, own, site.facts)
            _, stop = arith.bounds(low + extent, own, site.facts)
            if first is None or stop is None:
                return nests.nest(nest.loops, (nest.block,))
            value, box = variable(var), (stop - first).value
            start, width = _band(low, extent, var, own, site)
            is_narrow = width is not None and (width.terms or box is None or box > 2 * width.const)
            if width is not None and (is_narrow or width == extent):
                # A loop over the offset from the band's start fits it better than a box does.
                value = start + variable(var)
                shifts.values[var] = arith.to_expr(value, var.dtype)
                first, stop = Poly.of(0), width
            bounds = [arith.to_expr(bound, var.dtype) for bound in (first, stop - first)]
            loop = replace(loop, min=bounds[0], extent=bounds[1])
            limits += *split_min_max(value - low), *split_min_max(low + extent - value - 1)
        else:
            loop = replace(loop, min=shifts.expr(loop.min), extent=shifts.expr(loop.extent))
        loops.append(loop)
        site = site.inside(loop)
    block = shifts.parts(nest.block)
    needed = guard_expr(tuple(limit for limit in limits if not site.facts.nonnegative(limit)))
    return nests.nest(loops, (replace(block, predicate=build.all_of([needed, block.predicate])),))


def _band(low: Poly, extent: Poly, var: Var, own: set[Var], site: Site) -> tuple[Poly, Poly | None]:
    """The start and the width of a band around a range, whose width no loop of `own` changes."""
    if not extent.varies(own):
        return low, extent
    value = variable(var)
    for above in split_min_max(value - low):
        for below in split_min_max(low + extent - value - 1):
            if not (above + below).terms and (value - above).varies(own):
                return value - above, above + below + 1
    _, most = arith.bounds(extent, own, site.facts)
    return low, None if most is None or most.terms else most


def _padded(nest: _Nest, site: Site) -> Body:
    """A small window that the border of an image cuts gets neutral terms beyond that border. Then
    every element has the same terms, as in a padded convolution."""
    unchanged, block = nests.nest(nest.loops, (nest.block,)), nest.block
    store = block.body[0]
    if block.predicate == TRUE or len(block.body) > 1 or not isinstance(store, Store):
        return unchanged
    spatial = _indexing(store, nest.loops, site)
    window = [loop for loop in nest.loops if spatial and loop not in spatial.values()]
    sizes = [site.poly(loop.extent).value or 0 for loop in window]
    if not window or min(sizes) < 1 or math.prod(sizes) > _MOST_TAPS:
        return unchanged
    for loop in nest.loops:
        site = site.inside(loop)
    parts, taps = build.conjuncts(block.predicate), {loop.loop_var for loop in window}
    border = [x for x in parts if not taps.isdisjoint(variables(x)) and is_index_condition(x)]
    shape = site.polys(store.buffer.shape)
    is_inside = all(map(site.facts.within, site.polys(store.indices), shape))
    if len(border) < len(parts) or not is_inside or not _holds_mostly(block.predicate, taps, site):
        return unchanged
    if (masked := with_masked_term(store, block.predicate)) is None:
        return unchanged
    return nests.nest(nest.loops, (replace(block, predicate=TRUE, body=(masked,)),))


def _holds_mostly(condition: Expr, taps: set[Var], site: Site) -> bool:
    """Whether each of its clauses can fail only within a window's length of an end of a loop."""
    for clause in arith.read_guard(condition, site.facts):
        if not isinstance(clause, Poly) or not clause.varies({*site.loops} - taps):
            return False
        if not site.facts.nonnegative(clause + _MOST_TAPS):
            return False
    return True


def _is_reduction(nest: _Nest, site: Site) -> bool:
    """Whether it accumulates into distinct elements, each of which gets at least one term."""
    store = nest.block.body[0]
    if len(nest.block.body) > 1 or nest.block.predicate != TRUE or not isinstance(store, Store):
        return False
    if not all(loop.min.is_index and loop.extent.is_index for loop in nest.loops):
        return False
    reducing = _reducing(nest, site)
    is_filled = all(site.facts.nonnegative(site.poly(loop.extent) - 1) for loop in reducing)
    return bool(reducing) and is_filled and reduction_of(store) is not None


def _reducing(nest: _Nest, site: Site) -> list[For]:
    """The loops that do not move the block's one store, if the others give distinct elements."""
    (store,) = nest.block.body
    spatial = _indexing(store, nest.loops, site) if isinstance(store, Store) else None
    return [loop for loop in nest.loops if spatial is not None and loop not in spatial.values()]


def _indexing(store: Store, loops: Sequence[For], site: Site) -> dict[int, For] | None:
    """The loop that moves each axis of a store, if no axis has two and no loop moves two."""
    found, own = dict[int, For](), {loop.loop_var: loop for loop in loops}
    for axis, index in enumerate(site.polys(store.indices)):
        varying = index.split(own.keys())[0]
        if varying.terms and (varying.atom is None or varying.atom.var not in own):
            return None
        for var in varying.variables:
            found[axis] = own[var]
    return found if len(set(found.values())) == len(found) else None


def _as_init(start: _Nest, nest: _Nest, site: Site) -> Store | None:
    """The store of `start` in the loops of a reduction, if it sets exactly that one's results."""
    first, store = start.block.body[0], nest.block.body[0]
    assert isinstance(store, Store)
    if len(start.block.body) > 1 or start.block.predicate != TRUE or start.block.init:
        return None
    if not isinstance(first, Store) or first.buffer is not store.buffer or first.predicate:
        return None
    mine, theirs = _indexing(first, start.loops, site), _indexing(store, nest.loops, site)
    if mine is None or theirs is None or mine.keys() != theirs.keys():
        return None
    if len(mine) != len(start.loops):
        return None
    pairs = [(loop, theirs[axis]) for axis, loop in mine.items()]
    for a, b in pairs:
        is_alike = site.polys((a.min, a.extent)) == site.polys((b.min, b.extent))
        if not is_alike or a.loop_var.dtype is not b.loop_var.dtype:
            return None
    init = Substitution({a.loop_var: b.loop_var for a, b in pairs}).parts(first)
    if site.polys(init.indices) != site.polys(store.indices):
        return None
    return replace(init, indices=store.indices)


# Iterators


class _Iterators(_Structure):
    def __init__(self, old: Container[int], names: set[str], terms: Container[int]) -> None:
        super().__init__(old)
        self.names, self.terms = names, terms

    def stmt(self, stmt: Stmt) -> Body:
        if not isinstance(stmt, Block) or stmt.id in self.old:
            return super().stmt(stmt)
        loops = [x for x in self.site.path if isinstance(x, For)]
        accesses = block_accesses(replace(stmt, init=()), self.site)
        iterators, taken = [], set[str]()
        for loop in loops:
            kind = _kind(loop.loop_var, accesses)
            if stmt.init:  # Exactly the loops of the reduction decide when the init runs.
                kind = "reduce" if loop.id in self.terms else "scan" if kind == "reduce" else kind
            var = Var(nests.unused(f"v{loop.loop_var.name}", taken), loop.loop_var.dtype)
            iterators.append(IterVar(var, self.domain(loop), kind, loop.loop_var))
        init, body = (nests.in_iterators(part, iterators) for part in stmt.bodies)
        stores = (x.buffer.name for x in substmts(body[::-1]) if isinstance(x, Store))
        name = nests.unused(next(stores, "call"), self.names)
        block = replace(stmt, name_hint=name, iter_vars=tuple(iterators), init=init, body=body)
        return (with_signature(block),)

    def domain(self, loop: For) -> Range:
        """A loop's range, or the box around it if that depends on other loops."""
        var, free = loop.loop_var, set(self.site.loops)
        bounds = self.site.polys((loop.min, loop.extent))
        if loop.id in self.terms or not any(bound.varies(free) for bound in bounds):
            return Range(loop.min, loop.extent)
        low, high = arith.bounds(self.site.poly(var), free, self.site.facts)
        if low is None or high is None:
            return nests.any_index(loop)
        return Range(arith.to_expr(low, var.dtype), arith.to_expr(high - low + 1, var.dtype))


def _kind(var: Var, accesses: Sequence[Access]) -> IterKind:
    kind: IterKind = "spatial"
    for a, b in conflicting_pairs(accesses, accesses):
        if (kind == "spatial" or not a.commutes_with(b)) and may_meet(a, b, 0, var):
            if not a.commutes_with(b):
                return "scan"
            kind = "reduce"
    return kind
