"""The register tiles that a reduction could use: of vector code, or of an intrinsic."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu.plans import (
    Axes,
    FusedAxes,
    Tile,
    TiledNest,
    by_stride,
    is_even,
    memory_order,
)
from tensorir.auto.stages.matching import ROLES, A, B, C, Intrinsics, Role, micro_kernel
from tensorir.auto.stages.nest import Axis, Nest, ceildiv, volume
from tensorir.auto.stages.terms import Terms, Update
from tensorir.ir import Store

SHORT_RUN = 64  # A contiguous axis with fewer elements may be fused with the one around it.
_MOST_ROWS = 14  # Each row of an input in place takes a general register, or a known offset.


def vector_kernels(update: Update, free: Sequence[Axis], machine: Machine) -> Iterator[TiledNest]:
    """`free` are the spatial axes that a tile may span."""
    nest, lanes = update.nest, machine.lanes(update.nest.dtype)
    spatial = _spatial_groups(nest, free)

    def partners(group: FusedAxes) -> list[FusedAxes]:
        """The axes along which the inputs that use `group` can be reused, or else the innermost."""
        apart = [other for other in spatial if set(other).isdisjoint(group)]
        users = [x for x in nest.inputs if any(map(x.uses, group))]
        reusing = [other for other in apart if any(not any(map(x.uses, other)) for x in users)]
        rest: list[FusedAxes] = [(x,) for x in reversed(free) if x not in group]
        return reusing or apart[:1] or rest[:1] or [()]

    is_stencil = _is_stencil(nest)
    for columns in spatial[:1] if is_stencil else spatial:
        for rows in [()] if is_stencil else partners(columns):
            terms = update.split(rows, columns)
            for vectors in (n for n in (1, 2, 3, 4, 8) if n <= ceildiv(volume(columns), lanes)):
                width = _at_most(vectors * lanes, columns)
                for height in _heights(nest, terms, rows, columns, vectors, machine.registers):
                    axes = _positions(nest, columns, rows, ())
                    yield TiledNest(nest, Tile("columns", *axes, "", width, height, 1), terms)

    # A narrow sum that was left for an intrinsic must keep its order.
    if nest.has_narrow_sum or not nest.commutes:
        return
    if not nest.block.init and any(axis.reduces for axis in nest.shared):  # rfactor needs them all.
        return
    pairs = [(columns, rows) for columns in spatial for rows in partners(columns)] or [((), ())]
    for depth, (columns, rows) in itertools.product(_depth_groups(nest, lanes), pairs):
        terms = update.split(rows, columns)
        is_shared = any(not x.uses(rows) for x in terms.inputs if x.uses(columns))
        rows = rows if is_shared else ()
        if not is_even(nest.outputs[0], columns) or not (
            rows or all(is_even(x, columns) for x in nest.inputs)
        ):
            continue
        registers = (machine.registers - 1 - (terms.work > 1) * 3) // len(nest.outputs)
        for height in sorted({_at_most(n, rows) for n in (1, 2, 3, 4, 6)}):
            fitting = (registers - (height if rows else 0) - 1) // height
            fitting = (registers - 1) // (height + 1) if fitting < height else fitting
            for width in sorted({_at_most(n, columns) for n in (1, 2, 3, 4, 8) if n <= fitting}):
                most = min(registers * 2 // 3 // (height * width), volume(depth) // lanes)
                for vectors in (n for n in (1, 2, 4, 8) if n <= max(most, 1)):
                    axes = _positions(nest, columns, rows, depth)
                    step = _at_most(vectors * lanes, depth)
                    yield TiledNest(nest, Tile("depth", *axes, "", width, height, step), terms)


def _is_stencil(nest: Nest) -> bool:
    """Whether each term reads several neighbours in one array. It streams so many rows already that
    a tile of more would defeat the prefetcher."""
    whole = Counter(x.buffer for x in nest.inputs if all(map(x.uses, nest.axes)))
    return len(nest.spatial) > 1 and max(whole.values(), default=0) >= 4


def _heights(
    nest: Nest, terms: Terms, rows: FusedAxes, columns: FusedAxes, vectors: int, registers: int
) -> set[int]:
    """The tallest tile that leaves registers for the inputs, and lower ones that waste less."""
    held = vectors * any(x.uses(columns) and not x.uses(rows) for x in terms.inputs)
    spare = 1 + (terms.work > 1) + any(x.work for x in terms.inputs)
    if volume(nest.reducing) < 32:  # A large tile would be mostly code to compile.
        registers = registers * 3 // 4
    most = min((registers - held - spare) // (vectors * len(nest.outputs)), _MOST_ROWS)
    is_plain = all(is_even(operand, rows) for operand in nest.operands)
    if not is_plain or any(axis.is_symbolic or axis.is_guarded for axis in rows):
        most = min(most, 8)
    size = volume(rows)
    if most < 1:
        return {1} if vectors * len(nest.outputs) + spare < registers or vectors == 1 else set()
    even = next(n for n in range(most, 0, -1) if size % n == 0)
    return {_at_most(most, rows), ceildiv(size, ceildiv(size, most)), even}


def _at_most(size: int, group: FusedAxes) -> int:
    is_open = any(axis.is_symbolic and axis.size > 1 for axis in group)
    return size if is_open else min(size, volume(group))


def _positions(
    nest: Nest, columns: FusedAxes, rows: FusedAxes, depth: FusedAxes
) -> tuple[Axes, Axes, Axes]:
    a, b, c = (tuple(map(nest.axes.index, group)) for group in (columns, rows, depth))
    return a, b, c


def _spatial_groups(nest: Nest, free: Sequence[Axis]) -> list[FusedAxes]:
    """Of each set of axes that index the same inputs: the innermost, the inner two, and so on. The
    output's innermost axis comes first."""
    ordered = by_stride(nest.outputs[0], free)
    kinds: dict[tuple[bool, ...], list[Axis]] = {}
    for axis in reversed(ordered):
        if axis.size > 1:
            kinds.setdefault(tuple(x.uses(axis) for x in nest.inputs), []).insert(0, axis)
    groups = [group for axes in kinds.values() for group in _suffixes(axes)]
    groups = [x for x in groups if len(x) == 1 or not _is_uneven_row(nest, x[-1])]
    # The parts of one axis, where an input packs several of its elements in a word.
    last = tuple(ordered[-2:])
    if len(last) > 1 and last not in groups and (_is_packed(nest, *last) or _is_run(nest, *last)):
        groups.append(last)
    return groups


