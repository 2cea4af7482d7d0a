"""Expand the operations that no target has into those that all have."""

from __future__ import annotations

from collections.abc import Callable

from tensorir.errors import BuildError
from tensorir.ir import (
    FLOAT32,
    INT64,
    Binary,
    Bind,
    Call,
    Expr,
    FloatImm,
    IntImm,
    PrimFunc,
    Select,
    build,
    calls,
)
from tensorir.ir.rewrite import Rewriter, updated
from tensorir.ir.traverse import body_exprs
from tensorir.lowering.common.open_blocks import as_let, under_lets

_Name = Callable[[Expr], Expr]  # binds a value to a let


def expand_operations(func: PrimFunc) -> PrimFunc:
    if not any(map(_needs_expansion, body_exprs(func.body))):
        return func
    return updated(func, body=_Expander().body(func.body))


def _needs_expansion(node: Expr) -> bool:
    if type(node) is Binary:
        return node.op in ("//", "%") and node.dtype.is_float
    return type(node) is Call and node.op in calls.FIXED_POINT


class _Expander(Rewriter):
    def node(self, node: Expr) -> Expr:
        if not _needs_expansion(node):
            return node
        assert isinstance(node, Binary | Call)
        if isinstance(node, Call) and (misuse := calls.fixed_point_misuse(node)):
            raise BuildError(misuse)
        lets: list[Bind] = []

        def named(value: Expr) -> Expr:
            return value if isinstance(value, IntImm | FloatImm) else as_let(value, "operand", lets)

        expand = _floor_division if isinstance(node, Binary) else _fixed_point_product
        return under_lets(lets, build.cast(node.dtype, expand(node.op, named, *node.children)))


def _floor_division(op: str, named: _Name, a: Expr, b: Expr) -> Expr:
    """`a // b` or `a % b` on floats, as in Python and numpy. Both start from the remainder of the
    truncating division, which is exact however large the quotient is."""
    dtype = a.dtype if a.dtype.bits >= 32 else FLOAT32.with_lanes(a.dtype.lanes)
    a, b = named(build.cast(dtype, a)), named(build.cast(dtype, b))
    zero, half, one = (build.const(value, dtype) for value in (0, 0.5, 1))

    def call(name: str, *args: Expr) -> Expr:
        return Call(name, args, dtype)

    def is_zero(value: Expr) -> Expr:
        return Binary("==", value, zero)

    rest = named(call("fmod", a, b))
    is_opposite = Binary("and", Binary("!=", rest, zero), Binary("^", rest < zero, b < zero))
    if op == "%":
        unchanged = Select(is_zero(rest), call("copysign", zero, b), rest)
        return Select(is_opposite, rest + b, unchanged)
    quotient = named((a - rest) / b - Select(is_opposite, one, zero))  # nearly an integer
    below = named(call("floor", quotient))
    nearest = Select(quotient - below > half, below + one, below)
    signed = Select(is_zero(quotient), call("copysign", zero, a / b), nearest)
    return Select(is_zero(b), a / b, signed)


def _fixed_point_product(op: str, named: _Name, *args: Expr) -> Expr:
    """x * y * 2**(left - right - q), rounded to the nearest integer, with ties rounded up."""
    lanes = max(arg.dtype.lanes for arg in args)

    def widened(value: Expr) -> Expr:
        return build.cast(INT64.with_lanes(lanes), value)

    if op == "q_multiply_shift":
        x, y, q, shift = (named(widened(arg)) for arg in args)
        left, right = build.binary("max", shift, 0), build.binary("max", 0 - shift, 0)
    else:
        x, y, left, right, q, shifts_left, _ = (named(widened(arg)) for arg in args)
        left = build.select(build.binary("!=", shifts_left, 0), left, 0)
    total = named(right + q)
    half = widened(build.const(1, INT64)) << (total - 1)
    return ((x << left) * y + half) >> total
