"""One compiled part of a `torch.compile` graph.

Weights reach it as arguments, but only a constant can be packed or folded. So a part is built on
its first call with the weights as constants, and each later call checks that they are the same.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorir import graph
from tensorir.errors import ArgumentError
from tensorir.graph import ops
from tensorir.graph.frontends.torch import tensors
from tensorir.graph.frontends.torch.aliasing import Tensor
from tensorir.graph.frontends.torch.interpreter import Conversion, Interpreter
from tensorir.graph.frontends.torch.snapshots import Snapshot
from tensorir.graph.frontends.torch.symbolic import Symbols
from tensorir.graph.ir import sizes
from tensorir.graph.ir.values import Graph, Value
from tensorir.target import system

# Loading weights once or twice should cost no speed, but training or sharing the code among many
# layers must not compile at every call. After this many builds in a row, the weights that change
# become inputs, and after twice as many, all do.
_MAX_BUILDS = 3
_ENOUGH_CALLS = 100  # A build after this many calls starts the count again.

_building = [threading.Lock()]


def _unlock_after_fork() -> None:
    _building[0] = threading.Lock()


system.call_after_fork(_unlock_after_fork)

Order = list[int] | None  # of the axes in memory; None if that is row-major


class _Build(NamedTuple):
    model: Callable[..., tuple[Any, ...]]
    inputs: list[tuple[int, Order]]  # with their positions among the part's arguments


class Part:
    def __init__(
        self,
        module: Any,
        weights: Sequence[int],
        conversion: Conversion,
        symbols: Symbols,
        options: Mapping[str, Any],
    ) -> None:
        self._module, self._conversion, self._symbols = module, conversion, symbols
        self._options = dict(options)
        self._freezing = bool(self._options.pop("freezing", False))
        self._traced = [x.meta["val"] for x in module.graph.find_nodes(op="placeholder")]
        self._weights = [n for n in weights if _has_fixed_shape(self._traced[n])]
        self._orders = [_order(x.meta["val"]) for x in module.graph.output_node().args[0]]
        self._inverses = [x and [*map(x.index, range(len(x)))] for x in self._orders]
        self._builds: dict[Snapshot, _Build] = {}
        self._latest: Snapshot | None = None
        self._in_a_row = self._calls = 0

    def as_function(self) -> Callable[..., Any]:
        """FX can only call something that has a name."""

        def compiled_part(*args: Any) -> Sequence[Any]:
            return self._run(args)

        return compiled_part

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        model, inputs = self._matching(args) or self._built(args)
        self._calls += 1
        try:
            results = model(*[args[n].permute(order) if order else args[n] for n, order in inputs])
        except ArgumentError as error:  # such as a negative int, which cannot be a size
            warnings.warn(f"tensorir: this call runs in PyTorch: {error.cause}", stacklevel=2)
            return self._module(*args)  # type: ignore[no-any-return]
        if results and not isinstance(results[0], torch.Tensor):  # No input was a tensor.
            results = tuple(map(tensors.from_numpy, results))
        pairs = zip(results, self._inverses, strict=True)
        return [x.permute(order) if order else x for x, order in pairs]

    def _matching(self, args: Sequence[Any]) -> _Build | None:
        builds = self._builds.copy().items()  # A finalizer may remove one at any time.
        return next((build for weights, build in builds if weights.matches(args)), None)

    def _built(self, args: Sequence[Any]) -> _Build:
        with _building[0]:
            if found := self._matching(args):
                return found
            self._in_a_row = 1 if self._calls >= _ENOUGH_CALLS else self._in_a_row + 1
            self._calls, weights = 0, set(self._weights)
            if self._in_a_row > 2 * _MAX_BUILDS:
                weights.clear()
            elif self._in_a_row > _MAX_BUILDS and self._latest:
                weights -= self._latest.changed(args)
            self._drop(lambda old: old.is_of(args) or old.is_freed())
            part = weakref.ref(self)

            def on_freed(storage: object) -> None:
                if (alive := part()) is not None:
                    alive._drop(Snapshot.is_freed)

            snapshot = self._latest = Snapshot(args, sorted(weights), self._freezing, on_freed)
            self._weights = snapshot.positions
            converted, inputs = self._graph(snapshot.contents(args))
            build = self._builds[snapshot] = _Build(graph.build(converted, **self._options), inputs)
            return build

    def _drop(self, is_outdated: Callable[[Snapshot], bool]) -> None:
        for snapshot in filter(is_outdated, self._builds.copy()):
            self._builds.pop(snapshot, None)

    def _graph(self, weights: Mapping[int, Any]) -> tuple[Graph, list[tuple[int, Order]]]:
        conversion = Conversion(self._conversion.operators, traces=self._conversion.traces)
        symbols, operands, inputs = self._symbols.copy(), list[Any](), {}
        for position, traced in enumerate(self._traced):
            if position in weights:
                operands.append(Tensor(conversion.constants.of(weights[position])))
            elif isinstance(traced, torch.Tensor):
                order = _order(traced)
                axes, shape = order or [*range(traced.ndim)], symbols.shape(traced)
                dtype = tensors.as_dtype(traced.dtype)
                value = ops.placeholder(f"input{position}", [shape[n] for n in axes], dtype)
                inputs[value] = position, order
                operands.append(_permuted(Tensor(value), [*map(axes.index, range(len(axes)))]))
            else:
                operands.append(symbols.number(traced) if hasattr(traced, "node") else traced)
        given = {size for value in inputs for size in value.shape}
        for position, size in enumerate(operands):
            var = sizes.as_symbol(size) if isinstance(size, sizes.Dim) else None
            if var is not None and size not in given:
                conversion.counts[var] = ops.placeholder(var.name, (), "int64")
                inputs[conversion.counts[var]] = position, None
                given.add(size)
        results = Interpreter(conversion, symbols).run(self._module, operands)
        conversion.require_supported()
        outputs = (
            (f"output{n}", ops.permute(x.read(), order) if order else x.read())
            for n, (x, order) in enumerate(zip(results, self._orders, strict=True))
        )
        updates = (
            (value, operands[n].base.read())
            for value, (n, _) in inputs.items()
            if isinstance(operands[n], Tensor) and operands[n].base.version
        )
        return conversion.graph(inputs, outputs, updates), [*inputs.values()]


def _permuted(tensor: Tensor, axes: list[int]) -> Tensor:
    def view(x: Value) -> Value:
        return ops.permute(x, axes)

    return tensor if axes == sorted(axes) else Tensor(view(tensor.read()), tensor, view)


def _has_fixed_shape(traced: Any) -> bool:
    return isinstance(traced, torch.Tensor) and all(isinstance(x, int) for x in traced.shape)


def _order(traced: Any) -> Order:
    order = tensors.dense_order(traced)
    return None if order is None or order == sorted(order) else order
