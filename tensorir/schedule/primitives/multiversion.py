"""`multiversion`: a copy of a block's body for each range of a symbolic size."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tensorir.analysis.sites import jumps_out
from tensorir.ir import Block, Expr, Stmt, build
from tensorir.ir.rewrite import map_stmts
from tensorir.ir.traverse import variables
from tensorir.schedule import nests
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.signatures import with_signature

_MOST_VERSIONS = 16


def multiversion(program: Program, block: Block, size: int | Expr, limits: list[int]) -> Edit:
    """Exactly one version runs, so no access changes its order. Each has its own temporaries."""
    if not 0 < len(limits) < _MOST_VERSIONS or any(a >= b for a, b in itertools.pairwise(limits)):
        program.refuse(f"limits must be from 1 to {_MOST_VERSIONS - 1} increasing integers")
    value = build.as_expr(size)
    if not variables(value) or not set(variables(value)) <= set(queries.sizes(program)):
        program.refuse(f"{value} is not an expression of the function's symbolic sizes")
    if jumps_out(block.body):
        program.refuse(f"{name_of(block)} can be left early", block)
    if block.init or block.match_buffers:
        program.refuse(f"{name_of(block)} has an init or a view", block)

    versions = []
    for number, (low, high) in enumerate(itertools.pairwise([None, *limits, None])):
        tests = [value > low] if low is not None else []
        tests += [value <= high] if high is not None else []

        def renamed(stmt: Stmt, suffix: str = f"_v{number}") -> list[Stmt]:
            is_block = isinstance(stmt, Block)
            return [replace(stmt, name_hint=stmt.name_hint + suffix) if is_block else stmt]  # type: ignore[type-var, attr-defined]

        own = Block(block.name_hint, (), block.body, alloc_buffers=block.alloc_buffers)
        copy = nests.first_block(map_stmts(program.copy_of((own,), block, {}), renamed))
        versions.append(with_signature(replace(copy, predicate=build.all_of(tests))))
    result = program.update(block, body=tuple(versions), alloc_buffers=())
    return Edit(result, list(versions), keeps_calls=False)
