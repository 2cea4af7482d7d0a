"""Inline elementwise blocks ("maps") where recomputing a value is cheaper than storing it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.matching import Contraction
from tensorir.auto.stages.nest import Nest, volume
from tensorir.ir import Buffer
from tensorir.schedule.handles import BlockRV

_MOST_WORK = 400  # in one block; more would cost more compile time than it saves


class _CostModel(NamedTuple):
    """Work is counted in additions."""

    round_trip: int  # storing a value and fetching it again: from the cache, or in the next kernel
    load: int  # 0 if loads are not counted, however they are strided or masked
    hoists: bool  # whether a value is computed once if the reader's innermost loop does not move it
    free_in_rows: int  # A map this cheap is always inlined into reductions and broadcasts.
    is_tuned: bool  # whether a search may try both options when they are close


_CPU = _CostModel(round_trip=4, load=1, hoists=True, free_in_rows=-1, is_tuned=True)
_GPU = _CostModel(round_trip=48, load=0, hoists=False, free_in_rows=8, is_tuned=False)


def skip_inserted_zeros(sketch: Sketch, names: Mapping[BlockRV, str]) -> dict[BlockRV, str]:
    """Split each transposed convolution into one dense one per phase. Returns the new blocks."""
    result: dict[BlockRV, str] = {}
    sparse: dict[Buffer, list[BlockRV]] = {}  # the maps that produce it, last first
    for block, name in names.items():
        nest = sketch.nest(block)
        maps = [found for operand in nest.inputs for found in sparse.get(operand.buffer, ())]
        conditions = [poly for operand in nest.inputs for poly in operand.conditions]
        is_periodic = any(atom.kind == "%" for poly in conditions for atom in poly.atoms)
        if nest.is_map and (maps or is_periodic):
            sparse[nest.outputs[0].buffer] = [block, *maps]
        elif nest.reducing and (maps or is_periodic):
            made = sketch.attempt(_decompose, sketch, block, maps)
            result = {b: old for b, old in result.items() if not made or b not in maps}
            result |= {new: f"{name}/{n}" for n, new in enumerate(made or ())}
        result[block] = name
    return result


def _decompose(sketch: Sketch, block: BlockRV, maps: Sequence[BlockRV]) -> list[BlockRV]:
    for producer in maps:
        sketch.sch.compute_inline(producer)
    return sketch.sch.decompose_dilation(block)


def inline_maps(sketch: Sketch, names: Mapping[BlockRV, str]) -> dict[BlockRV, Nest]:
    """Inline each map for which that is cheaper. Returns the remaining blocks, in order."""
    model = _GPU if sketch.machine.target.gpu else _CPU
    nests = {block: sketch.nest(block) for block in names}
    for block in names:
        nest = nests[block]
        if not nest.is_map or nest.outputs[0].buffer in sketch.func.params:
            continue
        buffer = nest.outputs[0].buffer
        readers = {b: n for b, n in nests.items() if any(x.buffer is buffer for x in n.inputs)}
        if not readers or any(map(_has_packing, readers.values())):
            continue
        if any(reader.arithmetic + nest.arithmetic > _MOST_WORK for reader in readers.values()):
            continue
        costs = _costs(model, nest, list(readers.values()))
        choice = f"{names[block]}.inline"
        is_wanted = sketch.choices.choose(choice, costs) if model.is_tuned else True in costs
        if is_wanted and sketch.succeeds(sketch.sch.compute_inline, block):
            del nests[block]
            nests |= {reader: sketch.nest(reader) for reader in readers}
    return nests


def _has_packing(reader: Nest) -> bool:
    """Whether its inputs will be packed. The packing copy then computes the producer instead."""
    found = Contraction.of(reader)
    if found is None:
        return False
    return found.is_product or any(
        atom.kind == "//" for x in reader.inputs for index in x.indices for atom in index.atoms
    )


def _costs(model: _CostModel, nest: Nest, readers: Sequence[Nest]) -> dict[bool, float]:
    """The work with a map inlined (True) and stored (False). A clear loser is left out."""
    uses, size, work = 0, volume(nest.axes), nest.arithmetic
    for reader in readers:
        for operand in (x for x in reader.inputs if x.buffer is nest.outputs[0].buffer):
            is_hoisted = model.hoists and reader.axes and not operand.uses(reader.axes[-1])
            uses += volume(reader.axes[:-1] if is_hoisted else reader.axes)
    if work <= model.free_in_rows and all(x.reducing or volume(x.axes) > size for x in readers):
        return {True: 1}
    if model.load:
        work = max(work + model.load * len(nest.inputs), 1)
        for axis, operand in itertools.product(nest.axes[-1:], nest.inputs):
            work += 8 * (operand.stride(axis) not in (-1, 0, 1))
            work += 2 * any(axis.var in poly.variables for poly in operand.conditions)
    inlined, stored = uses * work, uses * model.load + size * (work + model.round_trip)
    if model.is_tuned and uses > size and max(inlined, stored) < 2 * min(inlined, stored):
        return {True: inlined, False: stored}
    return {True: inlined} if inlined <= stored else {False: stored}
