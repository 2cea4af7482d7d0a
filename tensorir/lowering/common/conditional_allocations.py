"""Make a temporary cost no memory when the branches that use it are not taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tensorir.analysis.escapes import Escape, escapes_in
from tensorir.ir import (
    Allocate,
    Binary,
    Bind,
    Body,
    Buffer,
    Cast,
    Expr,
    FloatImm,
    For,
    If,
    IntImm,
    Not,
    PrimFunc,
    Select,
    Stmt,
    Var,
    build,
)
from tensorir.ir.rewrite import Substitution, map_bodies, updated
from tensorir.ir.traverse import fold_expr, subexprs, substmts, variables
from tensorir.lowering.common.memory_planning import pointers_used

_LARGEST_FREE = 32 << 10  # A buffer of a constant size up to this is on the stack.
_MAX_CASES = 16  # A buffer that is used under more conditions than this is always allocated.

Case = tuple[Expr, ...]  # conditions that all hold


def allocate_conditionally(func: PrimFunc) -> PrimFunc:
    """A buffer that only one `if` uses moves into its branches. Another gets the size 0 unless one
    of the conditions around its uses holds, as far as those are known where it is allocated."""

    def visit(body: Body) -> Body:
        buffers = [x.buffer for x in body if isinstance(x, Allocate) and _is_costly(x.buffer)]
        if buffers and any(isinstance(stmt, If) for stmt in substmts(body)):
            escapes = escapes_in(func.body)
            buffers = [buffer for buffer in buffers if escapes[buffer.data] < Escape.LEAKED]
            body = _resized(_sunk(body, buffers), buffers)
        return tuple(map_bodies(stmt, visit) for stmt in body)

    return updated(func, body=visit(func.body))


def is_arithmetic(expr: Expr) -> bool:
    """Whether an expression depends only on its variables, and is safe to evaluate anywhere."""
    kinds = Var | IntImm | FloatImm | Binary | Cast | Not | Select
    return all(isinstance(node, kinds) for node in subexprs(expr))


def arithmetic_key(expr: Expr) -> object:
    """Equal for two arithmetic expressions that are written alike, in the same variables."""

    def key(node: Expr, operands: Sequence[object]) -> object:
        if isinstance(node, IntImm | FloatImm):
            return repr(node.value), node.dtype
        return (type(node), getattr(node, "op", ""), node.dtype, *operands) if operands else node

    return fold_expr(expr, key)


def _is_costly(buffer: Buffer) -> bool:
    (size,) = buffer.shape
    if isinstance(size, IntImm):
        return size.value * buffer.dtype.bytes > _LARGEST_FREE
    return is_arithmetic(size)


def _sunk(body: Body, buffers: Sequence[Buffer]) -> Body:
    users: dict[Var, list[Stmt]] = {}
    for stmt in body:
        for data in pointers_used(substmts((stmt,))):
            users.setdefault(data, []).append(stmt)
    arrivals: dict[Stmt, list[Buffer]] = {}
    for buffer in buffers:
        match users.get(buffer.data):
            case [If() as only] if buffer.data not in pointers_used((only,)):
                arrivals.setdefault(only, []).append(buffer)

    def allocating(branch: Body, wanted: Sequence[Buffer]) -> Body:
        used = pointers_used(substmts(branch))
        own = {x: replace(x, data=replace(x.data)) for x in wanted if x.data in used}
        return *map(Allocate, own.values()), *Substitution({}, own).body(branch)

    moved = {buffer for group in arrivals.values() for buffer in group}
    return tuple(
        stmt.with_bodies([allocating(x, arrivals[stmt]) for x in stmt.bodies])
        if stmt in arrivals
        else stmt
        for stmt in body
        if not (isinstance(stmt, Allocate) and stmt.buffer in moved)
    )


def _resized(body: Body, buffers: Sequence[Buffer]) -> Body:
    defined: dict[Var, int] = {}  # the position in `body` of the statement that defines each
    for position, stmt in enumerate(body):
        for inner in substmts((stmt,)):
            if isinstance(inner, For | Bind):
                defined[inner.loop_var if isinstance(inner, For) else inner.var] = position
    uses: dict[Var, list[Case]] = {}
    for stmt, case in _with_conditions(body, ()):
        for data in pointers_used((stmt,)):
            uses.setdefault(data, []).append(case)
    costly, smaller = set(buffers), {}
    for position, stmt in enumerate(body):
        if isinstance(stmt, Allocate) and (buffer := stmt.buffer) in costly:

            def is_known(condition: Expr, here: int = position) -> bool:
                return all(defined.get(var, -1) < here for var in variables(condition))

            if (needed := _any_case(uses.get(buffer.data, ()), is_known)) is not None:
                (size,) = buffer.shape
                size = Select(needed, size, IntImm(0, size.dtype))
                smaller[buffer] = replace(buffer, shape=(size,))
    return Substitution({}, smaller).body(body) if smaller else body


def _with_conditions(body: Body, case: Case) -> Iterator[tuple[Stmt, Case]]:
    """Every statement at any depth, with the arithmetic conditions that hold when it runs."""
    for stmt in body:
        yield stmt, case
        for slot, inner in enumerate(stmt.bodies):
            parts: Sequence[Expr] = ()
            if isinstance(stmt, If) and inner:
                parts = [Not(stmt.condition)] if slot else build.conjuncts(stmt.condition)
            yield from _with_conditions(inner, (*case, *filter(is_arithmetic, parts)))


def _any_case(cases: Sequence[Case], is_known: Callable[[Expr], bool]) -> Expr | None:
    """A condition that each of the cases implies, or None if there is no useful one."""
    options: dict[object, Expr] = {}
    for case in dict.fromkeys(cases):
        known = [*filter(is_known, case)]
        if not known or len(options) > _MAX_CASES:
            return None
        options.setdefault(tuple(map(arithmetic_key, known)), build.all_of(known))
    return reduce(lambda a, b: Binary("or", a, b), options.values()) if options else None
