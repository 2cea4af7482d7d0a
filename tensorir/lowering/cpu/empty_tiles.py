"""Skip the tiles of a dense axis that have no column, and would still pass over a sparse row.

A loop's body is put under the conditions without which it does nothing. `simplify` makes them the
loop's bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.arith.guards import guard_expr
from tensorir.ir import Allocate, Bind, Body, For, If, PrimFunc, Stmt, build, calls
from tensorir.ir.rewrite import is_index_comparison, map_stmts, updated
from tensorir.ir.traverse import defined_variables, own_exprs, ragged_loops

_Clauses = list[Poly] | None  # None for code that never does anything


def skip_empty_tiles(func: PrimFunc) -> PrimFunc:
    def visit(loop: Stmt) -> Body:
        if not isinstance(loop, For) or not _has_vector_rows(loop.body):
            return (loop,)
        own, clauses = set(defined_variables(loop.body)), _of_body(loop.body) or ()
        guard = tuple(x for x in clauses if own.isdisjoint(x.variables) and not x.is_data)
        is_cut = loop.kind == "serial" and any(x.varies({loop.loop_var}) for x in guard)
        return (replace(loop, body=(If(guard_expr(guard), loop.body),)) if is_cut else loop,)

    return updated(func, body=map_stmts(func.body, visit)) if _has_vector_rows(func.body) else func


def _has_vector_rows(body: Body) -> bool:
    rows = ragged_loops(body)
    return any(isinstance(x, For) and x.kind == "vectorized" for row in rows for x in row.body)


def _of_body(body: Body) -> _Clauses:
    """Clauses that hold if any of its stores, calls, asserts or jumps runs."""
    return _common([*map(_of_stmt, body)])


def _common(parts: Sequence[_Clauses]) -> _Clauses:
    found = [part for part in parts if part is not None]
    if not found:
        return None
    every = dict.fromkeys(clause for part in found for clause in part)
    return [x for x in every if all(any(Facts().nonnegative(x - y) for y in own) for own in found)]


def _of_stmt(stmt: Stmt) -> _Clauses:
    if calls.has_effects(*own_exprs(stmt)) or not isinstance(stmt, Allocate | Bind | For | If):
        return []
    if isinstance(stmt, If):
        parts = filter(is_index_comparison, build.conjuncts(stmt.condition))
        guard = [
            x for part in parts for x in arith.read_guard(part, Facts()) if isinstance(x, Poly)
        ]
        return _common([[*guard, *(_of_body(stmt.then_case) or ())], _of_body(stmt.else_case)])
    if not isinstance(stmt, For) or (clauses := _of_body(stmt.body)) is None:
        return None
    low, extent = (arith.index_poly(bound, Facts()) for bound in (stmt.min, stmt.extent))
    inside = Facts().with_range(stmt.loop_var, low, low + extent - 1)
    highest = (arith.bounds(clause, {stmt.loop_var}, inside)[1] for clause in clauses)
    return [x for x in highest if x is not None]
