"""The loop over the entries of a sparse row. Its sums are kept in vector registers."""

from __future__ import annotations

from tensorir.auto.cost.machine import LINE
from tensorir.auto.sketch import Sketch
from tensorir.ir import Block, For
from tensorir.ir.traverse import variables
from tensorir.schedule import nests
from tensorir.schedule.handles import BlockRV, LoopRV


def schedule_row(sketch: Sketch, top: For) -> list[str]:
    """If a nest is such a loop, alone or with a dense one, schedule it and say what was done."""
    chain = nests.chain_from(top)
    sparse, dense = ([x for x in chain if x.is_ragged == side] for side in (True, False))
    if len(sparse) != 1 or len(dense) > 1 or [type(stmt) for stmt in chain[-1].body] != [Block]:
        return []
    entries = sketch.handle(sparse[0])
    (block,) = sketch.sch.get_child_blocks(entries)
    nest = sketch.nest(block)
    if nest.has_loops:
        return []
    if not dense:
        if not (nest.reducing and nest.commutes) or nest.has_narrow_sum:
            return []
        sketch.sch.vectorize_reduction(entries)
        return [f"vectorized {entries.name} with partial sums"]
    axis = next((x for x in nest.axes if x.loop is dense[0]), None)
    if axis is None or sparse[0].loop_var in variables(dense[0].min, dense[0].extent):
        return []
    if len(nest.outputs) != 1 or nest.outputs[0].stride(axis) != 1:
        return []
    columns, machine = sketch.handle(dense[0]), sketch.machine
    said = f"vectorized {columns.name} inside {entries.name}, with sums in registers"
    sketch.reorder(entries, columns)
    # A row makes one pass over its entries for each tile of columns.
    most = machine.lanes(nest.dtype) * machine.registers // 2
    if axis.is_symbolic:
        tile = min(most, 4 * LINE // nest.dtype.bytes)
        while tile > machine.lanes(nest.dtype):  # What is left gets tiles of half the size.
            columns = _in_tiles(sketch, entries, columns, tile)
            _in_registers(sketch, sketch.sch.separate_full_tiles(entries))
            tile //= 2
        _in_tiles(sketch, entries, columns, tile)
    elif axis.size > most:
        _in_tiles(sketch, entries, columns, most)
    _in_registers(sketch, block)
    return [said]


def _in_tiles(sketch: Sketch, entries: LoopRV, columns: LoopRV, size: int) -> LoopRV:
    """Returns the loop within a tile."""
    tiles, inner = sketch.sch.split(columns, [None, size])
    sketch.sch.reorder(tiles, entries)
    return inner


def _in_registers(sketch: Sketch, block: BlockRV) -> None:
    sch = sketch.sch
    *_, entries, columns = sch.get_loops(block)
    for copy in sch.pack_write(block, entries, [[columns]]):
        sch.vectorize(sch.get_loops(copy)[-1])
    sch.vectorize(columns)
