"""All-reduce: some threads of a block combine one value each, and all of them get the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeGuard

from tensorir.analysis import threads
from tensorir.ir import (
    INT64,
    Allocate,
    Attr,
    Bind,
    Body,
    Call,
    DType,
    Expr,
    For,
    If,
    IntImm,
    Load,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.lowering.gpu.common import number

# The attribute around code that every thread must run, even one for which a condition around it
# is false. The memory that it allocates needs no checking.
_COLLECTIVE = "collective"
_MOST_IN_A_ROW = 16  # partial results that one thread reads

Fold = Callable[[Sequence[Load], Sequence[Expr]], Body]  # folds values into cells


def is_collective(stmt: Stmt) -> TypeGuard[Attr]:
    return isinstance(stmt, Attr) and stmt.key == _COLLECTIVE


def allreduce(
    cells: Sequence[Load],
    fold: Fold,
    extents: Mapping[str, int],
    across: Collection[str],
    warp: int,
) -> Stmt:
    """`cells` are local, and `extents` has each thread tag of the kernel, outermost first."""
    lanes = {tag: Var(f"thread_{tag[-1]}", INT64) for tag in extents}

    def counted(tags: Collection[str]) -> tuple[Expr, int]:
        """A thread's index among those that differ from it only along `tags`, and their count."""
        place: Expr = number(0)
        for tag in (tag for tag in extents if tag in tags and extents[tag] > 1):
            place = lanes[tag] if build.equals(place, 0) else place * extents[tag] + lanes[tag]
        return place, math.prod(extents[tag] for tag in tags)

    neighbours = 1
    for tag in reversed(list(extents)):
        if tag not in across and extents[tag] > 1:
            break
        neighbours *= extents[tag]
    width = math.gcd(neighbours, warp)
    body = _within_warps(cells, fold, width, *counted(extents))
    place, count = counted(across)
    if count > width:
        group = counted([tag for tag in extents if tag not in across])
        is_leader = build.binary("==", place % width, 0) if width > 1 else build.as_expr(True)
        body += _through_memory(cells, fold, group, (place // width, count // width), is_leader)
    for tag in reversed(list(extents)):
        body = (For(lanes[tag], number(0), number(extents[tag]), body, "launch_thread", tag),)
    return Attr(0, _COLLECTIVE, 1, body)


def _within_warps(cells: Sequence[Load], fold: Fold, width: int, thread: Expr, total: int) -> Body:
    """A butterfly: each step exchanges with the thread whose index differs in one bit."""
    word = DType("uint32")
    whole, rest = divmod(total, threads.WARP_SIZE)
    mask: Expr = IntImm(2 ** (threads.WARP_SIZE if whole else rest) - 1, word)
    if whole and rest:
        mask = build.select(thread < whole * threads.WARP_SIZE, mask, IntImm(2**rest - 1, word))
    steps: list[Stmt] = []
    while width := width // 2:
        lets = []
        for cell in cells:
            args = mask, cell, *map(IntImm, (width, threads.WARP_SIZE, threads.WARP_SIZE))
            theirs = Call("tvm_warp_shuffle_xor", args, cell.dtype)
            lets.append(Bind(Var("other", cell.dtype, is_data=True), theirs))
        steps += *lets, *fold(cells, [let.var for let in lets])
    return tuple(steps)


def _through_memory(
    cells: Sequence[Load],
    fold: Fold,
    group: tuple[Expr, int],
    slot: tuple[Expr, int],
    is_leader: Expr,
) -> Body:
    (row, rows), (column, count) = group, slot
    shape = number(rows), number(count)
    scratches = [build.new_buffer(f"{x.buffer.name}s", x.dtype, shape, "shared") for x in cells]

    def published() -> Body:
        return tuple(Store(b, (row, column), x) for b, x in zip(scratches, cells, strict=True))

    def gathered(first: Expr, step: int, end: int) -> Stmt:
        turn = Var("turn", INT64)
        at = first + turn * step
        folded = If(at < end, fold(cells, [Load(scratch, (row, at)) for scratch in scratches]))
        return For(turn, number(1), number(-(-end // step) - 1), (folded,))

    body: Body = (*map(Allocate, scratches), If(is_leader, published()))
    if count > _MOST_IN_A_ROW:
        fewer = math.isqrt(count - 1) + 1
        is_busy = build.all_of([is_leader, column < fewer])
        body, count = (*body, If(is_busy, (gathered(column, fewer, count), *published()))), fewer
    starts = (
        Store(cell.buffer, cell.indices, Load(scratch, (row, number(0))))
        for cell, scratch in zip(cells, scratches, strict=True)
    )
    return *body, *starts, gathered(number(0), 1, count)
