"""Finding where a block's signature disagrees with its body."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set

from tensorir import arith
from tensorir.analysis import dependences, races
from tensorir.analysis.accesses import Access, block_accesses
from tensorir.analysis.allocation import is_private
from tensorir.analysis.coverage import uncovered
from tensorir.analysis.memory import Memory
from tensorir.analysis.polyhedra import find_point
from tensorir.analysis.sites import Site
from tensorir.arith import Guard, variable
from tensorir.ir import INT64, Block, BufferRegion, Call, Var

Memories = Mapping[Memory, Sequence[Access]]  # all the accesses of the function


def false_claims(block: Block, site: Site, memories: Memories) -> Iterator[tuple[str, object]]:
    """Each provable error in the signature, with the node to show. `site` is the block's."""
    yield from _domains(block, site.given(block.predicate))
    accesses = [access for access in block_accesses(block, site) if access.memory.has_size]
    # A read of what the block itself has just written need not be in T.reads.
    writes, depth = [access for access in accesses if access.is_write], len(site.time)
    outward = [a for a in accesses if a.is_write or not writes or uncovered([a], writes, depth)]
    yield from _regions(block, site.inside(block), outward)
    yield from _kinds(block, site, accesses, memories)


def _domains(block: Block, site: Site) -> Iterator[tuple[str, object]]:
    for it in block.iter_vars:
        value, low, extent = (site.poly(e) for e in (it.binding, it.dom.min, it.dom.extent))
        within = (value - low, low + extent - value - 1)
        if arith.proves(site.facts, within):
            continue
        named = Var("value", INT64)
        gap = value - variable(named)
        point = find_point((*site.guard, gap, -gap), [(set(), within)])
        if point is not None and point.is_certain:
            stop = arith.simplify(it.dom.min + it.dom.extent)
            taken, domain = point.values[named], f"{it.dom.min}:{stop}"
            yield f"{it.var.name} takes the value {taken}, outside its domain {domain}", block


def _regions(
    block: Block, inside: Site, accesses: Sequence[Access]
) -> Iterator[tuple[str, object]]:
    reported = set()
    for access in accesses:
        side = "writes" if access.is_write else "reads"
        # A block with an init lists its accumulators only among its writes, as do those around it.
        below = access.site.path[len(inside.path) - 1 :]
        has_init = any(isinstance(stmt, Block) and stmt.init for stmt in below)
        regions = block.writes if access.is_write else block.reads + block.writes * has_init
        placed = ((region, inside.placements(region.buffer)) for region in regions)
        claims = [r for r, places in placed if any(x.memory == access.memory for x in places)]
        boxes = [_box(region, access, inside) for region in claims]
        is_reported = (side, access.memory) in reported
        if is_reported or any(arith.proves(access.site.facts, box) for box in boxes):
            continue
        cell, naming = dependences.name_cell(access)
        point = find_point((*access.site.guard, *naming), [(set(), box) for box in boxes])
        what = point and (cell(point) or (not claims and access.buffer.name))
        if what:
            reported.add((side, access.memory))
            yield f"it {side} {what}, which T.{side} leaves out", access.node


def _box(region: BufferRegion, access: Access, inside: Site) -> Guard:
    """The condition for an access to be in a region, omitting what cannot be analysed."""
    place = inside.placement(region.buffer)
    if access.indices is None or place.strides is not None or place.base is not access.buffer:
        return ()
    starts = [inside.poly(span.min) for span in region.region]
    extents = [inside.poly(span.extent) for span in region.region]
    axes = zip(access.indices[::-1], place.locate(starts)[::-1], extents[::-1], strict=False)
    sides = [side for index, start, n in axes for side in (index - start, start + n - index - 1)]
    return tuple(side for side in sides if not side.is_data)


def _is_private_to(accesses: Sequence[Access], loops: Set[Var]) -> bool:
    """Whether each iteration of these loops has its own copy, as of a packed tile."""
    return bool(accesses and loops) and all(is_private(accesses, loop) for loop in loops)


def _kinds(
    block: Block, site: Site, in_loops: Sequence[Access], memories: Memories
) -> Iterator[tuple[str, object]]:
    """Find candidate conflicts in terms of the iterators, then confirm them in the real loops."""
    framed, depth = block_accesses(block, site.framing(block)), len(site.time) + 1
    accesses = [access for access in framed if access.memory.has_size]
    as_run = dict(zip(accesses, in_loops, strict=True))
    pairs = list(dependences.conflicting_pairs(accesses, accesses))
    reducing = [it.var for it in block.iter_vars if it.kind == "reduce"]
    ordered = [
        (a, b)
        for a, b in pairs
        if not a.combines_with(b)
        and not any(x.is_through_view or isinstance(x.node, Call) for x in (a, b))  # an intrinsic's
        and not any(all(dependences.is_at_start(x, var) for var in reducing) for x in (a, b))
    ]
    for it in block.iter_vars:
        suspects = {"spatial": pairs, "reduce": ordered}.get(it.kind, [])
        value = arith.index_poly(it.binding, site.given(block.predicate).facts)
        conflicts = (
            dependences.meet_with_different(as_run[a], as_run[b], value)
            for a, b in suspects
            if not _is_private_to(
                memories.get(as_run[a].memory, ()), value.variables & {*site.loops}
            )
            if (found := dependences.may_meet(a, b, depth, it.var)) and found.cell
        )
        if conflict := next((found for found in conflicts if found and found.cell), None):
            why = "is spatial, but its values are not independent"
            if it.kind == "reduce":
                why = "is a reduce axis, but the update is not commutative and associative"
            yield f"{it.var.name} {why}: {races.describe(conflict)}", block
