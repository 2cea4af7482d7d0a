"""The set of values that some indices take, expressed without the loops that produce them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import Access
from tensorir.analysis.regions import Span, in_spans, spans_of
from tensorir.analysis.sites import Site, holds
from tensorir.arith import Guard, Poly, variable
from tensorir.arith.guards import all_zero, guard_polys, involves, map_guard, substitute_guard
from tensorir.arith.poly import variables_in
from tensorir.ir import INT64, Expr, Var


class Image(NamedTuple):
    """The points of a box at which `condition` holds. `inverse` gives, for each of them, the one
    iteration that produces it."""

    spans: Mapping[Var, Span]
    condition: Guard
    inverse: Mapping[Var, Poly]

    @property
    def guard(self) -> Guard:
        return in_spans(self.spans.items()) + self.condition


def image(values: Mapping[Var, Poly], loops: Set[Var], site: Site, outside: Site) -> Image | None:
    """The image of `values` over `loops`, if the mapping is provably injective.

    `site` is inside the loops and `outside` is not. The keys of `values` name the axes. Other loops
    between the two must be unrelated to these; conditions on those alone are omitted.
    """
    inverse = arith.solve([(v, variable(axis)) for axis, v in values.items()], loops, site.facts)
    if inverse.keys() != loops or any(value.is_data for value in values.values()):
        return None
    spans = {}
    for axis, value in values.items():
        low, high = arith.bounds(value, loops, site.facts)
        if low is None or high is None:
            return None
        spans[axis] = Span(low, high)
    box = ranging(outside, spans)

    def there(poly: Poly) -> Poly:
        return arith.substitute(poly, inverse, box.facts)

    related = tuple(x for x in site.guard[len(outside.guard) :] if involves(x, loops))
    if any(poly is None or poly.is_data for poly in guard_polys(related)):
        return None
    gaps = [there(value) - variable(axis) for axis, value in values.items()]
    needed = map_guard(related, there) + all_zero(gaps)
    return Image(spans, unproved(needed, box), {var: there(variable(var)) for var in loops})


def cells_of(access: Access, outside: Site, axes: Sequence[Var] = ()) -> Image | None:
    """The elements that an access reaches within a site, in the first iteration of the loops that
    its indices do not use."""
    if access.indices is None:
        return None
    axes = axes or [Var("cell", INT64) for _ in access.indices]
    free = set(access.free(len(outside.time)))
    loops = free & variables_in(access.indices)
    starts = {var: access.site.facts.ranges[var][0] for var in free - loops}
    site = access.site._replace(guard=substitute_guard(access.site.guard, starts, arith.Facts()))
    return image(dict(zip(axes, access.indices, strict=True)), loops, site, outside)


def ranging(site: Site, spans: Mapping[Var, Span]) -> Site:
    for var, span in spans.items():
        site = site.ranging(var, span.low, span.extent)
    return site


def over_shape(site: Site, axes: Iterable[Var], shape: Iterable[Expr]) -> Site:
    return ranging(site, dict(zip(axes, spans_of(shape, site.facts), strict=True)))


def unproved(guard: Guard, site: Site) -> Guard:
    """The clauses that are not implied by the site and the preceding clauses."""
    kept = []
    for clause in guard:
        if not holds((clause,), site):
            kept.append(clause)
            site = site.assuming((clause,))
    return tuple(kept)


def related_groups(polys: Sequence[Poly], loops: Set[Var], site: Site) -> list[set[Var]]:
    """The loops, grouped so that no polynomial and no condition involves two groups."""
    groups = [{var} for var in site.loops if var in loops]
    conditions = [variables_in(filter(None, guard_polys((clause,)))) for clause in site.guard]
    for together in [*(poly.variables for poly in polys), *conditions]:
        if len(joined := [group for group in groups if group & together]) > 1:
            groups = [group for group in groups if not group & together] + [set().union(*joined)]
    return groups
