"""Give each chunk of a parallel loop, or lane of a vectorized one, its own copy of the accumulators
that `isolate_reductions` made, and combine the copies in a fixed order. Buffers are flat here.

The number of chunks does not depend on the number of threads, so neither does the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.ir import (
    INT64,
    Allocate,
    Binary,
    Bind,
    Body,
    Broadcast,
    Buffer,
    Expr,
    For,
    If,
    IntImm,
    Load,
    PrimFunc,
    Ramp,
    Shuffle,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy, map_stmts, updated
from tensorir.ir.traverse import body_exprs, subexprs, used_buffers
from tensorir.lowering.common.loop_kinds import natural_lanes, with_unroll_pragma
from tensorir.lowering.common.open_blocks import as_let, named
from tensorir.lowering.common.remarks import LANE_SUFFIX, remark
from tensorir.lowering.cpu.isolate_reductions import MOST_UNROLLED_CELLS, Accumulator, Accumulators
from tensorir.lowering.cpu.vectorize import SHORT_GATHER
from tensorir.target import Target

_CHUNKS, _ARRAY_CHUNKS = 64, 8  # An array costs more to fill and to combine.
_PADDING = 128  # bytes between the arrays of two chunks, so that they share no cache line
_VECTORS = 4  # independent accumulators, which hide the latency of an addition
_LONG_ROW = 12  # entries. A shorter sparse row is not worth vectors.
_ZERO, _ONE = IntImm(0, INT64), IntImm(1, INT64)

Owned = Mapping[Buffer, Accumulator]
Copies = Mapping[Buffer, Callable[[Expr], Load]]  # for each accumulator, the copy of an element


def split_reductions(func: PrimFunc, accumulators: Accumulators, target: Target) -> PrimFunc:
    def visit(stmt: Stmt) -> Body:
        if not isinstance(stmt, For) or stmt.id not in accumulators:
            return (stmt,)
        by_data = {own.data: own for own in accumulators[stmt.id]}
        owned = {x: by_data[x.data] for x in used_buffers(stmt.body) if x.data in by_data}
        loop, lets = with_unroll_pragma(stmt), list[Bind]()
        start, extent = (named(x, "bound", lets) for x in (loop.min, arith.simplify(loop.extent)))
        loop = replace(loop, min=start, extent=extent)
        if loop.kind == "parallel":
            return *lets, *_among_chunks(loop, owned)
        if stmt.is_ragged and _has_gather(loop):
            return *lets, *_in_short_steps(loop, owned)
        return *lets, *_among_lanes(loop, owned, target.vector_bits)

    return updated(func, body=map_stmts(func.body, visit)) if accumulators else func


class _Redirect(Rewriter):
    def __init__(self, copies: Copies) -> None:
        super().__init__()
        self.copies = copies

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in self.copies:
            return self.copies[node.buffer](node.indices[0])
        return node

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        if isinstance(new, Store) and new.buffer in self.copies:
            return (_store(self.copies[new.buffer](new.indices[0]), new.value),)
        return (new,)


def _size(buffer: Buffer) -> Expr:
    return build.cast(INT64, buffer.shape[0])


def _few_cells(buffer: Buffer) -> int | None:
    """The size of a buffer that is small enough for registers."""
    size = _size(buffer)
    return size.value if isinstance(size, IntImm) and size.value <= MOST_UNROLLED_CELLS else None


def _like(buffer: Buffer, size: Expr) -> Buffer:
    return build.new_buffer(buffer.name, buffer.dtype, (size,), buffer.scope)


def _store(cell: Load, value: Expr) -> Store:
    return Store(cell.buffer, cell.indices, value)


def _update(cell: Load, own: Accumulator, value: Expr) -> Store:
    return _store(cell, Binary(own.op, cell, value))


def _for_cells(buffer: Buffer, cell: Var, *body: Stmt) -> For:
    return For(cell, _ZERO, _size(buffer), body, "unroll" if _few_cells(buffer) else "serial")


def _names(owned: Owned) -> str:
    return ", ".join(dict.fromkeys(buffer.name.removesuffix("_partial") for buffer in owned))


def _among_chunks(loop: For, owned: Owned) -> Body:
    count = _CHUNKS if all(map(_few_cells, owned)) else _ARRAY_CHUNKS
    if isinstance(loop.extent, IntImm):
        count = max(min(count, loop.extent.value), 1)
    remark(loop, f"{count} chunks, each with a partial result for {_names(owned)}")
    chunks, chunk = IntImm(count, INT64), Var(loop.loop_var.name, INT64)
    allocations, first, last, combined = (list[Stmt]() for _ in range(4))
    copies = {}
    for buffer, own in owned.items():
        stride = _size(buffer) + (0 if _few_cells(buffer) else _PADDING // buffer.dtype.bytes)
        table = _like(buffer, stride * count)
        allocations.append(Allocate(table))
        row = _row(table, chunk * stride)
        if _few_cells(buffer):  # It stays in registers, and is stored once at the chunk's end.
            first.append(Allocate(local := _like(buffer, _size(buffer))))
            copies[buffer], cell = _row(local, _ZERO), Var("cell", INT64)
            last.append(_for_cells(buffer, cell, _store(row(cell), copies[buffer](cell))))
        else:
            copies[buffer] = row
        cell = Var("cell", INT64)
        first.append(_for_cells(buffer, cell, _store(copies[buffer](cell), own.identity)))
        other, cell = Var("chunk", INT64), Var("cell", INT64)
        update = _update(Load(buffer, (cell,)), own, Load(table, (other * stride + cell,)))
        combined.append(For(other, _ZERO, chunks, (_for_cells(buffer, cell, update),)))
    begin, end = (number * loop.extent // chunks for number in (chunk, chunk + 1))
    body = _Redirect(copies).body(loop.body)
    part = For(loop.loop_var, loop.min + begin, end - begin, body)
    return *allocations, For(chunk, _ZERO, chunks, (*first, part, *last), "parallel"), *combined


def _row(table: Buffer, start: Expr, step: int = 1) -> Callable[[Expr], Load]:
    return lambda index: Load(table, (index * step + start,))


def _among_lanes(loop: For, owned: Owned, vector_bits: int) -> Body:
    """Steps of several vectors while they fit, then single vectors, and then a masked one."""
    extent, lanes = loop.extent, natural_lanes(loop, vector_bits)
    if isinstance(extent, IntImm):
        if extent.value < 2:
            return (replace(loop, kind="serial"),)
        lanes = min(lanes, 1 << extent.value.bit_length() - 1)
    remark(loop, f"each lane has a partial result for {_names(owned)}")
    bits = sum((_few_cells(x) or _VECTORS) * x.dtype.bytes * 8 for x in owned) * lanes
    repeats = _VECTORS // -(-bits // vector_bits) if all(map(_few_cells, owned)) else 1
    wide = lanes * (1 << max(repeats, 1).bit_length() - 1)

    sums = _Lanes(loop, owned, lanes)
    done: Expr = _ZERO
    body = sums.started()
    if wide > lanes:
        more = _Lanes(loop, owned, wide)
        steps = *more.started(), more.steps(_ZERO, extent // wide), *more.folded(sums.vector, lanes)
        body.append(If(extent >= wide, steps))
        done = extent - extent % wide
    rest = build.binary("min", extent, extent % wide) if wide > lanes else extent
    body.append(sums.steps(done, rest // lanes))
    has_tail = build.all_of([extent > _ZERO, extent % lanes > _ZERO])
    body.append(If(has_tail, (sums.step(extent - extent % lanes, extent % lanes),)))
    return *body, *sums.folded(lambda buffer, cell: Load(buffer, (cell,)), 1)


def _has_gather(loop: For) -> bool:
    return any(
        isinstance(x, Load) and _is_loaded(x.indices[0], loop) for x in body_exprs(loop.body)
    )


def _is_loaded(index: Expr, loop: For) -> bool:
    """Whether an index is loaded in the loop, directly or through a let."""
    lets = {stmt.var for stmt in loop.body if isinstance(stmt, Bind)}
    return any(isinstance(x, Load) or x in lets for x in subexprs(index))


def _in_short_steps(loop: For, owned: Owned) -> Body:
    """For a row of a sparse matrix. Rows are often short, and gathers limit the speed whatever the
    width of the vectors. So those are narrow, and the last entries are taken one by one."""
    remark(loop, f"each lane has a partial result for {_names(owned)}")
    sums, is_long = _Lanes(loop, owned, SHORT_GATHER), loop.extent >= _LONG_ROW
    total = sums.folded(lambda buffer, cell: Load(buffer, (cell,)), 1)
    rest = replace(loop, kind="serial")
    done = loop.extent - loop.extent % SHORT_GATHER
    tail = replace(rest, min=loop.min + done, extent=loop.extent % SHORT_GATHER)
    steps = *sums.started(), sums.steps(_ZERO, loop.extent // SHORT_GATHER), *total, tail
    return (If(is_long, steps, fresh_copy((rest,))),)


class _Lanes:
    """Copies of a loop's accumulators with a vector for each element."""

    def __init__(self, loop: For, owned: Owned, lanes: int) -> None:
        self.loop, self.owned, self.lanes = loop, owned, lanes
        self.copies = {buffer: _like(buffer, _size(buffer) * lanes) for buffer in owned}

    def vector(self, buffer: Buffer, cell: Expr) -> Load:
        return Load(self.copies[buffer], (Ramp(cell * self.lanes, _ONE, self.lanes),))

    def started(self) -> list[Stmt]:
        body: list[Stmt] = []
        for buffer, own in self.owned.items():
            cell = Var("cell", INT64)
            fill = _store(self.vector(buffer, cell), Broadcast(own.identity, self.lanes))
            body += Allocate(self.copies[buffer]), _for_cells(buffer, cell, fill)
        return body

    def step(self, offset: Expr, active: Expr | None = None) -> For:
        """One vector of iterations, or the first `active` of them."""
        loop = self.loop
        lane = Var(loop.loop_var.name + LANE_SUFFIX, INT64)
        rows = {old: _row(new, lane, self.lanes) for old, new in self.copies.items()}
        body = _Redirect(rows).body(
            fresh_copy(loop.body, {loop.loop_var: loop.min + offset + lane})
        )
        body = body if active is None else (If(lane < active, body),)
        return For(lane, _ZERO, IntImm(self.lanes, INT64), body, "vectorized")

    def steps(self, offset: Expr, count: Expr) -> For:
        chunk = Var(f"{self.loop.loop_var.name}_chunk", INT64)
        return For(chunk, _ZERO, count, (self.step(offset + chunk * self.lanes),))

    def folded(self, target: Callable[[Buffer, Expr], Load], lanes: int) -> Sequence[Stmt]:
        """Halve each vector until it has `lanes` lanes, and combine it into its target."""
        body = []
        for buffer, own in self.owned.items():
            cell, lets = Var("cell", INT64), list[Bind]()
            value: Expr = self.vector(buffer, cell)
            while (count := value.dtype.lanes) > lanes:
                whole = as_let(value, "lanes", lets)
                halves = (range(count // 2), range(count // 2, count))
                value = Binary(own.op, *(Shuffle((whole,), tuple(half)) for half in halves))
            body.append(_for_cells(buffer, cell, *lets, _update(target(buffer, cell), own, value)))
        return body
