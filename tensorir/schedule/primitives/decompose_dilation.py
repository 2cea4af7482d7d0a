"""`decompose_dilation`: skipping the inserted zeros of a transposed convolution."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.reductions import reduction_of
from tensorir.analysis.sites import Site
from tensorir.arith import Facts, Poly
from tensorir.ir import (
    TRUE,
    Binary,
    Block,
    Body,
    Cast,
    Expr,
    FloatImm,
    IntImm,
    IterVar,
    Load,
    Select,
    Store,
    Var,
    build,
    structural_equal,
)
from tensorir.ir.rewrite import fresh_copy, map_expr
from tensorir.ir.traverse import subexprs, substmts, variables
from tensorir.schedule import nests, preconditions
from tensorir.schedule.primitives.inline import Instantiate
from tensorir.schedule.primitives.padding import require_whole_loops, with_unit_loops
from tensorir.schedule.program import Change, Edit, Program
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.verify.reassociated import Reassociated
from tensorir.schedule.verify.recomputed import Speculated

_MAX_STRIDE = 64


class _Lattice(NamedTuple):
    """Only the taps `first + stride * n` read data. `first` depends on `pixel % stride`."""

    pixel: IterVar
    tap: IterVar
    stride: int
    weight: int  # first = (weight * pixel + shift) % stride
    shift: int

    def first(self, phase: Expr) -> Expr:
        return (phase * self.weight + self.shift) % self.stride


def decompose_dilation(program: Program, block: Block) -> Edit:
    """For each phase of the output, sum only the terms whose input is data.

    The other terms are a constant times a weight, which is nonzero if the weight is not finite. So
    they are summed too, but only once for all the pixels of a phase.
    """
    program = program.within(program.scope(block))
    program, block = with_unit_loops(program, block)
    loops = require_whole_loops(program, block)
    sizes = {var: loop.extent for var, loop in loops.items()}
    site = program.site(nests.outermost(loops.values(), block))
    store, factors = _require_sum_of_products(program, block)
    _require_extents(program, block, sizes, site.facts)
    sparse, dense, lattices = _require_lattices(program, block, sizes, factors)
    fill, _ = _filled(sparse)
    taps = [x.tap.var for x in lattices]

    stages = _Stages(block.name_hint, sizes, site)
    phases = [stages.variable(f"{x.pixel.var.name}_phase", x.stride, x.pixel) for x in lattices]
    values: dict[Var, Expr] = {}
    coarse: dict[Var, Var] = {}
    for lattice, phase in zip(lattices, phases, strict=True):
        for it, offset in (lattice.pixel, phase), (lattice.tap, lattice.first(phase)):
            count = -(-arith.index_poly(sizes[it.var], Facts()).const // lattice.stride)
            coarse[it.var] = stages.variable(it.var.name, count, it)
            values[it.var] = build.cast(it.var.dtype, coarse[it.var] * lattice.stride + offset)

    def live(factor: Expr, name: str) -> Expr:
        """A factor's value at the taps that read data, and zero past the end of an axis."""
        if isinstance(factor, Cast):
            return Cast(factor.dtype, live(factor.value, name))
        own = [var for var in values if var in variables(factor) or var in taps]
        inside = build.all_of(values[var] < sizes[var] for var in own)
        inside = arith.simplify_condition(inside, stages.facts())
        value = map_expr(Instantiate(values, stages.facts()).expr(factor), _decided)
        if inside != TRUE:
            value = build.select(inside, value, build.const(0, factor.dtype), "if_then_else")
        order = [coarse.get(var, var) for var in (*own, *_by_layout(factor)) if var in sizes]
        return stages.add(name, [*phases, *reversed(dict.fromkeys(order[::-1]))], (), value)

    spatial = [it.var for it in block.iter_vars if it.kind != "reduce"]
    reducing = [it.var for it in block.iter_vars if it.kind == "reduce"]
    product = live(sparse, "data") * live(dense, "weights")
    cell, over = ([coarse.get(var, var) for var in group] for group in (spatial, reducing))
    parts = [stages.add("live", [*phases, *cell], over, product)]
    if store.value.dtype.is_float or not build.equals(fill, 0):
        kept = [var for var in spatial if var in variables(dense)]
        others = [var for var in reducing if var not in taps]
        by_tap = stages.add("tap", [*taps, *kept], others, fill * dense)
        is_live = build.all_of(
            build.binary("==", x.tap.var % x.stride, x.first(phase))
            for x, phase in zip(lattices, phases, strict=True)
        )
        term = build.select(is_live, build.const(0, by_tap.dtype), by_tap, "if_then_else")
        parts.append(stages.add("skipped", [*phases, *kept], taps, term))

    back: dict[Var, Expr] = {coarse[x.pixel.var]: x.pixel.var // x.stride for x in lattices}
    back |= {phase: x.pixel.var % x.stride for x, phase in zip(lattices, phases, strict=True)}
    (start,) = (stmt.value for stmt in block.init if isinstance(stmt, Store))
    for part in parts:
        start += Instantiate(back, Facts()).expr(part)
    iterators = tuple(it for it in block.iter_vars if it.kind != "reduce")
    total = replace(block, iter_vars=iterators, init=(), body=(replace(store, value=start),))
    nest = nests.nest([loops[var] for var in loops if var in spatial], (with_signature(total),))
    result = program.replace(nests.outermost(loops.values(), block), *stages.body, *nest)
    made = [stmt for stmt in substmts(stages.body) if isinstance(stmt, Block)]
    buffers = [found.writes[0].buffer for found in made]
    result = result.allocate(program.scope(block), *buffers)
    changes: list[Change] = [Reassociated(program, block, result)]
    if not all(site.facts.nonnegative(site.poly(n) - 1) for n in sizes.values()):
        changes.append(Speculated(result, made))
    return Edit(result, made, changes)


def _require_extents(
    program: Program, block: Block, sizes: Mapping[Var, Expr], facts: Facts
) -> None:
    """Require a first term in each sum, where the init runs, and non-negative extents."""
    for it in block.iter_vars:
        size = arith.index_poly(sizes[it.var], facts)
        if it.kind == "reduce" and not (isinstance(sizes[it.var], IntImm) and size.const > 0):
            program.refuse(f"{it.var.name} must have a positive constant extent", block)
        if not facts.nonnegative(size):
            program.refuse(f"the extent of {it.var.name} might be negative", block)


def _require_lattices(
    program: Program, block: Block, sizes: Mapping[Var, Expr], factors: Sequence[Expr]
) -> tuple[Expr, Expr, list[_Lattice]]:
    """The dilated factor, the other factor, and the dilated axes."""
    for sparse, dense in factors, factors[::-1]:
        lattices = [found for c in _filled(sparse)[1] if (found := _lattice(block, sizes, c))]
        pixels, taps = {x.pixel.var for x in lattices}, {x.tap.var for x in lattices}
        if 0 < len(lattices) == len(pixels) == len(taps) and pixels.isdisjoint(variables(dense)):
            return sparse, dense, lattices
    cause = (
        "one factor must be a constant unless (i + r) % stride == 0, for a spatial i of constant "
        "extent that the other factor does not use"
    )
    program.refuse(cause, block.body[0], hint="Inline the block that inserts the zeros first.")


def _require_sum_of_products(program: Program, block: Block) -> tuple[Store, Sequence[Expr]]:
    """The store, and the two factors of what it adds."""
    store = block.body[0]
    assert isinstance(store, Store)
    update = reduction_of(store, block)
    term = update.terms[0] if update and update.op == "+" and update.terms else None
    if update is None or not isinstance(term, Binary) or term.op != "*":
        program.refuse("the block must add a product to its output", store)
    if update.inits != block.init:
        program.refuse("the block must have an init that stores a constant", block)
    spatial = [it.var for it in block.iter_vars if it.kind != "reduce"]
    if len(store.indices) != len(spatial) or {*store.indices} != {*spatial}:
        program.refuse("the output must be indexed by the spatial iterators", store)
    preconditions.require_scalar(program, program.accesses_in(block))
    return store, term.children


def _filled(factor: Expr) -> tuple[Expr, list[Expr]]:
    """A constant, and conditions such that the factor equals it if any of them is false."""
    if isinstance(factor, Cast):
        fill, conditions = _filled(factor.value)
        return Cast(factor.dtype, fill) if conditions else factor, conditions
    if not (isinstance(factor, Select) and isinstance(factor.false_value, IntImm | FloatImm)):
        return factor, []
    inner, more = _filled(factor.true_value)
    is_same = structural_equal(inner, factor.false_value)
    return factor.false_value, [*build.conjuncts(factor.condition), *(more if is_same else ())]


def _lattice(block: Block, sizes: Mapping[Var, Expr], condition: Expr) -> _Lattice | None:
    if not (isinstance(condition, Binary) and condition.op == "==" and condition.a.is_index):
        return None
    remainder, wanted = condition.a, condition.b
    if not (isinstance(remainder, Binary) and remainder.op == "%" and isinstance(wanted, IntImm)):
        return None
    stride = remainder.b.value if isinstance(remainder.b, IntImm) else 0
    number = arith.index_poly(remainder.a, Facts())
    weights = {it: number.weight(it.var) for it in block.iter_vars if it.var in number.variables}
    if len(number.terms) != 2 or len(weights) != 2 or not 0 <= wanted.value < stride <= _MAX_STRIDE:
        return None
    pixel, tap = sorted(weights, key=lambda it: it.kind == "reduce")
    is_fixed = all(isinstance(sizes[it.var], IntImm) for it in weights)
    if pixel.kind == "reduce" or tap.kind != "reduce" or not (weights[pixel] and is_fixed):
        return None
    if abs(sign := weights[tap]) != 1 or stride == 1:
        return None
    shift = sign * (wanted.value - number.const)
    return _Lattice(pixel, tap, stride, -sign * weights[pixel] % stride, shift % stride)


def _decided(node: Expr) -> Expr:
    return node.true_value if isinstance(node, Select) and node.condition == TRUE else node


def _by_layout(factor: Expr) -> Iterator[Var]:
    """A factor's variables, ordered so that those of a load's last index come last."""
    yield from variables(factor)
    for node in subexprs(factor):
        if isinstance(node, Load):
            yield from variables(*node.indices)


class _Stages:
    """A sequence of new loop nests, each of which writes its own buffer."""

    def __init__(self, prefix: str, sizes: Mapping[Var, Expr], site: Site) -> None:
        self.prefix, self.sizes, self.site = prefix, dict(sizes), site
        self.body: Body = ()

    def variable(self, name: str, size: int, like: IterVar) -> Var:
        var = Var(name, like.var.dtype)
        self.sizes[var] = IntImm(size, var.dtype)
        return var

    def facts(self) -> Facts:
        facts = self.site.facts
        for var, size in self.sizes.items():
            facts = facts.with_range(var, Poly.of(0), arith.index_poly(size, facts) - 1)
        return facts

    def add(self, name: str, cell: Sequence[Var], over: Sequence[Var], value: Expr) -> Load:
        """Store a value, or its sum over `over`, in a new buffer. Returns a load of it."""
        name = f"{self.prefix}_{name}"
        title = name if name.isidentifier() else "part"
        result = Load(build.new_buffer(title, value.dtype, [self.sizes[v] for v in cell]), (*cell,))
        iterators = [nests.iterator(var, self.sizes[var]) for var in cell]
        iterators += [nests.iterator(var, self.sizes[var], "reduce") for var in over]
        store = Store(result.buffer, result.indices, result + value if over else value)
        init = (replace(store, value=build.const(0, value.dtype)),) if over else ()
        block = with_signature(Block(name, tuple(iterators), (store,), init))
        self.body += fresh_copy(nests.place_whole(block, self.site))
        return result
