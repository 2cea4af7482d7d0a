"""Finding uses of a value that nothing has written.

Loading such a value and storing it in another temporary is allowed, because padded layouts do that.
It is an error for the value to reach a parameter, a condition, a bound or an index.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tensorir.analysis import races
from tensorir.analysis.accesses import Access, by_memory
from tensorir.analysis.coverage import is_certain, uncovered
from tensorir.analysis.memory import Memory
from tensorir.analysis.polyhedra import find_point
from tensorir.arith import variable
from tensorir.arith.guards import guard_polys
from tensorir.ir import Assert, Evaluate, Expr, For, If, Jump, Load, Select, Stmt, Store, While
from tensorir.ir.traverse import subexprs


def unwritten_use(accesses: Sequence[Access]) -> tuple[str, Access] | None:
    """A use that is certain to happen, with a description of it. A store to a parameter of a
    function that the module calls does not count, since the caller may pass a temporary."""
    memories = by_memory(accesses)
    # Some built-ins, such as T.tvm_thread_allreduce, are passed their result as a load.
    passed = {access.memory for access in accesses if isinstance(access.stmt, Evaluate)}
    temporaries = {m: uses for m, uses in memories.items() if m.is_temporary and m not in passed}
    outputs = {a.stmt for a in accesses if a.is_write and _is_output(a)}
    blank = _never_defined(temporaries, accesses)
    for memory, uses in temporaries.items():
        writes = [access for access in uses if access.is_write]
        for read in uses:
            if not (isinstance(read.node, Load) and is_certain(read) and _is_used(read, outputs)):
                continue
            actor, name = races.actor(read), memory.owner.name
            if memory in blank:
                if _is_reached(read):
                    return f"{actor} uses {name}, which is never initialized", read
            elif _is_decidable([read, *writes]):
                gap = uncovered([read], writes, 0)
                if gap and gap.cell and not gap.sizes:
                    when = f" at {gap.at}" if gap.at.loops else ""
                    return f"{actor} uses {gap.cell}{when}, before anything writes it", read
    return None


def _is_output(write: Access) -> bool:
    return not (write.memory.is_temporary or write.site.scope.memory.context.is_called)


def _is_reached(read: Access) -> bool:
    """Whether it happens in every call in which the loops around it are not empty."""
    site = read.site
    bounds = [
        (variable(x) - low, high - variable(x)) for x, (low, high) in site.facts.ranges.items()
    ]
    conditions = [x for x in site.guard if not any(x in pair for pair in bounds)]
    needs_sizes = any(x and {*x.variables} - {*site.loops} for x in guard_polys(tuple(conditions)))
    return not needs_sizes and (point := find_point(site.guard)) is not None and point.is_certain


def _never_defined(temporaries: Iterable[Memory], accesses: Sequence[Access]) -> set[Memory]:
    """The temporaries of which every stored value is computed from one of them, as in a sum that
    has no init."""
    sources: dict[Expr | Stmt, list[Memory]] = {}
    for access in (access for access in accesses if not access.is_write):
        sources.setdefault(access.node, []).append(access.memory)
    blank = set(temporaries)

    def is_blank(write: Access) -> bool:
        loads = _strict_loads(write.node.value) if isinstance(write.node, Store) else ()
        return any(load in sources and blank.issuperset(sources[load]) for load in loads)

    count = None
    while count != len(blank):  # In program order, so one round settles a chain of blocks.
        count = len(blank)
        for write in accesses:
            if write.is_write and write.memory in blank and not is_blank(write):
                blank.remove(write.memory)
    return blank


def _strict_loads(value: Expr) -> Iterator[Load]:
    """The loads on which a value depends whichever way its conditions go."""
    seen, pending = set(), [value]
    while pending:
        node = pending.pop()
        if id(node) in seen or node.is_index:
            continue
        seen.add(id(node))
        if isinstance(node, Load) and node.predicate is None:
            yield node
        is_lazy = isinstance(node, Select) or getattr(node, "op", "") in ("and", "or")
        pending += node.children[:1] if is_lazy else node.children if _is_lanewise(node) else ()


def _is_lanewise(node: Expr) -> bool:
    return all(child.dtype.lanes == node.dtype.lanes for child in node.children)


def _is_used(read: Access, outputs: set[Stmt]) -> bool:
    stmt = read.stmt
    if isinstance(stmt, Store):
        is_index = any(node is read.node for node in subexprs(*stmt.indices))
        is_whole = stmt.predicate is None and stmt.value.dtype.lanes == read.node.dtype.lanes  # type: ignore[union-attr]
        return is_index or (stmt in outputs and is_whole and not read.lanes)
    return isinstance(stmt, If | While | For | Assert | Jump)


def _is_decidable(accesses: Sequence[Access]) -> bool:
    """Whether the order and the elements of the accesses are known exactly. GPU threads may
    exchange values in another order than their loops'."""
    return all(
        is_certain(a)
        and a.buffer is accesses[0].buffer
        and not any(isinstance(stmt, For) and stmt.thread for stmt in a.site.path)
        for a in accesses
    )
