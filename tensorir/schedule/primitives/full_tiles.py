"""`separate_full_tiles`: a version of a nest for the tiles that no bound or condition cuts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.domains import unproved
from tensorir.analysis.regions import Span
from tensorir.analysis.sites import Site, is_exact, jumps_out
from tensorir.arith import Facts, Guard, Poly, variable
from tensorir.arith.guards import guard_expr, split_min_max
from tensorir.arith.poly import variables_in
from tensorir.ir import TRUE, Block, For, If, IntImm, Stmt, Var, build
from tensorir.ir.rewrite import Substitution
from tensorir.ir.traverse import variables
from tensorir.schedule import nests
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.signatures import with_signature

FULL_TILE = "tir.full_tile"  # the annotation of the block that holds the copy


def separate_full_tiles(program: Program, loop: For) -> Edit:
    """Exactly one version runs, with the same instances in the same order."""
    every, block = _perfect_nest(program, loop)
    outside, inside = program.site(loop), program.site(block).given(block.predicate)
    loops = [x for x in every if not x.is_ragged]  # The others keep their bounds.
    own, guard = [x.loop_var for x in loops], inside.guard[len(outside.guard) :]
    for ragged in (x for x in every if x.is_ragged):
        if not set(own).isdisjoint(variables(ragged.min, ragged.extent)):
            program.refuse(f"the bounds of {name_of(ragged)} are loaded in the tile", ragged)
        start = len(program.site(ragged).guard) - len(outside.guard)
        guard = (*guard[:start], *[Poly.of(0)] * 2, *guard[start + 2 :])
    if not is_exact(guard) or not all(isinstance(clause, Poly) for clause in guard):
        program.refuse(f"the bounds and conditions of {name_of(block)} are not all affine", block)
    limits = [x for clause in guard if isinstance(clause, Poly) for x in split_min_max(clause)]
    if not {x.loop_var for x in every if x.is_ragged}.isdisjoint(variables_in(limits)):
        program.refuse(
            f"a condition of {name_of(block)} uses a loop whose bounds are loaded", block
        )
    box = {x.loop_var: _side(program, x, limits, own, inside) for x in loops}
    corners = [_at_worst_corner(program, limit, box, outside.facts) for limit in limits]
    corners += [span.extent - 1 for span in box.values()]
    condition: Guard = unproved(tuple(dict.fromkeys(corners)), outside)
    if arith.decide(condition, outside.facts) is False:
        program.refuse(f"no tile of {name_of(loop)} is full", loop)

    def boxed(old: For) -> For:
        if old.is_ragged:
            return old
        extent = arith.to_expr(box[old.loop_var].extent, old.loop_var.dtype)
        return replace(old, min=IntImm(0, extent.dtype), extent=extent)

    values = nests.poly_values({var: box[var].low + variable(var) for var in own})
    moved = replace(block, predicate=TRUE, name_hint=f"{block.name_hint}_full")
    moved = Substitution(values).parts(moved)
    body = program.copy_of(nests.nest([*map(boxed, every)], (moved,)), block, {})
    copy, is_full, marks = nests.first_block(body), guard_expr(condition), {FULL_TILE: True}
    full = with_signature(Block(f"{copy.name_hint}_tile", (), body, annotations=marks))
    versions: list[Stmt] = [If(is_full, (full,), (loop,)) if condition else full]
    return Edit(program.replace(loop, *versions), copy, may_reorder=False, keeps_calls=False)


def _perfect_nest(program: Program, top: For) -> tuple[list[For], Block]:
    loops, stmt = list[For](), top
    inner: Stmt = stmt
    while isinstance(inner, For | If) and sum(map(len, inner.bodies)) == len(inner.bodies[0]) == 1:
        loops += [inner] if isinstance(inner, For) else []
        inner = inner.bodies[0][0]
    if not isinstance(inner, Block):
        program.refuse(f"{name_of(top)} is not a perfect nest around one block", top)
    if jumps_out(top.body):
        program.refuse(f"{name_of(top)} can be left early", top)
    return loops, inner


def _side(
    program: Program, loop: For, limits: Sequence[Poly], own: Sequence[Var], inside: Site
) -> Span:
    """The range of a loop in a full tile: the nearest bounds that are a constant apart, or else all
    those that the nest does not change."""
    var, fixed = loop.loop_var, list[tuple[int, Poly]]()
    if var in inside.facts.values:  # It has one iteration.
        fixed = [(1, -inside.facts.values[var]), (-1, inside.facts.values[var])]
    fixed += [(x.weight(var), x - variable(var) * x.weight(var)) for x in limits]
    lows = [-rest for weight, rest in fixed if weight == 1 and not rest.varies(set(own))]
    highs = [rest for weight, rest in fixed if weight == -1 and not rest.varies(set(own))]
    if not (lows and highs):
        program.refuse(f"the bounds of {name_of(loop)} depend on other loops of the tile", loop)
    tiles = [Span(low, high) for low in lows for high in highs if (high - low).value is not None]
    if tiles:
        return min(tiles, key=lambda span: span.extent.const)
    low, high = lows[0], highs[0]
    for other in lows[1:]:
        low = arith.maximum(low, other, Facts())
    for other in highs[1:]:
        high = arith.minimum(high, other, Facts())
    return Span(low, high)


def _at_worst_corner(program: Program, limit: Poly, box: Mapping[Var, Span], facts: Facts) -> Poly:
    """The least value of a clause in a box."""
    for var, span in box.items():
        weight = limit.weight(var)
        limit += ((span.low if weight > 0 else span.high) - variable(var)) * weight
    if limit.varies(set(box)):
        program.refuse(f"the condition {build.binary('>=', arith.to_expr(limit), 0)} is not linear")
    return limit
