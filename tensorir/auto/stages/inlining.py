"""Computing a map where it is read, when that is less work than storing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.matching import Contraction
from tensorir.auto.stages.nest import Nest, volume
from tensorir.ir import Buffer
from tensorir.schedule.handles import BlockRV

_ROUND_TRIP = 4  # the work of storing a value and having it in the cache again
_MOST_WORK = 400  # in one block, past which compiling it takes longer than it can save


def skip_inserted_zeros(sketch: Sketch, names: Mapping[BlockRV, str]) -> dict[BlockRV, str]:
    """Make each transposed convolution a dense one for each phase. Returns the blocks then."""
    result: dict[BlockRV, str] = {}
    sparse: dict[Buffer, list[BlockRV]] = {}  # The maps that lead to it, the last first.
    for block, name in names.items():
        nest = sketch.nest(block)
        maps = [found for operand in nest.inputs for found in sparse.get(operand.buffer, ())]
        conditions = [poly for operand in nest.inputs for poly in operand.conditions]
        is_periodic = any(atom.kind == "%" for poly in conditions for atom in poly.atoms)
        if nest.is_map and (maps or is_periodic):
            sparse[nest.outputs[0].buffer] = [block, *maps]
        elif nest.reducing and (maps or is_periodic):
            made = sketch.attempt(partial(_decompose, sketch, block, maps))
            result = {b: old for b, old in result.items() if not made or b not in maps}
            result |= {new: f"{name}/{n}" for n, new in enumerate(made or ())}
        result[block] = name
    return result


def _decompose(sketch: Sketch, block: BlockRV, maps: Sequence[BlockRV]) -> list[BlockRV]:
    for producer in maps:
        sketch.sch.compute_inline(producer)
    return sketch.sch.decompose_dilation(block)


def inline_maps(sketch: Sketch, names: Mapping[BlockRV, str]) -> dict[BlockRV, Nest]:
    """The blocks that are left, in order."""
    nests = {block: sketch.nest(block) for block in names}
    for block in names:
        nest = nests[block]
        if not nest.is_map or nest.outputs[0].buffer in sketch.func.params:
            continue
        buffer = nest.outputs[0].buffer
        readers = {b: n for b, n in nests.items() if any(x.buffer is buffer for x in n.inputs)}
        if not readers or any(map(has_packing, readers.values())):
            continue
        if any(reader.arithmetic + nest.arithmetic > _MOST_WORK for reader in readers.values()):
            continue
        uses = sum(_uses(reader, nest) for reader in readers.values())
        costs = {True: uses * _work(nest), False: uses + volume(nest.axes) * _stored_work(nest)}
        is_close = max(costs.values()) < 2 * min(costs.values()) and uses > volume(nest.axes)
        if not is_close:
            del costs[max(costs, key=costs.__getitem__)]

        def inline(block: BlockRV = block) -> bool:
            sketch.sch.compute_inline(block)
            return True

        if sketch.choices.choose(f"{names[block]}.inline", costs) and sketch.attempt(inline):
            del nests[block]
            nests |= {reader: sketch.nest(reader) for reader in readers}
    return nests


def has_packing(reader: Nest) -> bool:
    """A product reads each element many times; the copy that packs it will compute it instead."""
    found = Contraction.of(reader)
    if found is None:
        return False
    return found.is_product or any(
        atom.kind == "//" for x in reader.inputs for index in x.indices for atom in index.atoms
    )


def _uses(reader: Nest, producer: Nest) -> float:
    """How often a reader needs a value. One that its innermost loop does not move is kept."""
    operands = [x for x in reader.inputs if x.buffer is producer.outputs[0].buffer]
    return sum(
        volume(reader.axes if not reader.axes or x.uses(reader.axes[-1]) else reader.axes[:-1])
        for x in operands
    )


def _work(nest: Nest) -> float:
    work = max(nest.arithmetic + len(nest.inputs), 1)
    for axis in nest.axes[-1:]:
        for operand in nest.inputs:
            work += 8 * (operand.stride(axis) not in (-1, 0, 1))
            work += 2 * any(axis.var in poly.variables for poly in operand.conditions)
    return work


def _stored_work(nest: Nest) -> float:
    return _work(nest) + _ROUND_TRIP
