"""Choose a kernel's symbolic sizes, and the values for which the planner should schedule it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.auto.stages.nest import EXPECTED_SIZES, SYMBOLIC_SIZE, estimate
from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import Shape, Size, Symbol
from tensorir.ir import Block, PrimFunc, Var
from tensorir.ir.traverse import substmts, variables

_LEAST_WORK = 1 << 17  # iterations that are worth sharing among threads
_MANY = 8


class Basis:
    """New symbols that replace a graph's, so that a kernel's axes are plain variables. A product
    such as batch times length becomes one symbol. So do a quotient, such as the height after some
    strided layers, and a sum, such as the lengths of the cache and of the new tokens."""

    def __init__(self, formulas: Iterable[Poly] = (), shapes: Sequence[Shape] = ()) -> None:
        """`formulas` are all that the kernel evaluates, and `shapes` those of its buffers."""
        self.symbols: dict[Var, Poly] = {}  # the old in terms of the new
        self._values: dict[Var, Poly] = {}  # the new in terms of the old
        self._formulas = [*dict.fromkeys(formulas)]
        self._replace_quotients()
        self._replace_shifts()
        self._replace_products()
        self._replace_sums(shapes)

    def _replace_quotients(self) -> None:
        """`(h + 3) // 4` becomes `n`, and so `(h + 7) // 8` becomes `(n + 1) // 2`."""
        while found := next(_quotients(self._formulas), None):
            symbol, (shift, divisor), new = *found, _new_symbol()
            value = (_dim(symbol) + shift) // divisor
            self._replace({symbol: new * divisor - shift}, new, sizes.as_poly(value))

    def _replace_shifts(self) -> None:
        """In `b * t - b`, `t - 1` becomes `n`."""
        for symbol in sizes.symbols_in(*self._formulas):
            if shift := _shift(symbol, self._formulas):
                self._replace(
                    {symbol: (new := _new_symbol()) - shift}, new, arith.variable(symbol) + shift
                )

    def _replace_products(self) -> None:
        """`batch * length` becomes `n`."""
        for first, *others in _products(self._formulas):
            value, new = sizes.product(map(_dim, (first, *others))), _new_symbol()
            self._replace(
                {first: new, **dict.fromkeys(others, Poly.of(1))}, new, sizes.as_poly(value)
            )

    def _replace_sums(self, shapes: Sequence[Shape]) -> None:
        """The axis `past + new` becomes `n`, unless `past` and `new` are both axes too."""
        axes = dict.fromkeys(x.poly for shape in shapes for x in shape if isinstance(x, sizes.Dim))
        for axis in axes:
            kept = {sizes.as_symbol(sizes.as_size(self.stated(other))) for other in axes}
            poly = self.stated(axis)
            for old in (x for x in sizes.symbols_in(poly) if x not in kept):
                if old not in (rest := poly - arith.variable(old)).variables:
                    self._replace({old: (new := _new_symbol()) - rest}, new, poly)
                    break

    def _replace(self, old: dict[Var, Poly], new: Poly, value: Poly) -> None:
        (symbol,) = new.variables
        self._values[symbol] = _substituted(value, self._values)
        self.symbols = old | {x: _substituted(poly, old) for x, poly in self.symbols.items()}
        self._formulas = [_substituted(poly, old) for poly in self._formulas]

    def stated(self, poly: Poly) -> Poly:
        return _substituted(poly, self.symbols)

    def size_of(self, symbol: Symbol) -> Size:
        return sizes.as_size(self._values.get(symbol, arith.variable(symbol)))


def _new_symbol() -> Poly:
    return sizes.symbol("size").poly


def _dim(symbol: Symbol) -> sizes.Dim:
    return sizes.Dim(arith.variable(symbol))


def _substituted(poly: Poly, values: dict[Var, Poly]) -> Poly:
    return arith.substitute(poly, values, Facts())


def _quotients(formulas: Iterable[Poly]) -> Iterator[tuple[Symbol, tuple[int, int]]]:
    """Each symbol that matters only through `(symbol + shift) // divisor`, and those numbers."""
    uses: dict[Symbol, set[tuple[int, int]]] = defaultdict(set)
    pending = list(formulas)
    while pending:
        for atom in pending.pop().atoms:
            dividend, divisor = atom.args if atom.kind == "//" else (Poly.of(0), Poly.of(0))
            symbol = sizes.as_symbol(sizes.as_size(dividend - dividend.const))
            if isinstance(atom.var, Symbol):
                uses[atom.var].add((0, 1))
            elif symbol is not None and not divisor.terms and divisor.const > 1:
                uses[symbol].add((dividend.const, divisor.const))
            else:
                pending += atom.args
    for symbol, found in uses.items():
        shift, least = min(found, key=lambda use: use[::-1])
        if least > 1 and not any((c - shift) % least or d % least for c, d in found):
            yield symbol, (shift, least)


def _shift(symbol: Symbol, formulas: Iterable[Poly]) -> int:
    """The number k, if the symbol occurs only as `symbol + k`; or else 0."""
    parts = (poly.factor(symbol) for poly in formulas if symbol in poly.variables)
    shifts = {rest.divide(cofactor)[0].const if cofactor != 0 else 0 for cofactor, rest in parts}
    return shifts.pop() if len(shifts) == 1 else 0


def _products(formulas: Iterable[Poly]) -> list[list[Symbol]]:
    """The sets of symbols that occur only together, in products."""

    def monomials(poly: Poly) -> Iterator[tuple[arith.Atom, ...]]:
        yield from poly.terms
        yield from (x for atom in poly.atoms for arg in atom.args for x in monomials(arg))

    places: dict[Symbol, tuple[int, ...]] = defaultdict(tuple)
    for number, monomial in enumerate(dict.fromkeys(x for y in formulas for x in monomials(y))):
        for atom in monomial:
            if isinstance(atom.var, Symbol):
                places[atom.var] += (number,)
    together = defaultdict(list)
    for symbol, where in places.items():
        together[where].append(symbol)
    return [found for found in together.values() if len(found) > 1]


def with_expected_sizes(func: PrimFunc) -> PrimFunc:
    """Plan for the smallest batch that takes any time. That plan suits larger batches too, while
    one for a large batch may give the threads nothing else to share."""
    blocks = [x for x in substmts(func.body) if isinstance(x, Block)]
    expected = {}
    for var in variables(*(size for buffer in func.buffers for size in buffer.shape)):
        if _is_batch(func, var):
            each = (
                math.prod(estimate(x.dom.extent, {var: 1}) for x in b.iter_vars) for b in blocks
            )
            expected[var.name] = min(-(-_LEAST_WORK // max([*each, 1])), SYMBOLIC_SIZE)
    is_stated = EXPECTED_SIZES in func.attrs
    return func.with_attr(EXPECTED_SIZES, expected) if expected and not is_stated else func


def _is_batch(func: PrimFunc, var: Var) -> bool:
    """Whether it only ever counts whole images or sequences: things with several long axes."""
    for buffer in func.buffers:
        for axis, size in enumerate(buffer.shape):
            poly, inner = arith.index_poly(size, Facts()), buffer.shape[axis + 1 :]
            is_outer = len(inner) >= 3 or (len(inner) == 2 and not axis)
            if var in poly.variables and poly.weight(var) < (1 if is_outer else _MANY):
                return False
    return True
