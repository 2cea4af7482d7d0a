"""`Value`, one operator applied to earlier values, and `Graph`, the values that a model returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from tensorir.arith import Poly
from tensorir.errors import ModelError
from tensorir.graph.ir import sizes, views
from tensorir.graph.ir.lazy import Lazy, Scope
from tensorir.graph.ir.operators import (
    Constant,
    Elementwise,
    Fill,
    Input,
    Operator,
    State,
    View,
)
from tensorir.graph.ir.sizes import Condition as Condition
from tensorir.graph.ir.sizes import Shape, Size, Symbol
from tensorir.graph.ir.sizes import printable as printable
from tensorir.graph.ir.sizes import type_text as type_text
from tensorir.ir import DType

_origin = ContextVar("origin", default="")


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Record the place in the model that the values made inside come from."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def _operator(function: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = (other, self) if reflected else (self, other)
        result: Value = import_module("tensorir.graph.ops").elementwise(function, *operands)
        return result

    return apply


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """A tensor. Python's operators broadcast as numpy's do, but never convert a tensor's type. `==`
    is identity, and `/` on integers rounds toward zero."""

    op: Operator
    operands: tuple[Value, ...]
    shape: Shape
    dtype: DType
    conditions: frozenset[Condition] = frozenset()  # those of its operands too
    is_constant: bool = False  # whether the build evaluates it; if so, it needs no input or symbol
    origin: str = field(default_factory=_origin.get)

    __array_ufunc__ = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def source(self) -> Value:
        """What it is a view of, or else itself."""
        return self.operands[0] if isinstance(self.op, View) else self

    @property
    def offset(self) -> Poly:
        """Of each element in `source`."""
        return self.op.offset if isinstance(self.op, View) else views.contiguous(self.shape)

    @property
    def scalar(self) -> float | None:
        """The number that every element is, if that is evident. For an empty tensor it is 0."""
        op = self.source.op
        return op.value if isinstance(op, Fill) else None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__, __or__, __xor__ = map(_operator, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __neg__(self) -> Value:
        return self * -1 if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return apply(Elementwise("invert"), self)

    def __repr__(self) -> str:
        return f"<{self.op.name}: {type_text(self.dtype, self.shape)}>"


def apply(op: Operator, *operands: Value, conditions: Iterable[Condition] = ()) -> Value:
    """A new value, whose shape and type follow from the operator's definition."""
    shape, dtype, needed = _result(op, tuple((x.shape, x.dtype) for x in operands))
    if len(shape) > views.MAX_RANK:
        raise ModelError(f"a tensor has {len(shape)} axes, and the limit is {views.MAX_RANK}")
    known = merged_conditions(operands, (*conditions, *needed))
    if 0 in shape and not (isinstance(op, View) and isinstance(operands[0].op, Fill)):
        return apply(View(shape, Poly.of(0)), apply(Fill(0, dtype)), conditions=known)
    is_constant = all(x.is_constant for x in operands) and is_static(op, shape)
    return Value(op, operands, shape, dtype, known, is_constant)


@lru_cache(4096)
def is_static(op: Operator, shape: Shape) -> bool:
    """Whether neither a shape nor an operator's parameters have a symbolic size."""
    fields = (getattr(op, x.name) for x in dataclasses.fields(op))  # type: ignore[arg-type]
    items = [*shape, *(y for x in fields for y in (x if isinstance(x, tuple) else [x]))]
    polys = (x.poly if isinstance(x, sizes.Dim) else x for x in items)
    return not sizes.symbols_in(*(x for x in polys if isinstance(x, Poly)))


def merged_conditions(
    operands: Iterable[Value], more: Iterable[Condition] = ()
) -> frozenset[Condition]:
    known = frozenset(more)
    for x in operands:  # Most values share one set.
        known = x.conditions if known <= x.conditions else known | x.conditions
    return known


@lru_cache(4096)
def _result(
    op: Operator, types: tuple[tuple[Shape, DType], ...]
) -> tuple[Shape, DType, tuple[Condition, ...]]:
    def unread(at: object) -> NoReturn:
        raise AssertionError("a definition reads its operands only when it is asked for an element")

    result = op.define(Scope(), *(Lazy(shape, dtype, unread) for shape, dtype in types))
    needed = tuple(found for size in result.shape for found in require_at_most(0, size))
    return result.shape, result.dtype, needed


