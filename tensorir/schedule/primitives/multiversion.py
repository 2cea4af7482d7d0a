"""`multiversion`: a copy of a block's body for each range of a symbolic size."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tensorir.analysis.sites import jumps_out
from tensorir.ir import Block, Body, Expr, Stmt, build
from tensorir.ir.rewrite import map_stmts
from tensorir.ir.traverse import variables
from tensorir.schedule import nests
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.signatures import with_signature

_MOST_VERSIONS = 16
_LARGEST_LIMIT = 2**62


def multiversion(program: Program, block: Block, size: int | Expr, limits: list[int]) -> Edit:
    """Exactly one version runs, so no access changes its order. Each has its own temporaries."""
    if not 0 < len(limits) < _MOST_VERSIONS or any(a >= b for a, b in itertools.pairwise(limits)):
        program.refuse(f"limits must be from 1 to {_MOST_VERSIONS - 1} increasing integers")
    if not all(abs(limit) < _LARGEST_LIMIT for limit in limits):
        program.refuse("a limit is too large for a size")
    value = build.as_expr(size)
    if not variables(value) or not set(variables(value)) <= set(queries.sizes(program)):
        program.refuse(f"{value} is not an expression of the function's symbolic sizes")
    if jumps_out(block.body):
        program.refuse(f"{name_of(block)} can be left early", block)
    if block.init or block.match_buffers:
        program.refuse(f"{name_of(block)} has an init or a view", block)

    whole = Block(block.name_hint, (), block.body, alloc_buffers=block.alloc_buffers)
    versions = []
    for number, (low, high) in enumerate(itertools.pairwise([None, *limits, None])):
        tests = [value > low] if low is not None else []
        tests += [value <= high] if high is not None else []
        copy = nests.first_block(_renamed(program.copy_of((whole,), block, {}), f"_v{number}"))
        versions.append(with_signature(replace(copy, predicate=build.all_of(tests))))
    result = program.update(block, body=tuple(versions), alloc_buffers=())
    return Edit(result, list(versions), keeps_calls=False)


def _renamed(body: Body, suffix: str) -> Body:
    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, Block):
            return (replace(stmt, name_hint=stmt.name_hint + suffix),)
        return (stmt,)

    return map_stmts(body, visit)
