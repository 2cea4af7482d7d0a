"""The functions of `math`, numpy and Numba that a kernel may call, with the types that Numba gives.

A kernel in a Python file sees the real modules, and `counterpart` replaces their functions. A
script that is parsed from text imports the tables of `MODULES` instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorir.errors import ScriptError
from tensorir.ir import INT64, DType, Expr, build, calls
from tensorir.ir.expr import within_limit
from tensorir.script import expressions, forms, values
from tensorir.script.buffers import Array, Row
from tensorir.script.expressions import FUNCTIONS, Function
from tensorir.script.values import Type, Value

ALLOCATION = (
    "Allocate an array with T.alloc_buffer(shape, dtype) and fill it in a loop, or take it as a "
    "parameter."
)
_SCALARS = "A kernel can use the common functions of scalars. For an array, write a loop."
_ALLOCATORS = frozenset(
    f"{name}{like}" for name in ("zeros", "ones", "empty", "full") for like in ("", "_like")
) | {"array", "arange", "copy"}
_FLOAT64 = DType("float64")
_ROUNDING = ("floor", "ceil", "trunc")


def converted(value: object, dtype: DType) -> Expr:
    """A run-time value as `dtype`, or as a vector of it."""
    expr = values.expression(value)
    return build.cast(dtype.with_lanes(expr.dtype.lanes), expr)


def to_float(value: object) -> Expr:
    return converted(value, _FLOAT64)


def to_integer(value: object, rounding: str = "") -> Expr:
    expr = values.expression(value)
    is_rounded = rounding and expr.dtype.is_float
    return converted(FUNCTIONS[rounding](expr) if is_rounded else expr, INT64)


def _on_floats(name: str, on_constants: Callable[..., object] | None) -> Function:
    """An integer operand becomes a float64, where the function of `T` would use float32."""

    def function(*given: object) -> object:
        operands = [*map(values.operand, given)]
        dtypes = [x.dtype for x in operands if isinstance(x, Expr)]
        if on_constants and not dtypes:
            return on_constants(*map(float, operands))  # type: ignore[arg-type]
        has_float = any(dtype.is_float for dtype in dtypes)
        if not has_float:
            operands = [values.converted(x, _FLOAT64) for x in operands]
        return FUNCTIONS[name](*operands)

    return function


def _rounded(name: str) -> Function:
    def function(x: object) -> object:
        return getattr(math, name)(x) if isinstance(x, int | float) else to_integer(x, name)

    return function


def power(base: object, exponent: object) -> Expr:
    """`base ** exponent`. An integer may be raised to a small constant."""
    a, b = values.operand(base), values.operand(exponent)
    if not (isinstance(a, Expr) and a.dtype.is_integer and type(b) is int and 0 <= b <= 64):
        if (dtype := build.unify(a, b)[0].dtype).is_integer:
            hint = "Write 1 << n for a power of two, or convert the base with float(x)."
            raise ScriptError(
                f'"**" needs floats or a constant exponent, but got {dtype}', hint=hint
            )
        return build.power(a, b)

    def product(factor: Expr) -> Expr:
        return math.prod([factor] * b, start=build.const(1, factor.dtype))

    return within_limit(build.once(values.walked(a), product))


def prange(start: object, stop: object = None, step: object = None) -> forms.Loops:
    return forms.loop("parallel", start, stop, step)


_FLOAT_FUNCTIONS = {
    name: _on_floats(name, getattr(math, name, None))
    for name in (*calls.FLOAT_MATH, *calls.FLOAT_TESTS)
    if name not in ("rsqrt", "sigmoid", "negative", "round", "nearbyint", "fma")
}
_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

MODULES: dict[str, dict[str, object]] = {
    "math": {**_FLOAT_FUNCTIONS, **_CONSTANTS, **{name: _rounded(name) for name in _ROUNDING}},
    "numpy": {
        **_FLOAT_FUNCTIONS,
        **_CONSTANTS,
        **{f"arc{name}": _FLOAT_FUNCTIONS[f"a{name}"] for name in _INVERSES},
        **{name: FUNCTIONS[name] for name in _ROUNDING},
        **{name: Type(DType(name)) for name in (*_INTEGERS, "float16", "float32", "float64")},
        **dict.fromkeys(("abs", "absolute"), expressions.absolute),
        **dict.fromkeys(("pow", "power"), power),
        **dict.fromkeys(("rint", "round"), FUNCTIONS["nearbyint"]),
        "minimum": FUNCTIONS["min"],
        "maximum": FUNCTIONS["max"],
        "square": lambda x: build.once(values.walked(values.expression(x)), lambda y: y * y),
        "where": lambda condition, x, y: expressions.if_then_else(condition, x, y),
    },
    "numba": {"prange": prange},
}


def _origin(function: Any) -> tuple[str, str]:
    """A function's package and name. In older versions, a ufunc has no module of its own."""
    module = getattr(function, "__module__", None) or type(function).__module__
    return str(module).partition(".")[0], str(getattr(function, "__name__", ""))


def counterpart(function: Function, arguments: list[object]) -> Function:
    """The function that a kernel calls in place of a library's. Constants need no other."""
    package, name = _origin(function)
    if package != "numba" and not any(isinstance(x, Expr | Value) for x in arguments):
        return function
    has_array = any(isinstance(x, Array | Row) for x in arguments)
    if package == "numpy" and has_array and name not in ("shape", "ndim", "size"):
        cause = f"a kernel cannot call numpy.{name} on a buffer"
        raise ScriptError(cause, hint=hint_for(package, name))
    found = MODULES.get(package, {}).get(name)
    return found if callable(found) else function


def hint_for(package: str, name: str) -> str:
    """What to write in place of a library's function that a kernel cannot call."""
    if package not in ("math", "numpy"):
        return ""
    return ALLOCATION if name in _ALLOCATORS else _SCALARS


def hint_for_call(function: object) -> str:
    return hint_for(*_origin(function))