def require_at_most(low: Size, high: Size) -> tuple[Condition, ...]:
    """What a call must check so that `low <= high`. Raises if that never holds."""
    if sizes.at_most(high + 1, low):
        raise ModelError(f"its sizes need {low} <= {high}")
    return () if sizes.at_most(low, high) else (Condition(low, high),)


def require_equal(a: Size, b: Size) -> tuple[Condition, ...]:
    if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a):
        raise ModelError(f"the sizes {a} and {b} must be equal")
    for extreme, other in (a, b), (b, a):  # `min(x, y) == x` is `x <= y`.
        atom, poly = sizes.as_poly(extreme).atom, sizes.as_poly(other)
        if atom and atom.kind == "min" and poly in atom.args:
            return require_at_most(other, sizes.as_size(atom.args[atom.args[0] == poly]))
    return () if a == b else (Condition(a, b, is_equality=True),)


def in_order(roots: Iterable[Value], is_leaf: Callable[[Value], bool] | None = None) -> list[Value]:
    """The values and all that they depend on, operands first. A leaf's operands are left out."""
    done: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready or (is_leaf and is_leaf(value)):
            done[value] = None
        elif value not in done:
            pending += (value, True), *((x, False) for x in reversed(value.operands))
    return list(done)


class Fixed(NamedTuple):
    """An argument that is not a tensor, and whose value the graph was made for."""

    label: str
    value: bool | int | float | str | None


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model. After a call, each input or state in `updates` holds the value that it is paired
    with. A symbol is bound by an axis of an input, or else by the integer input in `counts`."""

    inputs: tuple[Value | Fixed, ...]
    outputs: tuple[tuple[str, Value], ...]
    updates: tuple[tuple[Value, Value], ...] = ()
    counts: Mapping[Symbol, Value] = field(default_factory=dict)
    conditions: frozenset[Condition] = frozenset()
    keys: tuple[tuple[str, ...], ...] = ()  # of the dictionaries that each input is passed in

    def __post_init__(self) -> None:
        object.__setattr__(self, "conditions", merged_conditions(self.results, self.conditions))

    @property
    def tensor_inputs(self) -> list[Value]:
        return [x for x in self.inputs if isinstance(x, Value)]

    @property
    def results(self) -> list[Value]:
        return [value for _, value in (*self.outputs, *self.updates)]

    def values(self) -> list[Value]:
        return in_order(self.results)

    def with_results(self, new: Mapping[Value, Value]) -> Graph:
        outputs = tuple((name, new[value]) for name, value in self.outputs)
        updates = tuple((target, new[value]) for target, value in self.updates)
        return dataclasses.replace(self, outputs=outputs, updates=updates)

    def __repr__(self) -> str:
        """One operator a line."""
        names: dict[Value, str] = {}
        lines = list[str]()
        for value in in_order([*self.tensor_inputs, *(x for x, _ in self.updates), *self.results]):
            if (number := value.scalar) is not None and value.rank == 0:
                names[value] = repr(number)
            elif number is not None:
                names[value] = f"full({number!r})"
            else:
                names[value] = f"%{len(lines)}"
                arguments = ", ".join([*(names[x] for x in value.operands), *_attributes(value)])
                line = f"{names[value]}: {type_text(value.dtype, value.shape)}"
                origin = f"  # {printable(value.origin)}" if value.origin else ""
                lines.append(f"{line} = {value.op.name}({arguments}){origin}")
        lines += [f"{names[target]} <- {names[value]}" for target, value in self.updates]
        lines += [f"requires {text}" for text in sorted(map(str, self.conditions))]
        returned = (f"{printable(name)}={names[value]}" for name, value in self.outputs)
        return "\n".join([*lines, f"return {', '.join(returned)}"])


def _attributes(value: Value) -> list[str]:
    op: Any = value.op
    if isinstance(op, Input | State):
        return [repr(op.label)]
    if isinstance(op, Constant):
        return []
    found = {x.name: getattr(op, x.name) for x in dataclasses.fields(op) if x.repr}
    return [
        f"{name}={sizes.written(x) if isinstance(x, Poly) else x}"
        for name, x in found.items()
        if name not in ("shape", "dtype", "function", "combiner", "given", "written")
    ]
