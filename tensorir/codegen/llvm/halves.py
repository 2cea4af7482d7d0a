"""Convert float16 and bfloat16 to and from float32, without calls to a runtime library."""

from tensorir.codegen.llvm.writer import Value, is_half, llvm_type, vector_of
from tensorir.ir import FLOAT32, DType

_REBIAS = (127 - 15) << 23  # between the exponent fields of float16 and float32
_INFINITY = 0x7F80_0000


def widen(x: Value) -> Value:
    """Convert a 16-bit float to float32. Any other value is returned unchanged."""
    if not is_half(x.dtype):
        return x
    if x.dtype.scalar == "bfloat16":
        return (x.convert("zext", "uint32") << 16).view(FLOAT32)
    if _converts_natively(x):
        wide = FLOAT32.with_lanes(x.dtype.lanes)
        half = vector_of("half", x.dtype.lanes)
        native = x.code.raw(f"bitcast {x} to {half}")
        return x.code.value(wide, f"fpext {half} {native} to {llvm_type(wide)}")
    bits = x.convert("zext", "uint32")
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.convert("sitofp", FLOAT32) * 2.0**-24).view("uint32")
    normal = (magnitude << 13) + _REBIAS
    result = (magnitude >= 0x7C00).select(normal | _INFINITY, normal)
    result = (magnitude < 0x0400).select(subnormal, result)
    return (result | ((bits & 0x8000) << 16)).view(FLOAT32)


def narrow(x: Value, dtype: DType) -> Value:
    """The inverse of `widen`, rounding to the nearest, ties to even."""
    if not is_half(dtype):
        return x
    if dtype.scalar == "bfloat16":
        bits = x.view("uint32")
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        result = x.compare("!=", x).select(bits | 0x0040_0000, rounded)
        return (result >> 16).convert("trunc", "bfloat16")
    if _converts_natively(x):
        half = vector_of("half", dtype.lanes)
        native = x.code.raw(f"fptrunc {x} to {half}")
        return x.code.value(dtype, f"bitcast {half} {native} to {llvm_type(dtype)}")
    bits = x.view("uint32")
    magnitude = bits & 0x7FFF_FFFF
    # Just above 0.5, float32 has the spacing of float16's subnormals, so adding 0.5 rounds.
    subnormal = (magnitude.view(FLOAT32) + 0.5).view("uint32") - (126 << 23)
    normal = (magnitude + (0xFFF - _REBIAS) + ((magnitude >> 13) & 1)) >> 13
    result = (magnitude < (127 - 14) << 23).select(subnormal, normal.intrinsic("umin", 0x7C00))
    result = (magnitude > _INFINITY).select(0x7E00, result)
    return (result | ((bits >> 16) & 0x8000)).convert("trunc", "float16")


def round_to_odd(x: Value) -> Value:
    """Round float64 to float32, to odd, so that rounding again to 16 bits is still correct."""
    nearest = x.convert("fptrunc", FLOAT32)
    back = nearest.convert("fpext", "float64")
    went_up = back.intrinsic("fabs") > x.intrinsic("fabs")
    toward_zero = nearest.view("uint32") - went_up.convert("zext", "uint32")
    return (toward_zero | back.compare("!=", x).convert("zext", "uint32")).view(FLOAT32)


def _converts_natively(x: Value) -> bool:
    target = x.code.module.target
    return target.arch == "aarch64" or not target.features.isdisjoint(("f16c", "zfhmin"))
