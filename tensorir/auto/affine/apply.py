"""Plan some affine nests, and apply the plan as steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorir.analysis.polyhedra.schedules import write_schedule
from tensorir.auto.affine.levels import Action, Plan
from tensorir.auto.affine.planner import plan_loops
from tensorir.auto.cpu.stages import schedule_stage
from tensorir.auto.sketch import AnchorStage, Sketch
from tensorir.errors import ScheduleError
from tensorir.ir import Block, For, IntImm, Var
from tensorir.ir.traverse import substmts
from tensorir.schedule.handles import BlockRV, LoopRV
from tensorir.schedule.primitives.affine_schedule import modelled

_MOST_STATEMENTS = 48  # The work grows with the square of this.


def schedule_nests(
    sketch: Sketch, nests: Sequence[LoopRV], name: str, sizes: Mapping[Var, int]
) -> list[str]:
    """Returns what it did, in words. Raises `ScheduleError` if the nests have no affine model."""
    nests = [found for top in nests for found in _without_inits(sketch, top)]
    plan, loops = Plan(sketch.machine, sketch.choices, name), [*map(sketch.sch.get, nests)]
    if sum(isinstance(stmt, Block) for stmt in substmts(loops)) > _MOST_STATEMENTS:
        raise ScheduleError(f"it has more than {_MOST_STATEMENTS} statements")
    plan.names.update(loop.loop_var.name for loop in sketch.program.all_loops(loops[0]))
    outer = len(sketch.program.all_loops(loops[0]))
    with modelled(sketch.program, loops) as model:
        plan_loops(plan, model, sizes)
        text = write_schedule(
            model, ((x.piece.statement, x.piece.guard, x.time) for x in plan.slices)
        )
    # Each step inside a parallel loop checks it again, so those around many steps come last.
    planned = {name for name, action in plan.actions if action == "plan"}
    late = {name for x in plan.slices if planned & dict(x.time).keys() for name, _ in x.time}
    early = [name for name, action in plan.actions if action == "parallel" and name not in late]
    blocks = sketch.sch.apply_affine_schedule(nests, text, early)
    return [*plan.remarks, *_Finisher(sketch, blocks, outer, name).finish(plan.actions)]


def _without_inits(sketch: Sketch, top: LoopRV) -> list[LoopRV]:
    """An init would order the terms of its reduction. Returns the nests that the one has become."""
    sch, made = sketch.sch, []
    has_init = any(isinstance(x, Block) and x.init for x in substmts((sch.get(top),)))
    for block in sch.get_child_blocks(top) if has_init else ():
        if sch.get(block).init:
            scans = {it.binding for it in sch.get(block).iter_vars if it.kind == "scan"}
            own = sketch.nest(block).loops
            repeating = [n for n, x in enumerate(own) if x.loop_var in scans]
            loop = sketch.handle(own[max(repeating, default=-1) + 1])
            init = sch.decompose_reduction(block, loop)
            made += sch.get_loops(init)[len(sketch.program.loops(sch.get(top))) :][: loop == top]
    return [*made, top]


class _Finisher:
    def __init__(self, sketch: Sketch, blocks: Sequence[BlockRV], outer: int, name: str) -> None:
        self.sketch, self.sch, self.name = sketch, sketch.sch, name
        # isl leaves out a loop that has one iteration, and may generate another several times.
        self.loops: dict[str, dict[LoopRV, None]] = {}
        for block in blocks:
            for loop in sketch.program.all_loops(self.sch.get(block))[outer:]:
                handle = sketch.handle(loop)
                self.loops.setdefault(handle.name, {})[handle] = None

    def finish(self, actions: Sequence[tuple[str, Action]]) -> Iterator[str]:
        steps = [(x, action) for name, action in actions for x in self.loops.get(name, ())]
        parallel = {loop.id for loop, action in steps if action.startswith("parallel")}
        done: dict[Action, list[str]] = {}
        for loop, action in sorted(steps, key=lambda step: _ORDER.index(step[1])):
            if loop.id not in self.sketch.program.paths:
                continue
            is_threaded = not parallel.isdisjoint(
                x.id for x in self.sketch.program.all_loops(self.sch.get(loop))
            )
            blocks = substmts(self.sch.get(loop).body)
            what = next(x.name_hint for x in blocks if isinstance(x, Block))
            if self.sketch.succeeds(self.take, loop, action, is_threaded):
                done.setdefault(action, []).append(what if action == "plan" else _stem(loop.name))
        for action, names in done.items():
            if action in _WORDS:
                yield _WORDS[action].format(", ".join(dict.fromkeys(names)))

    def take(self, loop: LoopRV, action: Action, is_threaded: bool) -> None:
        sch, sketch = self.sch, self.sketch
        if action == "plan":
            machine = replace(sketch.machine, cores=1) if is_threaded else sketch.machine
            stage = AnchorStage(sch.separate_full_tiles(loop), f"{self.name}/{loop.name}")
            schedule_stage(replace(sketch, machine=machine, heaviest=0), stage)
        elif action == "unroll":
            node: For = sch.get(loop)
            is_whole = isinstance(node.extent, IntImm)
            sch.unroll(loop if is_whole else sch.get_loops(sch.separate_full_tiles(loop))[-1])
        elif sch.get(loop).kind == "serial":
            getattr(sch, action)(loop)


def _stem(name: str) -> str:
    """A loop's name without the number that makes it unique."""
    head, _, tail = name.rpartition("_")
    return head if head and tail.isdigit() else name


_ORDER = "plan", "unroll", "vectorize", "vectorize_reduction", "parallel", "parallel_reduction"
_WORDS = {
    "plan": "the full tiles of {} are planned as reductions, with register tiles",
    "vectorize": "vectorized {}",
    "vectorize_reduction": "vectorized {} with partial sums",
    "parallel": "threads share {}",
    "parallel_reduction": "threads share {}, with partial sums",
}
