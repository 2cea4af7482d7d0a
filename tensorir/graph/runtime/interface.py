"""What a model takes and returns, and the checks of a call's shapes against that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tensorir import arith
from tensorir.arith import Poly
from tensorir.arith.poly import compound
from tensorir.errors import ArgumentError, ModelError
from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import Condition, Shape, Size, Symbol, as_poly, type_text
from tensorir.ir import DType, Var


class TensorSpec(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    is_updated: bool = False  # an input that the call changes

    def __repr__(self) -> str:
        return f"{sizes.printable(self.name)}: {type_text(self.dtype, self.shape)}"


class StateSpec(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    offset: int  # in the model's state
    initial: int | None  # the offset of its first value in the weights, unless that is all zeros

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes


class Binding(NamedTuple):
    """An axis of an input is `scale * symbol + shift`. Without an axis, its one element is."""

    input: int
    axis: int | None
    scale: int = 1
    shift: int = 0

    @property
    def is_implicit(self) -> bool:
        return self.axis is not None and (self.scale, self.shift) == (1, 0)


@dataclass(frozen=True)
class ModelInterface:
    """The native function takes the inputs, the symbols that are not a whole axis of an input, the
    outputs, the state if there is any, and the weights."""

    inputs: Sequence[TensorSpec]
    fixed: Mapping[
        int, tuple[str, object]
    ]  # the name and the value, by position among all arguments
    outputs: Sequence[TensorSpec]
    states: Sequence[StateSpec]
    state_bytes: int
    symbols: Mapping[Symbol, Binding]
    conditions: Sequence[Condition]
    weights_bytes: int
    tag: str  # identifies the layout of the weights
    keys: Sequence[tuple[str, ...]]  # as in `Graph`

    @cached_property
    def explicit_symbols(self) -> list[Symbol]:
        return [symbol for symbol, found in self.symbols.items() if not found.is_implicit]

    def bind(self, shapes: Sequence[tuple[int, ...]], counts: Mapping[int, int]) -> dict[Var, int]:
        """The value of each symbol, given the inputs' shapes and the counts among them."""
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(spec.shape):
                raise _wrong_shape(spec, shape)
        values: dict[Var, int] = {}
        for symbol, (position, axis, scale, shift) in self.symbols.items():
            found = counts[position] if axis is None else shapes[position][axis]
            values[symbol] = (found - shift) // scale
            if not symbol.low <= values[symbol] <= symbol.high:
                raise ArgumentError(
                    f'input "{self.inputs[position].name}" gives {symbol.name} = {values[symbol]}, '
                    f"but the model takes only {symbol.low} to {symbol.high}"
                )
        known = Sizes(values)
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if known.shape(spec.shape) != shape:
                raise _wrong_shape(spec, shape, self._origins(spec.shape, values))
        for condition in self.conditions:
            low, high = known[condition.low], known[condition.high]
            if low != high if condition.is_equality else low > high:
                hint = self._origins(condition[:2], values)
                raise ArgumentError(
                    f"the model needs {condition}, which these inputs break", hint=hint
                )
        return values

    def _origins(self, shape: Sequence[Size], values: Mapping[Var, int]) -> str:
        used = sizes.symbols_in(*map(as_poly, shape))
        each = (
            f'{x.name} = {values[x]}, from "{self.inputs[self.symbols[x].input].name}"'
            for x in used
        )
        return f"Here {'; '.join(each)}." if used else ""

    def to_json(self) -> dict[str, Any]:
        numbers: dict[Var, int] = {symbol: n for n, symbol in enumerate(self.symbols)}

        def stored(size: Size | Poly) -> Any:
            """A number, or a list of terms. A factor is a symbol's number, or an operation."""
            if (poly := size if isinstance(size, Poly) else as_poly(size)).value is not None:
                return poly.value
            return [
                [
                    c,
                    *(
                        numbers[x.var] if x.var is not None else [x.kind, *map(stored, x.args)]
                        for x in factors
                    ),
                ]
                for factors, c in poly.items()
            ]

        def tensors(specs: Sequence[TensorSpec]) -> list[Any]:
            return [[x.name, x.dtype, [*map(stored, x.shape)], x.is_updated] for x in specs]

        return {
            "inputs": tensors(self.inputs),
            "fixed": [[position, *found] for position, found in self.fixed.items()],
            "outputs": tensors(self.outputs),
            "states": self.states,
            "state_bytes": self.state_bytes,
            "symbols": [[x.name, x.low, x.high, *found] for x, found in self.symbols.items()],
            "conditions": [[stored(x.low), stored(x.high), x.is_equality] for x in self.conditions],
            "weights_bytes": self.weights_bytes,
            "tag": self.tag,
            "keys": self.keys,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> ModelInterface:
        symbols = {Symbol(x[0], low=x[1], high=x[2]): Binding(*x[3:]) for x in data["symbols"]}
        variables = [*map(arith.variable, symbols)]

        def poly(stored: Any) -> Poly:
            total = Poly.of(stored if isinstance(stored, int) else 0)
            for coefficient, *factors in () if isinstance(stored, int) else stored:
                term = Poly.of(coefficient)
                for x in factors:
                    term *= (
                        variables[x] if isinstance(x, int) else compound(x[0], *map(poly, x[1:]))
                    )
                total += term
            return total

        def size(stored: Any) -> Size:
            return sizes.as_size(poly(stored))

        def tensors(stored: Any) -> list[TensorSpec]:
            return [TensorSpec(x[0], DType(x[1]), (*map(size, x[2]),), x[3]) for x in stored]

        return ModelInterface(
            tensors(data["inputs"]),
            {position: (name, value) for position, name, value in data["fixed"]},
            tensors(data["outputs"]),
            [StateSpec(x[0], DType(x[1]), tuple(x[2]), *x[3:]) for x in data["states"]],
            data["state_bytes"],
            symbols,
            [Condition(size(low), size(high), kind) for low, high, kind in data["conditions"]],
            data["weights_bytes"],
            data["tag"],
            [*map(tuple, data["keys"])],
        )


class Sizes(dict[Size, int]):
    """The values of sizes in one call, each computed once."""

    def __init__(self, symbols: Mapping[Var, int]) -> None:
        self.symbols = symbols

    def __missing__(self, size: Size) -> int:
        return self.setdefault(size, sizes.evaluate(size, self.symbols))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, shape))


