"""Find neighbouring nests that each read all of one large array once, and so could share a pass.

The planner of stages fuses them if each works row by row. Here one of them sums over the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Nest
from tensorir.ir import Block, Buffer, For, Stmt
from tensorir.schedule import nests


def groups(sketch: Sketch, tops: Sequence[Stmt]) -> Iterator[list[Stmt]]:
    """Divide some statements of the root into runs. Most have one statement."""
    described = [_described(sketch, top) for top in tops]
    body, start = sketch.sch.get(sketch.root).body if tops else (), 0
    while start < len(tops):
        shared, stop = _streamed(sketch, described[start]), start + 1
        for position in range(start + 1, len(tops) if shared else 0):
            nest = described[position]
            if nest is None or body.index(tops[position]) != body.index(tops[position - 1]) + 1:
                break
            if not shared.isdisjoint(_streamed(sketch, nest)):
                stop = position + 1
            elif len(nest.axes) > 1:
                break
        run = [nest for nest in described[start:stop] if nest and len(nest.axes) > 1]
        stop = stop if any(map(_sums_over_rows, run)) else start + 1
        yield list(tops[start:stop])
        start = stop


def _described(sketch: Sketch, top: Stmt) -> Nest | None:
    match nests.chain_from(top)[-1].body if isinstance(top, For) else ():
        case (Block() as block,) if block.id in sketch.program.paths:
            return Nest(sketch.program, sketch.program.now(block))
    return None


def _streamed(sketch: Sketch, nest: Nest | None) -> set[Buffer]:
    """The arrays that outgrow the caches of the cores, and that use all the axes of a nest."""
    if nest is None or len(nest.axes) < 2:
        return set()
    machine, is_symbolic = sketch.machine, any(axis.is_symbolic for axis in nest.axes)
    return {
        operand.buffer
        for operand in nest.operands
        if all(map(operand.uses, nest.axes))
        if is_symbolic or nest.footprint(operand, nest.axes) > 2 * machine.cores * machine.l2
    }


def _sums_over_rows(nest: Nest) -> bool:
    whole = [x for x in nest.inputs if all(map(x.uses, nest.axes))]
    return any(x.stride(axis) == 1 for x in whole for axis in nest.spatial) and bool(nest.reducing)
