"""C expressions as text, with their precedence and the range of their values."""

from __future__ import annotations

from typing import NamedTuple

from tensorir.ir import DType

# Precedence levels. The bitwise operators share one low level, so that mixing them always adds
# parentheses: few readers know their precedence in C.
CHOICE, LOGIC, BITS, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(8)
_LEVELS = {
    **dict.fromkeys(("&&", "||"), LOGIC),
    **dict.fromkeys(("&", "|", "^", "<<", ">>"), BITS),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), COMPARISON),
    **dict.fromkeys(("+", "-"), SUM),
    **dict.fromkeys(("*", "/", "%"), PRODUCT),
}


class Code(NamedTuple):
    """A C expression. An integer is in [low, high]. Its C type is int unless it `is_long` or is a
    uint32, so an int64 that is known to be small uses 32-bit arithmetic."""

    text: str
    dtype: DType
    level: int = ATOM
    low: int = 0
    high: int = 0
    is_long: bool = False
    op: str = ""  # the outermost operator, if it is binary

    def at(self, level: int) -> str:
        """The text, parenthesized if an operator of precedence `level` requires it."""
        return self.text if self.level >= level else f"({self.text})"


def unknown(text: str, dtype: DType, level: int = ATOM) -> Code:
    """An expression that may have any value of its type."""
    if dtype.is_integer or dtype.kind == "bool":
        return Code(text, dtype, level, *dtype.limits, is_long=dtype.bits == 64)
    return Code(text, dtype, level)


def infix(op: str, a: Code, b: Code, dtype: DType) -> Code:
    level = _LEVELS[op]
    if level == LOGIC:
        left, right = a.at(LOGIC if a.op == op else COMPARISON), b.at(COMPARISON)
    elif level == BITS:
        left, right = a.at(UNARY), b.at(UNARY)
    else:
        left, right = a.at(max(level, SUM)), b.at(level + 1)
    return unknown(f"{left} {op} {right}", dtype, level)._replace(op=op)


def call(name: str, dtype: DType, *args: Code) -> Code:
    return unknown(f"{name}({', '.join(arg.text for arg in args)})", dtype)
