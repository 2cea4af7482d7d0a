"""Index maps. A view gives, for each of its elements, an offset into a row-major source.

Reshaping, transposing, slicing, broadcasting, flipping and tiling are all views, and a view of a
view is one view. So transposes that cancel need no rule of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import Dim, Shape, Size, as_poly, as_size
from tensorir.ir import Var

MAX_RANK = 24
AXES = tuple(Var(f"i{n}") for n in range(MAX_RANK))  # the indices in every formula and offset
_AXES = frozenset(AXES)

Order: TypeAlias = tuple[int, ...]  # the axes of a tensor in memory, outermost first


def indices(shape: Shape) -> list[Size]:
    """The indices of an element. That of an axis of size 1 is 0."""
    return [0 if size == 1 else Dim(arith.variable(AXES[n])) for n, size in enumerate(shape)]


def facts_within(shape: Shape, *polys: Poly) -> Facts:
    return _facts(shape, sizes.symbols_in(*map(as_poly, shape), *polys))


@lru_cache(1024)
def _facts(shape: Shape, symbols: tuple[sizes.Symbol, ...]) -> Facts:
    facts = sizes.facts_about(symbols)
    for var, size in zip(AXES, shape, strict=False):
        facts = facts.with_range(var, Poly.of(0), as_poly(size) - 1)
    return facts


def _facts_of_read(offset: Poly, shape: Shape, source: Shape) -> Facts:
    """A tensor that is read is not empty."""
    facts = facts_within(shape, offset, *map(as_poly, source))
    return facts.assuming(as_poly(size) - 1 for size in source if isinstance(size, Dim))


def flattened(at: Sequence[Poly], shape: Shape) -> Poly:
    offset = Poly.of(0)
    for index, size in zip(at, shape, strict=True):
        offset = offset * as_poly(size) + index
    return offset


@lru_cache(1024)
def contiguous(shape: Shape) -> Poly:
    return flattened([*map(as_poly, indices(shape))], shape)


@lru_cache(4096)
def source_indices(offset: Poly, shape: Shape, source: Shape) -> tuple[Poly, ...]:
    """The indices into `source` of the elements of a view that has `shape`."""
    facts, found = _facts_of_read(offset, shape, source), []
    first = next((n for n, size in enumerate(source) if size != 1), len(source))
    for position in reversed(range(len(source))):
        size = as_poly(source[position])
        found.append(offset if position == first else arith.floormod(offset, size, facts))
        offset = arith.floordiv(offset, size, facts)
    return tuple(reversed(found))


@lru_cache(4096)
def substituted(poly: Poly, at: tuple[Poly, ...], shape: Shape) -> Poly:
    """`poly` at the indices `at`, which depend on the indices of a tensor that has `shape`."""
    facts = facts_within(shape, poly, *at)
    return arith.substitute(poly, dict(zip(AXES, at, strict=False)), facts)


@lru_cache(4096)
def offset_in_memory(offset: Poly, shape: Shape, source: Shape, order: Order) -> Poly:
    """The offset of a view, if its source is stored in `order`."""
    if is_row_major(source, order):
        return offset
    at = source_indices(offset, shape, source)
    moved = flattened([at[axis] for axis in order], tuple(source[axis] for axis in order))
    return arith.recombine(moved, facts_within(shape, moved))


def is_row_major(shape: Shape, order: Order) -> bool:
    axes = [axis for axis in order if shape[axis] != 1]
    return axes == sorted(axes)


@lru_cache(4096)
def strides(offset: Poly, rank: int) -> tuple[Size | None, ...]:
    """None for an axis that is divided or clamped."""
    irregular = {var for atom in offset.atoms if atom.var is None for var in atom.variables}
    return tuple(
        None if var in irregular else as_size(offset.factor(var)[0]) for var in AXES[:rank]
    )


def is_affine(offset: Poly, rank: int) -> bool:
    return None not in strides(offset, rank)


def divisions(poly: Poly) -> int:
    """How many quotients, remainders, minima and maxima it has when it is written out."""
    return sum(1 + sum(map(divisions, atom.args)) for atom in poly.atoms if atom.args)


def used_axes(offset: Poly, rank: int) -> list[int]:
    """The axes along which a view is not broadcast."""
    used = offset.variables
    return [axis for axis in range(rank) if AXES[axis] in used]


class Access(NamedTuple):
    """Memory seen as a row-major array, and the element of it that a view reads."""

    shape: Shape
    indices: tuple[Poly, ...]


@lru_cache(4096)
def as_access(offset: Poly, shape: Shape, stored: Shape) -> Access:
    """Choose the array in which a view has the simplest indices. `stored` is the source's shape in
    the order of memory. The array has an axis for each stride that needs no division."""
    total, facts = sizes.product(stored), _facts_of_read(offset, shape, stored)
    cuts = {sizes.product(stored[position:]) for position in range(len(stored))}
    cuts |= {as_size(offset.factor(atom)[0]) for atom in offset.atoms if atom.variables & _AXES}
    cuts |= {-cut for cut in cuts}
    found: list[tuple[Size, Poly]] = []
    unit: Size = 1
    for cut in sorted(cuts, key=lambda cut: (sizes.estimate(cut), str(cut))):
        size = sizes.exact_quotient(cut, unit)
        if size is None or size == 1 or not sizes.at_most(0, cut) or cut == total:
            continue
        upper, lower = offset.divide(as_poly(size))
        if sizes.exact_quotient(total, cut) is not None and facts.within(lower, as_poly(size)):
            found.append((size, lower))
            offset, unit = upper, cut
    rest = sizes.exact_quotient(total, unit)
    assert rest is not None
    if rest != 1:
        found.append((rest, offset))
    return Access(tuple(x for x, _ in reversed(found)), tuple(x for _, x in reversed(found)))
