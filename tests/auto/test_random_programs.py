"""Automatic scheduling never fails on a valid program, whatever it chooses."""

import random

import pytest
from support import assert_same_results, random_arguments
from support.arguments import symbolic_sizes
from support.fuzz import random_program

import tensorir
from tensorir.auto.choices import Choices
from tensorir.auto.cost.machine import Machine
from tensorir.auto.space import Space


class AtRandom(Choices):
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def choose(self, name, costs):
        return self.rng.choice(list(costs))


@pytest.mark.parametrize("seed", range(24))
def test_any_choices_keep_the_meaning(seed, monkeypatch):
    # With tiny caches and threads for any work, small programs take the paths of large ones.
    monkeypatch.setattr("tensorir.auto.sketch._LEAST_PARALLEL_WORK", 0)
    machine = Machine(tensorir.Target(), cores=2, l1=16, l2=4096)
    mod = tensorir.parse(random_program(seed))
    sch = Space(machine).apply(tensorir.Schedule(mod), AtRandom(seed))
    sizes = {var.name: 2 + seed % 6 for var in symbolic_sizes(mod)}
    assert_same_results(mod, sch.mod, random_arguments(mod, seed=seed, sizes=sizes, whole=True))