def _is_uneven_row(nest: Nest, axis: Axis) -> bool:
    """Whether an index that is clamped or wraps runs along a symbolic axis. Lowering finds the
    interior of such a row, but not once it is fused."""
    return axis.is_symbolic and any(x.step(axis) is None and not x.keys for x in nest.inputs)


def _is_run(nest: Nest, outer: Axis, inner: Axis) -> bool:
    """Whether an axis and a short one inside it are contiguous in all that a step loads."""
    if inner.is_symbolic or inner.size >= SHORT_RUN or outer.is_guarded or inner.is_guarded:
        return False
    deep = [x for x in nest.inputs if any(map(x.uses, nest.reducing))]
    return all(x.stride(inner) == 1 and x.continues(outer, inner) for x in deep)


def _suffixes(axes: Sequence[Axis]) -> list[FusedAxes]:
    """A longer one is pointless if the shorter is long, and a fused axis would hide its guard."""
    found = [tuple(axes[-1:])]
    for axis in reversed(axes[:-1]):
        is_long = volume(x for x in found[-1] if not x.is_symbolic) >= 512
        if is_long or any(x.is_guarded for x in (axis, *found[-1])):
            break
        found.append((axis, *found[-1]))
    return found


def _is_packed(nest: Nest, outer: Axis, inner: Axis) -> bool:
    has_words = any(x.stride(inner) == 0 and x.stride(outer) == 1 for x in nest.inputs)
    return has_words and inner.size in (2, 4, 8) and not (outer.is_guarded or inner.is_symbolic)


def _depth_groups(nest: Nest, lanes: int) -> list[FusedAxes]:
    """The axes of the reduction along which some input is contiguous."""
    ordered = memory_order(nest)
    groups: list[FusedAxes] = [(x,) for x in ordered if any(y.stride(x) == 1 for y in nest.inputs)]
    for outer, inner in itertools.pairwise(ordered):
        groups += [(outer, inner)] if _is_packed(nest, outer, inner) else []
    for group in _suffixes(ordered)[1:]:
        pairs = [*itertools.pairwise(group)]
        if any(
            all(x.continues(*pair) for pair in pairs) and x.stride(group[-1]) == 1
            for x in nest.inputs
        ):
            groups.append(group)
    groups = groups or [(ordered[-1],)] * (not nest.spatial)
    return [x for x in dict.fromkeys(groups) if volume(x) >= min(lanes, 4) or not nest.spatial]


def intrinsic_kernels(
    update: Update, free: Sequence[Axis], intrinsics: Intrinsics
) -> Iterator[TiledNest]:
    """Each intrinsic whose description is the update, if its two inputs are packed."""
    nest, store = update.nest, update.store
    if not isinstance(store, Store) or not nest.commutes or not update.split((), ()).can_cache:
        return
    micros = [found for name, x in intrinsics.items() if (found := micro_kernel(name, x))]
    micros = [x for x in micros if all(x.digits_by_axis(n) is not None for n in (C, A, B))]
    ordered = memory_order(nest)
    depths = dict.fromkeys([(ordered[-1],), _suffixes(ordered)[-1], tuple(ordered)])
    if len(ordered) > 1 and _is_packed(nest, *ordered[-2:]):
        # Taking the same part of consecutive words needs no shuffle.
        depths[(*ordered[:-2], ordered[-1], ordered[-2])] = None
    spatial = [*_spatial_groups(nest, free), ()]
    for columns, rows in itertools.product(spatial, spatial):
        terms = update.split(rows, columns)
        if not set(rows).isdisjoint(columns) or len(terms.inputs) != 2:
            continue
        for (a, b), depth, micro in itertools.product(
            itertools.permutations(terms.inputs), depths, micros
        ):
            groups = dict(zip(ROLES, (rows, columns, depth), strict=True))
            if {role for role in ROLES if groups[role]} != {x.role for x in micro.digits}:
                continue
            is_a = all(a.uses([x]) for x in (*rows, *depth)) and not a.uses(columns)
            is_b = all(b.uses([x]) for x in (*columns, *depth)) and not b.uses(rows)
            is_one_call = len(depth) == len(ordered) and (
                micro.takes_any_depth
                or (volume(depth) <= micro.tile(Role.DEPTH) and not depth[0].is_symbolic)
            )
            if micro.has_init and not (is_one_call and nest.block.init):
                continue
            if is_a and is_b and micro.matches(store, (a.expr, b.expr), nest.facts):
                axes = _positions(nest, columns, rows, depth)
                height, width, step = map(micro.tile, ROLES)
                tile = Tile("columns", *axes, micro.name, width, height, step)
                yield TiledNest(nest, tile, terms._replace(inputs=(a, b)), micro)
