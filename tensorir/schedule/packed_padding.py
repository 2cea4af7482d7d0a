"""Running the instances that a predicate excludes, on zeros, in a block whose output is packed.

Such an instance either updates an element of the cache that is not copied back, or is an extra step
that adds zero to a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorir.analysis.reductions import reduction_of
from tensorir.ir import (
    Binary,
    Bind,
    Block,
    Body,
    Buffer,
    Cast,
    Expr,
    FloatImm,
    For,
    IntImm,
    Load,
    Select,
    Store,
    build,
)
from tensorir.ir.rewrite import rebuilt
from tensorir.ir.traverse import fold_expr, subexprs, variables
from tensorir.schedule.packed_loops import PackedLoops
from tensorir.schedule.program import name_of

_MOST_FACTORS = 16


def conditions_on(loops: PackedLoops, padded: Sequence[For]) -> list[Expr]:
    """The parts of the block's predicate that use the padded loops."""
    for loop in (x for x in padded if x not in loops.view.loops):
        cause = f"{name_of(loop)} is not one of the loops of {name_of(loops.block)}"
        loops.program.refuse(cause, loop)
    counters = {loop.loop_var for loop in padded}
    return [x for x in loops.predicate if not counters.isdisjoint(variables(x))]


def without_condition(loops: PackedLoops, block: Block, condition: Expr, cache: Buffer) -> Block:
    """Remove one part of a block's predicate."""
    if condition in loops.conditions:
        block = _with_extra_elements(block, condition, cache)
    else:
        block = _with_extra_steps(loops, block, condition)
    kept = (x for x in build.conjuncts(block.predicate) if x is not condition)
    return replace(block, predicate=build.all_of(kept))


def or_zero(condition: Expr, value: Expr, is_negative: bool = False) -> Expr:
    """A value, or zero where a condition fails. Casts stay outside, for an intrinsic to match."""
    casts = []
    while isinstance(value, Cast) and (value.value.dtype.is_float or not is_negative):
        casts.append(value)
        value = value.value
    zero = build.const(-0.0 if is_negative else 0, value.dtype)
    value = Select(condition, value, zero, "if_then_else")
    for cast in reversed(casts):
        value = cast.with_children([value])
    return value


def _with_extra_elements(block: Block, condition: Expr, cache: Buffer) -> Block:
    """Guard the loads that the condition kept in bounds. A whole factor of a sum is guarded, so
    that `pack_read` can hoist it."""
    involved = set(variables(condition))

    def guarded(node: Expr) -> Expr:
        loads = [x for x in subexprs(node) if isinstance(x, Load) and x.buffer is not cache]
        return node if involved.isdisjoint(variables(*loads)) else or_zero(condition, node)

    def guarded_load(node: Expr) -> Expr | None:
        return guarded(node) if isinstance(node, Load) else None

    def with_guarded_loads(body: Body) -> Body:
        return tuple(
            replace(stmt, value=fold_expr(stmt.value, rebuilt, guarded_load))
            for stmt in body
            if isinstance(stmt, Store | Bind)  # A packed block has no other statements.
        )

    body = _map_factors(block, guarded) if _factors(block) else with_guarded_loads(block.body)
    return replace(block, init=with_guarded_loads(block.init), body=body)


def _with_extra_steps(loops: PackedLoops, block: Block, condition: Expr) -> Block:
    """Zero every factor but the constants, since any other might be infinite or NaN."""
    factors = _factors(block)
    floats = [x for x in factors if isinstance(x, FloatImm)]
    is_finite = all(abs(x.value) <= x.dtype.float_format.greatest for x in floats)
    if all(map(_is_constant, factors)) or len(floats) > 1 or not is_finite:
        cause = f"extra steps of {name_of(block)} could change the result"
        loops.program.refuse(cause, loops.block, hint="Only a sum can be padded along its terms.")
    reducing = [x for x in loops.view.loops if loops.view.kinds.get(x.loop_var) == "reduce"]
    if block.init and not loops.holds_at_start(condition, reducing):
        cause = f"an extra step of {name_of(block)} might run its init"
        loops.program.refuse(cause, loops.block, hint="Apply decompose_reduction first.")

    # Adding 0.0 would change a sum of -0.0. Adding -0.0 changes nothing.
    needs_sign = _may_be_negative_zero(block, factors[0]) and not any(map(_is_negative, floats))

    def zeroed(factor: Expr) -> Expr:
        nonlocal needs_sign
        if _is_constant(factor):
            return factor
        is_negative, needs_sign = needs_sign, False
        return or_zero(condition, factor, is_negative)

    return replace(block, body=_map_factors(block, zeroed))


def _is_constant(node: Expr) -> bool:
    return isinstance(node, IntImm | FloatImm)


def _is_negative(constant: FloatImm) -> bool:
    return math.copysign(1, constant.value) < 0


def _may_be_negative_zero(block: Block, term: Expr) -> bool:
    """A sum of floats is -0.0 only if it started as that."""
    found = reduction_of(block.body[0], block)
    init = found.inits[0] if found else None
    is_positive = init and isinstance(init.value, FloatImm) and not _is_negative(init.value)
    return term.dtype.is_float and not is_positive


def _factors(block: Block) -> list[Expr]:
    """Those of the term that a block adds to its output. Empty if it is not such a sum."""
    update = reduction_of(block.body[0]) if len(block.body) == 1 else None
    pending = [*update.terms] if update and update.op == "+" else []
    found: list[Expr] = []
    while pending and len(found) + len(pending) <= _MOST_FACTORS:
        node = pending.pop()
        if isinstance(node, Binary) and node.op == "*":
            pending += node.children
        else:
            found.append(node)
    return [] if pending else found


def _map_factors(block: Block, change: Callable[[Expr], Expr]) -> Body:
    """The product keeps its form, so it is fused with the addition exactly if it was before."""
    (store,) = block.body
    update = reduction_of(store)
    assert isinstance(store, Store) and update is not None

    def mapped(node: Expr) -> Expr:
        is_product = isinstance(node, Binary) and node.op == "*"
        return rebuilt(node, [*map(mapped, node.children)]) if is_product else change(node)

    operands = [x if x in update.running else mapped(x) for x in store.value.children]
    return (replace(store, value=rebuilt(store.value, operands)),)
