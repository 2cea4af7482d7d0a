"""Turn the products of accumulations into fused multiply-adds. Code generators fuse nothing.

This runs on the program as it was scheduled, since later passes let different buffers share memory.
"""

from __future__ import annotations

from tensorir.analysis.accumulations import Link, map_products
from tensorir.ir import Binary, Body, Call, Expr, PrimFunc, Stmt, Store
from tensorir.ir.rewrite import map_stmts, updated
from tensorir.target import Target


def fuse_multiply_add(func: PrimFunc, target: Target) -> PrimFunc:
    def visit(stmt: Stmt) -> Body:
        is_wide = isinstance(stmt, Store) and stmt.value.dtype.bits >= 32
        return (map_products(stmt, _fused) if isinstance(stmt, Store) and is_wide else stmt,)

    return updated(func, body=map_stmts(func.body, visit)) if has_fma(target) else func


def has_fma(target: Target) -> bool:
    """Whether the target has the instruction for both float32 and float64."""
    feature = {"x86_64": "fma", "riscv64": "d"}.get(target.arch)
    return feature is None or feature in target.features


def _fused(link: Link, product: Binary) -> Expr:
    node, slot = link
    a = product.a if node.op == "+" else Call("negative", (product.a,), node.dtype)
    return Call("fma", (a, product.b, node.children[slot]), node.dtype)
