"""The table of converters, and the node that a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from tensorir.errors import ModelError
from tensorir.graph.frontends.onnx import items
from tensorir.graph.frontends.onnx.bodies import Attribute, Body
from tensorir.graph.frontends.onnx.items import Host, Item, NotStaticError, Tensor
from tensorir.graph.frontends.onnx.loading import Model
from tensorir.graph.ir import sizes, values
from tensorir.graph.ir.sizes import Dim, Size
from tensorir.graph.ir.values import Condition, Value

# A tuple has the node's outputs, and anything else is its only output.
Result: TypeAlias = "Item | tuple[Item, ...]"
Converter: TypeAlias = Callable[["Node"], Result]
_Choice = TypeVar("_Choice")
_Function = TypeVar("_Function", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[_Function], _Function]:
    def register(converter: _Function) -> _Function:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


class Context(Protocol):
    model: Model
    conditions: set[Condition]
    extents: set[
        Size
    ]  # sizes of tensors, whose formulas alone do not show that they are at least 0

    def evaluated(self, value: Value) -> Host | None: ...


@dataclass
class Node:
    context: Context
    op_type: str
    place: str  # the origin of each value that is made for it starts with this
    opset: int
    inputs: Sequence[Item]
    attributes: Mapping[str, Attribute]  # with the defaults of the operator's version
    outputs: Sequence[str]
    call: Callable[[str, Sequence[Item]], list[Item]]  # converts the graph in an attribute

    # Attributes

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"its attribute {name!r} is missing")
        return self.attributes[name].value

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def choice(self, name: str, choices: Mapping[Any, _Choice], default: Any = None) -> _Choice:
        if (key := self.get(name, default)) not in choices:
            raise ModelError(f"{name}={key!r} is not supported")
        return choices[key]

    def one_of(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        return self.choice(name, {x: x for x in choices}, choices[0])

    def body(self, name: str) -> Body:
        body = self.attributes[name].body
        assert body
        return body

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and bool(self.outputs[position])

    # Inputs

    def item(self, position: int) -> Item:
        return self.inputs[position] if position < len(self.inputs) else None

    def has(self, position: int) -> bool:
        return self.item(position) is not None

    def data(self, position: int) -> Tensor:
        item = self.item(position)
        return item if isinstance(item, Host) else items.as_value(item)

    def tensor(self, position: int, *ranks: int) -> Value:
        x = items.as_value(self.item(position))
        if ranks and x.rank not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise ModelError(f"its input {position} must have {wanted} axes, but has {x.rank}")
        return x

    def optional(self, position: int, *ranks: int) -> Value | None:
        return self.tensor(position, *ranks) if self.has(position) else None

    def tensors(self) -> list[Value]:
        return [items.as_value(item) for item in self.inputs]

    def sequence(self, position: int) -> list[Item]:
        if not isinstance(item := self.item(position), list):
            raise ModelError(f"its input {position} must be a sequence")
        return item

    # Inputs that determine shapes, and so must be known at import

    def known(self, item: Item, what: str) -> Host:
        found = item if isinstance(item, Host) else self.context.evaluated(items.as_value(item))
        if found is None:
            raise NotStaticError(f"{what} depends on data, and must be known before the model runs")
        return found

    def host(self, position: int) -> Host:
        return self.known(self.item(position), f"its input {position}")

    def sizes(self, position: int) -> list[Size]:
        host = self.host(position)
        if not host.dtype.is_integer:
            raise ModelError(f"its input {position} must hold integers, not {host.dtype}")
        return host.elements

    def size(self, position: int) -> Size:
        return _only(self.sizes(position), position)

    def ints(self, position: int) -> list[int]:
        return [static(size, f"its input {position}") for size in self.sizes(position)]

    def integer(self, position: int) -> int:
        return _only(self.ints(position), position)

    def floats(self, position: int) -> list[float]:
        if (host := self.host(position)).is_symbolic:
            raise _not_fixed(f"its input {position}")
        return [float(x) for x in host.elements]

    def number(self, position: int) -> float:
        return _only(self.floats(position), position)

    def listed(self, name: str, position: int) -> list[int] | None:
        """Integers that are an attribute in older opsets, and an optional input in newer ones."""
        return self.ints(position) if self.has(position) else self.get(name)

    def at_most(self, low: Size, high: Size) -> bool:
        """Whether `low <= high` in every call that does not fail."""
        return any(sizes.at_most(low + x, high) for x in (0, *self.context.extents))

    def require(self, low: Size, high: Size) -> None:
        """Have each call check that `low <= high`."""
        if not self.at_most(low, high):
            self.context.conditions.update(values.require_at_most(low, high))


def static(size: Size, what: str) -> int:
    if isinstance(size, Dim):
        raise _not_fixed(f"{what}, which is {size},")
    return size


def _not_fixed(what: str) -> NotStaticError:
    return NotStaticError(f"{what} must not depend on a symbolic size; fix that with shapes=")


def _only(elements: Sequence[_Choice], position: int) -> _Choice:
    if len(elements) != 1:
        raise ModelError(f"its input {position} must have one element, but has {len(elements)}")
    return elements[0]
