"""Which instances of a block its loops run, and whether their order matters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from tensorir import arith
from tensorir.analysis import bounds, dependences
from tensorir.analysis.accesses import Access, block_accesses
from tensorir.analysis.coverage import Gap, reads_unwritten
from tensorir.analysis.domains import image, ranging, related_groups
from tensorir.analysis.regions import Span, in_spans
from tensorir.analysis.sites import Site
from tensorir.arith import Clause, Facts, Guard, Poly, variable
from tensorir.arith.guards import guard_polys, involves
from tensorir.ir import INT64, Block, For, Var
from tensorir.ir.traverse import body_exprs
from tensorir.schedule.program import Program, name_of


class Instances:
    """The values of a block's iterators during one execution of the body of `outer`.

    They lie in `spans`, where `condition` holds. For the `exact` iterators every such value occurs,
    once for each value of the `loose` loops. The block's signature is not used. `outer` defaults to
    the block's scope.
    """

    def __init__(self, program: Program, block: Block, outer: For | Block | None = None) -> None:
        self.program = program
        self.block = block = program.now(block)
        self.outside = program.inside(outer or program.scope(block))
        self.site = site = program.site(block).given(block.predicate)
        self.loops = [var for var in site.time[len(self.outside.time) :] if isinstance(var, Var)]
        self.bindings = {it.var: site.poly(it.binding) for it in block.iter_vars}
        self.own_guard = site.guard[len(self.outside.guard) :]
        self._require_closed()

        spans: dict[Var, Span] = {}
        self.condition: Guard = self.fixed_conditions
        self.exact: set[Var] = set()
        self.loose: set[Var] = set()
        for group in related_groups([*self.bindings.values()], set(self.loops), site):
            values = {var: value for var, value in self.bindings.items() if value.varies(group)}
            if found := image(values, group, site, self.outside):
                spans |= found.spans
                self.condition += found.condition
                self.exact |= values.keys()
            else:
                self.loose |= group
        for var, value in self.bindings.items():
            if var not in spans:
                low, high = arith.bounds(value, set(self.loops), site.facts)
                assert low is not None and high is not None
                spans[var] = Span(low, high)
                self.exact |= set() if value.varies(self.loose) else {var}
        self.spans = {var: spans[var] for var in self.bindings}

    def _require_closed(self) -> None:
        block = self.block
        polys = [*guard_polys(self.own_guard), *self.bindings.values()]
        if any(poly is None or poly.is_data for poly in polys):
            self.program.refuse(f"which instances of {name_of(block)} run depends on data", block)
        for value in self.bindings.values():
            if None in arith.bounds(value, set(self.loops), self.site.facts):
                self.program.refuse(f"the bindings of {name_of(block)} cannot be bounded", block)
        for node in body_exprs((*block.init, *block.body)):
            if isinstance(node, Var) and node in self.loops:
                cause = f"{name_of(block)} uses loop variable {node.name} directly"
                self.program.refuse(cause, block, hint="Bind it to an iterator with T.axis.")

    @property
    def fixed_conditions(self) -> Guard:
        """The conditions that are invariant in the loops."""
        return tuple(clause for clause in self.own_guard if not involves(clause, {*self.loops}))

    def conditions_on(self, iterators: Sequence[Var]) -> set[Clause]:
        """The conditions that restrict some iterators within their spans, as in a triangle."""
        return {clause for clause in self.condition if involves(clause, {*iterators})}

    @property
    def guard(self) -> Guard:
        """The spans and the condition, as one guard on the iterators."""
        return in_spans(self.spans.items()) + self.condition

    @cached_property
    def box(self) -> Site:
        """The site outside the loops, with the iterators ranging over their spans."""
        return ranging(self.outside, self.spans)

    @property
    def is_exact(self) -> bool:
        return self.exact == self.spans.keys()

    @property
    def in_bounds(self) -> Guard:
        """An extra constraint for when the spans are not exact: every instance's unconditional
        accesses are in bounds."""
        if self.is_exact:
            return ()
        accesses = self.accesses
        guard = self._framed.inside(self.block).guard
        always = [a for a in accesses if a.site.guard == guard and not a.lanes]
        ends = [end for access in always for pair in bounds.limits(access) for end in pair]
        return tuple(end for end in dict.fromkeys(ends) if not end.is_data)

    @property
    def run_once(self) -> bool:
        return not self.loose

    def is_free(self, loop: Var) -> bool:
        """Whether a loop's variable occurs in no condition other than its own bounds."""
        clauses = [p for p in guard_polys(self.site.guard) if p is not None and loop in p.variables]
        return len(clauses) == 2

    def same_as(self, other: Instances) -> bool:
        """Whether both run the same set of instances, ignoring repetitions."""

        def includes(a: Instances, b: Instances) -> bool:
            site = b.box.assuming(b.condition)
            return arith.proves(site.facts, a.guard) and a._always_reached(site)

        return self.is_exact and other.is_exact and includes(self, other) and includes(other, self)

    def _always_reached(self, site: Site) -> bool:
        """Whether the loops that only repeat the block are non-empty."""
        starts = {var: self.site.facts.ranges[var][0] for var in self.loose}
        return all(
            isinstance(clause, Poly)
            and site.facts.nonnegative(arith.substitute(clause, starts, site.facts))
            for clause in self.own_guard
            if involves(clause, self.loose)
        )

    @cached_property
    def _framed(self) -> Site:
        return self.program.site(self.block).framing(self.block)

    @cached_property
    def accesses(self) -> list[Access]:
        """The block's accesses in terms of its iterators, which count as loops from `depth` on."""
        return block_accesses(self.block, self._framed)

    @property
    def depth(self) -> int:
        return len(self._framed.time) + 1

    @cached_property
    def carried(self) -> list[Var]:
        """The iterators that carry a dependence between instances: the actual reduce axes."""
        accesses, depth = self.accesses, self.depth
        pairs = list(dependences.conflicting_pairs(accesses, accesses))
        equal = [dependences.forced_equal(a, b, depth) for a, b in pairs]
        return [
            it.var
            for it in self.block.iter_vars
            if self.spans[it.var].extent != 1
            and any(
                it.var not in known
                and (it.kind == "reduce" or dependences.may_meet(a, b, depth, it.var))
                for (a, b), known in zip(pairs, equal, strict=True)
            )
        ]

    @cached_property
    def commute(self) -> bool:
        """Whether any order is legal, provided that each element's first instance stays first."""
        accesses = self.accesses
        return all(
            a.commutes_with(b)
            or any(all(dependences.is_at_start(x, var) for var in self.carried) for x in (a, b))
            for a, b in dependences.conflicting_pairs(accesses, accesses)
        )

    @property
    def carrying_loops(self) -> list[Var]:
        used = {var for it in self.carried for var in self.bindings[it].variables}
        return [var for var in self.loops if var in used]

    @property
    def _unit_depth(self) -> int:
        """The depth within which all the instances that share an element run."""
        return min(map(self.site.time.index, self.carrying_loops), default=len(self.site.time))

    @property
    def in_declared_order(self) -> bool:
        """Whether the carried iterators advance in the lexicographic order of their declaration."""
        facts = self.site.facts
        loops = {var: variable(var) for var in self.carrying_loops}
        ranges = {var: Span(*facts.ranges[var]) for var in loops}
        iterators = {var: self.bindings[var] for var in self.carried}
        return rank(iterators, self.spans, facts) == rank(loops, ranges, facts)

    def leftover(self) -> Gap | None:
        """A read of the block's own output that it has not just written. If there is one, running
        the block twice differs from running it once."""
        accesses = self.program.accesses_in(self.block)
        written = {access.memory for access in accesses if access.is_write}
        return reads_unwritten([a for a in accesses if a.memory in written], self._unit_depth)

    def require_replayable(self) -> None:
        """Require that loops over the iterators, in declared order, give the same final values."""
        repeats = self.loose.intersection(self.site.time[self._unit_depth :])
        if repeats or not self.exact.issuperset(self.carried):
            cause = f"the loops do not run each step of {name_of(self.block)} exactly once"
            self.program.refuse(cause, self.block)
        if not self.in_declared_order and not (self.commute and self.starts_first()):
            cause = f"the result of {name_of(self.block)} depends on the order of its loops"
            self.program.refuse(cause, self.block)

    def starts_first(self) -> bool:
        """Whether, for each element, the instance that initializes it runs first."""
        accesses = self.program.accesses_in(self.block)
        depth = self._unit_depth
        return not any(
            dependences.may_precede(a, b, depth)
            for a, b in dependences.conflicting_pairs(accesses, accesses)
            if a.reduction is not None and b.reduction is None and a.memory.born <= depth
        )

    def touching(self, access: Access, box: Sequence[Span], outside: Site) -> dict[Var, Span]:
        """Spans that contain every instance for which `access`, one of `accesses`, falls in a box.
        Covers only the iterators that it determines. The box's variables are defined `outside`."""
        cell = {Var("cell", INT64): span for span in box}
        equations = zip(access.indices or (), map(variable, cell), strict=False)
        solved = arith.solve(equations, set(access.free(self.depth)), access.site.facts)
        facts = ranging(outside, cell).facts
        found = {}
        for var in self.spans.keys() & solved.keys():
            low, high = arith.bounds(arith.substitute(solved[var], {}, facts), set(cell), facts)
            if low is not None and high is not None:
                found[var] = Span(low, high)
        return found


def rank(values: Mapping[Var, Poly], spans: Mapping[Var, Span], facts: Facts) -> Poly:
    """The position of `values` in the lexicographic order of the spans."""
    total = Poly.of(0)
    for var, value in values.items():
        total = total * spans[var].extent + value - spans[var].low
    return arith.recombine(total, facts)
