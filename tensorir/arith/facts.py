"""Facts known at a program point, and proofs from them. A failed proof means "unknown"."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from tensorir.arith.poly import Atom, Interval, Poly, compound
from tensorir.ir import Expr, Var

_PROOF_STEPS = 80  # Real proofs take under 20.
_KEPT = 512  # the recent results of each way to extend a `Facts`
_EMPTY: Mapping[Var, Any] = MappingProxyType({})


class Facts:
    """`ranges` holds inclusive bounds, outermost variable first; `constraints` are `>= 0`;
    `values` are variables that stand for something else, such as a block's iterators.

    It is immutable, and remembers its answers. Extending one in the same way again gives the same
    object, so a second walk through the same loops finds the answers of the first.
    """

    __slots__ = ("_intervals", "_proved", "constraints", "magnitudes", "polys", "ranges", "values")

    def __init__(
        self,
        ranges: Mapping[Var, tuple[Poly, Poly]] = _EMPTY,
        constraints: tuple[Poly, ...] = (),
        values: Mapping[Var, Poly] = _EMPTY,
    ) -> None:
        self.ranges, self.constraints, self.values = ranges, constraints, values
        self.polys: dict[Expr, Poly] = {}  # index_poly's memo
        self.magnitudes: dict[Atom, float] = {}  # fits_64_bits's memo
        self._intervals: dict[Atom, Interval] = {}
        self._proved: dict[Poly, bool] = {}

    def with_range(self, var: Var, low: Poly, high: Poly) -> Facts:
        return _with_range(self, var, low, high)

    def with_values(self, values: Mapping[Var, Poly]) -> Facts:
        return _with_values(self, tuple(values.items())) if values else self

    def assuming(self, constraints: Iterable[Poly]) -> Facts:
        given = tuple(constraints)
        return _assuming(self, given) if given else self

    def _consequences(self, constraint: Poly) -> Iterator[Poly]:
        if not constraint.terms:
            return
        scale = math.gcd(*constraint.terms.values())
        terms = {monomial: c // scale for monomial, c in constraint.terms.items()}
        yield Poly(terms, constraint.const // scale)
        if constraint.const == 0 and len(terms) > 1 and max(terms.values()) < 0:
            # A number is zero only if each of its digits is.
            lows = [[(self._atom(atom)[0], atom) for atom in monomial] for monomial in terms]
            if all(low >= 0 for term in lows for low, _ in term):
                zeros = [[atom for low, atom in term if low == 0] for term in lows]
                yield from (-Poly.of(term[0]) for term in zeros if len(term) == 1)
        # A positive product of sizes has positive factors, and a positive quotient a big dividend.
        positive = [monomial for monomial, c in terms.items() if c > 0]
        if len(positive) == 1 and constraint.const < 0:
            others = Poly({m: c for m, c in terms.items() if c < 0})
            factors = positive[0]
            are_positive = len(factors) == 1 or all(self._atom(a)[0] >= 0 for a in factors)
            if self.interval(others)[1] <= 0 and are_positive:
                for atom in factors:
                    yield Poly.of(atom) - 1
                    if atom.kind == "//" and (atom.args[1].value or 0) > 0:
                        yield from self._consequences(atom.args[0] - atom.args[1])

    def interval(self, poly: Poly) -> Interval:
        """Constant bounds."""
        low: float = poly.const
        high: float = poly.const
        for monomial, coefficient in poly.terms.items():
            if len(monomial) == 1:
                least, most = self._atom(monomial[0])
                if type(least) is type(most) is type(low) is type(high) is int:
                    if coefficient < 0:
                        least, most = most, least
                    low, high = low + coefficient * least, high + coefficient * most
                    continue
            term: Interval = (coefficient, coefficient)
            for atom in monomial:
                term = _product(term, self._atom(atom))
            low, high = _plus(low, term[0]), _plus(high, term[1])
        if len(poly.terms) > 1:
            for constraint in self.constraints:
                if len(constraint.terms) > 1 and (k := multiple_within(poly, constraint)):
                    rest = self.interval(poly - constraint * k)
                    low, high = (max(low, rest[0]), high) if k > 0 else (low, min(high, rest[1]))
        return low, high

    def _atom(self, atom: Atom) -> Interval:
        if known := self._intervals.get(atom):
            return known
        low, high = self._by_definition(atom)
        for constraint in self.constraints:
            if len(constraint.terms) == 1 and (sign := constraint.terms.get((atom,))):
                limit = -sign * constraint.const
                low, high = (max(low, limit), high) if sign > 0 else (low, min(high, limit))
        self._intervals[atom] = low, high
        return low, high

    def _by_definition(self, atom: Atom) -> Interval:
        if (var := atom.var) is not None:
            if var in self.ranges:
                least, greatest = self.ranges[var]
                return self.interval(least)[0], self.interval(greatest)[1]
            return var.dtype.limits if var.is_data else atom.limits
        if not atom.args:
            return atom.limits
        (a_low, a_high), (b_low, b_high) = map(self.interval, atom.args)
        if atom.kind == "min":
            return min(a_low, b_low), min(a_high, b_high)
        if atom.kind == "max":
            return max(a_low, b_low), max(a_high, b_high)
        if atom.kind == "%":
            high = max(0, b_high - 1)
            return min(0, b_low + 1), (min(high, a_high) if a_low >= 0 else high)
        if b_low < 0:
            size = max(abs(a_low), abs(a_high))
            return -size, size
        divisors = max(b_low, 1), max(b_high, 1)
        corners = [_quotient(a, b) for a in (a_low, a_high) for b in divisors]
        corners += [0] * (b_low == 0)  # Division by zero gives zero.
        return min(corners), max(corners)

    def constant(self, poly: Poly) -> int | None:
        low, high = self.interval(poly)
        return int(low) if low == high else None

    def nonnegative(self, poly: Poly) -> bool:
        if not poly.terms:
            return poly.const >= 0
        if (known := self._proved.get(poly)) is None:
            known = self._proved[poly] = _Proof(self).holds(poly)
        return known

    def at_most(self, a: Poly, b: Poly) -> bool:
        return self.nonnegative(b - a)

    def equal(self, a: Poly, b: Poly) -> bool:
        return a == b or (self.at_most(a, b) and self.at_most(b, a))

    def within(self, poly: Poly, size: Poly) -> bool:
        """0 <= poly < size."""
        return self.nonnegative(poly) and self.nonnegative(size - poly - 1)

    def greatest(self, poly: Poly, cap: int) -> int | None:
        """The least constant up to `cap` that provably bounds `poly` from above."""
        if not poly.terms:
            return poly.const if poly.const <= cap else None
        least, most = self.interval(poly)
        high = int(min(most, cap))
        if not self.at_most(poly, Poly.of(high)):
            return None
        low = int(max(least, 0))
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.at_most(poly, Poly.of(middle)) else (middle + 1, high)
        return high


@lru_cache(_KEPT)
def _with_range(outer: Facts, var: Var, low: Poly, high: Poly) -> Facts:
    facts = Facts({**outer.ranges, var: (low, high)}, outer.constraints, outer.values)
    if not (low.terms or high.terms):
        return facts
    return facts.assuming([high - low])  # Inside a loop, the loop is known not to be empty.


@lru_cache(_KEPT)
def _with_values(outer: Facts, values: tuple[tuple[Var, Poly], ...]) -> Facts:
    facts = Facts(outer.ranges, outer.constraints, {**outer.values, **dict(values)})
    facts._intervals, facts._proved = outer._intervals, outer._proved
    facts.magnitudes = outer.magnitudes
    return facts


@lru_cache(_KEPT)
def _assuming(outer: Facts, constraints: tuple[Poly, ...]) -> Facts:
    new = [found for given in constraints for found in outer._consequences(given)]
    new = [found for found in dict.fromkeys(new) if found not in outer.constraints]
    return Facts(outer.ranges, (*outer.constraints, *new), outer.values) if new else outer


class _Proof:
    """Shows `poly >= 0` by replacing its innermost atom with one of that atom's bounds, as in
    Fourier-Motzkin elimination, until constant bounds are enough."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.steps = _PROOF_STEPS
        self.tried: set[Poly] = set()

    def holds(self, poly: Poly) -> bool:
        low, high = self.facts.interval(poly)
        if low >= 0:
            return True
        if high < 0 or self.steps <= 0 or poly in self.tried:
            return False
        self.steps -= 1
        self.tried.add(poly)
        if any(all(map(self.holds, goals)) for goals in self._sufficient(poly)):
            self.tried.discard(poly)
            return True
        return False

    def _sufficient(self, poly: Poly) -> Iterator[list[Poly]]:
        """Sets of goals, each of which implies `poly >= 0`."""
        depth = {var: i for i, var in enumerate(self.facts.ranges)}

        def nesting(atom: Atom) -> tuple[object, ...]:
            inner = max((depth.get(var, -1) for var in atom.variables), default=-1)
            return atom.is_data, inner, atom.depth, atom.order

        atom = max(poly.atoms, key=nesting)
        cofactor, rest = poly.factor(atom)
        if self.holds(cofactor):
            sign = 1
        elif self.holds(-cofactor):
            sign = -1
        else:
            return
        for constraint in self.facts.constraints:
            weight = constraint.terms.get((atom,), 0) * sign
            if weight > 0 and max(constraint.atoms, key=nesting) is atom:
                # The last term rounds: an integer above -1 is not negative.
                yield [poly * weight - constraint * cofactor * sign + (weight - 1)]
            elif (k := multiple_within(poly, constraint)) and k > 0:
                yield [poly - constraint * k]
        if (var := atom.var) is not None and var in self.facts.ranges:
            yield [cofactor * self.facts.ranges[var][sign < 0] + rest]
        elif atom.kind in ("min", "max"):
            goals = [cofactor * arg + rest for arg in atom.args]
            needs_both = (atom.kind == "min") == (sign > 0)
            yield from [goals] if needs_both else [[goal] for goal in goals]
        elif atom.args and self.holds(atom.args[1] - 1):
            dividend, divisor = atom.args
            if atom.kind == "//":
                scaled = dividend - divisor + 1 if sign > 0 else dividend
                yield [cofactor * scaled + rest * divisor + divisor - 1]
                if (end := self._extreme_quotient(dividend, divisor, sign)) is not None:
                    yield [cofactor * end + rest]
            elif sign < 0:
                yield [cofactor * (divisor - 1) + rest]
                yield [dividend, cofactor * dividend + rest]
        limit = self.facts.interval(Poly.of(atom))[sign < 0]
        if var is None and isinstance(limit, int):
            yield [cofactor * limit + rest]

    def _extreme_quotient(self, dividend: Poly, divisor: Poly, sign: int) -> Poly | None:
        """`i // 4` at one end of the range of `i`. Unlike scaling by 4, this keeps the rounding."""
        var = None if dividend.atom is None else dividend.atom.var
        if var is None or var not in self.facts.ranges or divisor.value is None:
            return None
        whole, rest = self.facts.ranges[var][sign < 0].divide(divisor)
        return whole + (compound("//", rest, divisor) if rest.terms else 0)


def multiple_within(poly: Poly, part: Poly) -> int:
    """The k for which every term of `k * part` is a term of `poly`, or 0."""
    k = 0
    for monomial, coefficient in part.terms.items():
        found = poly.terms.get(monomial, 0)
        k = k or found // coefficient
        if not found or found != k * coefficient:
            return 0
    return k


def _plus(a: float, b: float) -> float:
    # Adding a huge integer to an infinity would overflow on its way to a float.
    return a if isinstance(a, float) else b if isinstance(b, float) else a + b


def _times(a: float, b: float) -> float:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return 0 if a == 0 or b == 0 else math.inf if (a > 0) == (b > 0) else -math.inf


def _product(a: Interval, b: Interval) -> Interval:
    corners = _times(a[0], b[0]), _times(a[0], b[1]), _times(a[1], b[0]), _times(a[1], b[1])
    return min(corners), max(corners)


def _quotient(a: float, positive: float) -> float:
    if isinstance(a, float):
        return a
    return -(a < 0) if isinstance(positive, float) else a // positive
