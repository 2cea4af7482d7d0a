"""Hoist barriers out of divergent branches, so that every thread of a block reaches them."""

from __future__ import annotations

import itertools

from tensorir.analysis import threads
from tensorir.analysis.accesses import accesses_of
from tensorir.analysis.divergence import Variation
from tensorir.ir import (
    BOOL,
    HANDLE,
    TRUE,
    Allocate,
    Attr,
    Bind,
    Body,
    DeclBuffer,
    Expr,
    For,
    If,
    Jump,
    PrimFunc,
    Stmt,
    Var,
    build,
)
from tensorir.ir.rewrite import is_index_comparison, map_bodies
from tensorir.ir.traverse import substmts
from tensorir.lowering.gpu.allreduce import is_collective
from tensorir.lowering.gpu.common import refuse
from tensorir.lowering.gpu.kernels import by_kernel, map_kernels, thread_variation


def hoist_barriers(func: PrimFunc, shown: PrimFunc) -> PrimFunc:
    if not _has_barrier(func.body):
        return func
    accesses = by_kernel(accesses_of(func))

    def visit(kernel: For, body: Body) -> Body:
        variation = thread_variation(kernel, accesses.get(kernel, []))
        return _Hoister(shown, variation).body(body, TRUE)

    return map_kernels(func, visit)


def _has_barrier(body: Body) -> bool:
    return any(threads.is_barrier(stmt) or is_collective(stmt) for stmt in substmts(body))


class _Hoister:
    def __init__(self, shown: PrimFunc, variation: Variation) -> None:
        self.shown, self.variation = shown, variation

    def body(self, body: Body, active: Expr) -> Body:
        """All threads run the result, but the body's effects are predicated on `active`."""
        result: list[Stmt] = []
        for is_plain, group in itertools.groupby(body, self.is_plain):
            run = tuple(group)
            if is_plain:
                result += run if active is TRUE else [If(active, run)]
            else:
                result += (new for stmt in run for new in self.stmt(stmt, active))
        return tuple(result)

    def is_plain(self, stmt: Stmt) -> bool:
        return not (isinstance(stmt, Bind | Allocate | DeclBuffer) or _has_barrier((stmt,)))

    def stmt(self, stmt: Stmt, active: Expr) -> Body:
        if isinstance(stmt, Bind) and active is not TRUE and stmt.var.dtype is not HANDLE:
            zero = build.const(0, stmt.var.dtype)
            return (Bind(stmt.var, build.select(active, stmt.value, zero)),)
        if is_collective(stmt):
            return self.body(stmt.body, TRUE)
        if isinstance(stmt, If) and (stmt in self.variation.heads or active is not TRUE):
            return self.branch(stmt, active)
        if stmt.bodies and not isinstance(stmt, If | Attr):
            self.require_uniform(stmt, active)
        return (map_bodies(stmt, lambda inner: self.body(inner, active)),)

    def branch(self, branch: If, active: Expr) -> Body:
        result: list[Stmt] = []
        taken = branch.condition
        if not all(map(is_index_comparison, build.conjuncts(taken))):
            taken = Var("is_taken", BOOL, is_data=True)
            result.append(Bind(taken, build.all_of([active, branch.condition])))
        result += self.body(branch.then_case, build.all_of([active, taken]))
        result += self.body(branch.else_case, build.all_of([active, build.logical_not(taken)]))
        return tuple(result)

    def require_uniform(self, loop: Stmt, active: Expr) -> None:
        jumps = [stmt for stmt in substmts((loop,)) if isinstance(stmt, Jump)]
        is_fixed = isinstance(loop, For) and loop.min.is_index and loop.extent.is_index
        diverges = any(jump in self.variation.statements for jump in jumps)
        if diverges or loop in self.variation.heads or (active is not TRUE and not is_fixed):
            name = f"loop {loop.loop_var.name}" if isinstance(loop, For) else "a while loop"
            refuse(
                self.shown,
                f"the threads of a block must wait for each other inside {name}, but they may not "
                "all run the same iterations of it",
                loop,
                hint="Give it bounds that do not depend on the thread, and a condition inside.",
            )
