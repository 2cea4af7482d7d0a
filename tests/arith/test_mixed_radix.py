"""Solving for loop variables, given the bindings that split, fuse and skew leave."""

import itertools
import random

import pytest
from support.integers import index_value, poly_value, random_domain, random_index

from tensorir import arith, ir
from tensorir.arith import Facts, Poly, variable
from tensorir.ir.rewrite import substitute

SEEDS = range(200)


class Nest:
    """Loops, and bindings that take each value at most once where the conditions hold."""

    def __init__(self, *extents):
        self.loops = {ir.Var(f"x{k}"): extent for k, extent in enumerate(extents)}
        self.bindings, self.conditions = list(self.loops), []

    def _replace(self, values, new):
        self.bindings = [substitute(binding, values) for binding in self.bindings]
        self.conditions = [substitute(condition, values) for condition in self.conditions]
        self.loops = {var: size for var, size in self.loops.items() if var not in values} | new

    def split(self, var, factor):
        outer, inner, extent = ir.Var(f"{var}o"), ir.Var(f"{var}i"), self.loops[var]
        self.conditions.append(var < extent)
        sizes = {outer: (extent + (factor - 1)) // factor, inner: ir.IntImm(factor)}
        self._replace({var: outer * factor + inner}, sizes)

    def fuse(self, a, b):
        fused, radix = ir.Var(f"{a}{b}"), self.loops[b]
        self._replace({a: fused // radix, b: fused % radix}, {fused: self.loops[a] * radix})

    def skew(self, a, b):
        skewed = ir.Var(f"{b}s")
        self.conditions += [b >= 0, b < self.loops[b]]
        self._replace({b: skewed - a}, {skewed: self.loops[a] + self.loops[b]})

    def solved(self, sizes):
        """The unknowns that are found, each checked at every point."""
        facts = Facts()
        for var, extent in [*((size, ir.IntImm(2**31 - 1)) for size in sizes), *self.loops.items()]:
            facts = facts.with_range(var, Poly.of(0), arith.index_poly(extent, facts) - 1)
        for condition in self.conditions:
            facts = arith.assume(facts, arith.read_guard(condition, facts))
        axes = {ir.Var("axis"): binding for binding in self.bindings}
        equations = [(arith.index_poly(b, facts), variable(axis)) for axis, b in axes.items()]
        solution = arith.solve(equations, set(self.loops), facts)
        ranges = [range(index_value(extent, sizes)) for extent in self.loops.values()]
        for values in itertools.product(*ranges):
            point = sizes | dict(zip(self.loops, values, strict=True))
            if all(index_value(condition, point) for condition in self.conditions):
                known = sizes | {axis: index_value(b, point) for axis, b in axes.items()}
                for var, value in solution.items():
                    assert poly_value(value, known) == point[var], (self.bindings, var, point)
        return solution.keys()


n, m = ir.Var("n"), ir.Var("m")
EXTENTS = {"constant": (ir.IntImm(6), ir.IntImm(5)), "symbolic": (n, m)}


@pytest.mark.parametrize("extents", EXTENTS)
def test_random_nests_are_solved_rightly(extents):
    complete = 0
    for seed in SEEDS:
        rng, nest = random.Random(seed), Nest(*EXTENTS[extents])
        for _ in range(rng.randint(1, 4)):
            loops = rng.sample(list(nest.loops), min(2, len(nest.loops)))
            step = rng.choice(["split", "split", "fuse", "fuse", "skew"])
            if step == "split" or len(loops) == 1:
                nest.split(loops[0], rng.randint(1, 4))
            else:
                getattr(nest, step)(*loops)
        complete += nest.solved({n: rng.randint(1, 5), m: rng.randint(1, 4)}) == nest.loops.keys()
    assert complete > 0.7 * len(SEEDS)


@pytest.mark.parametrize("extents", EXTENTS)
def test_tiling_then_fusing_the_tiles_then_splitting_is_solved_at_each_step(extents):
    nest = Nest(*EXTENTS[extents])
    for step in (
        lambda i, j: nest.split(i, 4),
        lambda j, io, ii: nest.split(j, 2),
        lambda io, ii, jo, ji: nest.fuse(io, jo),
        lambda ii, ji, tile: nest.split(tile, 3),
    ):
        step(*nest.loops)
        assert nest.solved({n: 7, m: 5}) == nest.loops.keys()


def test_arbitrary_equations_are_solved_rightly_or_not_at_all():
    found = 0
    for seed in SEEDS:
        variables, facts, points = random_domain(rng := random.Random(seed))
        unknowns = set(variables[rng.randint(1, 3) :])
        axes = {ir.Var("axis"): random_index(rng, variables, 2) for _ in range(rng.randint(1, 3))}
        equations = [(arith.index_poly(b, facts), variable(axis)) for axis, b in axes.items()]
        solution = arith.solve(equations, unknowns, facts)
        found += len(solution)
        for point in points:
            known = {var: value for var, value in point.items() if var not in unknowns}
            known |= {axis: index_value(binding, point) for axis, binding in axes.items()}
            for var, value in solution.items():
                assert poly_value(value, known) == point[var], (seed, axes, var, point)
    assert found > len(SEEDS) // 4


def test_overlapping_windows_are_not_solved():
    nest = Nest(ir.IntImm(4), ir.IntImm(3))
    i, k = nest.loops
    nest.bindings = [i * 2 + k]
    assert not nest.solved({})
