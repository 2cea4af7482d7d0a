"""If-conversion in plain loops: a branch on data that sets one element, or only
scalars, becomes stores of selected values."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from tensorir.analysis.accumulations import sums_onto_cell
from tensorir.analysis.reductions import reduction_of
from tensorir.analysis.simple_nests import loads_in
from tensorir.ir import (
    BOOL,
    Binary,
    Bind,
    Body,
    Buffer,
    Expr,
    For,
    If,
    Load,
    Stmt,
    Store,
    Var,
    build,
    calls,
    structural_equal,
)
from tensorir.ir.rewrite import map_stmts
from tensorir.ir.traverse import used_buffers
from tensorir.schedule import nests
from tensorir.schedule.raising.nests import has_loops, is_index_condition, is_plain
from tensorir.schedule.raising.scalar_forwarding import forward_scalars, is_at_zero


def without_branches(stmt: Stmt, parameters: Container[Buffer]) -> Body:
    """Forward a plain nest's integer variables, and turn its branches on data into selects.

    A branch on indices is better as two nests, unless it is all of a stage in a pipeline: only a
    temporary with one writer can be fused."""
    if not (is_plain(stmt) and has_loops([stmt])):
        return (stmt,)
    (stmt,) = map_stmts((stmt,), forward_scalars)
    chain = nests.chain_from(stmt) if isinstance(stmt, For) else []
    if chain and not all(buffer in parameters for buffer in used_buffers((stmt,))):
        match map_stmts(chain[-1].body, _converted):
            case (Store() as store,) if not any(
                x.buffer is store.buffer for x in loads_in(store.value)
            ):
                return nests.nest(chain, (store,))
    return map_stmts((stmt,), lambda x: (x,) if _is_on_indices(x) else _converted(x))


def _is_on_indices(stmt: Stmt) -> bool:
    return isinstance(stmt, If) and is_index_condition(stmt.condition)


def _converted(stmt: Stmt) -> Body:
    if not isinstance(stmt, If):
        return (stmt,)
    if len(stmt.then_case) > 1 and not stmt.else_case and all(map(_sets_scalar, stmt.then_case)):
        let = Bind(Var("is_taken", BOOL, is_data=True), stmt.condition)
        return let, *(_predicated_store(x, let.var) for x in stmt.then_case if isinstance(x, Store))
    stores = [x for body in stmt.bodies for x in body if len(body) == 1 and _is_simple(x)]
    if len(stores) != sum(map(len, stmt.bodies)) or not stmt.then_case:
        return (stmt,)
    yes, *others = (x for x in stores if isinstance(x, Store))
    if not others:
        value = _as_min_max(stmt.condition, yes)
    elif others[0].buffer is yes.buffer and structural_equal(others[0].indices, yes.indices):
        value = build.select(stmt.condition, yes.value, others[0].value, "if_then_else")
    else:
        value = None
    return (stmt,) if value is None else (replace(yes, value=value),)


def _is_simple(stmt: Stmt) -> bool:
    """An accumulation is left alone, since its multiply and add are fused only at the top."""
    if not isinstance(stmt, Store) or stmt.predicate is not None or stmt.value.dtype.lanes > 1:
        return False
    return all(index.is_index for index in stmt.indices) and not sums_onto_cell(stmt)


def _sets_scalar(stmt: Stmt) -> bool:
    if not (isinstance(stmt, Store) and _is_simple(stmt) and stmt.buffer.scope == "local"):
        return False
    return is_at_zero(stmt) and all(build.equals(size, 1) for size in stmt.buffer.shape)


def _predicated_store(store: Store, is_taken: Expr) -> Store:
    old = Load(store.buffer, store.indices)
    return replace(store, value=build.select(is_taken, store.value, old, "if_then_else"))


def _as_min_max(condition: Expr, store: Store) -> Expr | None:
    """The new value of the element in `if x < A[i]: A[i] = x`, and its like."""
    if not isinstance(condition, Binary) or condition.op not in ("<", "<=", ">", ">="):
        return None
    if calls.has_effects(condition):
        return None
    cell = Load(store.buffer, store.indices)
    for (old, new), smaller in (condition.children, ">"), (condition.children[::-1], "<"):
        if structural_equal(old, cell) and structural_equal(new, store.value):
            if cell.dtype.is_integer:  # Floats would differ at NaN, and at the sign of zero.
                return Binary("min" if condition.op[0] == smaller else "max", old, new)
            return build.select(condition, new, old, "if_then_else")
    return None


def with_masked_term(store: Store, condition: Expr) -> Store | None:
    """A step of a reduction that leaves its element as it is, to the bit, unless `condition`."""
    reduction, value = reduction_of(store), store.value
    if reduction is None or not isinstance(value, Binary) or calls.has_effects(value):
        return None
    cell, term = value.children
    if cell not in reduction.running or value.op not in ("+", "min", "max"):
        return None
    dtype = value.dtype

    def masked(part: Expr, neutral: float) -> Expr:
        return build.select(condition, part, build.const(neutral, dtype), "if_then_else")

    if not dtype.is_float:
        term = build.select(condition, term, reduction.identity, "if_then_else")
    elif dtype.bits < 32:
        return None
    elif value.op != "+":
        term = masked(term, math.inf if value.op == "min" else -math.inf)
    elif isinstance(term, Binary) and term.op == "*":  # It stays a product, which may be fused.
        term = term.with_children((masked(term.a, -0.0), masked(term.b, 0.0)))
    else:
        term = masked(term, -0.0)
    return replace(store, value=value.with_children((cell, term)))
