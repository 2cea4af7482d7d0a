"""Helpers for tests that write graphs with `graph.ops`."""

import numpy as np

from tensorir.graph import Graph, ops
from tensorir.graph.backend.plan import make_plan
from tensorir.graph.passes import optimize

_rng = np.random.default_rng(0)


def random(shape):
    return _rng.uniform(-1, 1, shape).astype("float32")


def weight(*shape):
    return ops.constant(random(shape))


def graph_of(inputs, *outputs, updates=()):
    return Graph(tuple(inputs), tuple((f"y{n}", x) for n, x in enumerate(outputs)), tuple(updates))


def planned(graph, machine):
    return make_plan(optimize(graph, machine))
