"""Every operator and built-in function, applied so that the result is exact."""

from support.fuzz.writer import is_float

_UNARY = [
    "exp",
    "exp2",
    "exp10",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "atanh",
    "sqrt",
    "rsqrt",
    "cbrt",
    "erf",
    "erfc",
    "sigmoid",
    "fabs",
    "negative",
    "floor",
    "ceil",
    "trunc",
    "round",
    "nearbyint",
]
_BINARY = ["pow", "atan2", "hypot", "fmod", "copysign", "nextafter"]

# Each takes one of the seven values from 0.125 to 0.875, or NaN.
MATH = [
    *(f"T.{name}({{x}})" for name in _UNARY),
    *(f"T.{name}({{x}}, T.{{dtype}}(0.75))" for name in _BINARY),
    "T.acosh({x} + 1)",
    "T.fma({x}, T.{dtype}(2), T.{dtype}(1))",
]
_FLOAT = [
    "T.Select(T.isnan({x}), T.{dtype}(1), {x})",
    "T.Select(T.isinf({x}), T.{dtype}(2), {x})",
    "T.Select(T.isfinite({x}), {x}, T.{dtype}(3))",
    "T.floor({x} / 2)",
    "({x} // 3)",
    "({x} % -3)",
]
_INTEGER = [
    *("T.popcount({x})", "T.clz({x})", "(~{x})", "({x} & 6)", "({x} | 5)"),
    *("({x} << 2)", "({x} >> 1)", "T.truncdiv({x}, T.{dtype}(3))", "T.truncmod({x}, T.{dtype}(3))"),
]
_FIXED_POINT = [
    "T.q_multiply_shift({x}, 1518500250, 31, -1)",
    "T.q_multiply_shift_per_axis({x}, 1518500250, 2, 1, 31, True, True)",
]
_EXTERNAL = [
    'T.call_pure_extern("int32", "abs", {x} % 100 - 50)',
    'T.call_llvm_pure_intrin("int32", "llvm.ctpop", T.uint32(1), {x})',
]


def applied(w, value, dtype):
    """Some function of a value, as text and a bound."""
    x, bound = value
    if is_float(dtype) and w.chance(0.75):
        x = f"(T.min(T.max({x}, T.{dtype}(-3)), T.{dtype}(3)) * T.{dtype}(0.125) + T.{dtype}(0.5))"
        # No result is near a step of this floor, so an error of a few ulp cannot show.
        text = w.rng.choice(MATH).format(x=x, dtype=dtype)
        return f"T.floor({text} * T.{dtype}(4) + T.{dtype}(0.37))", 32
    forms = _FLOAT if is_float(dtype) else _INTEGER
    if dtype == "int32" and w.chance(0.15):
        forms = ['T.reinterpret("int32", T.reinterpret("uint32", {x}) >> 1)']
    elif dtype == "int32" and w.chance(0.1):
        forms = _FIXED_POINT
    elif dtype == "int32" and w.root.has_externs and w.chance(0.5):
        forms = _EXTERNAL
    return f'T.Cast("{dtype}", {w.rng.choice(forms).format(x=x, dtype=dtype)})', bound + 3
