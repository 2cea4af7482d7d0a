"""Emit operators and casts. None of them traps or produces LLVM poison, for any operands."""

from tensorir.codegen.llvm.narrow_floats import narrow, round_to_odd, widen
from tensorir.codegen.llvm.writer import Value, llvm_type
from tensorir.errors import BuildError
from tensorir.ir import BOOL, COMPARISONS, FLOAT32, HANDLE, DType

_INTEGER_OPCODES = {
    "+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "and": "and", "or": "or",
}  # fmt: skip
_FLOAT_OPCODES = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}


def binary(op: str, a: Value, b: Value, known: int | None = None) -> Value:
    """`a op b`. `known` is the value of every lane of `b`, if that is an integer constant."""
    if a.dtype is not b.dtype:
        raise BuildError(f'"{op}" cannot combine {a.dtype} with {b.dtype}')
    if op in COMPARISONS:
        return widen(a).compare(op, widen(b))
    if a.dtype.is_float:
        return _on_floats(op, a, b)
    if op in _INTEGER_OPCODES:
        return a.apply(_INTEGER_OPCODES[op], b)
    if op in ("min", "max"):
        return a.intrinsic(("s" if a.dtype.kind == "int" else "u") + op, b)
    if op in ("<<", ">>"):
        return _shift(op, a, b)
    if known is not None and known > 0:
        return _divide_by_positive(op, a, known)
    return _divide(op, a, b)


def _on_floats(op: str, a: Value, b: Value) -> Value:
    zero = a.like(0.0).text
    if op == "max" and zero in (a.text, b.text) and a.code.module.target.arch == "x86_64":
        # ReLU in two instructions instead of five. Adding 0.0 turns -0.0 into 0.0.
        x = widen(a if b.text == zero else b)
        result = (x < 0).select(0, x) + 0.0
    elif op in ("min", "max"):  # These propagate NaN, and order -0.0 before 0.0.
        result = widen(a).intrinsic(f"{op}imum", widen(b))
    else:
        result = widen(a).apply(_FLOAT_OPCODES[op], widen(b))
    return narrow(result, a.dtype)


def _shift(op: str, a: Value, count: Value) -> Value:
    bits = a.dtype.bits
    unsigned = count.view(f"uint{bits}")
    if op == ">>" and a.dtype.kind == "int":
        return a >> unsigned.intrinsic("umin", bits - 1)
    return (unsigned < bits).select(a << count if op == "<<" else a >> count, 0)


def _divide_by_positive(op: str, a: Value, divisor: int) -> Value:
    if a.dtype.kind != "int":
        return a.apply("udiv" if op in ("/", "//") else "urem", divisor)
    if op in ("/", "truncmod"):
        return a.apply("sdiv" if op == "/" else "srem", divisor)
    if divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1 if op == "//" else a & divisor - 1
    # ~a // d == ~(a // d), so a negative dividend can use unsigned division too.
    sign = a >> a.dtype.bits - 1
    quotient = (a ^ sign).apply("udiv", divisor) ^ sign
    return quotient if op == "//" else a - quotient * divisor


def _divide(op: str, a: Value, b: Value) -> Value:
    wants_quotient = op in ("/", "//")
    b = b.frozen()
    by_zero = b.compare("==", 0)
    if a.dtype.kind != "int":
        divisor = by_zero.select(1, b)
        return by_zero.select(0, a.apply("udiv" if wants_quotient else "urem", divisor))

    # Hardware traps on a / 0 and on INT_MIN / -1. For b = 0 or -1, the quotient is a * b.
    traps = by_zero | b.compare("==", -1)
    divisor = traps.select(1, b)
    if op == "/":
        return traps.select(a * b, a.apply("sdiv", divisor))
    remainder = a.apply("srem", divisor)
    if op == "truncmod":
        return remainder
    rounded_up = remainder.compare("!=", 0) & ((remainder ^ divisor) < 0)
    if op == "%":
        return rounded_up.select(remainder + divisor, remainder)
    quotient = a.apply("sdiv", divisor) - rounded_up.convert("zext", a.dtype.scalar)
    return traps.select(a * b, quotient)


def cast(dtype: DType, x: Value) -> Value:
    if x.dtype is dtype:
        return x
    x = widen(x)
    if dtype.kind == "bool":
        return x.compare("!=", 0)
    if dtype.is_narrow_float:
        return narrow(_toward_narrow(x, dtype), dtype)
    grows = dtype.bits > x.dtype.bits
    signed = x.dtype.kind == "int"
    if x.dtype.is_float:
        if dtype.is_float:
            return x.convert("fpext" if grows else "fptrunc", dtype.scalar)
        return _saturate(dtype.scalar, x)
    if dtype.is_float:
        return x.convert("sitofp" if signed else "uitofp", dtype.scalar)
    return x.convert(("sext" if signed else "zext") if grows else "trunc", dtype.scalar)


def _toward_narrow(x: Value, goal: DType) -> Value:
    """Convert `x` to float32 so that the later conversion to `goal` is not a double rounding."""
    if x.dtype.scalar == "float64":
        return round_to_odd(x)
    if not x.dtype.is_integer or x.dtype.bits < 32 or goal.scalar != "bfloat16":
        return cast(FLOAT32.with_lanes(goal.lanes), x)  # exact, or overflows `goal` anyway
    if x.dtype.bits == 64:
        # A float64 cannot hold the low 11 bits of a large integer, so OR them into a sticky bit.
        is_large = (x >> 53).view("uint64") + 1 > 1
        x = is_large.select((x | (x & 0x7FF) + 0x7FF) & ~0x7FF, x)
    return round_to_odd(cast(DType("float64").with_lanes(goal.lanes), x))


def _saturate(scalar: DType, x: Value) -> Value:
    """Convert float to integer, saturating. llvm.fptosi.sat would be scalarized on x86."""
    least, greatest = scalar.limits
    if scalar.bits < 32:
        result = x.convert("fptosi", "int32").convert("trunc", scalar)
    else:
        result = x.convert("fptosi" if scalar.kind == "int" else "fptoui", scalar)
    result = (x > least).select(result, least)
    result = (x >= greatest + 1).select(greatest, result)
    return x.compare("!=", x).select(0, result)


def reinterpret(dtype: DType, x: Value) -> Value:
    """Reinterpret the in-memory bits of `x` as `dtype`."""
    if x.dtype is dtype:
        return x
    if x.dtype.bytes != dtype.bytes:
        raise BuildError(f"cannot reinterpret {x.dtype} as {dtype}: their sizes differ")
    if x.dtype is HANDLE:
        return reinterpret(dtype, x.convert("ptrtoint", "uint64"))
    if dtype is HANDLE:
        return reinterpret(DType("uint64"), x).convert("inttoptr", HANDLE)
    stored = stored_type(dtype)
    bits = x.code.value(stored, f"bitcast {to_stored(x)} to {llvm_type(stored)}")
    return from_stored(bits, dtype)


def stored_type(dtype: DType) -> DType:
    """The in-memory type of `dtype`: a bool is stored as a byte."""
    return DType("uint8").with_lanes(dtype.lanes) if dtype.scalar is BOOL else dtype


def to_stored(x: Value) -> Value:
    return x.convert("zext", "uint8") if x.dtype.scalar is BOOL else x


def from_stored(x: Value, dtype: DType) -> Value:
    return x.compare("!=", 0) if dtype.scalar is BOOL else x
