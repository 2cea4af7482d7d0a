"""The inputs and outputs of a model."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorir import arith
from tensorir.errors import ModelError, suggest
from tensorir.graph import ops
from tensorir.graph.frontends.onnx import items
from tensorir.graph.frontends.onnx.items import Item, NotStaticError
from tensorir.graph.frontends.onnx.loading import Model
from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import Dim, Size
from tensorir.graph.ir.values import Condition, Graph, Value


class Outputs(NamedTuple):
    named: list[tuple[str, Item]]
    conditions: frozenset[Condition]


def declared_inputs(model: Model) -> list[Any]:
    """An input that has an initializer is a weight."""
    graph = model.proto.graph
    weights = {x.name for x in graph.initializer}
    weights |= {x.values.name for x in graph.sparse_initializer}
    inputs = [x for x in graph.input if x.name not in weights]
    if not all(isinstance(x.name, str) for x in (*inputs, *graph.output)):
        raise ModelError("the name of an input or output is not valid UTF-8")
    if len({x.name for x in inputs}) < len(inputs):
        raise ModelError("two inputs of the model have the same name")
    return inputs


def declared_shape(tensor_type: Any) -> list[int | str] | None:
    """An unnamed dimension is the empty string."""
    if not tensor_type.HasField("shape"):
        return None
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param).strip("?")
        for x in tensor_type.shape.dim
    ]


def placeholders(model: Model, shapes: Mapping[str, int | Sequence[int | str]]) -> dict[str, Item]:
    inputs = declared_inputs(model)
    declared = {x.name: declared_shape(x.type.tensor_type) for x in inputs}
    named = _fixed_sizes(declared, shapes)

    def size_of(size: int | str, place: str) -> Size:
        if not isinstance(size, str):
            return size
        if size and size not in named:
            named[size] = sizes.symbol(size)
        return named[size] if size else sizes.symbol(place)

    found: dict[str, Item] = {}
    for x in inputs:
        if not x.type.HasField("tensor_type"):
            hint = "tensorir.graph.onnx_backend takes sequences and optionals."
            raise NotStaticError(f"the input {x.name!r} is not a tensor", hint=hint)
        given = shapes.get(x.name)
        if (shape := given if isinstance(given, Sequence) else declared[x.name]) is None:
            hint = f"Pass shapes={{{x.name!r}: (...)}}."
            raise NotStaticError(f"the model gives no shape for the input {x.name!r}", hint=hint)
        dims = [size_of(size, f"{x.name}_{axis}") for axis, size in enumerate(shape)]
        found[x.name] = placeholder(x.name, dims, x.type.tensor_type.elem_type)
    return found


def placeholder(name: str, shape: Iterable[Size], code: int) -> Item:
    try:
        return items.typed(ops.placeholder(name, shape, items.dtype_of(code)), code)
    except ModelError as error:
        raise ModelError(f"the input {name!r}: {error.cause}") from None


def _fixed_sizes(
    declared: Mapping[str, list[int | str] | None], shapes: Mapping[str, Any]
) -> dict[str, Size]:
    """The named dimensions that `shapes` fixes, directly or through the shape of an input."""
    names = {x for shape in declared.values() for x in shape or () if isinstance(x, str) and x}
    fixed: dict[str, Size] = {}
    for key, given in shapes.items():
        pairs: list[tuple[int | str, Any]] = [(key, given)]
        if key not in declared and key not in names:
            hint = suggest(str(key), [*declared, *sorted(names)])
            raise ModelError(f"the model has no input or dimension called {key!r}", hint=hint)
        if key in declared and isinstance(given, list | tuple):
            own = [""] * len(given) if (shape := declared[key]) is None else shape
            if len(own) != len(given):
                raise ModelError(f"the input {key!r} has {len(own)} axes, not {len(given)}")
            pairs = [(a, b) for a, b in zip(own, given, strict=True) if not isinstance(b, str)]
        elif key not in names:
            raise ModelError(f"shapes[{key!r}] must be a tuple or a list, not {given!r}")
        for name, size in pairs:
            if not isinstance(size, numbers.Integral) or int(size) < 0:
                raise ModelError(f"shapes[{key!r}] has {size!r}, which is not a size")
            known = name if isinstance(name, int) else fixed.setdefault(name, int(size))
            if name != "" and known != size:
                raise ModelError(f"shapes[{key!r}] gives {size} for a dimension that is {known}")
    return fixed


def with_equal_symbols_merged(
    inputs: Mapping[str, Item], outputs: Outputs
) -> dict[str, Item] | None:
    """New inputs, if the model requires some dimension to equal another or a constant."""
    same: dict[Size, Size] = {}

    def simplest(size: Size) -> Size:
        while size in same:
            size = same[size]
        return size

    for low, high, is_equality in sorted(as_graph(inputs, outputs).conditions, key=str):
        gap = sizes.as_poly(high - low)
        symbols = [sizes.as_size(arith.variable(x)) for x in sizes.symbols_in(gap)]
        if is_equality and len(symbols) in (1, 2):
            kept = symbols[0] if len(symbols) == 2 else abs(gap.const)
            if high - low in (kept - symbols[-1], symbols[-1] - kept):
                a, b = simplest(kept), simplest(symbols[-1])
                if a != b and (isinstance(a, Dim) or isinstance(b, Dim)):
                    same.update([(b, a) if isinstance(b, Dim) else (a, b)])
    if not same:
        return None
    return {
        name: placeholder(name, map(simplest, items.as_value(x).shape), items.code_of(x))
        for name, x in inputs.items()
    }


def tensors_in(name: str, item: Item) -> Iterator[tuple[str, Value]]:
    """A sequence is its tensors, which are called `name.0`, `name.1` and so on."""
    if isinstance(item, list):
        for position, element in enumerate(item):
            yield from tensors_in(f"{name}.{position}", element)
    elif item is not None:
        yield name, items.as_value(item)


def as_graph(inputs: Mapping[str, Item], outputs: Outputs) -> Graph:
    return Graph(
        tuple(value for name, item in inputs.items() for _, value in tensors_in(name, item)),
        tuple(pair for name, item in outputs.named for pair in tensors_in(name, item)),
        conditions=outputs.conditions,
    )
