"""Raise a function's plain loops, and schedule the nests that the planner of stages cannot."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.auto.affine import streaming
from tensorir.auto.choices import log
from tensorir.auto.cpu.stages import scalar_work
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import expected_sizes
from tensorir.errors import ScheduleError
from tensorir.ir import TRUE, Block, For, Stmt, Var
from tensorir.ir.stmt import REMARKS
from tensorir.ir.traverse import substmts, variables
from tensorir.schedule import nests
from tensorir.schedule.handles import BlockRV, LoopRV
from tensorir.schedule.primitives import queries
from tensorir.schedule.primitives.raise_loops import plain_nests

_AS_STAGE = "rectangular, so planned like blocks that are written by hand"
_LARGE_ARRAY = 2**22  # elements: what an array of symbolic sizes is assumed to have
_USUAL_COUNT = 64  # the assumed value of any other scalar, such as a number of time steps


def raise_loops(sketch: Sketch) -> list[BlockRV]:
    return (sketch.attempt(sketch.sch.raise_loops) if plain_nests(sketch.program) else None) or []


def schedule_for_cpu(sketch: Sketch, raised: Sequence[BlockRV]) -> set[BlockRV]:
    """Schedule the nests of some blocks, except the boxes, which are left to the planner of stages.
    Returns the blocks that it has dealt with. The root block gets a remark on each nest."""
    members: dict[Stmt, list[BlockRV]] = {}
    for block in filter(sketch.has, raised):
        members.setdefault(sketch.program.paths[block.id][1], []).append(block)
    tops = [x for x in members if not isinstance(x, Block) and _is_untouched(x, members[x])]
    remarks, stages, done = [], list[Stmt](), set[BlockRV]()
    for position, group in enumerate(streaming.groups(sketch, tops)):
        name = f"nest {position}"
        said = sketch.attempt(_in_one_pass, sketch, group, name) if len(group) > 1 else None
        remarks += [_remark(group, said)] if said else []
        for n, top in enumerate(group):
            if not said and _is_box(top):
                stages.append(top)
                continue
            if not said:
                remarks.append(_remark([top], _schedule(sketch, top, f"{name}/{n}")))
            done.update(members[top])
    if tops:
        remarks += [_remark(stages, [_AS_STAGE])] if stages else []
        sketch.sch.annotate(sketch.root, REMARKS, remarks)
    return done


def _is_untouched(top: Stmt, blocks: Sequence[BlockRV]) -> bool:
    """Whether no rule of the user's has taken one of its blocks, or scheduled one of its loops."""
    stmts = list(substmts((top,)))
    is_serial = all(x.kind == "serial" for x in stmts if isinstance(x, For))
    return is_serial and sum(isinstance(x, Block) for x in stmts) == len(blocks)


def _remark(tops: Sequence[Stmt], said: Sequence[str]) -> str:
    names = ", ".join(x.name_hint for x in substmts(tops) if isinstance(x, Block))
    return f"{names}: {'; '.join(dict.fromkeys(said)) or 'left as written'}"


def _in_one_pass(sketch: Sketch, tops: Sequence[Stmt], name: str) -> list[str]:
    from tensorir.auto.affine.apply import schedule_nests

    loops = [_handle(sketch, top) for top in tops if isinstance(top, For)]
    said = schedule_nests(sketch, loops, name, _assumed_sizes(sketch, sketch.sch.get(loops[0])))
    if not any(remark.startswith("fused") for remark in said):
        raise ScheduleError("the nests cannot be fused")
    return said


def _is_box(top: Stmt) -> bool:
    """Whether it is one block in a rectangular nest, whose iterators are spatial or reduce."""
    chain = nests.chain_from(top) if isinstance(top, For) else []
    match chain[-1].body if chain else ():
        case (Block() as block,):
            own = {loop.loop_var for loop in chain}
            bounds = [x for loop in chain for x in (loop.min, loop.extent)]
            is_fixed = all(x.is_index for x in bounds) and own.isdisjoint(variables(*bounds))
            is_free = all(it.kind != "scan" for it in block.iter_vars)
            return (
                is_fixed
                and is_free
                and block.predicate == TRUE
                and not any(x.bodies for x in block.body)
            )
    return False


def _handle(sketch: Sketch, loop: For) -> LoopRV:
    return LoopRV(loop.id, sketch.func.name, loop.loop_var.name, weakref.ref(sketch.sch))


def _schedule(sketch: Sketch, stmt: Stmt, name: str) -> list[str]:
    if not isinstance(stmt, For):
        return _schedule_inside(sketch, stmt, name)
    from tensorir.auto.affine.apply import schedule_nests  # It imports isl, which is slow.

    loop = _handle(sketch, stmt)
    try:
        with sketch.sch._atomically():
            return schedule_nests(sketch, [loop], name, _assumed_sizes(sketch, stmt))
    except ScheduleError as error:
        log.debug("a nest has no affine schedule: %s", error)
        remarks = [f"{loop.name} keeps its place, as {error.cause}"]
    with sketch.sch._atomically(keep=False):
        is_parallel = sketch.wants_threads(scalar_work(stmt)) and sketch.succeeds(
            sketch.sch.parallel, loop
        )
    inner = replace(sketch, machine=replace(sketch.machine, cores=1)) if is_parallel else sketch
    remarks += _schedule_inside(inner, stmt, name)
    if is_parallel and sketch.succeeds(sketch.sch.parallel, loop):
        remarks.append(f"threads share {loop.name}")
    return remarks


def _schedule_inside(sketch: Sketch, stmt: Stmt, name: str) -> list[str]:
    children = [x for body in stmt.bodies for x in body if x.bodies and not isinstance(x, Block)]
    return [said for n, x in enumerate(children) for said in _schedule(sketch, x, f"{name}.{n}")]


def _assumed_sizes(sketch: Sketch, loop: For) -> dict[Var, int]:
    """Loops are worth scheduling for large arrays, and the schedule costs small ones little."""
    program = sketch.program
    sizes = dict.fromkeys(queries.sizes(program), _USUAL_COUNT)
    for buffer in sorted(program.func.buffers, key=lambda x: len(variables(*x.shape) and x.shape)):
        polys = program.site(loop).polys(buffer.shape)
        rank = sum(max(map(len, poly.terms), default=0) for poly in polys)
        fixed = max(1, *(poly.const for poly in polys if not poly.terms), 1)
        size = round(max(_LARGE_ARRAY / fixed, _USUAL_COUNT**rank) ** (1 / max(rank, 1)))
        sizes |= dict.fromkeys(variables(*buffer.shape), size)
    sizes |= expected_sizes(program.func)
    for outer in program.all_loops(loop):
        low, extent = (
            arith.index_poly(x, arith.Facts()).evaluate(sizes) for x in (outer.min, outer.extent)
        )
        sizes[outer.loop_var] = low + extent // 2
    return sizes
