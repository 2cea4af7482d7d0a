"""`rolling_buffer`: reusing the elements that overlapping tiles share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.regions import touched
from tensorir.arith import Facts
from tensorir.arith.guards import compare
from tensorir.arith.poly import variables_in
from tensorir.ir import Block, Expr, build
from tensorir.schedule import operands, preconditions
from tensorir.schedule.instances import Instances
from tensorir.schedule.primitives.transform_layout import redeclared
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.redirect import redirect
from tensorir.schedule.verify.recomputed import Skipped
from tensorir.schedule.verify.redirected import Redeclared


def rolling_buffer(program: Program, block: Block, write_buffer_index: int) -> Edit:
    """Skip the elements that the previous tile computed, and make the buffer circular along the
    outermost loop whose tiles overlap.

    That loop's window only moves forward, so storage is reused only after it leaves the window.
    """
    buffer = operands.on_side(block, "write", write_buffer_index)
    preconditions.require_movable(program, block)
    scope = program.scope(block)
    program = program.within(scope)
    accesses = program.accesses_to(buffer)
    preconditions.require_plain(program, accesses, buffer)
    writes = [access for access in accesses if access.is_write]
    if not writes or any(not a.under(block) for a in writes) or buffer not in scope.alloc_buffers:
        cause = f"{buffer.name} must be a temporary of this scope that only {name_of(block)} writes"
        program.refuse(cause, block)
    instances = Instances(program, block, scope)

    loops = program.loops(block)
    shared = [loop for loop in loops if all(loop.loop_var in a.site.time for a in accesses)]
    if all(access.under(block) for access in accesses) or not shared:
        cause = f"{name_of(block)} shares no loop with its consumers"
        program.refuse(cause, block, hint="Use compute_at first.")
    here = program.inside(shared[-1])
    tile = touched(accesses, len(here.time), here.facts)
    conditions, rolls = [], []
    for axis, span in enumerate(tile):
        movers = [loop for loop in shared if loop.loop_var in span.low.variables]
        step = span.low.weight(movers[-1].loop_var) if movers else 0
        if 0 < step < (span.extent.value or 0) and writes[0].indices is not None:
            loop = movers[-1]
            is_new = compare("<=", span.extent - step, writes[0].indices[axis] - span.low)
            conditions.append(build.binary("or", loop.loop_var < loop.min + 1, is_new))
            rolls.append((shared.index(loop), axis))
    if not rolls:
        program.refuse(f"the tiles of {buffer.name} do not overlap", block)
    position, axis = min(rolls)
    loop = shared[position]
    inside = program.inside(loop)
    window = touched(accesses, len(inside.time), inside.facts)[axis]
    forward, rest = window.low.factor(loop.loop_var)
    if window.extent.value is None or (forward.value or 0) <= 0 or loop.loop_var in rest.variables:
        cause = f"the tiles of {buffer.name} do not advance evenly along {name_of(loop)}"
        program.refuse(cause, loop)

    # Values of the iterators along the rolled axis will share elements.
    indices = [a.indices[axis] for a in instances.accesses if a.is_write and a.indices]
    rolled = variables_in(indices)
    iterators = tuple(
        replace(it, kind="opaque") if it.var in rolled and it.kind == "spatial" else it
        for it in block.iter_vars
    )
    predicate = build.all_of([block.predicate, *conditions])
    skipping = program.update(block, iter_vars=iterators, predicate=predicate)
    size = arith.to_expr(window.extent, buffer.shape[axis].dtype)
    new = replace(buffer, shape=(*buffer.shape[:axis], size, *buffer.shape[axis + 1 :]))

    def wrapped(indices: Sequence[Expr], _: Facts) -> tuple[Expr, ...]:
        return *indices[:axis], indices[axis] % size, *indices[axis + 1 :]

    preconditions.require_scalar(program, accesses)
    result = redirect(skipping, skipping.accesses_to(buffer), new, wrapped)
    changes = [Skipped(instances, skipping, buffer, loop), Redeclared(buffer)]
    return Edit(result.with_func(redeclared(result, buffer, new, wrapped)), None, changes)
