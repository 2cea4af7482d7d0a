"""Solve for variables that are the mixed-radix digits of known numbers.

Splitting and fusing loops, tiling a layout and skewing all produce such equations. The radices may
be symbolic, which integer programming cannot express.
"""

from __future__ import annotations

from collections.abc import Iterable, Set

from tensorir.arith import algebra
from tensorir.arith.algebra import Digit
from tensorir.arith.facts import Facts
from tensorir.arith.poly import Atom, Poly, variable
from tensorir.arith.symbolic_bounds import bounds
from tensorir.ir import Var


def solve(
    equations: Iterable[tuple[Poly, Poly]], unknowns: Set[Var], facts: Facts
) -> dict[Var, Poly]:
    """The unknowns that `left == right` determines, in terms of the other variables.

    Only the left sides may mention unknowns. A result holds wherever the equations and `facts`
    do; that there is a solution at all is for the caller to check.
    """
    solver = _Solver(unknowns, facts)
    pending = [(left, right) for left, right in equations if not left.is_data]
    while pending:
        known = len(solver.atoms)
        pending = [rest for equation in pending if (rest := solver.peel(*equation))]
        pending += (numbers := solver.assemble())
        if len(solver.atoms) == known and not numbers:
            break
    solved = {var: value for atom, value in solver.atoms.items() if (var := atom.var) is not None}
    for var in unknowns - solved.keys():
        if (value := facts.constant(variable(var))) is not None:
            solved[var] = Poly.of(value)
    return solved


class _Solver:
    def __init__(self, unknowns: Set[Var], facts: Facts) -> None:
        self.unknowns = unknowns
        self.facts = facts
        self.atoms: dict[Atom, Poly] = {}
        self.digits: dict[Poly, list[tuple[Digit, Poly]]] = {}
        self.assembled: set[tuple[Poly, Poly]] = set()

    def peel(self, left: Poly, right: Poly) -> tuple[Poly, Poly] | None:
        """Solve for leading digits while there is one, and return the remaining equation."""
        while True:
            for atom in left.atoms:
                if atom in self.atoms:
                    weight, left = left.factor(atom)
                    left += weight * self.atoms[atom]
            left, fixed = left.split(self.unknowns)
            right -= fixed
            if not left.terms:
                return None
            if (rest := self._leading_digit(left, right)) is None:
                return left, right
            left, right = rest

    def _leading_digit(self, left: Poly, right: Poly) -> tuple[Poly, Poly] | None:
        facts = self.facts
        heaviest = sorted(left.terms.items(), key=lambda term: (-len(term[0]), -abs(term[1])))
        for atom in dict.fromkeys(atom for monomial, _ in heaviest for atom in monomial):
            weight, rest = left.factor(atom)
            if not atom.varies(self.unknowns) or weight.varies(self.unknowns):
                continue
            sign = 1 if facts.nonnegative(weight) else -1
            weight, rest, total = weight * sign, rest * sign, right * sign
            low, high = bounds(rest, self.unknowns, facts)
            if low is None or high is None or not facts.nonnegative(weight - (high - low) - 1):
                continue
            self._learn(atom, algebra.floordiv(total - low, weight, facts))
            return rest, algebra.floormod(total - low, weight, facts) + low
        return None

    def _learn(self, atom: Atom, value: Poly) -> None:
        self.atoms[atom] = value
        digit = algebra.as_digit(atom, self.facts)
        if digit is not None and not atom.args[1].varies(self.unknowns):
            self.digits.setdefault(digit.base, []).append((digit, value))

    def assemble(self) -> list[tuple[Poly, Poly]]:
        """An equation for each number whose digits are now all known."""
        found = []
        for base, digits in self.digits.items():
            value = self._number(base, digits)
            if value is not None and (base, value) not in self.assembled:
                self.assembled.add((base, value))
                found.append((base, value))
        return found

    def _number(self, base: Poly, digits: list[tuple[Digit, Poly]]) -> Poly | None:
        facts = self.facts
        low, high = bounds(base, self.unknowns, facts)
        total, place = Poly.of(0), Poly.of(1)
        for _ in digits:
            digit, value = next(((d, v) for d, v in digits if d.low == place), (None, total))
            if digit is None:
                return None
            total += value * place
            if digit.high is None:
                return algebra.recombine(total, facts)
            place = digit.high
            if low is not None and high is not None and facts.at_most(high - low + 1, place):
                if facts.nonnegative(low) and facts.at_most(high + 1, place):
                    return algebra.recombine(total, facts)
                return algebra.floormod(total - low, place, facts) + low
        return None
