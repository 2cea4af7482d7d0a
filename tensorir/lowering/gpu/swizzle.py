"""Swizzle a shared buffer: permute the 16-byte chunks within each row, so that the same chunk of
eight consecutive rows lies in eight different sets of banks. `ldmatrix` reads such chunks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tensorir import arith
from tensorir.analysis import threads
from tensorir.analysis.escapes import Escape, Escapes
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.ir import (
    Address,
    Block,
    Body,
    Expr,
    Load,
    PrimFunc,
    Ramp,
    Stmt,
    Store,
    Var,
)
from tensorir.ir.traverse import substmts, used_buffers

PERMUTED = "permuted_layout"  # on a block that uses the buffer
_CHUNK_BYTES, _CHUNKS_ACROSS_BANKS = 16, 8


def requested_swizzles(func: PrimFunc) -> set[Var]:
    blocks = (stmt for stmt in substmts(func.body) if isinstance(stmt, Block))
    buffers = used_buffers(tuple(block for block in blocks if block.annotations.get(PERMUTED)))
    return {buffer.data for buffer in buffers if threads.scope_level(buffer.scope) == "shared"}


def swizzle(func: PrimFunc, rows: Mapping[Var, int]) -> PrimFunc:
    """`rows` has each buffer's row length in elements. Swizzling is a hint, so a buffer that may be
    accessed in pieces larger than a chunk is left unchanged."""
    escapes = Escapes(func.body, harmless=("ptx_ldmatrix", "ptx_cp_async"))
    rows = {data: length for data, length in rows.items() if escapes[data] < Escape.PASSED}
    return _Swizzler(rows).function(func) if rows else func


class _Swizzler(SiteRewriter):
    def __init__(self, rows: Mapping[Var, int]) -> None:
        super().__init__()
        self.rows = rows

    def moved(self, access: Load | Store | Address) -> tuple[Expr, ...]:
        (index,), length = access.indices, self.rows[access.buffer.data]
        chunk = _CHUNK_BYTES // access.buffer.dtype.bytes
        count = math.gcd(length // chunk, _CHUNKS_ACROSS_BANKS)  # chunks in one permutation
        if length % chunk or count == 1:
            return (index,)
        start = index.base if isinstance(index, Ramp) else index
        simplified = partial(arith.simplify, facts=self.site.facts)
        kept = simplified(start // (chunk * count) * (chunk * count) + start % chunk)
        column = simplified(start // chunk % count)
        key = simplified(start // (length * _CHUNKS_ACROSS_BANKS // count) % count)
        start = kept + (column ^ key) * chunk
        return (replace(index, base=start) if isinstance(index, Ramp) else start,)

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load | Address) and node.buffer.data in self.rows:
            return replace(node, indices=self.moved(node))
        return node

    def stmt(self, stmt: Stmt) -> Body:
        (new,) = super().stmt(stmt)
        if isinstance(new, Store) and new.buffer.data in self.rows:
            new = replace(new, indices=self.moved(new))
        return (new,)
