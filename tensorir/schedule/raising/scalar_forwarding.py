"""Integer variables that are only assigned between loops become lets, one for each assignment.

An index that is clamped by `if x < 0: x = 0` can then be substituted, and analysed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorir.analysis.simple_nests import names_used
from tensorir.ir import (
    Allocate,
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
)
from tensorir.ir.rewrite import Rewriter, as_data
from tensorir.ir.traverse import body_exprs, substmts

Values = Mapping[Buffer, Expr]

_LARGEST_VALUE = 200  # nodes


def forward_scalars(loop: Stmt) -> Body:
    """Replace the variables that a loop's body allocates. Any other statement stays as it is."""
    if not isinstance(loop, For):
        return (loop,)
    allocated = (stmt.buffer for stmt in loop.body if isinstance(stmt, Allocate))
    scalars = set(filter(_is_integer_scalar, allocated))
    while scalars:
        if not isinstance(result := _forwarded(loop.body, scalars), set):
            return (replace(loop, body=result),)
        scalars -= result
    return (loop,)


def _is_integer_scalar(buffer: Buffer) -> bool:
    is_single = all(build.equals(size, 1) for size in buffer.shape) and buffer.dtype.lanes == 1
    return is_single and buffer.scope == "local" and buffer.dtype.is_integer


def _forwarded(body: Body, scalars: set[Buffer]) -> Body | set[Buffer]:
    """The new body, or else some of the scalars that stand in the way."""
    values, result = dict[Buffer, Expr](), list[Stmt]()
    for stmt in body:
        if isinstance(stmt, Allocate) and stmt.buffer in scalars:
            continue
        stored = {x.buffer for x in substmts((stmt,)) if isinstance(x, Store)} & scalars
        nodes = [x for x in body_exprs((stmt,)) if isinstance(x, Load) and x.buffer in scalars]
        if unforwardable := {
            x.buffer for x in nodes if x.buffer not in values or not is_at_zero(x)
        }:
            return unforwardable
        if stored:
            if (after := _assigned((stmt,), values, scalars)) is None:
                return stored
            for buffer in (x for x in after if x in stored):
                result.append(
                    let := Bind(Var(buffer.name, buffer.dtype, is_data=True), after[buffer])
                )
                values[buffer] = let.var
        else:
            result += _Loads(values).stmt(stmt)
    used = set().union(*map(names_used, result))
    addressed = (x for x in body_exprs(body) if getattr(x, "op", "") == "address_of")
    unforwardable = {
        y.buffer for x in addressed for y in x.children if isinstance(y, Load)
    } & scalars
    return unforwardable | {x for x in scalars if x.data in used} or tuple(result)


def is_at_zero(access: Load | Store) -> bool:
    return access.predicate is None and all(build.equals(index, 0) for index in access.indices)


def _assigned(body: Body, values: Values, scalars: set[Buffer]) -> Values | None:
    """The values after some statements, if those do nothing but assign the scalars."""

    def read(root: Expr) -> Expr:
        return _Loads(values).expr(root)

    for stmt in body:
        if isinstance(stmt, Store) and stmt.buffer in scalars and is_at_zero(stmt):
            values = {**values, stmt.buffer: read(stmt.value)}
        elif isinstance(stmt, If):
            yes, no = (_assigned(arm, values, scalars) for arm in stmt.bodies)
            if yes is None or no is None or yes.keys() != no.keys():
                return None
            condition = read(stmt.condition)
            if calls.has_effects(condition):
                return None
            values = {
                x: a if a is no[x] else build.select(condition, a, no[x], "if_then_else")
                for x, a in yes.items()
            }
        else:
            return None
        if any(x.tree_size > _LARGEST_VALUE or calls.has_effects(x) for x in values.values()):
            return None
    return values


class _Loads(Rewriter):
    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values

    def node(self, node: Expr) -> Expr:
        is_known = isinstance(node, Load) and node.buffer in self.values
        return as_data(self.values[node.buffer]) if is_known and isinstance(node, Load) else node
