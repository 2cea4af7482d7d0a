"""The polyhedral model of some loop nests: their instances, and the dependences between those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import islpy as isl

from tensorir.analysis.accesses import Access, by_memory
from tensorir.analysis.affine_nests import (
    Statement,
    identifier,
    is_affine,
    is_affine_guard,
    statements_of,
)
from tensorir.analysis.dependences import Conflict, Execution
from tensorir.analysis.memory import Memory
from tensorir.analysis.polyhedra.notation import Notation, context
from tensorir.analysis.sites import Site
from tensorir.arith import Guard, Poly, variable
from tensorir.arith.guards import all_zero, guard_polys
from tensorir.ir import INT64, Stmt, Var

Kinds = isl.dim_type


class Dependence(NamedTuple):
    """The pairs of instances that conflict, each in the order of the program."""

    ordered: isl.Map  # those that must keep that order
    commuting: isl.Map  # the steps of a reduction, which only may not run at once


class _Reach(NamedTuple):
    """The elements that each instance of a statement reaches through one access."""

    access: Access
    cells: isl.Map
    is_exact: bool


class Model:
    """Variables that are defined outside the nests are parameters. An index or a condition that is
    not affine is over-approximated. Use it inside `quota()`."""

    def __init__(self, nests: Sequence[tuple[Stmt, Site]]) -> None:
        self.statements = statements_of(nests)
        self.outside = nests[0][1]
        accesses = [access for statement in self.statements for access in statement.accesses]
        free = {var for access in accesses for var in access.free(len(self.outside.time))}
        self.notation = Notation(free.union(*(x.loops for x in self.statements)))
        self.names: dict[Statement, str] = {}
        for statement in self.statements:
            self.names[statement] = identifier(statement.block.name_hint, self.names.values())
        self.context = self.notation.set((), self.outside.guard).params()
        self.domains = {
            x: self.notation.set(x.loops, x.domain).intersect_params(self.context).coalesce()
            for x in self.statements
        }
        groups = by_memory(accesses).items()
        self._axes = {memory: self._axes_of(group) for memory, group in groups}
        self._written = {access.memory for access in accesses if access.is_write}

    # Accesses

    def _axes_of(self, accesses: Sequence[Access]) -> Poly | int:
        """How to compare a memory's accesses: on this many axes, or as rows of this length."""
        first, free = accesses[0], self.notation.free
        if any(a.indices is None or a.buffer is not first.buffer for a in accesses):
            return 0
        flat = [(a, a.indices[0]) for a in accesses if a.indices and len(a.indices) == 1]
        products = (m for _, index in flat for m in index.split(free)[0].terms if len(m) == 2)
        sizes = [Poly.of(atom) for m in products for atom in m if not atom.varies(free)]
        if sizes and all(a.site.facts.within(x.divide(sizes[0])[1], sizes[0]) for a, x in flat):
            return sizes[0]
        return len(first.indices or ())

    def indices(self, access: Access) -> tuple[Poly, ...]:
        """An access's indices, in which `A[i * n + j]` has become `A[i, j]`."""
        axes, indices = self._axes[access.memory], access.indices or ()
        return indices[0].divide(axes) if isinstance(axes, Poly) else indices[:axes]

    @functools.cached_property
    def _reaches(self) -> dict[Statement, dict[Memory, list[_Reach]]]:
        found: dict[Statement, dict[Memory, list[_Reach]]] = {x: {} for x in self.statements}
        for statement, own in found.items():
            for access in statement.accesses:
                if access.memory in self._written:
                    own.setdefault(access.memory, []).append(self._reach(statement, access))
        return found

    def _reach(self, statement: Statement, access: Access) -> _Reach:
        notation, indices = self.notation, self.indices(access)
        inner, cell = access.free(len(statement.site.time)), [Var("cell", INT64) for _ in indices]
        notation.free |= set(cell)
        guard: Guard = access.site.guard[len(statement.site.guard) :]
        guard += all_zero(index - variable(x) for index, x in zip(indices, cell, strict=True))
        points = notation.set((*statement.loops, *inner, *cell), guard)
        points = points.project_out(Kinds.set, len(statement.loops), len(inner))
        cells = isl.Map.from_range(points).move_dims(
            Kinds.in_, 0, Kinds.out, 0, len(statement.loops)
        )
        is_exact = is_affine_guard(guard, notation.free) and indices == access.indices
        return _Reach(access, cells.intersect_domain(self.domains[statement]), is_exact)

    # Dependences

    @functools.cached_property
    def dependences(self) -> dict[tuple[Statement, Statement], Dependence]:
        """Between every two instances that conflict, whatever runs between them."""
        found = {}
        for a, b in itertools.product(self.statements, repeat=2):
            if pairs := [*self._conflicting(a, b)]:
                order = self._order(a, b)
                sides = ([x for x in pairs if _commute(*x) == side] for side in (False, True))
                dependence = Dependence(*(_meeting(side, order) for side in sides))
                if not all(relation.is_empty() for relation in dependence):
                    found[a, b] = dependence
        return found

    def _conflicting(self, a: Statement, b: Statement) -> Iterable[tuple[_Reach, _Reach]]:
        for memory, own in self._reaches[a].items():
            for x, y in itertools.product(own, self._reaches[b].get(memory, ())):
                if x.access.is_write or y.access.is_write:
                    yield x, y

    def _order(self, a: Statement, b: Statement) -> isl.Map:
        """The pairs of instances in which that of `a` runs first."""
        shared = sum(x is y for x, y in zip(a.loops, b.loops, strict=False))
        equal = [f"a{n} = b{n}" for n in range(shared)]
        options = [[*equal[:n], f"a{n} < b{n}"] for n in range(shared)]
        if self.statements.index(a) < self.statements.index(b):
            options.append(equal or ["true"])
        text = " or ".join(f"({' and '.join(option)})" for option in options) or "false"
        first, second = (
            ", ".join(f"{letter}{n}" for n in range(len(x.loops)))
            for letter, x in (("a", a), ("b", b))
        )
        return isl.Map(f"{{ [{first}] -> [{second}] : {text} }}", context=context())

    def example(self, a: Statement, b: Statement, pairs: isl.Map) -> Conflict:
        """One of some pairs of dependent instances, with the element that they share."""
        candidates = sorted(self._conflicting(a, b), key=lambda x: _commute(*x))
        for x, y in candidates:
            cells = x.cells.domain_product(y.cells).intersect_domain(pairs.wrap()).wrap().flatten()
            if cells.is_empty():
                continue
            point, count = cells.sample_point(), cells.dim(Kinds.set)
            values = iter(point.get_coordinate_val(Kinds.set, n).to_python() for n in range(count))
            first = Execution(x.access, {var: next(values) for var in a.loops})
            second = Execution(y.access, {var: next(values) for var in b.loops})
            cell = f"{x.access.buffer.name}[{', '.join(map(str, values))}]"
            return Conflict(first, second, cell if x.is_exact and y.is_exact else None)
        raise AssertionError("a dependence comes from a pair of accesses")

    def convex_parts(self, statement: Statement) -> list[Guard]:
        """Guards that divide a statement's domain into convex parts, of which it may have none."""
        domain = self.domains[statement]
        if domain.is_empty():
            return []
        polys = [*filter(None, guard_polys(statement.domain))]
        if len(polys) == len(statement.domain) and all(is_affine(x, set()) for x in polys):
            return [()]
        hull = domain.remove_divs().polyhedral_hull()
        return [*self.notation.convex_parts(domain.gist_basic_set(hull), statement.loops)]


def _commute(x: _Reach, y: _Reach) -> bool:
    """A sum of narrow floats keeps its order, since reordering it would need a wider one."""
    reduction = x.access.reduction
    is_plain = reduction is not None and reduction.op is not None and not reduction.is_narrow
    return is_plain and x.access.commutes_with(y.access)


def _meeting(pairs: Sequence[tuple[_Reach, _Reach]], order: isl.Map) -> isl.Map:
    total = isl.Map.empty(order.get_space())
    for x, y in pairs:
        total = total.union(x.cells.apply_range(y.cells.reverse()))
    return total.coalesce().intersect(order).coalesce()
