"""Changing how a temporary is stored, and the regions in a block's signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any

from tensorir import arith
from tensorir.analysis.allocation import ALIGNMENT
from tensorir.analysis.reductions import reduction_of, widened
from tensorir.interpreter import scalars
from tensorir.ir import (
    FLOAT32,
    Attribute,
    Bind,
    Block,
    Buffer,
    BufferRegion,
    Cast,
    DType,
    Expr,
    FloatImm,
    Load,
    Range,
    Stmt,
    Store,
    build,
)
from tensorir.ir.rewrite import Substitution
from tensorir.schedule import operands, preconditions
from tensorir.schedule.arguments import BufferKey
from tensorir.schedule.index_map import IndexMap
from tensorir.schedule.program import Edit, Program
from tensorir.schedule.redirect import Redirect, rescoped
from tensorir.schedule.verify.redirected import Realigned, Redeclared


def _require_own_output(program: Program, block: Block, key: int | BufferKey) -> Buffer:
    buffer = operands.on_side(block, "write", key)
    accesses = program.accesses_to(buffer)
    if not accesses or any(access.buffer is not buffer for access in accesses):
        program.refuse(f"{buffer.name} is unused, is a view, or has an alias", block)
    hint = "cache_write gives the block a temporary."
    preconditions.require_temporary(program, accesses[0], hint)
    return buffer


def set_scope(
    program: Program, block: Block, buffer_index: int | BufferKey, storage_scope: str
) -> Edit:
    old = _require_own_output(program, block, buffer_index)
    if storage_scope == old.scope:
        return Edit(program)
    new = replace(old, name=operands.scoped_name(old, storage_scope), scope=storage_scope)
    body = rescoped(Substitution({}, {old: new}).body(program.func.body))
    return Edit(program.with_body(body), may_reorder=False)


def unsafe_set_dtype(program: Program, block: Block, buffer_index: int, dtype: str) -> Edit:
    old = _require_own_output(program, block, buffer_index)
    return _retyped(program, old, DType(dtype))


def widen_accumulator(program: Program, block: Block, buffer_index: int) -> Edit:
    """Keep a sum or a product of narrow floats in float32. Its readers round it to the old type."""
    old = _require_own_output(program, block, buffer_index)
    stores = [stmt for stmt in block.body if isinstance(stmt, Store) and stmt.buffer is old]
    found = reduction_of(stores[0], block) if len(stores) == 1 else None
    if not (found and found.op in ("+", "*") and old.dtype.is_float and old.dtype.bits < 32):
        program.refuse(f"{old.name} is not a sum or a product of 16-bit floats", block)
    preconditions.require_scalar(program, program.accesses_to(old))
    wide = FLOAT32.with_lanes(old.dtype.lanes)
    value, (*lets, store) = widened(found, wide), found.body
    assert isinstance(store, Store)
    changed: dict[Stmt, Stmt] = {}
    for let in lets:
        assert isinstance(let, Bind)
        changed[let] = Bind(var := replace(let.var, dtype=wide), value)
        value = var
    changed[store] = replace(store, value=value)
    program = program.update(block, body=tuple(changed.get(stmt, stmt) for stmt in block.body))
    return _retyped(program, old, wide, {*found.running})


def _retyped(program: Program, old: Buffer, dtype: DType, running: Set[Expr] = frozenset()) -> Edit:
    """Change a buffer's type. Each load is cast back, except the `running` ones: the cast around
    each of those is dropped."""
    preconditions.require_plain(program, program.accesses_to(old), old)
    new = replace(old, dtype=dtype)
    build.cast(new.dtype, Load(old, ()))

    class Convert(Redirect):
        def _combine(self, node: Expr, children: Sequence[Expr]) -> Expr:
            if isinstance(node, Cast) and node.value in running:
                return children[0].children[0]
            return super()._combine(node, children)

        def load(self, load: Load) -> Expr:
            if load.buffer is not new:
                return load
            return build.cast(old.dtype.scalar.with_lanes(load.dtype.lanes), load)

        def store(self, store: Store) -> Store:
            if store.buffer is not new:
                return store
            stored = new.dtype.scalar.with_lanes(store.value.dtype.lanes)
            if running and isinstance(store.value, FloatImm):  # An init that stays a constant.
                exact = float(scalars.constant(store.value.value, old.dtype))
                return replace(store, value=FloatImm(exact, stored))
            return replace(store, value=build.cast(stored, store.value))

    result = program.with_func(Convert({old: new}).function(program.func))
    return Edit(result, None, [Redeclared(old)])


def storage_align(
    program: Program, block: Block, buffer_index: int, axis: int, factor: int, offset: int
) -> Edit:
    buffer = _require_own_output(program, block, buffer_index)
    rank = len(buffer.shape)
    if not -rank <= axis < rank or not 0 < factor <= 2**16:
        cause = f"axis must be from {-rank} to {rank - 1}, and factor from 1 to {2**16}"
        program.refuse(cause, block)
    entry = (buffer_index, axis % rank, factor, offset % factor)
    kept = [e for e in _listed(block, ALIGNMENT) if not isinstance(e, tuple) or e[:2] != entry[:2]]
    annotations = {**block.annotations, ALIGNMENT: (*kept, entry)}
    result = program.update(block, annotations=annotations)
    return Edit(result, None, [Realigned(buffer, axis % rank)], may_reorder=False)


def _listed(block: Block, key: str) -> tuple[Attribute, ...]:
    return found if isinstance(found := block.annotations.get(key), tuple) else ()


def range_map(ranges: Callable[..., object], rank: int) -> IndexMap:
    """Convert a function that gives an index or (start, stop) per axis to a map to those bounds."""

    def flat(*indices: Expr) -> list[object]:
        given: Any = ranges(*indices)
        axes = given if isinstance(given, list | tuple) else [given]
        return [end for x in axes for end in (x if isinstance(x, list | tuple) else (x, x + 1))]

    return IndexMap.from_func(flat, rank)


def annotate_buffer_access(
    program: Program, block: Block, buffer_index: int, buf_type: str, gen_new_ranges: IndexMap
) -> Edit:
    """The new region is only part of the signature, so no legality check relies on it."""
    if buf_type not in ("read", "write"):
        program.refuse('buf_type must be "read" or "write"')
    buffer = operands.on_side(block, buf_type, buffer_index)
    ends = gen_new_ranges.map_indices([it.var for it in block.iter_vars])
    if len(ends) != 2 * len(buffer.shape):
        program.refuse(f"{buffer.name} needs {len(buffer.shape)} ranges", block)
    pairs = [build.unify(start, stop) for start, stop in zip(ends[::2], ends[1::2], strict=True)]
    spans = tuple(Range(start, arith.simplify(stop - start)) for start, stop in pairs)
    regions = list(block.reads if buf_type == "read" else block.writes)
    regions[buffer_index] = BufferRegion(buffer, spans)
    key = f"explicit_{buf_type}_region"
    marked = tuple(dict.fromkeys((*_listed(block, key), buffer_index)))
    fields = {f"{buf_type}s": tuple(regions), "annotations": {**block.annotations, key: marked}}
    return Edit(program.update(block, **fields), may_reorder=False)