def _wrong_shape(spec: TensorSpec, shape: Sequence[int], hint: str = "") -> ArgumentError:
    cause = f'input "{spec.name}" expects the shape {list(spec.shape)}, but got {list(shape)}'
    return ArgumentError(cause, hint=hint)


def find_bindings(
    inputs: Sequence[TensorSpec], counts: Mapping[Symbol, int], needed: Sequence[Symbol]
) -> dict[Symbol, Binding]:
    """Where each symbol comes from. Those that are a whole axis come first, in order."""

    def axes() -> Iterator[tuple[Symbol, Binding]]:
        for position, spec in enumerate(inputs):
            for axis, poly in enumerate(map(as_poly, spec.shape)):
                found = sizes.symbols_in(poly)
                if len(found) == len(poly.terms) == 1 and (scale := poly.weight(found[0])):
                    yield found[0], Binding(position, axis, scale, poly.const)

    bindings: dict[Symbol, Binding] = {}
    for symbol, binding in sorted(axes(), key=lambda pair: not pair[1].is_implicit):
        bindings.setdefault(symbol, binding)
    bindings |= {x: Binding(position, None) for x, position in counts.items() if x not in bindings}
    if missing := [symbol.name for symbol in needed if symbol not in bindings]:
        raise ModelError(f"no input of the model determines the size {missing[0]}")
    return bindings
