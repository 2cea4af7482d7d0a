"""Run an imported graph, compiled or with the numpy evaluator, and compare it with PyTorch."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensorir import graph
from tensorir.errors import ArgumentError
from tensorir.graph.frontends.torch import tensors
from tensorir.graph.ir import sizes
from tensorir.graph.ir.evaluation import evaluate
from tensorir.graph.ir.values import Value

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def runner(g, compiles):
    return graph.build(g, progress=False) if compiles else Evaluator(g)


class Evaluator:
    """Called like a built model. It takes milliseconds where a build takes seconds."""

    def __init__(self, g):
        self.graph, self.states = g, {}

    def __call__(self, *args):
        g = self.graph
        given = {
            value: tensors.as_numpy(x) if torch.is_tensor(x) else np.asarray(x)
            for value, x in zip(g.inputs, pytree.tree_leaves(args), strict=True)
            if isinstance(value, Value)
        }
        symbols = {symbol: given[value].item() for symbol, value in g.counts.items()}
        for value, array in given.items():
            for size, n in zip(value.shape, array.shape, strict=True):
                if not isinstance(size, int) and len(size.poly.variables) == 1:
                    (symbol,) = size.poly.variables
                    symbols.setdefault(symbol, (n - size.poly.const) // size.poly.weight(symbol))
        if not all(symbol.low <= n <= symbol.high for symbol, n in symbols.items()):
            raise ArgumentError("a size is outside its range")
        for condition in g.conditions:
            low, high = (sizes.evaluate(size, symbols) for size in condition[:2])
            if low > high or (condition.is_equality and low != high):
                raise ArgumentError(f"the sizes must satisfy {condition}")
        results = [
            np.array(x, order="C") for x in evaluate(g.results, given | self.states, symbols)
        ]
        for (target, _), new in zip(g.updates, results[len(g.outputs) :], strict=True):
            if target in given:
                given[target][...] = new
            else:
                self.states[target] = new
        return tuple(map(tensors.from_numpy, results[: len(g.outputs)]))


def flattened(result):
    leaves = [x for x in pytree.tree_leaves(result) if x is not None]
    return [x if torch.is_tensor(x) else tensors.from_numpy(np.asarray(x)) for x in leaves]


def assert_same(results, expected):
    """Floats are compared normwise, and must have NaN and infinities in the same places."""
    results, expected = flattened(results), flattened(expected)
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
    for got, wanted in zip(results, expected, strict=True):
        if not wanted.is_floating_point():
            assert torch.equal(got, wanted), f"{got} != {wanted}"
            continue
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        got, wanted = got.detach().double(), wanted.detach().double()
        is_finite = wanted.isfinite()
        torch.testing.assert_close(got[~is_finite], wanted[~is_finite], equal_nan=True)
        error, norm = (got - wanted)[is_finite].norm(), wanted[is_finite].norm()
        assert error <= tolerance * (norm + 0.01), f"the error is {error:.3g} in {norm:.3g}"


def with_state(function, *shape):
    """A module that calls `function(buffer, *args)`."""

    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(self.state, *args)

    model = Model()
    model.register_buffer("state", torch.rand(shape))
    return model
