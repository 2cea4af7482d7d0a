"""The regions of memory that a call may access."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.effects import Reach, callee_of, effects_of
from tensorir.analysis.layouts import byte_range, strides_of
from tensorir.analysis.memory import Placement, Pointer
from tensorir.analysis.sites import Site, holds
from tensorir.arith import Poly
from tensorir.ir import ZERO, Address, Block, Buffer, Call, Expr, calls
from tensorir.ir.pointers import claimed_mask


class Region(NamedTuple):
    """A box of `shape` at a place, or any element of its memory if `shape` is None.

    If `fills`, the call is certain to access all of it. `named` is the buffer that it is a box of.
    """

    place: Placement
    mask: int
    shape: Sequence[Poly] | None = None
    fills: bool = False
    named: Buffer | None = None


def regions_of(call: Call, site: Site) -> Iterator[Region]:
    memory = site.scope.memory
    reaches, touches_world = effects_of(call, memory.context)
    regions = [x for n, reach in reaches.items() for x in regions_through(call, n, reach, site)]
    yield from regions
    # External code that is given a view is trusted to do only what its block declares. So is an
    # instruction in a block with views, which is part of a tensor intrinsic.
    if call.op == "call_llvm_intrin":
        is_declared = any(isinstance(stmt, Block) and stmt.match_buffers for stmt in site.path)
    else:
        is_declared = is_external(call, site) and any(region.named for region in regions)
    for pointer in memory.unknown_pointers() if touches_world and not is_declared else ():
        yield _anywhere(pointer, calls.READ | calls.WRITE)


def is_external(call: Call, site: Site) -> bool:
    return call.op != "call_func" and callee_of(call) not in site.scope.memory.context.callees


def regions_through(call: Call, position: int, reach: Reach, site: Site) -> Iterator[Region]:
    """Those behind one pointer argument. Only external code is held to the pointer's mask."""
    (mask, extent, fills), argument = reach, call.args[position]
    for pointer in site.pointers(argument):
        if extent is not None:
            if box := box_at(argument, pointer, extent, site):
                yield from _boxes(pointer, *box, mask, fills, site)
            else:
                place = site.scope.memory.overlay(extent, pointer, site.facts, site.time)
                yield Region(place, mask, site.polys(extent.shape), fills)
        elif not is_external(call, site):
            yield _anywhere(pointer, mask)
        elif pointer.view is None:
            yield _anywhere(pointer, mask & pointer.mask)
        else:
            view, block = pointer.view
            claimed, shape = claimed_mask(block, view, mask & pointer.mask), site.polys(view.shape)
            yield from _boxes(pointer, view, [Poly.of(0)] * len(shape), shape, claimed, True, site)


def box_at(
    argument: Expr, pointer: Pointer, extent: Buffer, site: Site
) -> tuple[Buffer, list[Poly], list[Poly]] | None:
    """If `extent`, laid over a pointer, is a box of the buffer that the pointer is into: that
    buffer, the box's first element, and its shape along the last axes."""
    first = argument
    if not isinstance(first, Address):
        buffer = pointer.view[0] if pointer.view else pointer.memory.owner
        first = Address(buffer, (ZERO,) * len(buffer.shape))
        if not pointer.memory.has_size or pointer[:2] not in (x[:2] for x in site.pointers(first)):
            return None
    buffer, facts = first.buffer, site.facts
    start, sizes = site.polys(first.indices), site.polys(buffer.shape)
    strides = strides_of(buffer, facts)
    options = [(site.polys(extent.shape), strides_of(extent, facts))]
    options = options if extent.dtype.bytes == buffer.dtype.bytes else []
    dense = strides_of(replace(buffer, strides=()), facts)
    for axis in reversed(range(len(sizes))) if not extent.strides else ():
        count = byte_range(extent, facts)[1].exact_quotient(dense[axis] * buffer.dtype.bytes)
        options += [] if count is None else [([count, *sizes[axis + 1 :]], dense[axis:])]
    for shape, steps in options if arith.index_poly(extent.elem_offset, facts) == 0 else ():
        # An axis of one element needs no proof, since the indices of an address are checked.
        axes = zip(shape[::-1], steps[::-1], strides[::-1], start[::-1], sizes[::-1], strict=False)
        if len(shape) <= len(sizes) and all(
            n == 1 or (step == stride and holds((size - index - n,), site))
            for n, step, stride, index, size in axes
        ):
            return buffer, start, shape
    return None


def _boxes(
    pointer: Pointer,
    buffer: Buffer,
    start: Sequence[Poly],
    shape: Sequence[Poly],
    mask: int,
    fills: bool,
    site: Site,
) -> Iterator[Region]:
    for place in site.placements(buffer):
        if place.memory == pointer.memory:
            guard = (*dict.fromkeys(place.guard + pointer.guard),)
            yield Region(place.at(start)._replace(guard=guard), mask, shape, fills, buffer)


def _anywhere(pointer: Pointer, mask: int) -> Region:
    return Region(Placement(pointer.memory, pointer.memory.owner, (), pointer.guard), mask)
