"""Setting loop kinds, and annotating loops and blocks."""

from __future__ import annotations

from dataclasses import replace

from tensorir.analysis import races
from tensorir.errors import did_you_mean
from tensorir.ir import Attribute, Block, For, IntImm, LoopKind
from tensorir.ir.attributes import as_key
from tensorir.schedule import preconditions
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.verify.reordered import Concurrent, ConcurrentReduction, Independent

MAX_UNROLL = 4096
_THREADS = (
    *(f"{level}.{axis}" for level in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"),
    "vthread",
)


def _with_kind(program: Program, loop: For, kind: LoopKind, thread: str = "") -> Edit:
    preconditions.require_no_jumps(program, loop, may_continue=True)
    if kind in races.CONCURRENT and not program.is_checked:  # The build skips the check too.
        loop = replace(loop, annotations={**loop.annotations, races.INDEPENDENT: True})
    loop = replace(loop, kind=kind, thread=thread)
    changes = [Concurrent(loop)] if kind in races.CONCURRENT else []
    return Edit(program.replace(loop, loop), None, changes, may_reorder=False)


def parallel(program: Program, loop: For) -> Edit:
    return _with_kind(program, loop, "parallel")


def vectorize(program: Program, loop: For) -> Edit:
    return _with_kind(program, loop, "vectorized")


def parallel_reduction(program: Program, loop: For) -> Edit:
    return _with_partial_results(_with_kind(program, loop, "parallel"), loop)


def vectorize_reduction(program: Program, loop: For) -> Edit:
    return _with_partial_results(_with_kind(program, loop, "vectorized"), loop)


def _with_partial_results(edit: Edit, loop: For) -> Edit:
    return edit._replace(changes=[ConcurrentReduction(loop)])


def unroll(program: Program, loop: For) -> Edit:
    if not isinstance(loop.extent, IntImm) or loop.extent.value > MAX_UNROLL:
        cause = f"the extent, {loop.extent}, is not a constant of at most {MAX_UNROLL}"
        program.refuse(cause, loop, hint="Split the loop and unroll the inner part.")
    return _with_kind(program, loop, "unroll")


def bind(program: Program, loop: For, thread_axis: str) -> Edit:
    if thread_axis not in _THREADS:
        hint = did_you_mean(thread_axis, _THREADS)
        program.refuse(f'there is no thread axis "{thread_axis}"', loop, hint=hint)
    return _with_kind(program, loop, "thread_binding", thread_axis)


def annotate(
    program: Program, block_or_loop: Block | For, ann_key: str, ann_val: Attribute
) -> Edit:
    annotations = {**block_or_loop.annotations, as_key(ann_key): ann_val}
    result = program.update(block_or_loop, annotations=annotations)
    loop = result.now(block_or_loop)
    changes = [Independent(loop)] if ann_key == races.INDEPENDENT and isinstance(loop, For) else []
    return Edit(result, None, changes, may_reorder=False)


def unannotate(program: Program, block_or_loop: Block | For, ann_key: str) -> Edit:
    annotations = dict(block_or_loop.annotations)
    if annotations.pop(as_key(ann_key), None) is None:
        cause = f'{name_of(block_or_loop)} has no annotation "{ann_key}"'
        program.refuse(cause, block_or_loop, hint=did_you_mean(ann_key, annotations))
    return Edit(program.update(block_or_loop, annotations=annotations), may_reorder=False)
