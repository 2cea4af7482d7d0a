"""Symbolic bounds of a polynomial as some of its variables run over their ranges."""

from __future__ import annotations

from collections.abc import Iterable, Set

from tensorir.arith import algebra
from tensorir.arith.facts import Facts, multiple_within
from tensorir.arith.poly import Atom, Poly
from tensorir.ir import Var


def bounds(poly: Poly, free: Set[Var], facts: Facts) -> tuple[Poly | None, Poly | None]:
    """Inclusive bounds that vary with neither `free` nor data; None where there is none.

    A tile's bounds are those of a full tile: a constraint is used only if it always tightens.
    """
    relax = _Relaxation(free, facts)
    return relax.bound(poly, -1), relax.bound(poly, 1)


def hull(
    spans: Iterable[tuple[Poly | None, Poly | None]], facts: Facts
) -> tuple[Poly | None, Poly | None]:
    """The union of the given bounds, with None on a side where they cannot be ordered."""
    (low, high), *others = spans
    for other_low, other_high in others:
        low, high = _outer(low, other_low, -1, facts), _outer(high, other_high, 1, facts)
    return low, high


def _outer(a: Poly | None, b: Poly | None, side: int, facts: Facts) -> Poly | None:
    if a is None or b is None:
        return None
    if facts.nonnegative((a - b) * side):
        return a
    return b if facts.nonnegative((b - a) * side) else None


class _Relaxation:
    """`side` is 1 for an upper bound and -1 for a lower one."""

    def __init__(self, free: Set[Var], facts: Facts) -> None:
        self.free = free
        self.facts = facts
        self._known: dict[tuple[Poly, int], Poly | None] = {}

    def bound(self, poly: Poly, side: int) -> Poly | None:
        varying, fixed = poly.split(self.free)
        if not varying.terms:
            return poly
        # Applying the constraints in every order would take exponential time.
        if (varying, side) not in self._known:
            self._known[varying, side] = self._tightest(varying, side)
        best = self._known[varying, side]
        return None if best is None else algebra.recombine(best + fixed, self.facts)

    def _tightest(self, varying: Poly, side: int) -> Poly | None:
        best = self._termwise(varying, side)
        for constraint in self.facts.constraints:
            part, limit = constraint.split(self.free)
            k = multiple_within(varying, part)
            # A constraint on sizes alone is the same for every tile.
            if k * side < 0 and (rest := self.bound(varying - part * k, side)) is not None:
                candidate = rest - limit * k
                if best is None or self.facts.nonnegative((best - candidate) * side):
                    best = candidate
        return best

    def _termwise(self, varying: Poly, side: int) -> Poly | None:
        """Replace the innermost atom with its bound, and recurse on the result."""
        depth = {var: i for i, var in enumerate(self.facts.ranges)}
        atom = max(
            (atom for atom in varying.atoms if atom.varies(self.free)),
            key=lambda a: (max((depth.get(v, -1) for v in a.variables), default=-1), a.order),
        )
        cofactor, rest = varying.factor(atom)
        for sign in (1, -1):
            if self.facts.nonnegative(cofactor * sign):
                limit = self._atom(atom, side * sign)
                return None if limit is None else self.bound(cofactor * limit + rest, side)
        return None

    def _atom(self, atom: Atom, side: int) -> Poly | None:
        facts = self.facts
        found = None
        if (var := atom.var) is not None and var in facts.ranges:
            found = facts.ranges[var][side > 0]
        elif atom.kind in ("min", "max"):
            limits = [self.bound(arg, side) for arg in atom.args]
            known = [limit for limit in limits if limit is not None]
            if len(known) == 2:
                found = algebra.OPERATIONS[atom.kind](known[0], known[1], facts)
            elif known and (atom.kind == "min") == (side > 0):
                found = known[0]
        elif atom.args:
            found = self._division(atom, side)
        limit = facts.interval(Poly.of(atom))[side > 0] if found is None else None
        # The limits of a wide integer type are useless as bounds, and may not fit in a constant.
        if isinstance(limit, int) and abs(limit) < 2**31 - 1:
            return Poly.of(limit)
        return found

    def _division(self, atom: Atom, side: int) -> Poly | None:
        (dividend, divisor), facts = atom.args, self.facts
        if divisor.varies(self.free) or not facts.nonnegative(divisor - 1):
            return None
        if atom.kind == "//":
            limit = self.bound(dividend, side)
            return None if limit is None else algebra.floordiv(limit, divisor, facts)
        low, high = self.bound(dividend, -1), self.bound(dividend, 1)
        if low is not None and high is not None:
            first, last = (algebra.floordiv(end, divisor, facts) for end in (low, high))
            if first == last:
                return algebra.floormod(high if side > 0 else low, divisor, facts)
        return divisor - 1 if side > 0 else Poly.of(0)
