"""Redirect the accumulations that a concurrent loop carries to temporaries around that loop.

    s[0] += A[i]   becomes   s_partial[0] = -0.0
                             for i in T.parallel(n):
                                 s_partial[0] += A[i]
                             if s_partial[0] is no longer -0.0:
                                 s[0] += s_partial[0]

The test keeps the cells that no iteration updates untouched: they may be out of bounds, or belong
to another thread. `split_reductions` later gives each thread or lane a copy of the temporary. It is
a pass of its own because it copies loops, which has to wait until temporaries are placed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.partial_results import PartialResult, share_cells
from tensorir.analysis.regions import Span
from tensorir.ir import (
    INT64,
    Allocate,
    Binary,
    Bind,
    Body,
    Buffer,
    Call,
    DType,
    Expr,
    For,
    If,
    IntImm,
    Load,
    LoopKind,
    Operator,
    PrimFunc,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import map_bodies, updated
from tensorir.ir.traverse import fold_expr, substmts
from tensorir.lowering.common.remarks import remark

MOST_UNROLLED_CELLS = 16
_ZERO = IntImm(0, INT64)
_CONCURRENT = "parallel", "vectorized"


class Accumulator(NamedTuple):
    """A temporary that a loop only accumulates into."""

    data: Var
    op: Operator
    identity: Expr


Accumulators = dict[int, list[Accumulator]]  # by the id of the loop


def isolate_reductions(
    func: PrimFunc, results: Mapping[int, Sequence[PartialResult]]
) -> tuple[PrimFunc, Accumulators]:
    """`results` has the partial results of each loop, by its id."""
    if not results:
        return func, {}
    isolator = _Isolator(results)
    return updated(func, body=isolator.body(func.body, {}, False)), isolator.accumulators


class _Temporary(NamedTuple):
    """A buffer for the box of a partial result. It has an axis for each span."""

    buffer: Buffer
    result: PartialResult

    def at(self, indices: Sequence[Expr]) -> Load:
        """The element that stands for these indices of the original buffer."""
        axes = zip(indices, self.result.box, strict=True)
        own = [x - arith.to_expr(span.low, INT64) for x, span in axes if isinstance(span, Span)]
        return Load(self.buffer, tuple(own) or (_ZERO,))


Targets = Mapping[Store, _Temporary]


class _Isolator:
    def __init__(self, results: Mapping[int, Sequence[PartialResult]]) -> None:
        self.results = results
        self.accumulators: Accumulators = {}
        self.scalars: set[Buffer] = set()  # the variables that no other thread can see

    def body(self, body: Body, targets: Targets, in_parallel: bool) -> Body:
        return tuple(new for stmt in body for new in self.stmt(stmt, targets, in_parallel))

    def stmt(self, stmt: Stmt, targets: Targets, in_parallel: bool) -> Body:
        if isinstance(stmt, Store | Bind):
            return (_redirected(stmt, targets),)
        if isinstance(stmt, Allocate) and all(build.equals(x, 1) for x in stmt.buffer.shape):
            self.scalars.add(stmt.buffer)
        if isinstance(stmt, For) and stmt.id in self.results:
            if not (reason := _why_serial(stmt, in_parallel)):
                return self.loop(stmt, targets, in_parallel)
            remark(stmt, reason)
            stmt = replace(stmt, kind="serial")
        return (self.nested(stmt, targets, in_parallel),)

    def nested(self, stmt: Stmt, targets: Targets, in_parallel: bool) -> Stmt:
        outer, is_parallel = self.scalars, isinstance(stmt, For) and stmt.kind == "parallel"
        self.scalars = set() if isinstance(stmt, For) and stmt.kind in _CONCURRENT else outer
        stmt = map_bodies(stmt, lambda body: self.body(body, targets, in_parallel or is_parallel))
        self.scalars = outer
        return stmt

    def loop(self, loop: For, targets: Targets, in_parallel: bool) -> Body:
        made: list[_Temporary] = []
        inner = dict(targets)
        for result in self.results[loop.id]:
            alike = (x for x in made if _outer(x.result, targets) is _outer(result, targets))
            temporary = next((x for x in alike if share_cells(x.result, result)), None)
            if temporary is None:
                made.append(temporary := _Temporary(_buffer_for(result), result))
            inner[result.store] = temporary._replace(result=result)
        before: list[Stmt] = []
        after: list[Stmt] = []
        for buffer, result in made:
            own = Accumulator(buffer.data, _operator(result), _identity(result))
            self.accumulators.setdefault(loop.id, []).append(own)
            before += Allocate(buffer), _filled(buffer, own.identity)
            is_private_scalar = result.store.buffer in self.scalars and all(
                build.equals(index, 0) for index in result.store.indices
            )
            after.append(
                _combined(buffer, own, result, targets.get(result.store), is_private_scalar)
            )
        return *before, self.nested(loop, inner, in_parallel), *after


def _outer(result: PartialResult, targets: Targets) -> Buffer:
    """The buffer that a partial result is combined into."""
    return targets.get(result.store, result.store).buffer


def _why_serial(loop: For, in_parallel: bool) -> str:
    """A loop that will run serially anyway needs no partial results."""
    if loop.kind == "parallel":
        return "runs serially, as it is inside another parallel loop" * in_parallel
    kinds = {stmt.kind for stmt in substmts(loop.body) if isinstance(stmt, For)}
    is_outer = not kinds.isdisjoint(_CONCURRENT)
    return "stays a loop, as it contains a vectorized or parallel one" * is_outer


def _buffer_for(result: PartialResult) -> Buffer:
    spans = [span for span in result.box if isinstance(span, Span)]
    shape = [build.binary("max", arith.to_expr(span.extent, INT64), _ZERO) for span in spans]
    old = result.store.buffer
    return build.new_buffer(f"{old.name}_partial", old.dtype, shape or [IntImm(1, INT64)], "local")


def _operator(result: PartialResult) -> Operator:
    op = result.reduction.op
    assert op is not None
    return "&" if op == "and" else "|" if op == "or" else op


def _identity(result: PartialResult) -> Expr:
    dtype = result.store.buffer.dtype
    is_float_sum = result.reduction.op == "+" and dtype.is_float
    return build.const(-0.0, dtype) if is_float_sum else result.reduction.identity


def _redirected(stmt: Store | Bind, targets: Targets) -> Stmt:
    """A step of an accumulation is its store, and sometimes a let before that."""
    target = next((x for x in targets.values() if stmt in x.result.reduction.body), None)
    if target is None:
        return stmt
    cell, running = target.at(target.result.store.indices), target.result.reduction.running
    value = fold_expr(
        stmt.value,
        lambda node, children: node.with_children(children),
        lambda node: cell if node in running else node if node.is_index else None,
    )
    if isinstance(stmt, Bind):
        return replace(stmt, value=value)
    return Store(cell.buffer, cell.indices, value)


def _for_each_cell(buffer: Buffer, make: Callable[[tuple[Expr, ...]], Stmt]) -> Stmt:
    """Unrolled if the buffer is small, so that it can live in registers."""
    count = functools.reduce(operator.mul, buffer.shape)
    is_small = isinstance(count, IntImm) and count.value <= MOST_UNROLLED_CELLS
    kind: LoopKind = "unroll" if is_small else "serial"
    axes = [Var("cell", INT64) for _ in buffer.shape]
    stmt = make(tuple(axes))
    for var, size in zip(axes[::-1], buffer.shape[::-1], strict=True):
        stmt = For(var, _ZERO, size, (stmt,), kind)
    return stmt


def _filled(buffer: Buffer, value: Expr) -> Stmt:
    return _for_each_cell(buffer, lambda cell: Store(buffer, cell, value))


def _combined(
    buffer: Buffer,
    own: Accumulator,
    result: PartialResult,
    outer: _Temporary | None,
    is_private_scalar: bool,
) -> Stmt:
    """Combine a temporary into the original buffer, or into the temporary of an outer loop.
    A private scalar is updated without the test."""

    def update(cell: tuple[Expr, ...]) -> Stmt:
        offsets = iter(cell)
        indices = tuple(
            arith.to_expr(axis.low, INT64) + next(offsets) if isinstance(axis, Span) else axis
            for axis in result.box
        )
        total = outer.at(indices) if outer else Load(result.store.buffer, indices)
        part = Load(buffer, cell)
        store = Store(total.buffer, total.indices, Binary(own.op, total, part))
        return store if is_private_scalar else If(_differs(part, own), (store,))

    return _for_each_cell(buffer, update)


def _differs(value: Expr, own: Accumulator) -> Expr:
    """Whether a value is not the identity. 0.0 is not: adding it to -0.0 changes the sign."""
    if own.op != "+" or not value.dtype.is_float:
        return Binary("!=", value, own.identity)
    bits = DType(f"uint{value.dtype.bits}")
    return Binary("!=", Call("reinterpret", (value,), bits), IntImm(1 << bits.bits - 1, bits))
