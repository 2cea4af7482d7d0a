"""Move each let that reads device memory from the host code into the kernels that use it.

Each kernel evaluates the let again when it starts, so the memory must still hold the same value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorir.analysis import threads
from tensorir.analysis.accesses import Access, accesses_of
from tensorir.analysis.dependences import conflicting_pairs, may_meet
from tensorir.ir import Bind, Body, PrimFunc, Stmt, Var
from tensorir.ir.rewrite import Substitution, fresh_copy, map_bodies, updated
from tensorir.ir.traverse import own_exprs, substmts, variables
from tensorir.lowering.gpu.common import refuse
from tensorir.lowering.gpu.kernels import NOT_ON_THE_HOST, device_only, is_kernel


def sink_lets(func: PrimFunc, shown: PrimFunc) -> PrimFunc:
    """Errors quote `shown`."""
    lets = _device_lets(func, shown)
    if not lets:
        return func
    accesses = accesses_of(func)

    def host(body: Body) -> Body:
        result: list[Stmt] = []
        for position, stmt in enumerate(body):
            if isinstance(stmt, Bind) and stmt in lets:
                users = [x for x in body[position + 1 :] if stmt in _needed_by(x, lets)]
                live = body[position + 1 : body.index(users[-1]) + 1] if users else ()
                _require_same_value(shown, stmt, live, accesses)
            elif is_kernel(stmt):
                result.append(replace(stmt, body=_with_lets(_needed_by(stmt, lets), stmt.body)))
            else:
                result.append(map_bodies(stmt, host))
        return tuple(result)

    return updated(func, body=host(func.body))


def _host_statements(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        yield stmt
        for inner in () if is_kernel(stmt) else stmt.bodies:
            yield from _host_statements(inner)


def _device_lets(func: PrimFunc, shown: PrimFunc) -> list[Bind]:
    """The lets that the host cannot evaluate, and those that depend on them, in order."""
    lets: dict[Var, Bind] = {}
    for stmt in _host_statements(func.body):
        exprs = own_exprs(stmt)
        if is_kernel(stmt):
            exprs = tuple(x.extent for x in substmts(stmt.body) if threads.is_bound(x))
        used = [var for var in variables(*exprs) if var in lets]
        if isinstance(stmt, Bind) and (used or device_only(stmt) is not None):
            lets[stmt.var] = stmt
        elif used:
            cause = f"{used[0].name} is computed on the device, but is needed outside a kernel"
            cause += ", for the number of threads" if is_kernel(stmt) else ""
            refuse(shown, cause, lets[used[0]], stmt, hint=NOT_ON_THE_HOST)
    return list(lets.values())


def _needed_by(stmt: Stmt, lets: Sequence[Bind]) -> list[Bind]:
    """The lets that a statement uses, directly or through other lets, in order."""
    used = set(variables(*(expr for inner in substmts((stmt,)) for expr in own_exprs(inner))))
    for let in reversed(lets):
        used.update(variables(let.value) if let.var in used else ())
    return [let for let in lets if let.var in used]


def _with_lets(lets: Sequence[Bind], body: Body) -> Body:
    """Each kernel has its own copy of a let, since a variable is defined only once."""
    copies = [copy for copy in fresh_copy(tuple(lets)) if isinstance(copy, Bind)]
    renamed = Substitution({let.var: copy.var for let, copy in zip(lets, copies, strict=True)})
    return *copies, *(renamed.body(body) if lets else body)


def _require_same_value(shown: PrimFunc, let: Bind, live: Body, accesses: Sequence[Access]) -> None:
    """`live` has the statements after the let, up to the last one that needs it."""
    if live and is_kernel(live[-1]) and _is_one_thread(live[-1]):
        live = live[:-1]  # It evaluates the let before it writes anything.
    reads = [access for access in accesses if access.stmt is let]
    writes = [a for a in accesses if a.is_write and any(map(a.under, live))]
    for read, write in conflicting_pairs(reads, writes):
        if may_meet(read, write, len(read.site.time) - 2):
            name, buffer = let.var.name, read.buffer.name
            cause = f"each kernel that uses {name} loads it again, but {buffer} may be written "
            cause += "before the last of them ends"
            hint = f"Write {buffer} after the last use of {name}, or load {name} from a copy."
            refuse(shown, cause, let, write.node, hint=hint)


def _is_one_thread(kernel: Stmt) -> bool:
    return all(loop.is_unit for loop in substmts((kernel,)) if threads.is_bound(loop))
