"""Version loops into full and partial tiles, so that full tiles run without bounds conditions.

A tile is a nest of unrolled and vectorized loops. A condition on their variables is tested once
per tile, hoisted as far as the other loops allow. `simplify` then removes it from the full tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Set

from tensorir import arith
from tensorir.analysis.sites import Site
from tensorir.arith import Facts, Poly
from tensorir.arith.guards import guard_expr
from tensorir.ir import (
    Body,
    For,
    If,
    PrimFunc,
    Select,
    Stmt,
    Var,
    build,
)
from tensorir.ir.rewrite import fresh_copy, is_index_comparison, updated
from tensorir.ir.traverse import own_exprs, subexprs, substmts

_TILE_KINDS = ("unroll", "vectorized")
# The copy for partial tiles is split again this many times. Each time about doubles the code.
_PARTIAL_DEPTH = 1


def split_tails(func: PrimFunc) -> PrimFunc:
    return updated(func, body=_split(func.body, Site.of(func), _PARTIAL_DEPTH, frozenset()))


def _split(body: Body, start: Site, budget: int, settled: Set[Poly]) -> Body:
    """`settled` has the tests that an enclosing split has already made."""
    if budget < 0 or not any(isinstance(s, For) and s.kind in _TILE_KINDS for s in substmts(body)):
        return body
    sites = [site for _, site in start.statements(body)]
    tests = [
        [test for test in _full_tile_tests(stmt, site.facts, set(), set()) if test not in settled]
        for stmt, site in zip(body, sites, strict=True)
    ]
    result: list[Stmt] = []
    position = 0
    while position < len(body):
        stmt, site, end = body[position], sites[position], position + 1
        if not tests[position]:
            bodies = enumerate(stmt.bodies)
            inner = [_split(part, site.inside(stmt, i), budget, settled) for i, part in bodies]
            result.append(stmt.with_bodies(inner) if inner else stmt)
        else:
            # Adjacent statements with a common test share a branch, to keep values in registers.
            while end < len(body) and set(tests[end]) & set(tests[position]):
                end += 1
            guard = tuple(dict.fromkeys(test for found in tests[position:end] for test in found))
            done = {*settled, *guard}
            full = _split(body[position:end], site.assuming(guard), budget, done)
            partial = _split(fresh_copy(body[position:end]), site, budget - 1, done)
            result.append(If(guard_expr(guard), full, partial))
        position = end
    return tuple(result)


def _full_tile_tests(stmt: Stmt, facts: Facts, tile: set[Var], other: set[Var]) -> Iterator[Poly]:
    """For each condition on tile loops and no other inner loop, a test that covers the tile."""
    nodes = subexprs(*own_exprs(stmt)) if tile else ()
    conditions = [node.condition for node in nodes if isinstance(node, Select)]
    conditions += [stmt.condition] if isinstance(stmt, If) else []
    for part in (part for condition in conditions for part in build.conjuncts(condition)):
        if not is_index_comparison(part) or len(guard := arith.read_guard(part, facts)) != 1:
            continue
        clause = guard[0]
        if isinstance(clause, Poly) and clause.varies(tile) and not clause.varies(other):
            test, _ = arith.bounds(clause, tile, facts)
            if test is not None and not test.varies(other) and arith.decide((test,), facts) is None:
                yield test
    if isinstance(stmt, For):
        low, extent = (arith.index_poly(bound, facts) for bound in (stmt.min, stmt.extent))
        facts = facts.with_range(stmt.loop_var, low, low + extent - 1)
        is_tile = stmt.kind in _TILE_KINDS
        own = {stmt.loop_var}
        tile, other = (tile | own, other) if is_tile else (tile, other | own)
    for body in stmt.bodies:
        for inner in body:
            yield from _full_tile_tests(inner, facts, tile, other)
