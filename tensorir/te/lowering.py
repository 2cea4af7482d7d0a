"""Applies the steps that stages have recorded to a `Schedule`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tensorir.driver.build import build as build_program
from tensorir.errors import ScheduleError, TensorIRError
from tensorir.ir import IRModule, PrimFunc
from tensorir.runtime import Kernel
from tensorir.schedule import BlockRV, LoopRV, Schedule
from tensorir.schedule.trace import as_list
from tensorir.target import TargetSpec
from tensorir.te.blocks import checked_arguments, function_of
from tensorir.te.stages import Request, Stage, StageSchedule
from tensorir.te.tensors import Axis, Tensor
from tensorir.te.values import Variable, require_name

Loops = dict[Axis, LoopRV]


def lower(
    sch: StageSchedule,
    args: Sequence[Tensor | Variable],
    name: str = "main",
    simple_mode: bool = False,
) -> PrimFunc:
    """Return the scheduled function with these parameters. TVM's `simple_mode` is ignored."""
    if not isinstance(sch, StageSchedule):
        raise TensorIRError(f"te.lower takes the result of te.create_schedule, not {sch!r}")
    stages, given = sch.stages, {x for x in checked_arguments(args) if isinstance(x, Tensor)}
    computed = {tensor for stage in stages for tensor in stage._step.outputs}
    for tensor in given - computed:
        if not tensor.op.is_placeholder:
            raise TensorIRError(
                f"{tensor.name} is a parameter, but no output of the schedule needs it"
            )
    for op in sch.outputs:
        if given.isdisjoint(sch[op]._step.outputs):
            raise TensorIRError(f"{op.name} is an output, but is not among the parameters")
    steps = [stage._step for stage in stages]
    # A result that nothing reads has no place in a consumer's loop.
    placed = {x for stage in stages if stage._place != "root" for x in stage._step.outputs}
    unread = placed - given - {tensor for step in steps for tensor in step.inputs}
    func, names = function_of(steps, args, require_name(name), unread)
    schedule = Schedule(IRModule({name: func}))
    blocks = {x: [*map(schedule.get_block, own)] for x, own in zip(stages, names, strict=True)}

    for stage in (stage for stage in stages if stage._place == "inline"):
        for block in blocks.pop(stage):
            with _explained(stage, "compute_inline()"):
                schedule.compute_inline(block)
    # A stage is placed in the loops of its consumers, so those are scheduled first.
    nests: dict[Stage, list[Loops]] = {}
    for stage in reversed(blocks):
        nests[stage] = [_shaped(schedule, stage, block, nests) for block in blocks[stage]]
    for stage, own in nests.items():
        for block, loops in zip(blocks[stage], own, strict=True):
            marks = [mark for mark in stage._marks.values() if mark.primitive != "bind"]
            _apply(schedule, stage, marks, loops)
            _lift_init(schedule, stage, block, loops)
    return schedule.mod[name]


def build(
    sch: StageSchedule,
    args: Sequence[Tensor | Variable],
    target: TargetSpec = "llvm",
    name: str = "main",
) -> Kernel:
    """`lower`, and then `tensorir.build`."""
    return build_program(lower(sch, args, name), target)


@contextmanager
def _explained(stage: Stage, text: str) -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        cause = f"s[{stage.op.name}].{text} is refused: {error.cause}"
        raise ScheduleError(cause, place=error.place, hint=error.hint) from None


def _shaped(sch: Schedule, stage: Stage, block: BlockRV, nests: dict[Stage, list[Loops]]) -> Loops:
    if isinstance(stage._place, tuple):
        parent, axis = stage._place
        with _explained(stage, f"compute_at(s[{parent.op.name}], {axis.name})"):
            if len(nests.get(parent, ())) != 1 or axis not in parent._leaves:
                raise ScheduleError(f"{parent.op.name} has no such loop around a consumer")
            sch.compute_at(block, nests[parent][0][axis], preserve_unit_loops=True)
    axes = *stage.op.axis, *stage.op.reduce_axis
    loops = dict(zip(reversed(axes), reversed(sch.get_loops(block)), strict=False))
    _apply(sch, stage, stage._shaping, loops)
    for name, hint in stage._hints:
        with _explained(stage, name):
            hint(sch, block)
    bindings = [mark for mark in stage._marks.values() if mark.primitive == "bind"]
    _apply(sch, stage, bindings, loops)  # Fetches to shared memory depend on the bindings.
    return loops


def _apply(sch: Schedule, stage: Stage, requests: Sequence[Request], loops: Loops) -> None:
    for primitive, axes, arguments, results in requests:
        with _explained(stage, f"{primitive}({', '.join(axis.name for axis in axes)})"):
            made = getattr(sch, primitive)(*(loops[axis] for axis in axes), *arguments)
        loops.update(zip(results, as_list(made), strict=True))


def _lift_init(sch: Schedule, stage: Stage, block: BlockRV, loops: Loops) -> None:
    """Hoist a reduction's init into its own loops, unless it is a cross-thread reduction."""
    reducing = [axis for axis in stage._leaves if axis._reduces]
    if reducing and all(stage._marks.get(axis, ("",))[0] != "bind" for axis in reducing):
        with suppress(ScheduleError):  # The program is correct without this step.
            sch.decompose_reduction(block, loops[reducing[0]])
