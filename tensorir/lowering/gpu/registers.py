"""Unroll the loops that index local arrays: only constant indices let them stay in registers."""

from __future__ import annotations

from dataclasses import replace

from tensorir.analysis import threads
from tensorir.errors import BuildError
from tensorir.intrin import count_steps
from tensorir.ir import (
    Address,
    Attr,
    Body,
    Call,
    Evaluate,
    For,
    IntImm,
    Load,
    PrimFunc,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import Substitution, map_stmts
from tensorir.ir.traverse import body_exprs, substmts, variables
from tensorir.lowering.common.loop_kinds import with_unroll_pragma
from tensorir.lowering.common.unroll import require_small
from tensorir.lowering.gpu.common import allocated, has_jumps
from tensorir.lowering.gpu.kernels import map_kernels

MAX_LOCAL_BYTES = 256 << 10  # CUDA allows a thread 512 KiB in all.
_REGISTER_BYTES = 4096  # A larger array never fits in registers.
_MOST_STEPS = 4096  # statements from one loop that is unrolled automatically


def unroll_for_registers(func: PrimFunc) -> PrimFunc:
    """The loops are only marked here; the C compiler unrolls them."""
    body = map_kernels(func, _settled).body
    body = map_stmts(body, lambda s: (replace(s, annotations={}) if threads.is_bound(s) else s,))
    return replace(func, body=body)


def _settled(kernel: For, body: Body) -> Body:
    body = threads.launch_nest(with_unroll_pragma(kernel))[1]
    indexing = _indexing_registers(body)

    def settle(stmt: Stmt) -> Body:
        if isinstance(stmt, Attr):
            return stmt.body
        if isinstance(stmt, Evaluate) and not isinstance(stmt.value, Call):
            return ()
        if not isinstance(stmt, For):
            return (stmt,)
        if build.equals(stmt.extent, 1) and stmt.min.is_index and not has_jumps(stmt.body):
            return Substitution({stmt.loop_var: stmt.min}).body(stmt.body)
        loop = with_unroll_pragma(stmt)
        is_wanted = loop.kind == "unroll" or (
            loop.loop_var in indexing
            and count_steps((replace(loop, kind="unroll"),), "unroll") <= _MOST_STEPS
        )
        is_unrolled = is_wanted and isinstance(loop.extent, IntImm)
        return (replace(loop, kind="unroll" if is_unrolled else "serial", annotations={}),)

    body = map_stmts(body, settle)
    require_small(body)
    return body


def _indexing_registers(body: Body) -> set[Var]:
    small, total = set(), 0
    for buffer in allocated(body):
        if threads.scope_level(buffer.scope) in ("local", "fragment"):
            if not isinstance(size := buffer.shape[0], IntImm):
                raise BuildError(
                    f"each thread needs its own {buffer.name}, so its size must be a constant, "
                    f"but it is {size}",
                    hint='Compute it under a loop over tiles, or give it the scope "shared".',
                )
            total += (used := size.value * buffer.dtype.bytes)
            if total > MAX_LOCAL_BYTES:
                raise BuildError(
                    f"with {buffer.name}, each thread needs {total:,} bytes of local memory, and "
                    f"the limit is {MAX_LOCAL_BYTES:,}",
                    hint="Move its producer into an inner loop with compute_at.",
                )
            small |= {buffer.data} if used <= _REGISTER_BYTES else set()
    found: set[Var] = set()
    for node in (*substmts(body), *body_exprs(body)):
        if isinstance(node, Load | Store | Address) and node.buffer.data in small:
            found.update(variables(*node.indices))
        elif isinstance(node, Call) and node.op in threads.TILE_CALLS:
            indices = node.args[1::2] if node.op == "tvm_mma_sync" else node.args[4:5]
            found.update(variables(*indices))
    return found
