"""The inputs of a model: NAME=VALUE arguments, and random arrays for the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tensorir.errors import ArgumentError, KernelError, suggest
from tensorir.graph.ir.operators import Input
from tensorir.graph.ir.sizes import Symbol, printable
from tensorir.graph.ir.values import Graph
from tensorir.graph.runtime.interface import Binding, Sizes, TensorSpec, find_bindings
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import Var
from tensorir.ir.arrays import Array
from tensorir.tools.cli.values import read_array, read_number

_DEFAULT_BATCH, _DEFAULT_SIZE = 1, 128
_Result = TypeVar("_Result")


class Inputs:
    """`sizes` has every symbolic size, and `random` names the inputs that were not given."""

    def __init__(self, graph: Graph, values: Mapping[str, str]) -> None:
        self._specs = specs = [
            TensorSpec(x.op.label, x.dtype, x.shape)
            for x in graph.tensor_inputs
            if isinstance(x.op, Input)
        ]
        bindings = find_bindings(specs, {}, ())
        names = [x.name for x in specs] + [x.name for x in bindings]
        for name in values.keys() - names:
            hint = suggest(name, [*map(printable, names)])
            raise ArgumentError(f'the model has no input or size "{name}"', hint=hint)
        self._given = {x.name: _read(x, values[x.name]) for x in specs if x.name in values}
        numbers = {name: text for name, text in values.items() if name not in self._given}
        symbols: dict[Var, int] = {
            symbol: self._size(symbol, binding, numbers) for symbol, binding in bindings.items()
        }
        self._known, self.sizes = Sizes(symbols), {x.name: n for x, n in symbols.items()}
        self.random = [x.name for x in specs if x.name not in self._given]

    def _size(self, symbol: Symbol, binding: Binding, numbers: Mapping[str, str]) -> int:
        text = numbers.get(symbol.name)
        stated = None if text is None else read_number(symbol.name, text)
        if isinstance(stated, float) or not 0 <= (stated or 0) <= symbol.high:
            raise ArgumentError(f"{symbol.name} must be from 0 to {symbol.high}, but is {text}")
        given = [x for x in self._specs if x.name in self._given]
        if found := find_bindings(given, {}, ()).get(symbol):
            assert found.axis is not None
            name = given[found.input].name
            length = (self._given[name].shape[found.axis] - found.shift) // found.scale
            if stated not in (None, length):
                cause = f"{symbol.name} is given as {stated}, but is {length} in {name}"
                raise ArgumentError(cause)
            return int(length)
        default = _DEFAULT_BATCH if binding.axis == 0 else _DEFAULT_SIZE
        return default if stated is None else stated

    def passed_to(self, call: Callable[[Sequence[Array]], _Result]) -> _Result:
        try:
            return self._with_valid_indices(call)
        except (ArgumentError, KernelError) as error:
            if self.random:
                sizes = "".join(f" {printable(name)}={size}" for name, size in self.sizes.items())
                error.hint = (
                    f"Random inputs were used{' with' * bool(sizes)}{sizes}. "
                    "Give other sizes as NAME=NUMBER, or inputs as NAME=FILE.npy."
                )
            raise

    def _with_valid_indices(self, call: Callable[[Sequence[Array]], _Result]) -> _Result:
        """Integers are usually indices. Most tables have an entry 1, and all have an entry 0."""
        try:
            return call(self._arrays(highest=1))
        except KernelError:
            if not any(x.dtype.is_integer and x.name in self.random for x in self._specs):
                raise
        return call(self._arrays(highest=0))

    def _arrays(self, highest: int) -> list[Array]:
        random = np.random.default_rng(0)

        def made(spec: TensorSpec) -> Array:
            shape, dtype = self._known.shape(spec.shape), numpy_type(spec.dtype)
            if spec.dtype.is_float:
                return np.asarray(random.uniform(-1, 1, shape), dtype)
            if dtype.kind == "b" or "mask" in spec.name.lower():
                return np.ones(shape, dtype)
            return np.asarray(random.integers(0, highest + 1, shape), dtype)

        try:
            return [made(x) if x.name in self.random else self._given[x.name] for x in self._specs]
        except (MemoryError, ValueError) as error:
            raise ArgumentError(f"the inputs are too large: {error}") from None


def _read(spec: TensorSpec, text: str) -> Array:
    """An input with one element may be given as a number."""
    dtype, name = numpy_type(spec.dtype), printable(spec.name)
    if all(size == 1 for size in spec.shape) and _is_number(text):
        number = read_number(name, text)
        if not spec.dtype.is_float and not (isinstance(number, int) and spec.dtype.holds(number)):
            raise ArgumentError(f'input "{name}" expects {spec.dtype}, but got {text}')
        return np.full([1] * len(spec.shape), number, dtype)
    array = read_array(text, name, spec.dtype)
    if not np.can_cast(array.dtype, dtype, "equiv"):
        raise ArgumentError(f'input "{name}" expects {spec.dtype}, but {text} has {array.dtype}')
    fixed = (a == b for a, b in zip(spec.shape, array.shape, strict=True) if isinstance(a, int))
    if array.ndim != len(spec.shape) or not all(fixed):
        cause = f'input "{name}" expects the shape {list(spec.shape)}'
        raise ArgumentError(f"{cause}, but {text} has {list(array.shape)}")
    return np.asarray(array, dtype, order="C")


def _is_number(text: str) -> bool:
    try:
        read_number("", text)
    except ArgumentError:
        return False
    return True
