"""Accumulate sums of narrow floats in float32, before any rule reorders their terms.

Partial sums can be far larger than the running sum in the original order. With 16 bits they would
overflow, or lose most of the result.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorir.analysis.reductions import reduction_of
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.matching import Contraction
from tensorir.auto.stages.nest import Nest
from tensorir.ir import Buffer, Store
from tensorir.schedule.handles import BlockRV


def widen(sketch: Sketch, names: Mapping[BlockRV, str]) -> dict[BlockRV, str]:
    """Returns the blocks for the other rules, with the copies to and from float32. A sum that
    cannot be widened is left out, so that it keeps its order."""
    result: dict[BlockRV, str] = {}
    for block, name in names.items():
        narrow = narrow_sums(sketch, block)
        blocks = sketch.attempt(_widen, sketch, block, narrow) if narrow else [block]
        for position, new in enumerate(blocks or ()):
            result[new] = name if new is block else f"{name}/float32/{position}"
    return result


def narrow_sums(sketch: Sketch, handle: BlockRV) -> list[Buffer]:
    """The outputs that must be widened before the rules see the block."""
    block = sketch.sch.get(handle)
    stores = (x for x in block.body if isinstance(x, Store) and x.buffer.dtype.is_float)
    narrow = [
        store.buffer
        for store in stores
        if store.buffer.dtype.bits < 32
        and (found := reduction_of(store, block))
        and found.op in ("+", "*")
    ]
    return narrow if narrow and not _keeps_order(sketch, sketch.nest(handle)) else []


def _keeps_order(sketch: Sketch, nest: Nest) -> bool:
    """Whether the rules will add the terms in order: there is one term, or one reduction axis and a
    micro-kernel for these types. A tensor core does not add in order."""
    if len(nest.reducing) != 1 or sketch.machine.target.gpu:
        return not nest.reducing
    product = Contraction.of(nest)
    if product is None or not product.is_product:
        return False
    return any(product.kernels(sketch.allowed_intrinsics()))


def _widen(sketch: Sketch, block: BlockRV, buffers: list[Buffer]) -> list[BlockRV]:
    """Returns the block and its new copies, in order."""
    sch, blocks = sketch.sch, [block]
    for buffer in buffers:
        index = [region.buffer for region in sch.get(block).writes].index(buffer)
        if copy := sketch.attempt(sch.cache_write, block, index, "global"):
            blocks.insert(blocks.index(block) + 1, copy)
        else:  # It adds to the old values.
            position = blocks.index(block)
            before, after = sch.cache_inplace(block, buffer.name, "global")
            blocks[position : position + 1] = before, block, after
        sch.widen_accumulator(block, index)
    return blocks
