"""The dependence graph that a scheduler works on, and isl's search for permutable loops in it."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import islpy as isl

from tensorir.analysis.affine_nests import Statement
from tensorir.analysis.dependences import Conflict
from tensorir.analysis.polyhedra.model import Dependence, Kinds, Model
from tensorir.analysis.polyhedra.notation import context, is_out_of_quota
from tensorir.arith import Guard, Poly
from tensorir.ir import Var

# In all the dependences. With more, isl's scheduler can spend minutes on large numbers, which its
# quota does not count.
_MOST_CONSTRAINTS = 300


@dataclass(frozen=True, eq=False)
class Piece:
    """The instances of a statement at which `guard` holds."""

    statement: Statement
    guard: Guard
    points: isl.Set

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.statement.loops


Dimension = Mapping[Piece, Poly]  # one entry of each piece's time: a candidate for a loop


class Carries(IntEnum):
    """What a loop over a dimension would do to the dependences."""

    NOTHING = 0
    REDUCTIONS = 1
    DEPENDENCES = 2
    REVERSES = 3  # Some would run backwards, so the loop is illegal.


@dataclass(frozen=True, eq=False)
class DependenceGraph:
    """Some pieces, in the order to prefer, and the dependences that no outer loop carries."""

    model: Model
    pieces: tuple[Piece, ...]
    edges: Mapping[tuple[Piece, Piece], Dependence]

    @staticmethod
    def of(model: Model) -> DependenceGraph:
        """Each piece is convex."""
        whole = {x: Piece(x, (), model.domains[x]) for x in model.statements}
        edges = {(whole[a], whole[b]): found for (a, b), found in model.dependences.items()}
        graph = DependenceGraph(model, tuple(whole.values()), edges)
        for statement, piece in whole.items():
            if (guards := model.convex_parts(statement)) != [()]:
                graph, _ = graph.split(piece, guards)
        return graph

    def has_points(self, piece: Piece, guard: Guard) -> bool:
        return not piece.points.intersect(self.model.notation.set(piece.loops, guard)).is_empty()

    def split(
        self, piece: Piece, guards: Sequence[Guard]
    ) -> tuple[DependenceGraph, dict[Guard, Piece]]:
        """Index-set splitting. The guards must partition the piece; empty parts are dropped."""
        parts = {}
        for guard in guards:
            points = piece.points.intersect(self.model.notation.set(piece.loops, guard))
            if not points.is_empty():
                parts[guard] = Piece(piece.statement, piece.guard + guard, points)
        heirs = {old: [*parts.values()] if old is piece else [old] for old in self.pieces}
        edges = {}
        for (a, b), dependence in self.edges.items():
            for x, y in ((x, y) for x in heirs[a] for y in heirs[b]):
                pairs = isl.Map.from_domain_and_range(x.points, y.points)
                edges[x, y] = _restricted(dependence, pairs) if piece in (a, b) else dependence
        pieces = tuple(new for old in self.pieces for new in heirs[old])
        return DependenceGraph(self.model, pieces, _present(edges)), parts

    def among(self, pieces: Sequence[Piece]) -> DependenceGraph:
        edges = {(a, b): x for (a, b), x in self.edges.items() if a in pieces and b in pieces}
        return DependenceGraph(self.model, tuple(pieces), edges)

    def components(self) -> list[DependenceGraph]:
        """The strongly connected components, in an order that keeps the dependences."""
        arcs = [pair for pair, found in self.edges.items() if not found.ordered.is_empty()]
        reach = {piece: {piece, *(b for a, b in arcs if a is piece)} for piece in self.pieces}
        for middle in self.pieces:
            for reached in reach.values():
                reached |= reach[middle] if middle in reached else set()
        groups = {
            x: tuple(y for y in self.pieces if y in reach[x] and x in reach[y]) for x in self.pieces
        }
        sorter = graphlib.TopologicalSorter[tuple[Piece, ...]](dict.fromkeys(groups.values(), ()))
        for a, b in (arc for arc in arcs if groups[arc[0]] != groups[arc[1]]):
            sorter.add(groups[b], groups[a])
        sorter.prepare()
        ready, found = list[tuple[Piece, ...]](), []
        while ready := sorted([*ready, *sorter.get_ready()], key=lambda x: self.pieces.index(x[0])):
            found.append(self.among(ready[0]))
            sorter.done(ready.pop(0))
        return found

    # Loops

    def _compared(
        self, dimension: Dimension, relation: Callable[[isl.Map, isl.Map], isl.Map]
    ) -> Iterator[tuple[Piece, Piece, Dependence, isl.Map]]:
        for (a, b), dependence in self.edges.items():
            first, second = (_function(self.model, x.loops, dimension[x]) for x in (a, b))
            yield a, b, dependence, relation(first, second)

    def carries(self, dimension: Dimension) -> Carries:
        found = Carries.NOTHING
        ahead = self._compared(dimension, isl.Map.lex_lt_map)
        behind = self._compared(dimension, isl.Map.lex_gt_map)
        for (_, _, dependence, forward), (*_, backward) in zip(ahead, behind, strict=True):
            if not dependence.ordered.is_disjoint(backward):
                return Carries.REVERSES
            if found < Carries.DEPENDENCES and not dependence.ordered.is_disjoint(forward):
                found = Carries.DEPENDENCES
            elif not found and not dependence.commuting.is_disjoint(forward.union(backward)):
                found = Carries.REDUCTIONS
        return found

    def example(self, dimension: Dimension) -> Conflict | None:
        """A dependence that a loop over a dimension carries."""
        for a, b, dependence, forward in self._compared(dimension, isl.Map.lex_lt_map):
            if not (pairs := dependence.ordered.intersect(forward)).is_empty():
                return self.model.example(a.statement, b.statement, pairs)
        return None

    def inside(self, dimension: Dimension) -> DependenceGraph:
        """The dependences that remain in one iteration of a loop over a dimension."""
        same = self._compared(dimension, lambda a, b: a.apply_range(b.reverse()))
        edges = {(a, b): _restricted(dependence, pairs) for a, b, dependence, pairs in same}
        return DependenceGraph(self.model, self.pieces, _present(edges))

    def band(self) -> list[Dimension]:
        """As many dimensions as isl can find that are legal in any order, and so can be tiled. It
        shifts, skews and reverses loops no more than it must."""
        names = {piece: f"_{position}" for position, piece in enumerate(self.pieces)}
        domain = isl.UnionSet("{ }", context=context())
        validity, size = isl.UnionMap("{ }", context=context()), 0
        for piece, name in names.items():
            domain = domain.union(isl.Set.universe(piece.points.get_space()).set_tuple_name(name))
        for (a, b), dependence in self.edges.items():
            pairs = _unbounded(dependence.ordered).set_tuple_name(Kinds.in_, names[a])
            validity = validity.union(pairs.set_tuple_name(Kinds.out, names[b]))
            size += sum(len(part.get_constraints()) for part in pairs.get_basic_maps())
        if size > _MOST_CONSTRAINTS:
            return []
        request = isl.ScheduleConstraints.on_domain(domain).set_validity(validity)
        try:
            node = request.compute_schedule().get_root().child(0)
        except isl.Error:
            if is_out_of_quota():
                raise
            return []  # No schedule keeps the larger set of dependences that isl was given.
        if node.get_type() != isl.schedule_node_type.band:  # type: ignore[comparison-overlap]
            return []
        members, found = node.band_get_partial_schedule(), list[Dimension]()
        for position in range(node.band_n_member() if node.band_get_permutable() else 1):
            member, dimension = members.get_at(position), {}
            for piece, name in names.items():
                space = (
                    piece.points.set_tuple_name(name).get_space().align_params(member.get_space())
                )
                own = member.extract_pw_aff(space.from_domain().add_dims(Kinds.out, 1))
                dimension[piece] = self.model.notation.read(own.get_pieces()[0][1], piece.loops)
            found.append(dimension)
        return found

    def box(self, piece: Piece, sizes: Mapping[Var, int]) -> list[range]:
        """The values of each loop variable at some sizes, or one value if there is no instance."""
        points = piece.points
        for position in range(points.dim(Kinds.param)):
            size = self.model.notation.values[points.get_dim_name(Kinds.param, position) or ""]
            value = isl.Val(str(size.evaluate(sizes)), context=context())
            points = points.fix_val(Kinds.param, position, value)
        if points.is_empty():
            return [range(1)] * len(piece.loops)
        ends = ((points.dim_min_val(n), points.dim_max_val(n)) for n in range(len(piece.loops)))
        return [range(low.to_python(), high.to_python() + 1) for low, high in ends]

    def limits(self, piece: Piece) -> tuple[Poly, ...]:
        """The linear constraints of a piece, without redundant ones."""
        hull = isl.Set.from_basic_set(piece.points.remove_divs().polyhedral_hull())
        return self.model.notation.convex_parts(hull, piece.loops)[0]


@lru_cache(maxsize=256)
def _function(model: Model, loops: tuple[Var, ...], value: Poly) -> isl.Map:
    return model.notation.map(loops, [value])


def _unbounded(pairs: isl.Map) -> isl.Map:
    """More pairs, without divisions and without the bounds on single variables. Those seldom allow
    another schedule, and the scheduler's time grows exponentially with them."""
    total = isl.Map.empty(pairs.get_space())
    for part in pairs.remove_divs().get_basic_maps():
        wider = isl.BasicMap.universe(part.get_space())
        for constraint in part.get_constraints():
            sides = ((kind, n) for kind in (Kinds.in_, Kinds.out) for n in range(part.dim(kind)))
            count = sum(constraint.involves_dims(kind, n, 1) for kind, n in sides)
            if count > 1 or (count and constraint.is_equality()):
                wider = wider.add_constraint(constraint)
        total = total.union(isl.Map.from_basic_map(wider))
    return total.coalesce()


def _restricted(dependence: Dependence, pairs: isl.Map) -> Dependence:
    return Dependence(*(relation.intersect(pairs) for relation in dependence))


def _present(
    edges: Mapping[tuple[Piece, Piece], Dependence],
) -> dict[tuple[Piece, Piece], Dependence]:
    return {pair: x for pair, x in edges.items() if not all(side.is_empty() for side in x)}
