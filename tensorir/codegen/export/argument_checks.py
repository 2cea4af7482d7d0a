"""Emits the argument checks of an exported C function. runtime/call/rules.py states the rules."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

from tensorir import ir
from tensorir.codegen.export.header import DTYPES
from tensorir.codegen.export.reporting import Reporting, literal, load, null, text
from tensorir.codegen.llvm import arithmetic
from tensorir.codegen.llvm.writer import Value, llvm_type
from tensorir.ir import BOOL, HANDLE, INT32, INT64, Buffer, DType, Expr, Var
from tensorir.ir.traverse import fold_expr
from tensorir.runtime import Signature
from tensorir.runtime.call import rules
from tensorir.runtime.call.rules import array_shape
from tensorir.runtime.call.signature import show_sizes
from tensorir.runtime.cpu.abi import Status, wide

_DATA, _DTYPE, _NDIM, _SHAPE, _STRIDES = 0, 8, 12, 16, 24  # the offsets in a TensorIRArray
_MAY_OVERFLOW = {"+": "sadd", "-": "ssub", "*": "smul"}

# The name of the first span that meets the span `own`, or null. With a test for each pair of arrays
# instead, the entry of a model with a hundred arrays takes minutes to compile.
_SPAN = "{ i64, i64, ptr }"  # begin, end, name
_OVERLAPPING = f"""
define internal ptr @overlapping(ptr %first, ptr %last, ptr %own) {{
start:
  %mine = load {_SPAN}, ptr %own
  %begin = extractvalue {_SPAN} %mine, 0
  %end = extractvalue {_SPAN} %mine, 1
  br label %test
test:
  %other = phi ptr [%first, %start], [%next, %again]
  %span = load {_SPAN}, ptr %other
  %from = extractvalue {_SPAN} %span, 0
  %to = extractvalue {_SPAN} %span, 1
  %below = icmp ult i64 %from, %end
  %above = icmp ult i64 %begin, %to
  %meets = and i1 %below, %above
  %differs = icmp ne ptr %other, %own
  %overlaps = and i1 %meets, %differs
  br i1 %overlaps, label %found, label %again
again:
  %next = getelementptr {_SPAN}, ptr %other, i64 1
  %done = icmp eq ptr %other, %last
  br i1 %done, label %none, label %test
found:
  %name = extractvalue {_SPAN} %span, 2
  ret ptr %name
none:
  ret ptr null
}}"""


class Array:
    """What a caller's `TensorIRArray` says, once its dtype and its rank are known to be right."""

    data: Value  # the first element
    shape: list[Value]
    strides: list[Value]  # in the array's elements, which are single lanes
    packed: list[Value]  # the strides of a C-contiguous array
    is_filled: Value  # whether it has any element
    begin: Value  # the addresses that its bytes lie between
    end: Value

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._slots: list[tuple[Value, DType]] = []

    def spill(self) -> None:
        """Keep the fields in memory. As values that live across the checks of all other arrays,
        they would take LLVM's register allocator quadratic time."""
        ends = self.data, self.is_filled, self.begin, self.end
        for value in *ends, *self.shape, *self.strides, *self.packed:
            slot = value.code.alloca(llvm_type(value.dtype), "field")
            value.code.emit(f"store {value}, {slot}")
            self._slots.append((slot, value.dtype))

    def reloaded(self) -> Array:
        loads = (x.code.value(dtype, f"load {llvm_type(dtype)}, {x}") for x, dtype in self._slots)
        self.data, self.is_filled, self.begin, self.end, *rest = loads
        rank = len(self.shape)
        self.shape, self.strides, self.packed = rest[:rank], rest[rank : 2 * rank], rest[2 * rank :]
        return self


