"""A builder that emits LLVM IR as text.

In a register, a bool is an i1, and a float16 or a bfloat16 is its bits in an i16: LLVM's own half
types need runtime library functions that a host may not have.
"""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeAlias

import numpy as np

from tensorir.ir import BOOL, HANDLE, INT32, VOID, DType
from tensorir.target import Target

Operand: TypeAlias = "Value | int | float"

_TYPES = {"float32": "float", "float64": "double", "handle": "ptr", "void": "void"}
_PREDICATES = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def llvm_type(dtype: DType) -> str:
    return vector_of(_TYPES.get(dtype.scalar, f"i{dtype.bits}"), dtype.lanes)


def is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 16


def escape(text: str) -> str:
    """Escape `text` for use between double quotes."""
    return _escaped(text.replace("\0", "\\0").encode(errors="backslashreplace"))


def _escaped(data: bytes) -> str:
    return "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)


def identifier(name: str) -> str:
    """Turn a user's name into an LLVM identifier that needs no quotes."""
    return re.sub(r"\W|^(?=\d)|^$", "_", name[:40], flags=re.ASCII)


def _float_literal(value: float, dtype: DType) -> str:
    with np.errstate(all="ignore"):
        if dtype == "float16":
            return str(np.float16(value).view(np.int16))
        if dtype == "bfloat16":
            if math.isfinite(value):  # Keep 8 significant bits, and none below 2**-133.
                step = max(math.frexp(value)[1] - 8, -133)
                value = float(np.ldexp(np.rint(math.ldexp(value, -step)), step))
            return str(np.float32(value).view(np.int32) >> 16)
        if dtype == "float32":
            value = float(np.float32(value))
    return f"0x{struct.pack('>d', value).hex().upper()}"


