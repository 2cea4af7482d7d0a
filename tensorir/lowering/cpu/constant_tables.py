"""Replace each long run of stores of constants, such as T.allocate_const makes, with one loop that
copies a table. Every later pass, and LLVM, then sees one statement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorir.ir import (
    INT64,
    Body,
    Call,
    FloatImm,
    For,
    IntImm,
    IRModule,
    Stmt,
    Store,
    StringImm,
    Var,
    calls,
)
from tensorir.ir.rewrite import identical, map_bodies, updated

_LEAST_RUN = 256  # LLVM can fold the elements of a shorter table into the code that reads them.


def pack_constant_tables(module: IRModule) -> IRModule:
    new = {name: updated(x, body=_packed(x.body)) for name, x in module.functions.items()}
    is_same = identical([*new.values()], [*module.functions.values()])
    return module if is_same else IRModule(new, module.attrs)


def _packed(body: Body) -> Body:
    result: list[Stmt] = []
    for run in _runs(body):
        if len(run) >= _LEAST_RUN:
            result.append(_copy([stmt for stmt in run if isinstance(stmt, Store)]))
        elif isinstance(run[0], For) and run[0].kind == "vectorized":
            result += run
        else:
            result += (map_bodies(stmt, _packed) for stmt in run)
    return body if identical(result, body) else tuple(result)


def _runs(body: Body) -> Iterator[Body]:
    """Split a body. The stores of constants to consecutive elements stay together."""
    start, following = 0, None
    for position, stmt in enumerate(body):
        cell = _constant_cell(stmt)
        if position and (cell is None or cell != following):
            yield body[start:position]
            start = position
        following = cell and (cell[0], cell[1], cell[2] + 1)
    if body:
        yield body[start:]


def _constant_cell(stmt: Stmt) -> tuple[object, tuple[int, ...], int] | None:
    """The buffer, the row and the column, if it stores a constant at a constant place in bounds."""
    if type(stmt) is not Store or stmt.predicate is not None or not stmt.indices:
        return None
    if type(stmt.value) not in (IntImm, FloatImm) or stmt.value.dtype is not stmt.buffer.dtype:
        return None
    cell = []
    for index, size in zip(stmt.indices, stmt.buffer.shape, strict=True):
        if type(index) is not IntImm or type(size) is not IntImm:
            return None
        if not 0 <= index.value < size.value:
            return None
        cell.append(index.value)
    return stmt.buffer, tuple(cell[:-1]), cell[-1]


def _copy(run: Sequence[Store]) -> For:
    first, dtype = run[0], run[0].buffer.dtype
    values = [stmt.value.value for stmt in run if isinstance(stmt.value, IntImm | FloatImm)]
    bits = map(dtype.float_format.encode if dtype.is_float else int, values)
    data = b"".join((x % 256**dtype.bytes).to_bytes(dtype.bytes, "little") for x in bits)
    position, start = Var("position", INT64), first.indices[-1]
    assert isinstance(start, IntImm)
    value = Call(calls.TABLE_ELEMENT, (StringImm(data.hex()), position), dtype)
    store = replace(first, indices=(*first.indices[:-1], position + start.value), value=value)
    return For(position, IntImm(0, INT64), IntImm(len(run), INT64), (store,))
