"""Tensor expressions: each tensor is defined by an expression for its elements."""

from tensorir.te.blocks import create_prim_func
from tensorir.te.functions import const, max_value, min_value, var
from tensorir.te.functions import lifted as _lifted
from tensorir.te.lowering import build, lower
from tensorir.te.reducers import comm_reducer
from tensorir.te.scans import scan
from tensorir.te.stages import create_schedule, thread_axis
from tensorir.te.tensors import Tensor, compute, placeholder, reduce_axis

size_var = var
sum = comm_reducer(lambda x, y: x + y, lambda dtype: const(0, dtype), "sum")
min = comm_reducer(_lifted("min"), max_value, "min")
max = comm_reducer(_lifted("max"), min_value, "max")

if_then_else, all, any = map(_lifted, ("if_then_else", "all", "any"))
floordiv, floormod, truncdiv, truncmod = map(
    _lifted, ("floordiv", "floormod", "truncdiv", "truncmod")
)
indexdiv, indexmod = floordiv, floormod
abs, power, fmod, popcount = map(_lifted, ("abs", "power", "fmod", "popcount"))
exp, log, log2, log10, sqrt, rsqrt = map(_lifted, ("exp", "log", "log2", "log10", "sqrt", "rsqrt"))
sin, cos, tan, asin, acos, atan = map(_lifted, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, erf, sigmoid = map(_lifted, ("sinh", "cosh", "tanh", "erf", "sigmoid"))
asinh, acosh, atanh = map(_lifted, ("asinh", "acosh", "atanh"))
expm1, log1p, erfc, cbrt = map(_lifted, ("expm1", "log1p", "erfc", "cbrt"))
floor, ceil, trunc, round, nearbyint = map(
    _lifted, ("floor", "ceil", "trunc", "round", "nearbyint")
)
isnan, isinf, isfinite = map(_lifted, ("isnan", "isinf", "isfinite"))

__all__ = [
    "Tensor", "abs", "acos", "acosh", "all", "any", "asin", "asinh", "atan", "atanh", "build",
    "cbrt", "ceil", "comm_reducer", "compute", "const", "cos", "cosh", "create_prim_func",
    "create_schedule", "erf", "erfc", "exp", "expm1", "floor", "floordiv", "floormod", "fmod",
    "if_then_else", "indexdiv", "indexmod", "isfinite", "isinf", "isnan", "log", "log1p", "log2",
    "log10", "lower", "max", "max_value", "min", "min_value", "nearbyint", "placeholder",
    "popcount", "power", "reduce_axis", "round", "rsqrt", "scan", "sigmoid", "sin", "sinh",
    "size_var", "sqrt", "sum", "tan", "tanh", "thread_axis", "trunc", "truncdiv", "truncmod", "var",
]  # fmt: skip