def _instruction(
    on_integers: str, on_floats: str = "", reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit(self: Value, other: Operand) -> Value:
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return a.apply(on_floats if a.dtype.is_float else on_integers, b)

    return emit


class Value:
    """A register or a constant. Each operator emits one instruction, with LLVM's semantics."""

    __slots__ = ("code", "dtype", "text")

    def __init__(self, code: Function, dtype: DType, text: str) -> None:
        self.code = code
        self.dtype = dtype
        self.text = text

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype)} {self.text}"

    @property
    def is_constant(self) -> bool:
        return not self.text.startswith("%")

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype)

    def apply(self, opcode: str, other: Operand) -> Value:
        return self.code.value(self.dtype, f"{opcode} {self}, {self.like(other).text}")

    def compare(self, op: str, other: Operand) -> Value:
        if self.dtype.is_float:
            test = "fcmp une" if op == "!=" else f"fcmp o{_PREDICATES[op]}"
        else:
            sign = "" if op in ("==", "!=") else "s" if self.dtype.kind == "int" else "u"
            test = f"icmp {sign}{_PREDICATES[op]}"
        result = BOOL.with_lanes(self.dtype.lanes)
        return self.code.value(result, f"{test} {self}, {self.like(other).text}")

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        choices = f"{model.like(if_true)}, {model.like(if_false)}"
        return self.code.value(model.dtype, f"select {self}, {choices}")

    def convert(self, opcode: str, scalar: str) -> Value:
        """Convert each lane to `scalar` with the LLVM conversion `opcode`."""
        dtype = DType(scalar).with_lanes(self.dtype.lanes)
        if llvm_type(dtype) == llvm_type(self.dtype):
            return Value(self.code, dtype, self.text)
        return self.code.value(dtype, f"{opcode} {self} to {llvm_type(dtype)}")

    def view(self, scalar: str) -> Value:
        return self.convert("bitcast", scalar)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        operands = ", ".join(str(self.like(operand)) for operand in (self, *others))
        call = f"call {llvm_type(self.dtype)} @llvm.{name}({operands})"
        return self.code.value(self.dtype, call)

    def load(self, dtype: DType) -> Value:
        return self.code.value(dtype, f"load {llvm_type(dtype)}, {self}")

    def frozen(self) -> Value:
        """Emit `freeze`, which gives a value loaded from uninitialized memory a fixed value."""
        return self.code.value(self.dtype, f"freeze {self}")

    def lane(self, position: int) -> Value:
        if self.dtype.lanes == 1:
            return self
        return self.code.value(self.dtype.scalar, f"extractelement {self}, i32 {position}")

    def shuffle(self, positions: Iterable[int], other: Value | None = None) -> Value:
        """Select lanes from the concatenation of this vector and `other`."""
        if self.dtype.lanes == 1:
            assert other is None
            return self.broadcast(len(list(positions)))
        mask = [f"i32 {position}" for position in positions]
        second = other or f"{llvm_type(self.dtype)} poison"
        lanes = f"<{len(mask)} x i32> <{', '.join(mask)}>"
        dtype = self.dtype.with_lanes(len(mask))
        return self.code.value(dtype, f"shufflevector {self}, {second}, {lanes}")

    def fenced(self) -> Value:
        """The same vector, behind an optimisation barrier. Without one, LLVM 22's x86 back end can
        take the wrong half of a wide load that feeds several shuffles."""
        bits = self.dtype.bits * self.dtype.lanes
        if self.code.module.target.arch != "x86_64" or bits <= 128 or self.dtype.bits < 8:
            return self
        if (lanes := self.dtype.lanes).bit_count() > 1:  # The fence works only on powers of two.
            whole = self.shuffle(lane % lanes for lane in range(1 << lanes.bit_length()))
            return whole.fenced().shuffle(range(lanes))
        word = DType("float64" if self.dtype.bits == 64 else "float32")
        floats = word.with_lanes(bits // word.bits)
        cast = self.code.value(floats, f"bitcast {self} to {llvm_type(floats)}")
        hidden = self.code.call(floats, "@llvm.arithmetic.fence", [cast])
        return self.code.value(self.dtype, f"bitcast {hidden} to {llvm_type(self.dtype)}")

    def broadcast(self, lanes: int) -> Value:
        if lanes == 1:
            return self
        dtype = self.dtype.with_lanes(lanes)
        if self.is_constant:
            return Value(self.code, dtype, f"splat ({self})")
        poison = f"{llvm_type(dtype)} poison"
        first = self.code.value(dtype, f"insertelement {poison}, {self}, i32 0")
        everywhere = f"<{lanes} x i32> zeroinitializer"
        return self.code.value(dtype, f"shufflevector {first}, {poison}, {everywhere}")

    __add__, __radd__ = _instruction("add", "fadd"), _instruction("add", "fadd", reflected=True)
    __sub__, __rsub__ = _instruction("sub", "fsub"), _instruction("sub", "fsub", reflected=True)
    __mul__, __rmul__ = _instruction("mul", "fmul"), _instruction("mul", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _instruction("", "fdiv"), _instruction("", "fdiv", reflected=True)
    __and__, __or__, __xor__ = _instruction("and"), _instruction("or"), _instruction("xor")
    __lshift__ = _instruction("shl")

    def __rshift__(self, other: Operand) -> Value:
        return self.apply("ashr" if self.dtype.kind == "int" else "lshr", other)

    def __neg__(self) -> Value:
        return self.code.value(self.dtype, f"fneg {self}") if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare(">=", other)


class Function:
    """An LLVM function under construction. Instructions are appended in order."""

    def __init__(self, module: Module, symbol: str) -> None:
        self.module = module
        self.symbol = symbol
        self.block = "entry"
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._serial = itertools.count().__next__

    def name(self, hint: str = "t") -> str:
        """A fresh name for a register or a block."""
        return f"{hint if hint == 't' else identifier(hint)}.{self._serial()}"

    def register(self, dtype: DType, hint: str) -> Value:
        """A register that the caller defines: a parameter, or a forward reference."""
        return Value(self, dtype, f"%{self.name(hint)}")

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def raw(self, instruction: str, hint: str = "t") -> str:
        """Emit an instruction whose type need not be a DType, and return its register."""
        result = f"%{self.name(hint)}"
        self._lines.append(f"  {result} = {instruction}")
        return result

    def value(self, dtype: DType, instruction: str, hint: str = "t") -> Value:
        return Value(self, dtype, self.raw(instruction, hint))

    def constant(self, number: float, dtype: DType) -> Value:
        scalar = dtype.scalar
        if scalar.is_float:
            text = _float_literal(float(number), scalar)
        elif scalar is BOOL:
            text = "true" if number else "false"
        else:
            text = str(DType(f"int{scalar.bits}").wrap(int(number)))
        return Value(self, scalar, text).broadcast(dtype.lanes)

    def constants(self, numbers: Sequence[int], scalar: DType) -> Value:
        lanes = ", ".join(str(self.constant(number, scalar)) for number in numbers)
        return Value(self, scalar.with_lanes(len(numbers)), f"<{lanes}>")

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        result = Value(self, lanes[0].dtype.with_lanes(len(lanes)), "poison")
        for position, lane in enumerate(lanes):
            result = self.value(result.dtype, f"insertelement {result}, {lane}, i32 {position}")
        return result

    def call(self, dtype: DType, symbol: str, arguments: Iterable[Value | str]) -> Value:
        call = f"call {llvm_type(dtype)} {symbol}({', '.join(map(str, arguments))})"
        if dtype is VOID:
            self.emit(call)
            return Value(self, VOID, "")
        return self.value(dtype, call)

    def call_c(self, dtype: DType, name: str, *args: Value | str, attributes: str = "") -> Value:
        """Declare an external function from the types of these arguments, and call it."""
        types = (llvm_type(x.dtype) if isinstance(x, Value) else x.split()[0] for x in args)
        symbol = self.module.declare(name, llvm_type(dtype), ", ".join(types), attributes)
        return self.call(dtype, symbol, args)

    def alloca(self, type_: str, hint: str, align: int = 0) -> Value:
        """Allocate stack memory in the entry block, where LLVM can promote it to registers."""
        pointer = self.register(HANDLE, hint)
        alignment = f", align {align}" if align else ""
        self._allocas.append(f"  {pointer.text} = alloca {type_}{alignment}")
        return pointer

    def start(self, block: str) -> None:
        self.block = block
        self._lines.append(f"{block}:")

    def jump(self, block: str) -> None:
        self.emit(f"br label %{block}")

    def branch(self, condition: Value, if_true: str, if_false: str, metadata: str = "") -> None:
        self.emit(f"br {condition}, label %{if_true}, label %{if_false}{metadata}")

    def finish(self, *parameters: Value | str, internal: bool, inline: bool = False) -> None:
        """Add the function to its module. Every function returns a status: 0, or 1 on failure."""
        self.module.definitions += [
            f"define {'internal ' if internal else ''}{llvm_type(INT32)} {self.symbol}"
            f"({', '.join(map(str, parameters))}) {'' if inline else 'noinline '}#0 {{",
            "entry:",
            *self._allocas,
            *self._lines,
            "}\n",
        ]


@contextmanager
def when(condition: Value, then: str = "then", after: str = "after") -> Iterator[None]:
    """The code emitted inside runs only if `condition` holds. The strings name the two blocks."""
    code = condition.code
    then, after = code.name(then), code.name(after)
    code.branch(condition, then, after)
    code.start(then)
    yield
    code.jump(after)
    code.start(after)


def zero_unless(condition: Value, compute: Callable[[], Value]) -> Value:
    """Run the code that `compute` emits only if `condition` holds. Otherwise the result is 0."""
    code, before = condition.code, condition.code.block
    with when(condition):
        value, taken = compute(), code.block
    incoming = f"[{value.text}, %{taken}], [zeroinitializer, %{before}]"
    return code.value(value.dtype, f"phi {llvm_type(value.dtype)} {incoming}")


class Module:
    """An LLVM module under construction, and its external dependencies."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: list[str] = []
        self.externs: set[str] = set()  # the C functions that the program calls
        self.support: set[str] = set()  # the parts of the native runtime that it calls
        self.intrinsics: dict[str, str] = {}  # a probe module for a call -> the call's description
        self._declarations: dict[str, str] = {}
        self._strings: dict[str, str] = {}
        self._loops: list[str] = []
        self._serial = itertools.count().__next__

    def symbol(self, hint: str) -> str:
        return f"@{identifier(hint)}.{self._serial()}"

    def declare(self, name: str, result: str, parameters: str, attributes: str = "") -> str:
        """Declare an external function. Calls carry their own types, so one declaration will do."""
        symbol = f'@"{escape(name)}"'
        self._declarations.setdefault(name, f"declare {result} {symbol}({parameters}) {attributes}")
        return symbol

    def string(self, text: str) -> str:
        """Define a C string, and return its symbol."""
        if text not in self._strings:
            symbol = self._strings[text] = self.symbol("text")
            escaped = escape(text)
            size = len(escaped) - 2 * escaped.count("\\") + 1
            self.definitions.append(f'{symbol} = private constant [{size} x i8] c"{escaped}\\00"')
        return self._strings[text]

    def constant(self, data: bytes, section: str = "") -> str:
        """Define a constant array of bytes, and return its symbol."""
        symbol, place = self.symbol("data"), f', section "{section}"' * bool(section)
        value = f'[{len(data)} x i8] c"{_escaped(data)}"'
        self.definitions.append(f"{symbol} = private constant {value}{place}, align 16")
        return symbol

    def loop_metadata(self, hints: Iterable[str]) -> str:
        node = f"!{len(self._loops)}"
        listed = "".join(f", !{{{hint}}}" for hint in hints)
        self._loops.append(f"{node} = distinct !{{{node}{listed}}}")
        return f", !llvm.loop {node}"

    def text(self) -> str:
        attributes = "nounwind"
        if self.target.arch == "x86_64":
            # Without these LLVM splits 512-bit vectors in two on most CPUs that have them.
            bits = self.target.vector_bits
            attributes += f' "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [*self.definitions, *self._declarations.values(), *self._loops]
        return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}", ""])
