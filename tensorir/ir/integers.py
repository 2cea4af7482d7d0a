"""Exact evaluation of integer expressions at compile time and in argument checks.

The interpreter has its own evaluator on purpose: it is the reference that this is tested against.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorir.ir.expr import Binary, Expr, IntImm, Not, Select, Var
from tensorir.ir.traverse import fold_expr

Operators = Mapping[str, Callable[[Any, Any], Any]]

OPERATORS: Operators = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max,
    "//": lambda a, b: a // b if b else 0, "%": lambda a, b: a % b if b else 0,
    "/": lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1) if b else 0,
    "truncmod": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1) if b else 0,
    "<<": lambda a, b: a << b if 0 <= b < 64 else 0, ">>": lambda a, b: a >> b % 2**64,
    "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "and": operator.and_, "or": operator.or_, "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def evaluate(expr: Expr, values: Mapping[Var, Any], operators: Operators = OPERATORS) -> int:
    """The value of an expression without loads or calls. Only casts wrap around.

    With numpy's functions as `operators`, the values and the result may be arrays.
    """
    if isinstance(expr, IntImm):
        return expr.value

    def combine(node: Expr, operands: Sequence[int]) -> Any:
        match node:
            case Var():
                return values[node]
            case IntImm():
                return node.value
            case Binary():
                return +operators[node.op](*operands)  # The plus makes a bool an int.
            case Select():
                return operands[1] if operands[0] else operands[2]
            case Not():
                return 1 - operands[0]
        if node.dtype.kind == "bool":
            return int(operands[0] != 0)
        return operands[0] if node.is_index else node.dtype.wrap(operands[0])

    result: int = fold_expr(expr, combine)
    return result
