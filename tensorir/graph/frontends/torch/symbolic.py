"""PyTorch's symbolic numbers, which are sympy expressions, as sizes, conditions and scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorir.arith import Poly
from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.ir import sizes, values
from tensorir.graph.ir.evaluation import as_array
from tensorir.graph.ir.operators import Formula
from tensorir.graph.ir.sizes import Dim, Shape, Size
from tensorir.graph.ir.values import Condition, Value
from tensorir.ir import BOOL, Var

T = TypeVar("T")

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "Min": sizes.minimum, "Max": sizes.maximum, "And": sizes.minimum, "Or": sizes.maximum,
}  # fmt: skip
_ON_SCALARS = {
    "Add": "add", "Mul": "multiply", "FloorDiv": "floor_divide", "CleanDiv": "floor_divide",
    "Mod": "remainder", "PythonMod": "remainder", "Min": "minimum", "Max": "maximum",
    "And": "bitwise_and", "Or": "bitwise_or", "Not": "invert", "Abs": "abs",
    "Equality": "equal", "Unequality": "not_equal", "LessThan": "less_equal",
    "StrictLessThan": "less", "GreaterThan": "greater_equal", "StrictGreaterThan": "greater",
}  # fmt: skip
_ON_FLOATS = {
    "IntTrueDiv": "divide", "FloatTrueDiv": "divide", "Pow": "pow", "FloatPow": "pow",
    "PowByNatural": "pow", "ToFloat": "copy", "FloorToInt": "floor", "CeilToInt": "ceil",
    "TruncToInt": "trunc", "TruncToFloat": "trunc", "RoundToInt": "nearbyint",
}  # fmt: skip
_ON_TENSORS: dict[str, Callable[..., Size]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "cast": lambda x: x,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "minimum": sizes.minimum,
    "maximum": sizes.maximum,
}  # fmt: skip
_MAX_DEPTH = 12
_TORCH = Path(torch.__file__).parent
_LAYOUT_PACKAGES = "_prims", "_prims_common"
_LAYOUT_FUNCTIONS = "_reshape_view_helper", "matmul", "should_fold", "__torch_function__"
_MAX_DENOMINATOR = 1 << 16  # With a greater one, a product in floating point may be rounded.


class DataDependentError(ModelError):
    def __init__(self) -> None:
        super().__init__("a size depends on the values in a tensor")


class Symbols:
    """The meaning of the symbols of one traced graph. A symbol is a size, or else it is data: a
    number that was read from a tensor."""

    def __init__(self, examples: dict[Var, int] | None = None) -> None:
        self.examples = {} if examples is None else examples
        self.data: dict[Any, Value] = {}
        self._sizes: dict[Any, Size] = {}

    def copy(self) -> Symbols:
        other = Symbols(self.examples)
        other.data, other._sizes = dict(self.data), dict(self._sizes)
        return other

    def bind(self, symbol: Any, size: Size) -> None:
        self._sizes[symbol] = size

    def is_bound(self, symbol: Any) -> bool:
        return symbol in self._sizes or symbol in self.data

    def declare(self, symbol: Any, name: str, low: Any, high: Any, example: int | None) -> Dim:
        low, high = int(max(low, 0)), int(min(high, sizes.MAX_SIZE))
        size = self._sizes[symbol] = sizes.symbol(name, low, high)
        (var,) = size.poly.variables
        self.examples[var] = low if example is None else int(example)
        return size

    def declare_missing(self, tensor: Any) -> None:
        """Make sizes of the data that a tensor's shape depends on."""
        for size in tensor.shape:
            for symbol in () if isinstance(size, int) else size.node.expr.free_symbols:
                if symbol not in self._sizes:
                    self.declare(symbol, str(symbol), 0, sizes.MAX_SIZE, None)

    def example(self, size: Size) -> int:
        return sizes.evaluate(size, self.examples)

    def shape(self, tensor: Any) -> Shape:
        return tuple(
            x if isinstance(x, int) else 1 if _is_one(x) else self.size(x.node.expr)
            for x in tensor.shape
        )

    def match(self, tensor: Any, shape: Shape) -> list[Condition]:
        """Bind the sizes that tracing could not derive to those of `shape`. Returns the conditions
        under which the sizes that tracing took to be 1 are 1."""
        found = list[Condition]()
        for traced, size in zip(tensor.shape, shape, strict=False):
            if isinstance(traced, int):
                continue
            if (expr := traced.node.expr).is_Symbol and not self.is_bound(expr):
                self.bind(expr, size)
            elif _is_one(traced):
                found += values.require_equal(self.size(expr), 1)
        return found

    def number(self, traced: Any) -> Size | float | Value:
        """A size if possible, and otherwise a tensor of shape ()."""
        expr = traced.node.expr
        if isinstance(traced, torch.SymInt):
            try:
                return self.size(expr)
            except ModelError:
                return ops.cast(self.scalar(expr), "int64")
        if isinstance(traced, torch.SymFloat):
            return float(expr) if expr.is_number else ops.cast(self.scalar(expr), "float64")
        return self.scalar(expr)

    def size(self, expr: Any) -> Size:
        """A truth value is 0 or 1."""
        if expr not in self._sizes:
            self._sizes[expr] = self._size(expr)
        return self._sizes[expr]

    def _size(self, expr: Any) -> Size:
        name = type(expr).__name__
        if expr.is_Integer or name in ("BooleanTrue", "BooleanFalse"):
            return int(expr) if expr.is_Integer else int(bool(expr))
        if expr.is_Symbol:
            raise DataDependentError
        if name in ("FloorToInt", "TruncToInt", "floor"):
            top, bottom = self._ratio(expr.args[0])
            return top // bottom
        if name in ("CeilToInt", "ceiling"):
            return sizes.ceildiv(*self._ratio(expr.args[0]))
        if name in ("Add", "Mul") and not expr.is_integer:
            return operator.floordiv(*self._ratio(expr))  # type: ignore[no-any-return]
        if name in _ON_SIZES:
            return functools.reduce(_ON_SIZES[name], map(self.size, expr.args))
        if name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] >= 0:
            return sizes.product([self.size(expr.args[0])] * int(expr.args[1]))
        if name == "Not":
            return 1 - self.size(expr.args[0])
        if name in ("Equality", "Unequality"):
            gap = self.size(expr.lhs) - self.size(expr.rhs)
            differs = sizes.minimum(sizes.maximum(gap, -gap), 1)
            return differs if name == "Unequality" else 1 - differs
        if expr.is_Relational:
            low, high = self._ordered(expr)
            return sizes.minimum(sizes.maximum(high - low + 1, 0), 1)
        raise ModelError(f"the size {expr} is not integer arithmetic")

    def _ordered(self, relation: Any) -> tuple[Size, Size]:
        return self.size(relation.lts) + (relation.rel_op in "<>"), self.size(relation.gts)

    def _ratio(self, expr: Any) -> tuple[Size, Size]:
        name = type(expr).__name__
        if expr.is_Number:
            exact = Fraction(expr.p, expr.q) if expr.is_Rational else Fraction(float(expr))
            if exact.denominator > _MAX_DENOMINATOR:
                raise ModelError(f"a symbolic size is scaled by {float(expr)}, which is inexact")
            return exact.numerator, exact.denominator
        if name not in ("ToFloat", "Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self.size(expr), 1
        (a, b), *others = map(self._ratio, expr.args)
        for c, d in others:
            if name == "Add":
                a, b = a * d + c * b, b * d
            else:
                a, b = (a * c, b * d) if name == "Mul" else (a * d, b * c)
        return a, b

    def scalar(self, expr: Any) -> Value:
        """An int64, float64 or bool tensor of shape ()."""
        name = type(expr).__name__
        if expr in self.data:
            return self.data[expr]
        if name in ("BooleanTrue", "BooleanFalse"):
            return ops.full((), bool(expr), BOOL)
        if expr.is_Symbol or expr.is_Integer:
            return ops.full((), self.size(expr), "int64")
        if expr.is_Number:
            return ops.full((), float(expr), "float64")
        operands = [self.scalar(x) for x in expr.args]
        if name not in _ON_SCALARS or any(x.dtype.is_float for x in operands):
            operands = [ops.cast(x, "float64") for x in operands]
        function = {**_ON_SCALARS, **_ON_FLOATS}.get(name)
        if name.startswith("OpaqueUnaryFn_"):
            function = name.removeprefix("OpaqueUnaryFn_")
        if function is None:
            raise ModelError(f"the scalar function {name} is not supported")
        if len(operands) > 1:
            return functools.reduce(functools.partial(ops.elementwise, function), operands)
        result = ops.elementwise(function, *operands)
        return ops.cast(result, "int64") if name.endswith("ToInt") else result

    def conditions(self, expr: Any) -> list[Condition]:
        """What each call must check so that the expression holds."""
        if isinstance(expr, sympy.And):
            return [found for x in expr.args for found in self.conditions(x)]
        if isinstance(expr, sympy.Eq):
            return [*values.require_equal(self.size(expr.lhs), self.size(expr.rhs))]
        if expr.is_Relational and not isinstance(expr, sympy.Ne):
            return [*values.require_at_most(*self._ordered(expr))]
        return [*values.require_at_most(1, self.size(expr))]

    def guards(self, env: Any) -> list[Condition]:
        """The conditions for what tracing assumed about the sizes, besides their ranges."""
        needed = (env.replace(guard.expr) for guard in env.guards if not _is_incidental(guard))
        return [condition for expr in needed for condition in self.conditions(expr)]


def _is_one(size: Any) -> bool:
    """Whether tracing took an expression to be 1, so that it may have been broadcast."""
    expr = size.node.expr
    if size.node.hint != 1 or expr.is_Symbol:
        return False
    guards = size.node.shape_env.guards
    return bool(statically_known_true(size == 1)) or sympy.Eq(expr, 1) in (x.expr for x in guards)


def size_in(value: Value, depth: int = 0) -> Size | None:
    """The element of an integer tensor, if it is computed from sizes alone."""
    op = value.source.op
    if not value.dtype.is_integer or value.dtype.bits < 32 or depth > _MAX_DEPTH:
        return None
    if value.is_constant:
        return int(as_array(value).item())
    if isinstance(op, Formula):
        return sizes.as_size(op.value)
    if value.source.size != 1 or op.name not in _ON_TENSORS:
        return None
    operands = [size_in(x, depth + 1) for x in value.source.operands]
    return None if None in operands else _ON_TENSORS[op.name](*operands)


def bounds_of(
    ranges: Mapping[Any, Any], symbol: Any, guards: Sequence[Any] = ()
) -> tuple[Any, Any]:
    """Export assumes that a size is at least 2, but the program that it gives accepts 0 and 1."""
    if (bounds := ranges.get(symbol)) is None:
        return 0, sizes.MAX_SIZE
    high = bounds.upper
    # From `start + n <= 64` it derives `start <= 62`, which would exclude a cache's last row. The
    # guard itself is checked in each call.
    for guard in (x.expr for x in guards if symbol in x.expr.free_symbols and high.is_Integer):
        others = [x for x in guard.free_symbols - {symbol} if x in ranges and ranges[x].lower == 2]
        beyond = guard.subs(symbol, bounds.upper + 1)
        found = [beyond.subs(dict.fromkeys(others, n)) for n in (2, 1)]
        if others and not isinstance(guard, sympy.Eq | sympy.Ne) and found == [False, True]:
            high = bounds.upper + 1
    return 0 if bounds.lower == 2 else bounds.lower, high


def _is_incidental(guard: Any) -> bool:
    """PyTorch's own code asks whether sizes are 0 or 1, and compares them to choose strides. The
    answers change no result, and would exclude a batch of 1."""
    expr, frame = guard.expr, guard.sloc.framework_loc
    path = Path(getattr(frame, "filename", ""))
    if not path.is_relative_to(_TORCH) or not expr.is_Relational or isinstance(expr, sympy.Eq):
        return False
    if path.parent.name in _LAYOUT_PACKAGES or frame.name.startswith(_LAYOUT_FUNCTIONS):
        return True
    if isinstance(expr, sympy.Ne):
        return expr.rhs in (0, 1) and not isinstance(expr.lhs, sympy.Add) and "Mod" not in str(expr)
    is_small = expr.lts.is_Integer and expr.lts + (expr.rel_op in "<>") <= 2
    return bool(is_small and not expr.gts.is_Add)


def evaluated(
    poly: Poly, variable: Callable[[Var], T], functions: Mapping[str, Callable[[Any, Any], T]]
) -> T | int:
    """A polynomial in another type of numbers. `functions` has its "min" and "max"."""
    known = {"//": operator.floordiv, "%": operator.mod, **functions}
    total: Any = poly.const
    for position, (monomial, coefficient) in enumerate(poly.terms.items()):
        factors: list[Any] = [
            known[atom.kind](*(evaluated(x, variable, functions) for x in atom.args))
            if atom.var is None
            else variable(atom.var)
            for atom in monomial
        ]
        factors += [coefficient] * (coefficient != 1)
        term = math.prod(factors[1:], start=factors[0])
        total = term + total if position or poly.const else term
    return total  # type: ignore[no-any-return]
