"""Unroll the loops over a stencil's window, inside a time loop.

The stencil is then one statement, which can be tiled across time. As a reduction it would need an
array of partial sums, and passes to fill and to read that.
"""

from __future__ import annotations

from tensorir.ir import Allocate, Bind, Body, For, If, IntImm, Load, Stmt, Store
from tensorir.ir.rewrite import fresh_copy, map_bodies, map_stmts
from tensorir.ir.traverse import body_exprs, substmts, variables
from tensorir.schedule import nests
from tensorir.schedule.raising.nests import is_plain

_MOST_TAPS = 27


def unroll_windows(top: Stmt) -> Stmt:
    """`top` is taken for a time loop if no store's index uses its variable."""
    if not isinstance(top, For) or not is_plain(top):
        return top
    stores = (x for x in substmts(top.body) if isinstance(x, Store))
    if any(top.loop_var in variables(*store.indices) for store in stores):
        return top

    def visit(stmt: Stmt, around: tuple[For, ...]) -> Body:
        if isinstance(stmt, For) and len(around) > 1 and _is_window(stmt, around[-1]):
            return map_stmts((stmt,), _unrolled)
        inside = (*around, stmt) if isinstance(stmt, For) else around
        return (map_bodies(stmt, lambda body: tuple(y for x in body for y in visit(x, inside))),)

    return visit(top, ())[0]


def _is_window(loop: For, outer: For) -> bool:
    """Whether a small constant nest only gathers the neighbours along `outer` into scalars."""
    chain, taps = nests.chain_from(loop), 1
    for own in chain:
        if not (isinstance(own.min, IntImm) and isinstance(own.extent, IntImm)):
            return False
        taps *= max(own.extent.value, 1)
    scalars = {x.buffer for x in outer.body if isinstance(x, Allocate)}
    body = chain[-1].body
    for stmt in substmts(body):
        if not (
            isinstance(stmt, Bind | If) or (isinstance(stmt, Store) and stmt.buffer in scalars)
        ):
            return False
    used = (
        variables(index) for x in body_exprs(body) if isinstance(x, Load) for index in x.indices
    )
    is_shifted = any(outer.loop_var in own and chain[-1].loop_var in own for own in used)
    return taps <= _MOST_TAPS and is_shifted


def _unrolled(stmt: Stmt) -> Body:
    if not (isinstance(stmt, For) and isinstance(stmt.extent, IntImm)):
        return (stmt,)
    values = ({stmt.loop_var: stmt.min + step} for step in range(stmt.extent.value))
    return map_stmts(tuple(x for own in values for x in fresh_copy(stmt.body, own)), _taken)


def _taken(stmt: Stmt) -> Body:
    if isinstance(stmt, If) and isinstance(stmt.condition, IntImm):
        return stmt.then_case if stmt.condition.value else stmt.else_case
    return (stmt,)
