"""A loop over the entries of a sparse row, around a dense axis: keep the sums in registers."""

from __future__ import annotations

from tensorir.auto.sketch import Sketch
from tensorir.ir import Block, For
from tensorir.ir.traverse import variables
from tensorir.schedule import nests


def over_dense_axis(sketch: Sketch, top: For) -> list[str]:
    """If a nest of two loops is such a product, put vectors along the dense axis inside the loop
    over the entries. Returns what it did, in words."""
    chain, sch = nests.chain_from(top), sketch.sch
    sparse, dense = chain[0], chain[-1]
    if not sparse.is_ragged:
        sparse, dense = dense, sparse
    is_pair = len(chain) == 2 and sparse.is_ragged and not dense.is_ragged
    if not is_pair or [type(stmt) for stmt in chain[-1].body] != [Block]:
        return []
    entries, columns = sketch.handle(sparse), sketch.handle(dense)
    (block,) = sch.get_child_blocks(entries)
    nest = sketch.nest(block)
    axis = next((x for x in nest.axes if x.loop is dense), None)
    if axis is None or sparse.loop_var in variables(dense.min, dense.extent) or nest.has_loops:
        return []
    if len(nest.outputs) != 1 or nest.outputs[0].stride(axis) != 1:
        return []
    sketch.reorder(entries, columns)
    # A row makes one pass over its entries for each tile of columns. A partial tile is masked.
    most = sketch.machine.lanes(nest.dtype) * sketch.machine.registers // 2
    if axis.is_symbolic or axis.size > most:
        tiles, columns = sch.split(columns, [None, most // 2 if axis.is_symbolic else most])
        sch.reorder(tiles, entries)
    for copy in sch.pack_write(block, entries, [[columns]]):
        sch.vectorize(sch.get_loops(copy)[-1])
    sch.vectorize(columns)
    return [
        f"vectorized {dense.loop_var.name} inside {sparse.loop_var.name}, with sums in registers"
    ]
