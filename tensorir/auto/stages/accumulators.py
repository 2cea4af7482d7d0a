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
    """Returns the blocks for the other rules, with the copies that round the results. A sum that
    cannot be widened is left out, so that it keeps its order."""
    result: dict[BlockRV, str] = {}
    for block, name in names.items():
        narrow = _narrow_sums(sketch, block)
        copies = sketch.attempt(_widen, sketch, block, narrow) if narrow else []
        if copies is not None:
            result[block] = name
            result |= {copy: f"{name}/rounded{n}" for n, copy in enumerate(reversed(copies))}
    return result


def _narrow_sums(sketch: Sketch, handle: BlockRV) -> list[Buffer]:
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
    sch, copies = sketch.sch, []
    for buffer in buffers:
        index = [region.buffer for region in sch.get(block).writes].index(buffer)
        copies.append(sch.cache_write(block, index, "global"))
        sch.widen_accumulator(block, index)
    return copies
