"""Division, remainder, min and max on polynomials, simplified with known facts.

`floordiv` and `floormod` decompose a dividend in the same way, so that the mixed-radix digits of
one number keep a common base and `recombine` can merge them again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from tensorir.arith.facts import Facts
from tensorir.arith.poly import Atom, AtomKind, Poly, compound, variable
from tensorir.ir import Var

_ONE = Poly.of(1)


class Digit(NamedTuple):
    """`base % high // low`, where `low` divides `high`. The top digit has no `high`."""

    base: Poly
    low: Poly
    high: Poly | None


def as_digit(atom: Atom, facts: Facts) -> Digit | None:
    if atom.kind not in ("//", "%") or not facts.nonnegative(atom.args[1] - 1):
        return None
    dividend, divisor = atom.args
    if atom.kind == "%":
        return Digit(dividend, _ONE, divisor)
    inner = dividend.atom
    if inner is not None and inner.kind == "%" and _multiple_of(inner.args[1], divisor, facts):
        return Digit(inner.args[0], divisor, inner.args[1])
    return Digit(dividend, divisor, None)


def _multiple_of(a: Poly, b: Poly, facts: Facts) -> bool:
    return a.exact_quotient(b) is not None and facts.nonnegative(a - 1)


def floordiv(a: Poly, b: Poly, facts: Facts) -> Poly:
    return _divmod(a, b, facts)[0]


def floormod(a: Poly, b: Poly, facts: Facts) -> Poly:
    return _divmod(a, b, facts)[1]


def ceildiv(a: Poly, b: Poly, facts: Facts) -> Poly:
    return floordiv(a + b - 1, b, facts)


@lru_cache(512)
def _divmod(a: Poly, b: Poly, facts: Facts) -> tuple[Poly, Poly]:
    if b == 0 or a == 0:
        return Poly.of(0), Poly.of(0)
    size = b.value
    if size is not None and size < 0:
        quotient, remainder = _divmod(-a, -b, facts)
        return quotient, -remainder
    if size is None and not facts.nonnegative(b - 1):
        return compound("//", a, b), compound("%", a, b)

    whole, rest = a.divide(b)
    if size is not None:
        low, high = facts.interval(rest)
        if isinstance(low, int) and isinstance(high, int) and low // size == high // size:
            return whole + low // size, rest - low // size * size
    if size is None or facts.interval(rest)[1] > 2**24:  # The interval is too wide to help.
        for carry in (0, -1):
            if facts.within(rest - b * carry, b):
                return whole + carry, rest - b * carry
        if len(b.terms) + bool(b.const) > 1:
            whole, rest = Poly.of(0), a

    if parts := _aligned(rest, b, facts):
        unit, upper, lower, count = parts
        quotient, remainder = _divmod(upper, count, facts)
        return whole + quotient, remainder * unit + lower

    inner = rest.atom
    digit = None if inner is None else as_digit(inner, facts)
    if digit is not None:
        cut = digit.low * b
        if digit.high is None or _multiple_of(digit.high, cut, facts):
            upper = _from_digit(Digit(digit.base, cut, digit.high))
            return whole + upper, _from_digit(Digit(digit.base, digit.low, cut))
    return whole + compound("//", rest, b), compound("%", rest, b)


def _aligned(a: Poly, b: Poly, facts: Facts) -> tuple[Poly, Poly, Poly, Poly] | None:
    """`(unit, upper, lower, count)`, where `a` is `unit * upper + lower` with `lower` below
    `unit`, and `b` is `unit * count`."""
    if b.value is not None:
        shared = {math.gcd(c, b.value) for c in a.terms.values()}
        units = [Poly.of(unit) for unit in sorted(shared - {1, b.value}, reverse=True)]
    else:
        content = math.gcd(*(c for _, c in b.items()))
        units = [*map(Poly.of, b.atoms), *[Poly.of(content)] * (content > 1)]
    for unit in units:
        count = b.exact_quotient(unit)
        if count is None or count == 1:
            continue
        upper, lower = a.divide(unit)
        if upper.terms and facts.within(lower, unit):
            return unit, upper, lower, count
    return None


def _from_digit(digit: Digit) -> Poly:
    value = digit.base if digit.high is None else compound("%", digit.base, digit.high)
    return value if digit.low == 1 else compound("//", value, digit.low)


def recombine(poly: Poly, facts: Facts) -> Poly:
    """Merge neighbouring digits of one number: `x // 4 * 4 + x % 4` is `x`."""
    if len(poly.terms) < 2:
        return poly
    atoms = [atom for atom in poly.atoms if atom.kind in ("//", "%")]
    if len(atoms) < 2:
        return poly
    digits = [(atom, digit) for atom in atoms if (digit := as_digit(atom, facts)) is not None]
    for low_atom, low in digits:
        for high_atom, high in digits:
            if low.high is None or high.low != low.high or high.base != low.base:
                continue
            weight, rest = poly.factor(low_atom)
            high_weight, rest = rest.factor(high_atom)
            if high_weight * low.low == weight * low.high:
                merged = _from_digit(Digit(low.base, low.low, high.high))
                return recombine(rest + weight * merged, facts)
    return poly


def minimum(a: Poly, b: Poly, facts: Facts) -> Poly:
    return _extreme("min", a, b, b - a, facts)


def maximum(a: Poly, b: Poly, facts: Facts) -> Poly:
    return _extreme("max", a, b, a - b, facts)


def _extreme(kind: AtomKind, a: Poly, b: Poly, lead: Poly, facts: Facts) -> Poly:
    if facts.nonnegative(lead):
        return a
    return b if facts.nonnegative(-lead) else compound(kind, *sorted((a, b), key=Poly.order))


OPERATIONS: Mapping[str, Callable[[Poly, Poly, Facts], Poly]] = {
    "//": floordiv,
    "%": floormod,
    "min": minimum,
    "max": maximum,
}


def substitute(poly: Poly, values: Mapping[Var, Poly], facts: Facts) -> Poly:
    """`poly` with variables replaced, simplified by `facts` about the result's variables."""

    def rebuild(atom: Atom) -> Poly:
        if (var := atom.var) is not None:
            return values[var] if var in values else variable(var)
        if not atom.args:
            return Poly.of(atom)
        a, b = (substitute(arg, values, facts) for arg in atom.args)
        return OPERATIONS[atom.kind](a, b, facts)

    return recombine(poly.map_atoms(rebuild), facts)
