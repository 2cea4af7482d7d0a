"""The order in which rules are tried. The last gives a statement one thread, and cannot fail."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tensorir.analysis import threads
from tensorir.auto.gpu import binding, maps, products, reductions
from tensorir.auto.sketch import AnchorStage, Sketch
from tensorir.auto.stages import grouping, inlining
from tensorir.auto.stages.matching import is_product
from tensorir.auto.stages.nest import Nest, volume
from tensorir.errors import ScheduleError
from tensorir.ir import Block, For, While
from tensorir.ir.traverse import substmts
from tensorir.schedule.handles import BlockRV, LoopRV

_MOST_WORK = 400  # in one block, past which compiling it takes longer than it can save
_ROUND_TRIP = 48  # the work of storing a value in one kernel and loading it in the next
_LONGEST_CHAIN = 6  # of reductions in one kernel


def schedule_kernels(sketch: Sketch, names: Mapping[BlockRV, str]) -> None:
    nests = _inline_maps(sketch, {b: name for b, name in names.items() if sketch.nest(b).is_whole})
    pending = grouping.stages(sketch, nests, names)
    while pending:
        count = _over_rows(sketch, pending)
        if not count:
            _alone(sketch, pending[0])
        pending = pending[count or 1 :]
    _bind_the_rest(sketch)


def _inline_maps(sketch: Sketch, names: Mapping[BlockRV, str]) -> dict[BlockRV, Nest]:
    """The blocks that are left. A product computes its feeders as it fetches them."""
    nests = {block: sketch.nest(block) for block in names}
    for block in names:
        nest = nests[block]
        if not nest.is_map or (buffer := nest.outputs[0].buffer) in sketch.func.params:
            continue
        readers = {b: n for b, n in nests.items() if any(x.buffer is buffer for x in n.inputs)}
        if not readers or any(
            inlining.has_packing(n) or n.arithmetic + nest.arithmetic > _MOST_WORK
            for n in readers.values()
        ):
            continue
        uses = sum(volume(n.axes) for n in readers.values() for x in n.inputs if x.buffer is buffer)
        is_of_rows = all(n.reducing or volume(n.axes) > volume(nest.axes) for n in readers.values())
        is_cheap = uses * nest.arithmetic <= volume(nest.axes) * (nest.arithmetic + _ROUND_TRIP)
        if (is_cheap or (is_of_rows and nest.arithmetic <= 8)) and _inline(sketch, block):
            del nests[block]
            nests |= {reader: sketch.nest(reader) for reader in readers}
    return nests


def _inline(sketch: Sketch, block: BlockRV) -> bool:
    sketch.attempt(partial(sketch.sch.compute_inline, block))
    return block.id not in sketch.program.paths


def _over_rows(sketch: Sketch, stages: Sequence[AnchorStage]) -> int:
    """How many of the first stages became one kernel."""
    for count, stage in enumerate(stages[: _LONGEST_CHAIN + 1]):
        nest = sketch.nest(stage.block)
        if stage.feeders or not _is_flat(nest):
            break
        if nest.is_map and count:
            rule = partial(reductions.over_rows, sketch, stages[:count], stage)
            return count + 1 if sketch.attempt(rule) else 0
        if is_product(nest) or not reductions.runs_along_rows(nest):
            break
    return 0


def _is_flat(nest: Nest) -> bool:
    has_loops = any(isinstance(s, For | While | Block) for s in substmts(nest.block.body))
    is_scattered = any(output.offset.is_data for output in nest.outputs)
    return nest.is_scalar and bool(nest.outputs) and not has_loops and not is_scattered


def _alone(sketch: Sketch, stage: AnchorStage) -> None:
    nest = sketch.nest(stage.block)

    def first_of(*rules: Callable[[Sketch, AnchorStage], bool]) -> bool:
        return any(sketch.attempt(partial(rule, sketch, stage)) for rule in rules)

    if not _is_flat(nest):
        return
    if nest.reducing and first_of(_product_in_parts):
        _separately(sketch, stage.name, stage.feeders)
        _reduce(sketch, stage)
        return
    if nest.reducing and first_of(_product):
        _separately(sketch, stage.name, stage.feeders)
        return
    _separately(sketch, stage.name, stage.feeders)
    if not nest.reducing:
        first_of(maps.transposed, maps.elementwise)
        return
    if part := sketch.attempt(partial(reductions.in_parts, sketch, stage)):
        _reduce(sketch, AnchorStage(part, f"{stage.name}/parts"))
    _reduce(sketch, stage)


def _product(sketch: Sketch, stage: AnchorStage) -> bool:
    on_tensor_cores = partial(products.schedule, sketch, stage, use_tensor_cores=True)
    return sketch.attempt(on_tensor_cores) or products.schedule(sketch, stage, False)


def _product_in_parts(sketch: Sketch, stage: AnchorStage) -> bool:
    return _product(sketch, products.in_parts(sketch, stage))


def _reduce(sketch: Sketch, stage: AnchorStage) -> None:
    is_shared = reductions.is_worth_sharing(sketch.nest(stage.block))
    for rule in [reductions.across_threads] * is_shared + [maps.elementwise]:
        if sketch.attempt(partial(rule, sketch, stage)):
            return
    if stage.epilogue is not None:
        _reduce(sketch, AnchorStage(stage.block, f"{stage.name}/alone"))
        _separately(sketch, f"{stage.name}/after", [stage.epilogue])


def _separately(sketch: Sketch, name: str, blocks: Sequence[BlockRV]) -> None:
    for position, block in enumerate(blocks):
        if block.id in sketch.program.paths:
            _alone(sketch, AnchorStage(block, f"{name}/{position}"))


def _bind_the_rest(sketch: Sketch) -> None:
    """Whatever is not in a kernel yet: its outermost loop over threads, or else all on one."""
    sch, root = sketch.sch, sketch.func.body[0] if len(sketch.func.body) == 1 else None
    if not isinstance(root, Block):
        return
    for position, block in enumerate(
        sketch.attempt(lambda: sch.get_child_blocks(root.name_hint)) or []
    ):
        if (
            not _is_launched(sketch, block)
            and sketch.is_open(block)
            and sketch.nest(block).is_whole
        ):
            _alone(sketch, AnchorStage(block, f"rest/{position}"))
        if not _is_launched(sketch, block):
            loops = sch.get_loops(block)
            free = [loop for loop in loops if _is_parallel(sketch, loop)]
            options = free, free[:1], free[-1:]
            if not any(sketch.attempt(partial(_spread, sketch, loops, x)) for x in options if x):
                sketch.attempt(partial(_on_one_thread, sketch, loops[0] if loops else block))


def _is_launched(sketch: Sketch, block: BlockRV) -> bool:
    path = sketch.program.paths.get(block.id)
    return path is None or any(map(threads.is_bound, substmts(path[1:2])))


def _is_parallel(sketch: Sketch, loop: LoopRV) -> bool:
    try:
        sketch.sch.copy().parallel(loop)
    except ScheduleError:
        return False
    return True


def _spread(sketch: Sketch, loops: Sequence[LoopRV], outer: Sequence[LoopRV]) -> bool:
    around = loops[: loops.index(outer[-1])]
    sketch.reorder(*outer, *(loop for loop in around if loop not in outer))
    loop = binding.fused(sketch, outer)
    count = binding.covering(sketch.size(loop), min(binding.most_threads(sketch), 128))
    sketch.sch.bind(binding.split_among(sketch, loop, {"threadIdx.x": count}), "blockIdx.x")
    return True


def _on_one_thread(sketch: Sketch, top: BlockRV | LoopRV) -> None:
    sketch.sch.bind(sketch.sch.add_unit_loop(top), "blockIdx.x")
