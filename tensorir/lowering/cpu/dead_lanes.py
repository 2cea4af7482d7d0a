"""Find the masked stores whose inactive lanes would write elements that nothing reads.

In a tile with a symbolic number of columns, the accumulators past the last column are never read.
Updating them too saves a blend for each multiply-add, and the registers that hold the masks.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorir import arith
from tensorir.analysis.sites import Site, walk
from tensorir.arith import Poly
from tensorir.ir import Address, Allocate, Buffer, For, If, Load, PrimFunc, Stmt, Store, build
from tensorir.ir.rewrite import is_index_comparison
from tensorir.ir.traverse import own_exprs, subexprs, substmts, variables

# `(limit, width)` stands for the elements whose index modulo `width` is at most `limit`.
Columns = tuple[Poly, int]


def stores_with_dead_lanes(func: PrimFunc) -> set[Stmt]:
    loops = (x for x in substmts(func.body) if isinstance(x, For) and x.kind == "vectorized")
    if not any(isinstance(stmt, If) for loop in loops for stmt in substmts(loop.body)):
        return set()
    born: dict[Buffer, Site] = {}
    accesses: dict[Buffer, list[tuple[Load | Store, Site]]] = {}
    escaped: set[object] = set()
    for stmt, site in walk(func.body, Site.of(func)):
        if isinstance(stmt, Allocate):
            born[stmt.buffer] = site
        for node in (stmt, *subexprs(*own_exprs(stmt))):
            if isinstance(node, Load | Store):
                accesses.setdefault(node.buffer, []).append((node, site))
            else:
                escaped.add(node.buffer.data if isinstance(node, Address) else node)
    found: set[Stmt] = set()
    for buffer, start in born.items():
        uses = [] if buffer.data in escaped else accesses.get(buffer, [])
        for store, site in uses:
            if isinstance(store, Store) and (columns := _written_columns(store, site, start)):
                loads = (use for use in uses if isinstance(use[0], Load))
                if all(columns in _columns(*use, start) for use in loads):
                    found.add(store)
    return found


def _written_columns(store: Store, site: Site, start: Site) -> Columns | None:
    """The columns of a store, if the only condition on its lanes is that they are among those."""
    kinds = [isinstance(x, For) and x.kind == "vectorized" for x in site.path]
    if True not in kinds:
        return None
    loop, *inner = site.path[kinds.index(True) :]
    branches = [stmt for stmt in inner if isinstance(stmt, If)]
    parts = [part for branch in branches for part in build.conjuncts(branch.condition)]
    if any(branch.else_case for branch in branches) or not all(map(is_index_comparison, parts)):
        return None
    assert isinstance(loop, For)
    on_lanes = [part for part in parts if loop.loop_var in variables(part)]
    guard = arith.read_guard(on_lanes[0], site.facts) if len(on_lanes) == 1 else ()
    if len(guard) != 1:
        return None
    return next(_columns(store, site._replace(guard=guard), start), None)


def _columns(access: Load | Store, site: Site, start: Site) -> Iterator[Columns]:
    """Each set of columns that a clause of the guard confines an access to."""
    own = set(site.loops) - set(start.loops)
    index = site.poly(access.indices[0])
    # Only the ranges: the result must hold for inactive lanes too.
    facts = arith.Facts(site.facts.ranges)
    for clause in site.guard:
        if not isinstance(clause, Poly) or clause.is_data or index.is_data:
            continue
        varying, limit = clause.split(own)
        low, high = facts.interval(-varying)
        if not varying.terms or not limit.terms or low != 0 or not isinstance(high, int):
            continue
        if (index + varying).exact_quotient(Poly.of(high + 1)) is not None:
            yield limit, high + 1
