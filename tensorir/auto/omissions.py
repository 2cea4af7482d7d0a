"""Explain what `auto_schedule` left out: a named intrinsic, or a block that matters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorir.auto.space import Space
from tensorir.auto.stages.matching import Contraction, micro_kernel
from tensorir.auto.stages.nest import Nest, estimate
from tensorir.errors import ScheduleError
from tensorir.intrin import TensorIntrin
from tensorir.ir import Block, IRModule, Store
from tensorir.ir.traverse import substmts
from tensorir.schedule import Schedule
from tensorir.schedule.primitives import annotate
from tensorir.schedule.primitives.queries import child_blocks
from tensorir.schedule.program import Program, name_of
from tensorir.schedule.verify import verify

_NOTABLE_INSTANCES = 2**14  # A smaller block gains little from a schedule.


def omissions(source: IRModule, sch: Schedule, names: Sequence[str], space: Space) -> Iterator[str]:
    """`names` are the functions that the built-in rules scheduled."""
    programs = [Program(source[name]) for name in names]
    stmts = (stmt for name in names for stmt in substmts(sch.mod[name].body))
    used = {stmt.intrinsic for stmt in stmts if isinstance(stmt, Block) and stmt.intrinsic}
    for name in (name for name in space.intrinsics or () if name not in used and names):
        reason = _mismatch(name, [Nest(x, block) for x in programs for block in _blocks(x)])
        if reason or not used:
            reason = reason or "a step that it needs was refused; the DEBUG log says which"
            yield f'auto_schedule did not use "{name}": {reason}'
    for before in programs if not space.rules else ():  # A user's rule may leave a block as it is.
        after = sch._program(before.func.name)
        for block in _blocks(before):
            instances = math.prod(estimate(loop.extent) for loop in before.loops(block))
            if instances >= _NOTABLE_INSTANCES and _is_unchanged(block, before, after):
                where = f"{name_of(block)} of {before.func.name}"
                yield f"auto_schedule left {where} unscheduled: {_obstacle(after, block)}"


def _blocks(program: Program) -> list[Block]:
    return [block for root in child_blocks(program.func.body) for block in child_blocks(root.body)]


def _mismatch(name: str, nests: Sequence[Nest]) -> str:
    """Why an intrinsic matches none of the blocks, or "" if it matches one."""
    intrin = TensorIntrin.get(name)
    assert intrin is not None
    kernel = micro_kernel(name, intrin)
    if kernel is None or kernel.description is None:
        return (
            "only a contraction of two inputs, such as a matrix product, is matched automatically, "
            "and its description is not one. Apply it with sch.tensorize."
        )
    contractions = [*filter(None, map(Contraction.of, nests))]
    if any(any(found.kernels({name: intrin})) for found in contractions):
        return ""
    if not contractions:
        return "no block is a contraction of two inputs, such as a matrix product"
    theirs = kernel.description

    def likeness(ours: Contraction) -> tuple[bool, bool]:
        return _types(ours) == _types(theirs), ours.is_product

    ours = max(contractions, key=likeness)
    block = name_of(ours.nest.block)
    if _types(ours) != _types(theirs):
        return f"it computes {_types(theirs)}, and {block} computes {_types(ours)}"
    for role in (digit.role for digit in kernel.digits if not ours.groups[digit.role]):
        return f"it needs a {role.name.lower()} axis, which {block} does not have"
    return f"it computes {_update(theirs.store)}, and {block} computes {_update(ours.store)}"


def _types(product: Contraction) -> str:
    c, a, b = (operand.buffer.dtype for operand in product.operands)
    return f"{c} from {' and '.join(sorted((a, b)))}"


def _update(store: Store) -> str:
    return f"`{store.value}`"


def _is_unchanged(block: Block, before: Program, after: Program) -> bool:
    if block.id not in after.paths or after.now(block).intrinsic:
        return False
    old, new = ([x for x in each.loops(block) if not x.is_unit] for each in (before, after))
    return [x.id for x in old] == [x.id for x in new] and all(x.kind == "serial" for x in new)


def _obstacle(program: Program, block: Block) -> str:
    block = program.now(block)
    loop = next(loop for loop in program.loops(block) if not loop.is_unit)
    try:
        verify(program, annotate.parallel(program, loop))
    except ScheduleError as error:
        return error.cause.replace("\n ", "").replace("parallel loop", "loop")
    if not block.iter_vars or any(it.kind == "opaque" for it in block.iter_vars):
        return "the rules skip a block that has no iterators, or an opaque one"
    return "no rule fits it; the DEBUG log of tensorir.auto lists the refused steps"
