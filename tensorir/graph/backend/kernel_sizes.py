"""Choose a kernel's symbolic sizes, and the values for which the planner should schedule it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.auto.stages.nest import EXPECTED_SIZES, SYMBOLIC_SIZE, estimate
from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import Shape, Size, Symbol
from tensorir.ir import Block, PrimFunc, Var
from tensorir.ir.traverse import substmts, variables

_LEAST_WORK = 1 << 17  # iterations that are worth sharing among threads
_MANY = 8


@dataclass
class Basis:
    """New symbols that replace a graph's. A product such as batch times length becomes one symbol,
    and so does a sum such as the lengths of the cache and of the new tokens."""

    symbols: dict[Symbol, Poly] = field(default_factory=dict)  # the old in terms of the new
    sizes: dict[Symbol, Size] = field(default_factory=dict)  # the new in terms of the old

    @staticmethod
    def of(formulas: Iterable[Poly], shapes: Sequence[Shape]) -> Basis:
        """`formulas` are all that the kernel evaluates, and `shapes` those of its buffers."""
        basis = Basis()
        for first, *others in _products(formulas):
            new = basis._new(sizes.product(sizes.Dim(arith.variable(x)) for x in (first, *others)))
            basis.symbols |= {first: new, **dict.fromkeys(others, Poly.of(1))}
        axes = [*dict.fromkeys(x for shape in shapes for x in shape if isinstance(x, sizes.Dim))]
        kept = {sizes.as_symbol(axis) for axis in axes}
        for axis in axes:
            found = sizes.symbols_in(axis.poly)
            free = (x for x in found if x not in kept and axis.poly.weight(x) == 1)
            old = next(
                (x for x in free if x not in (axis.poly - arith.variable(x)).variables), None
            )
            if old is not None and basis.symbols.keys().isdisjoint(found):
                basis.symbols[old] = basis._new(axis) - axis.poly + arith.variable(old)
                kept.update(found)
        return basis

    def _new(self, size: Size) -> Poly:
        self.sizes[symbol := Symbol("size")] = size
        return arith.variable(symbol)

    def size_of(self, symbol: Symbol) -> Size:
        return self.sizes.get(symbol, sizes.Dim(arith.variable(symbol)))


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
            expected[var.name] = min(-(-_LEAST_WORK // max(*each, 1, 1)), SYMBOLIC_SIZE)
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
