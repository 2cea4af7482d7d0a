"""Constants, variables and scalar functions: those of `T`, applied to wrapped values."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from tensorir.errors import TensorIRError
from tensorir.script.expressions import FUNCTIONS
from tensorir.te.values import Value, Variable, applied, as_value, data_type


def var(name: str = "tindex", dtype: object = "int32") -> Variable:
    """A symbolic size, whose value is known only at call time, or a scalar parameter."""
    return Variable(name, data_type(dtype))


def const(value: float, dtype: object = None) -> Value:
    if dtype is None:
        return as_value(value)
    return applied(lambda number: FUNCTIONS["const"](number, data_type(dtype)), value)


def min_value(dtype: object) -> Value:
    return applied(lambda: FUNCTIONS["min_value"](data_type(dtype)))


def max_value(dtype: object) -> Value:
    return applied(lambda: FUNCTIONS["max_value"](data_type(dtype)))


def lifted(name: str) -> Callable[..., Value]:
    signature = inspect.signature(FUNCTIONS[name])

    def function(*args: object) -> Value:
        try:
            signature.bind(*args)
        except TypeError as error:
            raise TensorIRError(f"te.{name} is given the wrong arguments: {error}") from None
        return applied(FUNCTIONS[name], *args)

    function.__name__ = function.__qualname__ = name
    return function
