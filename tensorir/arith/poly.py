"""The canonical form of integer arithmetic: a sum of coefficients times products of atoms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from tensorir.ir import Expr, Var
from tensorir.ir.expr import next_serial
from tensorir.ir.integers import OPERATORS

AtomKind: TypeAlias = Literal["var", "//", "%", "min", "max", "opaque"]
Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]  # integers, or infinities


class Atom:
    """An indivisible factor of a polynomial. Atoms are interned, so equal atoms are one object.

    An opaque atom stands for one evaluation of `source`, and so equals no other: two loads of an
    element may differ. `is_data` says that the atom's value is not determined by `variables`.
    """

    __slots__ = (
        *("kind", "args", "source", "limits", "variables", "is_data", "depth", "order"),
        "__weakref__",
    )

    def __init__(
        self,
        kind: AtomKind,
        args: tuple[Poly, ...] = (),
        source: Expr | None = None,
        limits: Interval = (-math.inf, math.inf),
    ) -> None:
        self.kind = kind
        self.args = args
        self.source = source
        self.limits = limits
        inner = [atom for arg in args for atom in arg.atoms]
        self.variables = variables_in(inner)
        self.is_data: bool = kind == "opaque" or any(atom.is_data for atom in inner)
        self.depth: int = 1 + max((atom.depth for atom in inner), default=0)
        self.order: tuple[Any, ...]
        if kind == "var":
            assert isinstance(source, Var)
            self.variables, self.is_data = frozenset((source,)), source.is_data
            self.order = (source.serial, "", ())
        elif kind == "opaque":
            self.order = (next_serial(), "", ())
        else:
            first = min((atom.order[0] for atom in inner), default=0)
            self.order = (first, kind, tuple(arg.order() for arg in args))

    @property
    def var(self) -> Var | None:
        return self.source if self.kind == "var" and isinstance(self.source, Var) else None

    def varies(self, free: Set[Var]) -> bool:
        """Whether the atom can change while every variable outside `free` stays the same."""
        return self.is_data or not self.variables.isdisjoint(free)

    def __repr__(self) -> str:
        return f"{self.kind}{self.args}" if self.args else str(self.source)


_is_data = attrgetter("is_data")
_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()


@functools.lru_cache(1024)
def variable(var: Var) -> Poly:
    found = _atoms.get(var) or _atoms.setdefault(var, Atom("var", source=var))
    return Poly({(found,): 1})


def compound(kind: AtomKind, a: Poly, b: Poly) -> Poly:
    """An unsimplified atom; `tensorir.arith.algebra` has the constructors that simplify."""
    key = (kind, a, b)
    return Poly({(_atoms.get(key) or _atoms.setdefault(key, Atom(kind, (a, b))),): 1})


def opaque(source: Expr, limits: Interval) -> Poly:
    return Poly({(Atom("opaque", source=source, limits=limits),): 1})


def renaming(names: Mapping[Var, Var]) -> Callable[[Poly], Poly]:
    """A function that restates polynomials for a second execution of the same code, in which the
    given variables are renamed and all loaded data may differ."""

    @functools.cache
    def second(atom: Atom) -> Poly:
        if (var := atom.var) is not None:
            return variable(replace(var) if var.is_data else names.get(var, var))
        if atom.source is not None:
            return opaque(atom.source, atom.limits)
        return compound(atom.kind, *map(rename, atom.args))

    def rename(poly: Poly) -> Poly:
        return poly.map_atoms(second)

    return rename


class Poly:
    """An immutable polynomial over atoms, with exact integer coefficients."""

    __slots__ = ("_hash", "const", "terms")

    def __init__(self, terms: Mapping[Monomial, int], const: int = 0) -> None:
        self.terms = terms  # no zero coefficient, and no empty monomial
        self.const = const
        self._hash = 0

    @staticmethod
    def of(value: Poly | Atom | int) -> Poly:
        if isinstance(value, Poly):
            return value
        return Poly({}, value) if isinstance(value, int) else Poly({(value,): 1})

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, int]]) -> Poly:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        const = total.pop((), 0)
        return Poly({monomial: c for monomial, c in total.items() if c}, const)

    def items(self) -> Iterator[tuple[Monomial, int]]:
        """The terms, and the constant as the empty monomial."""
        yield from self.terms.items()
        if self.const:
            yield (), self.const

    @property
    def value(self) -> int | None:
        return None if self.terms else self.const

    @property
    def atom(self) -> Atom | None:
        """The atom, if the polynomial is exactly one atom."""
        if len(self.terms) != 1 or self.const:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else None

    @property
    def atoms(self) -> list[Atom]:
        return [*dict.fromkeys(chain.from_iterable(self.terms))]

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[a.variables for monomial in self.terms for a in monomial])

    @property
    def is_data(self) -> bool:
        return any(map(_is_data, chain.from_iterable(self.terms)))

    def varies(self, free: Set[Var]) -> bool:
        for monomial in self.terms:
            for atom in monomial:
                if atom.is_data or not atom.variables.isdisjoint(free):
                    return True
        return False

    def split(self, free: Set[Var]) -> tuple[Poly, Poly]:
        """The terms that vary with `free`, and the rest."""
        varying, fixed = {}, {}
        for monomial, coefficient in self.terms.items():
            for atom in monomial:
                if atom.is_data or not atom.variables.isdisjoint(free):
                    varying[monomial] = coefficient
                    break
            else:
                fixed[monomial] = coefficient
        return Poly(varying), Poly(fixed, self.const)

    def map_atoms(self, value: Callable[[Atom], Poly]) -> Poly:
        values = {atom: value(atom) for atom in self.atoms}
        total = Poly({}, self.const)
        for monomial, coefficient in self.terms.items():
            term = values[monomial[0]] * coefficient
            for atom in monomial[1:]:
                term *= values[atom]
            total += term
        return total

    def evaluate(self, values: Mapping[Var, int]) -> int:
        """The integer value. Variables without a value, and loaded data, count as 0."""

        def of(atom: Atom) -> int:
            if atom.args:
                return int(OPERATORS[atom.kind](*(arg.evaluate(values) for arg in atom.args)))
            return 0 if atom.var is None else values.get(atom.var, 0)

        return sum(c * math.prod(map(of, monomial)) for monomial, c in self.items())

    def weight(self, var: Var) -> int:
        """The coefficient of the term that is a variable alone."""
        return self.terms.get(tuple(variable(var).atoms), 0)

    def factor(self, atom: Atom | Var) -> tuple[Poly, Poly]:
        """`(cofactor, rest)` such that this is `cofactor * atom + rest`."""
        if isinstance(atom, Var):
            (atom,) = variable(atom).atoms
        inside = [(without(m, atom), c) for m, c in self.terms.items() if atom in m]
        rest = {m: c for m, c in self.terms.items() if atom not in m}
        return Poly.sum(inside), Poly(rest, self.const)

    def divide(self, divisor: Poly) -> tuple[Poly, Poly]:
        """`(q, r)` such that this is `q * divisor + r`, with every term that divides in `q`.
        A constant divisor also floor-divides the constant term."""
        if not divisor.terms:
            size, terms = divisor.const, self.terms.items()
            quotient = Poly({m: c // size for m, c in terms if not c % size}, self.const // size)
            return quotient, Poly({m: c for m, c in terms if c % size}, self.const % size)
        lead, scale = max(divisor.items(), key=lambda term: (len(term[0]), _order(term[0])))
        multiples = []
        for monomial, coefficient in self.items():
            divides = coefficient % scale == 0 or not (monomial or lead)
            if divides and all(monomial.count(a) >= lead.count(a) for a in lead):
                multiples.append((without(monomial, *lead), coefficient // scale))
        quotient = Poly.sum(multiples)
        return quotient, self - quotient * divisor

    def exact_quotient(self, divisor: Poly) -> Poly | None:
        if divisor == 0:
            return None
        quotient, remainder = self.divide(divisor)
        return quotient if remainder == 0 else None

    def order(self) -> tuple[Any, ...]:
        """A sort key that follows the order in which variables were made."""
        return tuple(sorted((_order(m), c) for m, c in self.terms.items())), self.const

    def __add__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly(self.terms, self.const + other)
        if not self.terms or not other.terms:
            return Poly(self.terms or other.terms, self.const + other.const)
        terms = dict(self.terms)
        for monomial, coefficient in other.terms.items():
            if total := terms.get(monomial, 0) + coefficient:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Poly(terms, self.const + other.const)

    def __mul__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            if other == 1:
                return self
            if other == 0 or not self.terms:
                return Poly({}, self.const * other)
            return Poly({m: c * other for m, c in self.terms.items()}, self.const * other)
        if not other.terms:
            return self * other.const
        if not self.terms:
            return other * self.const
        return Poly.sum(
            (tuple(sorted(m + n, key=lambda atom: atom.order)), c * d)
            for m, c in self.items()
            for n, d in other.items()
        )

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        if isinstance(other, int):
            return Poly(self.terms, self.const - other)
        if not other.terms:
            return Poly(self.terms, self.const - other.const)
        terms = dict(self.terms)
        for monomial, coefficient in other.terms.items():
            if total := terms.get(monomial, 0) - coefficient:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Poly(terms, self.const - other.const)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Poly):
            return self.const == other.const and self.terms == other.terms
        return not self.terms and self.const == other

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.const))
        return self._hash

    def __repr__(self) -> str:
        return " + ".join("*".join(map(str, (c, *m))) for m, c in self.items()) or "0"


def variables_in(parts: Iterable[Poly | Atom]) -> frozenset[Var]:
    return frozenset().union(*(part.variables for part in parts))


def without(monomial: Monomial, *atoms: Atom) -> Monomial:
    rest = list(monomial)
    for atom in atoms:
        rest.remove(atom)
    return tuple(rest)


def _order(monomial: Monomial) -> tuple[Any, ...]:
    return tuple(atom.order for atom in monomial)
