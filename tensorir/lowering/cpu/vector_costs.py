"""What the accesses of a vectorized body cost: notes for `explain`, and a limit on code size."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorir.ir import Body, For, IntImm, Load, Ramp, Stmt, Store, build
from tensorir.ir.traverse import body_exprs, own_exprs, subexprs, substmts
from tensorir.lowering.cpu.lanes import constant_lanes, pattern_of
from tensorir.target import Target

# Where the target has no masked access, LLVM branches on each lane. Beyond this many branches a
# scalar loop runs as fast, and compiles far faster.
_MOST_BRANCHES = 1024


def access_notes(body: Body) -> str:
    """Notes for the remark on the accesses that are masked, strided, shuffled or gathered."""
    notes = []
    for node in (*body_exprs(body), *substmts(body)):
        if isinstance(node, Load | Store) and (index := node.indices[0]).dtype.lanes > 1:
            if not isinstance(index, Ramp):
                how = "indexed by lane" if pattern_of(index) is None else "shuffled"
                notes.append(f"{node.buffer.name} is {how}")
            elif not build.equals(index.stride, 1):
                notes.append(f"{node.buffer.name} is strided")
            elif _has_run_time_mask(node):
                notes.append(f"{node.buffer.name} is masked")
    return "".join(f"; {note}" for note in dict.fromkeys(notes))


def has_too_many_branches(body: Body, outer: Sequence[Stmt], target: Target) -> bool:
    """`outer` has the statements around the body."""
    return _branches(body, target) * math.prod(map(_copies, outer)) > _MOST_BRANCHES


def _branches(body: Body, target: Target) -> int:
    total = 0
    for stmt in body:
        for node in (stmt, *subexprs(*own_exprs(stmt))):
            if isinstance(node, Load | Store) and _is_emulated(node, target):
                total += node.indices[0].dtype.lanes
        total += _copies(stmt) * sum(_branches(inner, target) for inner in stmt.bodies)
    return total


def _copies(stmt: Stmt) -> int:
    if isinstance(stmt, For) and stmt.kind == "unroll" and isinstance(stmt.extent, IntImm):
        return stmt.extent.value
    return 1


def _has_run_time_mask(access: Load | Store) -> bool:
    return access.predicate is not None and constant_lanes(access.predicate) is None


def _is_emulated(access: Load | Store, target: Target) -> bool:
    """Whether it has a mask that the target has no instruction for."""
    if not _has_run_time_mask(access) or "v" in target.features:
        return False
    index, is_wide = access.indices[0], access.buffer.dtype.bits >= 32
    if isinstance(index, Ramp) and any(build.equals(index.stride, step) for step in (1, -1)):
        return ("avx" if is_wide else "avx512bw") not in target.features
    return not (is_wide and "avx512f" in target.features)
