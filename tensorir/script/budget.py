"""The one limit on the time and memory that evaluating a script may take.

Work is counted in units, so whether a script parses does not depend on the machine. A unit is about
one character of repeated source, one item of a list or one node of an expression. Each operation
whose cost is not constant pays before it runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tensorir.errors import LimitError
from tensorir.ir import Expr
from tensorir.ir.expr import within_limit
from tensorir.script.limits import MAX_ITEM_NESTING, MAX_WORK, WORK_PER_CHARACTER

CHARACTERS_PER_UNIT = 4  # of a string

# Prices, in rough proportion to the time that each takes.
TERM = 4  # an item of a list that is converted, added or compared
STATEMENT = 8
MACRO_CALL = 16
READING = 16  # a character of an expression in a string
ANALYSIS = 16  # a node that is simplified, or searched for regions
ERROR = 2000  # wording an error that does not end the pass


class _Account:
    def __init__(self, units: int) -> None:
        self.granted = self.left = units


_account: ContextVar[_Account | None] = ContextVar("account", default=None)


@contextmanager
def limited(characters: int) -> Iterator[None]:
    """Give a budget to the evaluation of a script of that length. Elsewhere there is no limit."""
    token = _account.set(_Account(MAX_WORK + WORK_PER_CHARACTER * characters))
    try:
        yield
    finally:
        _account.reset(token)


def spend(units: int) -> None:
    if (account := _account.get()) is not None:
        account.left -= max(units, 0)
        if account.left < 0:
            raise LimitError(
                f"evaluating the script takes more work than the limit of {account.granted} units",
                hint="Use a loop instead of unrolling, and pass a large table as a buffer.",
            )


def spend_on_exprs(*exprs: Expr) -> None:
    """Pay for a walk over expressions, or for adding them to the program."""
    spend(sum([within_limit(expr).tree_size for expr in exprs]))


def spend_on_values(level: Sequence[object], per_item: int = 1) -> int:
    """Pay for a walk over parse-time values, in which a shared list counts each time it appears.

    Returns the units. An expression counts as one item. The walk may then be recursive.
    """
    total = 0
    for _ in range(MAX_ITEM_NESTING + 2):
        units, inner = 0, []
        for value in level:
            if type(value) is tuple:
                inner.append(value)
            elif type(value) is dict:
                inner += (*value,), (*value.values(),)
                spend(len(value))
            elif type(value) is int:
                units += integer_cost(value.bit_length())
            elif type(value) is str:
                units += len(value) // CHARACTERS_PER_UNIT
            elif type(value) is range or type(value) is slice:
                inner.append((value.start, value.stop, value.step))
        if units := units + per_item * sum(map(len, inner)):
            spend(units)
            total += units
        if not inner:
            return total
        level = [item for items in inner for item in items]
    raise LimitError(f"lists are nested deeper than the limit of {MAX_ITEM_NESTING}")


def integer_cost(bits: int) -> int:
    """Multiplication, division and printing take time that is quadratic in the length."""
    return (min(bits, 1 << 40) // 256) ** 2 if bits > 0 else 0
