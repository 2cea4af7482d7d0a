"""Kernels for the raised nests that are not one box: a serial loop around them runs on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorir.analysis import threads
from tensorir.analysis.sites import leaves
from tensorir.auto.gpu import binding
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import covering
from tensorir.errors import ScheduleError
from tensorir.ir import Allocate, Block, Body, For, If, Stmt
from tensorir.ir.traverse import substmts
from tensorir.schedule import nests
from tensorir.schedule.handles import BlockRV, LoopRV
from tensorir.schedule.raising.nests import is_index_condition

_PRIVATE_ELEMENTS = 4096


def bind_nest(sketch: Sketch, loop: For) -> list[str]:
    """Returns what it did, in words."""
    chain = [sketch.handle(x) for x in nests.chain_from(loop)]
    names = spread_free_loops(sketch, chain)
    if names:
        return [f"threads share {', '.join(names)}"]
    if (said := sketch.attempt(_from_host, sketch, loop)) is not None:
        return [f"{loop.loop_var.name} runs on the host", *said]
    if not sketch.program.all_loops(loop) and (said := sketch.attempt(_in_waves, sketch, loop)):
        return ["skewed into a wavefront, whose steps the host launches", *said]
    sketch.attempt(on_one_thread, sketch, chain[0])
    return [f"{loop.loop_var.name} runs on one thread, as none of its loops is parallel"]


def _from_host(sketch: Sketch, loop: For) -> list[str]:
    """Each iteration launches kernels, of which at least one must be worth that."""
    is_known = loop.min.is_index and loop.extent.is_index
    if not is_known or any(map(leaves, loop.body)):
        raise ScheduleError("the host cannot run the loop")
    said = [x for inner in _inner_loops(loop.body) for x in bind_nest(sketch, inner)]
    now = sketch.sch.get(sketch.handle(loop))
    if not any(map(_has_threads, substmts(now.body))):
        raise ScheduleError("no loop inside it is parallel")
    for block in sketch.sch.get_child_blocks(sketch.handle(loop)):
        if not any(map(threads.is_bound, sketch.program.paths[block.id])):
            on_one_thread(sketch, block)
    return said


def _inner_loops(body: Body) -> Iterator[For]:
    for stmt in body:
        if isinstance(stmt, For):
            yield stmt
        elif isinstance(stmt, If) and is_index_condition(stmt.condition):
            yield from _inner_loops((*stmt.then_case, *stmt.else_case))
        elif not (
            isinstance(stmt, Block)
            or (isinstance(stmt, Allocate) and stmt.buffer.scope == "global")
        ):
            raise ScheduleError("the host cannot run a statement of the loop")


def _in_waves(sketch: Sketch, loop: For) -> list[str]:
    from tensorir.auto.affine.wavefronts import skew_to_wavefront  # It imports isl, which is slow.

    return [said for top in skew_to_wavefront(sketch, loop) for said in _from_host(sketch, top)]


def _has_threads(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.thread == "threadIdx.x" and not stmt.is_unit


def spread_free_loops(sketch: Sketch, loops: Sequence[LoopRV]) -> list[str]:
    """Bind the parallel ones among some nested loops to threads. Returns the names of those."""
    free = [loop for loop in loops if _is_parallel(sketch, loop)]
    for chosen in (x for x in (free, free[:1], free[-1:]) if x):
        if sketch.succeeds(_spread, sketch, loops, chosen):
            return [loop.name for loop in chosen]
    return []


def _is_parallel(sketch: Sketch, loop: LoopRV) -> bool:
    try:
        sketch.sch.copy().parallel(loop)
    except ScheduleError:
        return False
    return not _needs_large_private_array(sketch, sketch.sch.get(loop))


def _needs_large_private_array(sketch: Sketch, loop: For) -> bool:
    """Whether all iterations write the same part of a temporary that does not fit in a thread."""
    for access in sketch.program.accesses_in(loop):
        if access.is_write and access.memory.is_temporary and not loop.is_unit:
            buffer, indices = access.buffer, access.indices or ()
            sizes = [x.value for x in access.site.polys(buffer.shape)]
            is_small = None not in sizes and math.prod(filter(None, sizes)) <= _PRIVATE_ELEMENTS
            if not is_small and not any(x.varies({loop.loop_var}) for x in indices):
                return True
    return False


def _spread(sketch: Sketch, loops: Sequence[LoopRV], outer: Sequence[LoopRV]) -> None:
    around = loops[: loops.index(outer[-1])]
    sketch.reorder(*outer, *(loop for loop in around if loop not in outer))
    if any(x not in outer for x in around) and not all(_is_parallel(sketch, x) for x in outer):
        raise ScheduleError("outside the serial loops it carries a reduction")
    loop = sketch.fused(outer)
    count = covering(sketch.size(loop), min(binding.most_threads(sketch), 128))
    binding.to_blocks(sketch, binding.split_among(sketch, loop, {"threadIdx.x": count}))


def on_one_thread(sketch: Sketch, top: BlockRV | LoopRV) -> None:
    sketch.sch.bind(sketch.sch.add_unit_loop(top), "blockIdx.x")