class Arguments:
    """Writes the checks of a function's arguments. Then `inputs` has what its kernel takes."""

    def __init__(
        self, code: Reporting, signature: Signature, alignments: Mapping[Var, int]
    ) -> None:
        """`alignments` are what the kernel needs of each `data`, beyond what is declared."""
        self._code, self._sizes = code, dict[Var, Value]()
        self.parameters: list[Value] = []
        self.inputs: dict[Var, Value] = {}
        self.arrays: list[Array] = []
        for param in signature.params:
            if isinstance(param, Buffer):
                self.parameters.append(code.register(HANDLE, param.name))
                self.arrays.append(self._read(param, self.parameters[-1]))
                self.inputs[param.data] = null(code)  # This keeps its place in the order.
            else:
                self.parameters.append(code.register(wide(param.dtype), param.name))
                self.inputs[param] = self._scalar(param, self.parameters[-1])
        self._take_sizes(signature.implicit_sizes)
        for array in self.arrays:
            self._check_layout(array.reloaded())
            self.inputs[array.buffer.data] = self._data(array, alignments.get(array.buffer.data, 1))
        outputs = [signature.params[position] for position in signature.written]
        spans = self._spans() if outputs else []
        for array, span in zip(self.arrays, spans, strict=False):
            if array.buffer in outputs:
                self._check_output(array.reloaded(), span, spans)

    def refuse(self, param: Buffer | Var, condition: Value, form: str, *values: Value) -> None:
        form = f'parameter "{literal(param.name)}" expects {form}'
        self._code.refuse(condition, Status.BAD_ARGUMENT, form, *values)

    def _scalar(self, param: Var, value: Value) -> Value:
        dtype, form = param.dtype, f"a value that fits in {param.dtype}, but got "
        if dtype is HANDLE:
            return value
        if not dtype.is_float:
            self._sizes[param] = value.view(INT64)
            if dtype.bits < 64:
                self.refuse(param, _outside(value, param), form + "%lld", value)
        elif dtype.bits < 64:
            size = value.intrinsic("fabs")
            overflows = size >= dtype.float_format.overflow
            if dtype.float_format.has_infinity:
                overflows &= size.compare("<=", sys.float_info.max)
            self.refuse(param, overflows, form + "%g", value)
        return arithmetic.cast(dtype, value)

    def _read(self, buffer: Buffer, given: Value) -> Array:
        code, array = self._code, Array(buffer)
        rank, scalar = len(array_shape(buffer)), buffer.dtype.scalar
        self.refuse(buffer, given.compare("==", null(code)), "an array, but got NULL")
        dtype, ndim = load(INT32, given, _DTYPE), load(INT32, given, _NDIM)
        wanted = DTYPES.index(scalar) + 1 if scalar in DTYPES else DTYPES.index("uint64") + 1
        form = f"dtype TENSORIR_{DTYPES[wanted - 1].upper()} ({wanted}), but got %d"
        self.refuse(buffer, dtype.compare("!=", wanted), form, dtype)
        declared = literal(show_sizes(array_shape(buffer)))
        self.refuse(buffer, ndim.compare("!=", rank), f"shape {declared}, but got ndim %d", ndim)
        shape, strides = load(HANDLE, given, _SHAPE), load(HANDLE, given, _STRIDES)
        if rank:
            self.refuse(buffer, shape.compare("==", null(code)), "a shape, but got NULL")
        array.data = load(HANDLE, given, _DATA)
        array.shape = [load(INT64, shape, 8 * axis) for axis in range(rank)]
        array.is_filled, array.packed, count = code.constant(1, BOOL), [], code.integer(1)
        for size in reversed(array.shape):
            self.refuse(buffer, size < 0, "sizes of 0 or more, but got %lld", size)
            array.is_filled &= size > 0
            array.packed.insert(0, count)
            count = self._exact(buffer, "*", count, size)
        is_packed = strides.compare("==", null(code))
        strides = is_packed.select(shape, strides)  # Either can be read.
        array.strides = [
            is_packed.select(packed, load(INT64, strides, 8 * axis))
            for axis, packed in enumerate(array.packed)
        ]
        is_null = array.data.compare("==", null(code))
        self.refuse(buffer, array.is_filled & is_null, "data, but got NULL")
        self._find_span(array)
        array.spill()
        return array

    def _find_span(self, array: Array) -> None:
        buffer, code = array.buffer, self._code
        item = code.integer(buffer.dtype.scalar.bytes)
        below, above = code.integer(0), item
        for size, stride in zip(array.shape, array.strides, strict=True):
            steps = self._exact(buffer, "*", array.is_filled.select(size - 1, 0), stride)
            reach = self._exact(buffer, "*", steps, item)
            below = self._exact(buffer, "+", below, reach.intrinsic("smin", 0))
            above = self._exact(buffer, "+", above, reach.intrinsic("smax", 0))
        start = array.data.convert("ptrtoint", INT64)
        array.begin, array.end = (start + below).view("uint64"), (start + above).view("uint64")

    def _take_sizes(self, sizes: Sequence[Var]) -> None:
        candidates = rules.size_candidates(
            (x.buffer, x.shape, [n.apply("sdiv", lanes) for n in x.strides], x.is_filled)
            for x in map(Array.reloaded, self.arrays)
            for lanes in [x.buffer.dtype.lanes]
        )
        for size in sizes:
            value, is_known = self._code.integer(0), self._code.constant(0, BOOL)
            for _, buffer, applies, candidate in (x for x in candidates if x[0] is size):
                gives, candidate = ~is_known & applies, value.like(candidate)
                form = f"{literal(size.name)} to fit in {size.dtype}, but got %lld"
                self.refuse(buffer, gives & _outside(candidate, size), form, candidate)
                value, is_known = gives.select(candidate, value), is_known | applies
            self._sizes[size], self.inputs[size] = value, arithmetic.cast(size.dtype, value)

    def _check_layout(self, array: Array) -> None:
        buffer, code = array.buffer, self._code
        shape = [self._evaluate(buffer, size) for size in array_shape(buffer)]
        numbers = f"({', '.join(['%lld'] * len(shape))}{',' * (len(shape) == 1)})"
        differences = [a.compare("!=", b) for a, b in zip(shape, array.shape, strict=True)]
        form = f"shape {numbers}, but got {numbers}"
        self.refuse(buffer, self._any(differences), form, *shape, *array.shape)
        strides, lanes = array.packed, code.integer(buffer.dtype.lanes)
        if buffer.strides:
            stated = [self._evaluate(buffer, stride) for stride in buffer.strides]
            strides = [self._exact(buffer, "*", stride, lanes) for stride in stated]
            strides += [code.integer(1)] * (buffer.dtype.lanes > 1)
        differs = array.is_filled & self._any(rules.strides_differ(shape, strides, array.strides))
        form = f"strides {numbers}, but got {numbers}"
        self.refuse(buffer, differs, form, *strides, *array.strides)

    def _data(self, array: Array, alignment: int) -> Value:
        buffer, code = array.buffer, self._code
        offset = self._evaluate(buffer, buffer.elem_offset)
        if factor := buffer.offset_factor:
            form = f"an offset that is a multiple of {factor}, but got %lld"
            self.refuse(buffer, offset.apply("srem", factor).compare("!=", 0), form, offset)
        back = self._exact(buffer, "*", offset, code.integer(-buffer.dtype.bytes))
        data = code.value(HANDLE, f"getelementptr i8, {array.data}, {back}")
        for pointer, align in (array.data, buffer.align), (data, alignment):
            if align > 1:
                past = pointer.convert("ptrtoint", INT64).apply("urem", align)
                form = f"an address aligned to {align} bytes, but got one %lld bytes past that"
                self.refuse(buffer, array.is_filled & (past > 0), form, past)
        return data

    def _spans(self) -> list[Value]:
        """A table of the arrays' spans. That of an empty array ends at 0, so it meets no other."""
        code, spans = self._code, []
        if _OVERLAPPING not in code.module.definitions:
            code.module.definitions.append(_OVERLAPPING)
        table = code.alloca(f"[{len(self.arrays)} x {_SPAN}]", "spans")
        for row, x in enumerate(map(Array.reloaded, self.arrays)):
            spans.append(code.value(HANDLE, f"getelementptr {_SPAN}, {table}, i64 {row}"))
            fields = x.begin, x.is_filled.select(x.end, 0), text(code, x.buffer.name)
            for column, value in enumerate(fields):
                place = code.value(HANDLE, f"getelementptr i64, {spans[-1]}, i64 {column}")
                code.emit(f"store {value}, {place}")
        return spans

    def _check_output(self, output: Array, span: Value, spans: Sequence[Value]) -> None:
        buffer, code = output.buffer, self._code
        other = code.call(HANDLE, "@overlapping", [spans[0], spans[-1], span])
        form = f'parameter "%s" expects memory apart from the output "{literal(buffer.name)}"'
        overlaps = other.compare("!=", null(code))
        code.refuse(overlaps, Status.BAD_ARGUMENT, f"{form}, but they overlap", other)
        if buffer.strides:
            axes = rules.overlaps_itself(output.shape, output.strides, 1, Value.select)
            form = "an output whose elements do not overlap"
            self.refuse(buffer, output.is_filled & self._any(axes), form)

    def _any(self, conditions: Iterable[Value]) -> Value:
        return reduce(operator.or_, conditions, self._code.constant(0, BOOL))

    def _exact(self, buffer: Buffer, op: str, a: Value, b: Value) -> Value:
        code, pair = self._code, "{ i64, i1 }"
        both = code.raw(f"call {pair} @llvm.{_MAY_OVERFLOW[op]}.with.overflow.i64({a}, {b})")
        overflows = code.value(BOOL, f"extractvalue {pair} {both}, 1")
        self.refuse(buffer, overflows, "sizes and strides whose products fit in int64")
        return code.value(INT64, f"extractvalue {pair} {both}, 0")

    def _evaluate(self, buffer: Buffer, size: Expr) -> Value:
        def combine(node: Expr, operands: Sequence[Value]) -> Value:
            match node:
                case Var():
                    return self._sizes[node]
                case ir.IntImm():
                    return self._code.integer(node.value)
                case ir.Binary(op) if op in _MAY_OVERFLOW:
                    return self._exact(buffer, op, *operands)
                case ir.Binary(op):
                    op = "&" if op == "and" else "|" if op == "or" else op
                    value = arithmetic.binary(op, operands[0], operands[1])
                    return arithmetic.cast(INT64, value)
                case ir.Select():
                    return operands[0].compare("!=", 0).select(*operands[1:])
                case ir.Not():
                    return 1 - operands[0]
            return arithmetic.cast(INT64, arithmetic.cast(node.dtype, operands[0]))

        return fold_expr(size, combine)


def _outside(value: Value, var: Var) -> Value:
    least, greatest = var.dtype.limits
    return (value < least) | (value > min(greatest, 2**63 - 1))
