"""The operators of a graph. Each is defined once, as tensor expressions, and has no schedule.

They take operands of exactly the right shapes and types. The functions of `graph.ops` check those,
and broadcast and convert.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from tensorir import te
from tensorir.arith import Poly
from tensorir.graph.ir import views
from tensorir.graph.ir.lazy import Index, Lazy, Scope, converted
from tensorir.graph.ir.sizes import Shape, Size, at_most
from tensorir.ir import FLOAT32, INT64, Call, DType, PrimFunc, StringImm, Var, calls
from tensorir.ir.arrays import Array
from tensorir.te.functions import lifted
from tensorir.te.values import Value as Scalar
from tensorir.te.values import as_value

# How an operator takes part in fusion. A map computes each element from a few of its operands'. An
# anchor is a product, around which a kernel is built. A program is a kernel of its own.
Kind: TypeAlias = Literal["source", "view", "map", "reduction", "anchor", "program"]


class Operator:
    kind: ClassVar[Kind] = "map"

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        raise NotImplementedError


# Values that no kernel computes


@dataclass(frozen=True, eq=False)
class Source(Operator):
    kind = "source"


@dataclass(frozen=True, eq=False)
class Input(Source):
    label: str


@dataclass(frozen=True, eq=False)
class Constant(Source):
    array: Array = field(repr=False)


@dataclass(frozen=True, eq=False)
class State(Source):
    """A buffer that a model keeps from one call to the next. `array` is its first value."""

    label: str
    array: Array = field(repr=False)


@dataclass(frozen=True)
class FuncCall(Operator):
    """One result of a function that is written in TensorIR. Operand n is the parameter at
    `given[n]`; if the function writes that, it starts as a copy of the operand."""

    kind = "program"
    func: PrimFunc = field(repr=False)
    given: tuple[int, ...]
    written: tuple[tuple[int, Shape], ...]  # the position and the shape of each result
    result: int
    sizes: tuple[tuple[Var, Size], ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.func.name


# Maps


@dataclass(frozen=True)
class Fill(Operator):
    """A scalar that is part of the code."""

    value: float = field(compare=False)
    dtype: DType
    text: str = field(init=False, repr=False)  # It tells 0.0 from -0.0, and NaN equals itself.

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.value))

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        return Lazy((), self.dtype, lambda at: te.const(self.value, self.dtype))


@dataclass(frozen=True)
class Formula(Operator):
    """Integers that follow from their indices and from sizes, as those of `arange` do."""

    shape: Shape
    value: Poly

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        return Lazy(self.shape, INT64, lambda at: _wide(scope, self.value, at))


def _wide(scope: Scope, formula: Poly, at: Sequence[Index]) -> Scalar:
    """As data, a formula would wrap in the type of its indices."""
    total = te.const(formula.const, INT64)
    for monomial, coefficient in formula.terms.items():
        factors = (scope.scalar(Poly.of(atom), at).astype(INT64) for atom in monomial)
        total = math.prod(factors, start=te.const(coefficient, INT64)) + total
    return total


@dataclass(frozen=True)
class View(Operator):
    kind = "view"
    shape: Shape
    offset: Poly

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        (x,) = operands

        def element(at: Sequence[Index]) -> Any:
            found = views.source_indices(self.offset, self.shape, x.shape)
            return x.at([scope.scalar(index, at) for index in found])

        return Lazy(self.shape, x.dtype, element)

    @property
    def is_contiguous(self) -> bool:
        """Whether it reads the start of its source in order, as a reshape does."""
        return self.offset == views.contiguous(self.shape)


_RENAMED = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "floor_divide": "FloorDiv",
    "remainder": "FloorMod", "truncated_remainder": "Mod", "minimum": "Min", "maximum": "Max",
    "equal": "EQ", "not_equal": "NE", "less": "LT", "less_equal": "LE", "greater": "GT",
    "greater_equal": "GE", "bitwise_xor": "BitwiseXor", "shift_left": "LShift",
    "shift_right": "RShift", "where": "Select", "abs": "abs", "popcount": "popcount",
}  # fmt: skip
FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{name: lifted(name) for name in (*calls.FLOAT_MATH, *calls.FLOAT_TESTS)},
    **{name: lifted(spelling) for name, spelling in _RENAMED.items()},
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "invert": lambda x: ~x,
    "copy": lambda x: x,
}


@dataclass(frozen=True)
class Elementwise(Operator):
    function: str

    @property
    def name(self) -> str:
        return self.function

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        function = FUNCTIONS[self.function]
        dtype = function(*(Scalar(Var("x", x.dtype, is_data=True)) for x in operands)).dtype
        return Lazy(operands[0].shape, dtype, lambda at: function(*(x.at(at) for x in operands)))


@dataclass(frozen=True)
class Cast(Operator):
    dtype: DType
    keeps_bits: bool = False

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        (x,) = operands
        if not self.keeps_bits:
            return converted(x, self.dtype)
        return Lazy(x.shape, self.dtype, lambda at: _reinterpreted(self.dtype, x.at(at)))


def _reinterpreted(dtype: DType, value: Scalar) -> Scalar:
    return Scalar(Call("reinterpret", (value.as_expr(),), dtype))


@dataclass(frozen=True)
class Pad(Operator):
    """The second operand fills `before` and `after` each axis, and `steps - 1` places between two
    elements. A negative amount crops."""

    before: Shape
    after: Shape
    steps: tuple[int, ...]

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        x, fill = operands
        axes = [*zip(x.shape, self.before, self.after, self.steps, strict=True)]

        def element(at: Sequence[Index]) -> Scalar:
            inside, source = [], []
            for index, (size, before, after, step) in zip(at, axes, strict=True):
                shifted = as_value(index) - scope.scalar(before)
                inside += [] if at_most(before, 0) else [shifted >= 0]
                inside += [] if at_most(after, 0) else [shifted < scope.scalar(size * step)]
                inside += [shifted % step == 0] * (step > 1)
                source.append(shifted // step)
            if not inside:
                return as_value(x.at(source))
            return te.if_then_else(te.all(*inside), x.at(source), fill.at(()))

        shape = tuple(before + (size - 1) * step + 1 + after for size, before, after, step in axes)
        return Lazy(shape, x.dtype, element)


@dataclass(frozen=True)
class Concat(Operator):
    axis: int

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        axis, starts = self.axis, list[Size]([0])
        for x in operands:
            starts.append(starts[-1] + x.shape[axis])

        def element(at: Sequence[Index], first: int = 0, end: int = len(operands)) -> Scalar:
            if end - first == 1:
                own = as_value(at[axis]) - scope.scalar(starts[first])
                return as_value(operands[first].at([*at[:axis], own, *at[axis + 1 :]]))
            middle = (first + end) // 2
            is_before = as_value(at[axis]) < scope.scalar(starts[middle])
            return te.if_then_else(is_before, element(at, first, middle), element(at, middle, end))

        shape = operands[0].shape
        return Lazy((*shape[:axis], starts[-1], *shape[axis + 1 :]), operands[0].dtype, element)


@dataclass(frozen=True)
class Gather(Operator):
    """`x[i[...], j[...], ...]`, with one index tensor for each axis."""

    checked: tuple[int, ...]  # the axes whose indices are not known to be in range

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        x, *indices = operands

        def element(at: Sequence[Index]) -> Any:
            found = [index.at(at) for index in indices]
            # A stored tensor checks the indices of its loads.
            own = [axis for axis in self.checked if not x.tensor or x.shape[axis] == 1]
            for axis in own:
                size = scope.scalar(x.shape[axis]).astype(INT64).as_expr()
                args = found[axis].as_expr(), size, _OUT_OF_RANGE
                found[axis] = Scalar(Call(calls.CHECK_BOUNDS, args, INT64))
            if not own:
                return x.at(found)
            # The test makes the checks run even if no load uses the index, as on a broadcast axis.
            is_inside = te.all(*(found[axis] >= 0 for axis in own))
            return te.if_then_else(is_inside, x.at(found), te.const(0, x.dtype))

        return Lazy(indices[0].shape, x.dtype, element)


_OUT_OF_RANGE = StringImm("an index is out of bounds")


# Reductions


def accumulator(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_narrow_float else dtype


def identity(combiner: str, dtype: DType) -> float:
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[combiner]


@functools.cache
def reducer(combiner: str) -> Callable[..., Any]:
    return te.comm_reducer(FUNCTIONS[combiner], lambda x: te.const(identity(combiner, x), x))


@dataclass(frozen=True)
class Reduce(Operator):
    """The reduced axes remain, with size 1."""

    kind = "reduction"
    combiner: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return {"add": "sum", "multiply": "product"}.get(self.combiner, self.combiner[:3])

    def define(self, scope: Scope, *operands: Lazy) -> Lazy:
        x, order = converted(operands[0], accumulator(operands[0].dtype)), scope.order

        def element(at: Sequence[Index]) -> Any:
            ordered = (n for n in order or self.axes if n in self.axes)
            axes = {n: scope.axis(x.shape[n], f"k{n}", may_be_empty=True) for n in ordered}
            term = x.at([axes.get(n, index) for n, index in enumerate(at)])
            return reducer(self.combiner)(term, axis=[*axes.values()])

        shape = tuple(1 if n in self.axes else size for n, size in enumerate(x.shape))
        return converted(scope.stored(self.name, shape, x.dtype, element, order), operands[0].dtype)
