"""Divide a parallel loop over the rows of a sparse matrix by their entries, not by their number.

The rows are cut into chunks by binary search in the array of their starts. Whatever that array
holds, the cuts do not decrease, so each row runs exactly once.
"""

from __future__ import annotations

from dataclasses import replace

from tensorir import arith
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site, jumps_out
from tensorir.ir import (
    INT64,
    Allocate,
    Bind,
    Body,
    Expr,
    For,
    If,
    IntImm,
    Load,
    PrimFunc,
    Stmt,
    Store,
    Var,
    While,
    build,
)
from tensorir.ir.rewrite import substitute
from tensorir.ir.traverse import defined_buffers, ragged_loops, subexprs, substmts
from tensorir.lowering.common.remarks import remark

# The searches run on one thread, so a small matrix gets few chunks.
_FEW_CHUNKS, _CHUNKS = 24, 256
_LEAST_ROWS, _ENTRIES = 16, 2**16  # in a chunk, on average


def balance_rows(func: PrimFunc) -> PrimFunc:
    return _Balancer().function(func) if ragged_loops(func.body) else func


class _Balancer(SiteRewriter):
    def stmt(self, stmt: Stmt) -> Body:
        if not isinstance(stmt, For) or stmt.kind != "parallel":
            return (stmt.with_bodies([self.nested(stmt, n) for n in range(len(stmt.bodies))]),)
        starts = None if stmt.is_ragged or jumps_out(stmt.body) else _row_starts(stmt, self.site)
        if starts is None:
            return (stmt,)
        remark(stmt, f"the threads get equal shares of the entries, by {starts.buffer.name}")
        return (If(stmt.extent > 0, _balanced(stmt, starts)),)


def _row_starts(loop: For, site: Site) -> Load | None:
    """The load `P[i]`, if an inner loop runs from there to `P[i + 1]` and no row can fail at it."""
    stmts, facts = list(substmts(loop.body)), site.inside(loop).facts
    lets: dict[Expr, Expr] = {x.var: x.value for x in stmts if isinstance(x, Bind)}
    local = {buffer.data for stmt in stmts for buffer in defined_buffers(stmt)}
    for inner in ragged_loops(loop.body):
        roots = [inner.min, inner.extent]
        for _ in range(3):
            roots += [lets[node] for node in subexprs(*roots) if node in lets]
        loads = (x for x in subexprs(*roots) if isinstance(x, Load) and x.indices[0].is_index)
        found = {(x.buffer, arith.index_poly(x.indices[0], facts)): x for x in loads}
        for (buffer, index), load in found.items():
            is_row = index.factor(loop.loop_var)[0] == 1 and (buffer, index + 1) in found
            is_known = index.variables <= {*facts.ranges} and buffer.data not in local
            is_parameter = not site.placement(buffer).memory.is_temporary if is_known else False
            is_safe = facts.within(index, arith.index_poly(buffer.shape[0], facts))
            if is_row and is_parameter and is_safe and load.dtype.is_integer:
                return load
    return None


def _balanced(loop: For, starts: Load) -> Body:
    def work_before(row: Expr) -> Expr:
        """A row counts as one more entry."""
        return build.cast(INT64, substitute(starts, {loop.loop_var: loop.min + row})) + row

    zero, one = IntImm(0, INT64), IntImm(1, INT64)
    cuts = build.new_buffer("cuts", INT64, [IntImm(_CHUNKS + 1, INT64)], "local")
    end = build.new_buffer("end", INT64, [one], "local")
    names = "first", "total", "chunks", "share", "middle"
    first, total, count, share, middle = (Var(name, INT64, is_data=True) for name in names)
    cut, chunk = Var("cut", INT64), Var(f"{loop.loop_var.name}_chunk", INT64)
    low, high = Load(cuts, (cut,)), Load(end, (zero,))
    is_before = work_before(middle) < first + share * cut
    step = If(is_before, (Store(cuts, (cut,), middle + 1),), (Store(end, (zero,), middle),))
    search = (
        Store(cuts, (cut,), zero),
        Store(end, (zero,), loop.extent),
        While(low < high, (Bind(middle, (low + high) >> 1), step)),
    )
    # The share is clamped so that the targets cannot overflow, and so never decrease.
    work = build.binary("max", build.binary("min", work_before(loop.extent - 1) - first, 2**48), 0)
    wanted = build.binary("min", total // _ENTRIES + _FEW_CHUNKS, _CHUNKS)
    begin, stop = Load(cuts, (chunk,)), Load(cuts, (chunk + 1,))
    rows = replace(loop, min=loop.min + begin, extent=stop - begin, kind="serial")
    return (
        Allocate(cuts),
        Allocate(end),
        Bind(first, build.binary("max", build.binary("min", work_before(zero), 2**48), -(2**48))),
        Bind(total, work),
        Bind(count, build.binary("min", loop.extent // _LEAST_ROWS + 1, wanted)),
        Bind(share, total // count + 1),
        Store(cuts, (zero,), zero),
        For(cut, one, count - 1, search),
        Store(cuts, (count,), loop.extent),
        For(chunk, zero, count, (rows,), "parallel"),
    )
