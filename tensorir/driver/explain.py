"""`kernel.explain()`: a summary of what the compiler did with a program."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from tensorir import arith
from tensorir.analysis import threads
from tensorir.analysis.sites import Site, leaves, walk
from tensorir.ir import (
    Allocate,
    Assert,
    Block,
    Call,
    DeclBuffer,
    Expr,
    For,
    IntImm,
    IRModule,
    PrimFunc,
    StringImm,
    calls,
)
from tensorir.ir.stmt import REMARKS
from tensorir.ir.traverse import body_exprs, substmts
from tensorir.lowering.common import remarks
from tensorir.lowering.cpu import lower_function
from tensorir.lowering.gpu import lower_for_gpu
from tensorir.target import Target


def explain(module: IRModule, name: str, target: Target, check_bounds: bool) -> str:
    source, passes = module[name], lower_for_gpu if target.gpu else lower_function
    with remarks.collected() as noted, warnings.catch_warnings(action="ignore"):
        lowered = passes(source, module, target, check_bounds)
    sections = {
        "Loops": [f"{loop}: {outcome}" for loop, outcome in noted] or ["none is vectorized"],
        "Intrinsics": [*_intrinsics(source)],
        "Threads": [*(_launches if target.gpu else _parallel_loops)(lowered)],
        "Temporaries": [*_temporaries(lowered)],
        "Checks at run time": [*_checks(lowered)],
    }
    if said := [*_nests(source)]:
        sections = {"Nests": said, **sections}
    lines = [f'{name}, for "{target}"']
    for title, items in sections.items():
        lines += f"{title}:", *(f"  {item}" for item in dict.fromkeys(items or ["none"]))
    return "\n".join(lines)


def _nests(source: PrimFunc) -> Iterator[str]:
    """What `auto_schedule` did with each plain loop nest."""
    for root in (stmt for stmt in source.body if isinstance(stmt, Block)):
        said = root.annotations.get(REMARKS)
        yield from map(str, said if isinstance(said, tuple) else ())


def _intrinsics(source: PrimFunc) -> Iterator[str]:
    for stmt in substmts(source.body):
        if isinstance(stmt, Block) and stmt.intrinsic:
            yield f'{stmt.intrinsic}, in block "{stmt.name_hint}"'
    for node in body_exprs(source.body):
        match node:
            case Call(op, (StringImm(name), *_)) if op.startswith("call_"):
                yield f"calls {name}"
            case Call(op) if calls.is_opaque_builtin(op) and op not in calls.PURE:
                yield f"calls T.{op}"


def _parallel_loops(lowered: PrimFunc) -> Iterator[str]:
    for stmt, site in walk(lowered.body, Site.of(lowered)):
        if isinstance(stmt, For) and stmt.kind == "parallel":
            name = stmt.loop_var.name
            if any(isinstance(outer, For) and outer.kind == "parallel" for outer in site.path):
                yield f"{name}: serial, as it is inside another parallel loop"
            elif not any(map(leaves, stmt.body)):
                yield f"{name}: {_number(stmt.extent)} iterations, shared among the threads"


def _launches(lowered: PrimFunc) -> Iterator[str]:
    for count, kernel in enumerate(threads.kernels(lowered.body), 1):
        loops, body = threads.launch_nest(kernel)
        extents = ", ".join(f"{loop.thread} {_number(loop.extent)}" for loop in loops)
        barriers = sum(map(threads.is_barrier, substmts(body)))
        yield f"kernel {count}: {extents}; {barriers} barrier{'s' * (barriers != 1)}"


def _temporaries(lowered: PrimFunc) -> Iterator[str]:
    for stmt, site in walk(lowered.body, Site.of(lowered)):
        if not isinstance(stmt, Allocate | DeclBuffer):
            continue
        buffer, in_arena = stmt.buffer, isinstance(stmt, DeclBuffer)
        if not in_arena or threads.scope_level(buffer.scope) == "shared":
            loops = [x for x in site.path if isinstance(x, For) and not x.thread]
            where = f", in each iteration of {loops[-1].loop_var.name}" if loops else ""
            size = _number(buffer.shape[0] * buffer.dtype.bytes)
            where += ", in the arena" * in_arena
            yield f"{buffer.name}: {size} bytes, {buffer.scope}{where}"


def _checks(lowered: PrimFunc) -> Iterator[str]:
    for node in (*body_exprs(lowered.body), *substmts(lowered.body)):
        match node:
            case Call(calls.CHECK_BOUNDS, (_, _, StringImm(message), *_)):
                yield _describe_check(message, "an index is in bounds")
            case Assert(condition, message):
                yield _describe_check(message, f"{condition}")


def _describe_check(message: str, condition: str) -> str:
    """What a check makes sure of. Its message alone would read as if it had failed."""
    if " is out of bounds" in message:
        return f"checks that {message.replace(' is out of bounds', ' is in bounds')}"
    return f"checks that {condition}" + f' (its message is "{message}")' * bool(message)


def _number(size: Expr) -> str:
    poly = arith.index_poly(size, arith.Facts())
    size = arith.to_expr(poly) if arith.is_expressible(poly) else size
    return f"{size.value:,}" if isinstance(size, IntImm) else str(size)
