"""`preferred_layouts`: ask the planner how it would like constant operands to be stored."""

from __future__ import annotations

from collections.abc import Iterable

from tensorir.auto.auto_schedule import make_space
from tensorir.auto.choices import Choices
from tensorir.auto.cpu import scopes
from tensorir.auto.sketch import Sketch
from tensorir.errors import ScheduleError, TensorIRError, suggest
from tensorir.ir import Buffer, IRModule, PrimFunc
from tensorir.schedule import IndexMap, Schedule
from tensorir.target import Target, TargetSpec


def preferred_layouts(
    func: IRModule | PrimFunc,
    constants: Iterable[str],
    target: TargetSpec = "llvm",
    *,
    intrinsics: Iterable[str] | None = None,
) -> dict[str, IndexMap]:
    """For each parameter named in `constants` that is better packed ahead of time, the index map to
    give to `transform_layout`. A parameter that is best as it is has no entry."""
    space, sch = make_space(Target(target), (), intrinsics, None), Schedule(func, seed=0)
    if space.machine.target.gpu or space.machine.target.accelerator:
        raise TensorIRError(f'layouts are planned only for CPUs, and the target is "{target}"')
    if isinstance(constants, str):
        raise TensorIRError("constants must be a list of names", hint="Put a single one in a list.")
    sketch = Sketch(sch, space.machine, Choices(), space.intrinsics)
    original, known = sch.copy(), {buffer.name: buffer for buffer in sketch.func.buffers}
    for name in constants:
        if name not in known:
            cause = f"{sketch.func.name} has no buffer parameter {name!r}"
            raise TensorIRError(cause, hint=suggest(str(name), known))
        if any(access.is_write for access in sketch.program.accesses_to(known[name])):
            raise TensorIRError(f"{name} is not constant: {sketch.func.name} writes it")
        sketch.layouts[known[name]] = None
    names = {block: block.name for block in sketch.blocks() if sketch.is_open(block)}
    scopes.schedule_function(sketch, names)
    found = sketch.layouts.items()
    return {
        x.name: layout
        for x, layout in found
        if layout and _applies(original, sketch.root, x, layout)
    }


def _applies(original: Schedule, root: str, buffer: Buffer, layout: IndexMap) -> bool:
    """A layout that was planned for one block may not cover the elements that another reads."""
    sch = original.copy()
    try:
        sch.transform_layout(root, buffer.name, layout)
    except ScheduleError:
        return False
    return True
