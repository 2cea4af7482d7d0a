"""`apply_affine_schedule`: generate new loops for some nests, from a time for each instance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorir.analysis.affine_nests import NotAffine, Statement
from tensorir.analysis.races import CONCURRENT
from tensorir.arith import Poly
from tensorir.errors import ScheduleError, did_you_mean
from tensorir.ir import Block, For, Stmt, Var
from tensorir.ir.rewrite import Substitution
from tensorir.ir.traverse import substmts
from tensorir.schedule import nests
from tensorir.schedule.primitives.raise_loops import plain_nests
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.verify import checked
from tensorir.schedule.verify.reordered import Rescheduled
from tensorir.target import system

if TYPE_CHECKING:
    from tensorir.analysis.polyhedra.model import Model


def apply_affine_schedule(
    program: Program, outer_loops: list[For], schedule: str, parallel: list[str]
) -> Edit:
    """Returns the blocks of the new loops. A block that the loops need twice is copied."""
    with modelled(program, outer_loops) as model:
        from tensorir.analysis.polyhedra.loops import generate_loops
        from tensorir.analysis.polyhedra.schedules import read_schedule

        parts, blocks = read_schedule(model, schedule), list[Block]()
        named = [name for part in parts for name in part.names if name]
        for name in (name for name in parallel if name not in named):
            hint = did_you_mean(name, named) or "Name a dimension as in [wave = i + j, tile = j]."
            program.refuse(f'the schedule has no loop named "{name}"', hint=hint)
        checked(program, Edit(program, None, [Rescheduled(model, parts, parallel)]))
        names = {x.name_hint for x in substmts(program.func.body) if isinstance(x, Block)}

        def place(statement: Statement, values: Mapping[Var, Poly]) -> Block:
            block, given = statement.block, nests.poly_values(values)
            block = replace(block, predicate=statement.residue)
            if all(block.id != other.id for other in blocks):
                blocks.append(Substitution(given).parts(block))
            else:
                copy = nests.first_block(program.copy_of((block,), statement.block, given))
                blocks.append(replace(copy, name_hint=nests.unused(block.name_hint, names)))
            return blocks[-1]

        body = generate_loops(model, parts, parallel, place)
    # The gate has checked the new loops. Only a concurrent loop around them needs more.
    is_enclosed = any(loop.kind in CONCURRENT for loop in program.all_loops(outer_loops[0]))
    for loop in outer_loops[1:]:
        program = program.replace(loop)
    result = program.replace(outer_loops[0], *body)
    return Edit(result, blocks, may_reorder=is_enclosed, keeps_calls=False)


@contextmanager
def modelled(program: Program, loops: Sequence[For]) -> Iterator[Model]:
    """The polyhedral model of adjacent nests. The work on it is limited by one quota."""
    _require_adjacent(program, loops)
    for loop in (x for x in substmts(loops) if isinstance(x, For) and x.thread):
        if not any(isinstance(x, Block) and x in substmts(loops) for x in program.ancestors(loop)):
            program.refuse(f"{name_of(loop)} is bound to threads", loop)
    system.require_package("islpy")
    # isl is slow to import, and most schedules do not need it.
    from tensorir.analysis.polyhedra.model import Model
    from tensorir.analysis.polyhedra.notation import quota

    try:
        with quota():
            yield Model([(loop, program.site(loop)) for loop in loops])
    except NotAffine as obstacle:
        cause, *places = obstacle.args
        is_loose = bool(places) and not places[0].bodies and bool(plain_nests(program))
        program.refuse(cause, *places, hint="Apply raise_loops first." * is_loose)


def _require_adjacent(program: Program, loops: Sequence[For]) -> None:
    if not loops:
        raise ScheduleError("there are no loops to schedule")
    ancestors = program.ancestors(loops[0])
    bodies = ancestors[-1].bodies if ancestors else (program.func.body,)
    body: Sequence[Stmt] = next(found for found in bodies if loops[0] in found)
    start = body.index(loops[0])
    if list(body[start : start + len(loops)]) != list(loops):
        hint = "Pass the outermost loop of each nest, in the order of the program."
        program.refuse("the loops do not follow each other in one body", *loops, hint=hint)
