"""Checking a call's arguments against the parameters: count, types, shapes and strides."""

from __future__ import annotations

import ctypes
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorir import ir
from tensorir.errors import ArgumentError, BuildError, did_you_mean
from tensorir.ir import HANDLE, Buffer, Expr, PrimFunc, Var
from tensorir.ir.arrays import Array, Layout, layout_of
from tensorir.ir.floats import FORMATS, FloatFormat
from tensorir.ir.integers import evaluate
from tensorir.ir.traverse import subexprs, variables
from tensorir.runtime.call import dlpack, rules, torch_tensors
from tensorir.runtime.call.rules import array_shape
from tensorir.runtime.cpu.abi import implicit_sizes


@dataclass
class Binding:
    """Arguments that have been checked against a signature."""

    values: list[Array | int | float]  # one for each parameter; an address for a raw handle
    sizes: dict[Var, int]  # the integer parameters and the implicit sizes


class Signature:
    def __init__(self, func: PrimFunc, written: frozenset[int]) -> None:
        self.name = func.name
        self.params = func.params
        self.returns = func.ret_type
        self.written = written  # the positions of the outputs
        self.implicit_sizes = implicit_sizes(func)
        self.layout_variables = set(variables(*(x for b in func.buffers for x in b.layout)))
        known = {*self.params, *self.implicit_sizes}
        for buffer in func.buffers:
            self._require_computable(buffer, known)
        self.views = self._views_of_handles(func, known)

    @property
    def outline(self) -> PrimFunc:
        """The smallest function that has this signature."""
        body = tuple(map(ir.DeclBuffer, self.views))
        return PrimFunc(self.name, self.params, body, ret_type=self.returns)

    def _require_computable(self, buffer: Buffer, known: set[Buffer | Var]) -> None:
        for node in subexprs(*buffer.layout):
            if isinstance(node, Var) and node not in known:
                raise BuildError(
                    f'no argument of "{self.name}" gives {node.name}, a size of "{buffer.name}"',
                    hint=f"Make {node.name} a scalar parameter, or a whole axis of some buffer.",
                )
            is_simple = isinstance(node, Var | ir.IntImm | ir.Binary | ir.Cast | ir.Select | ir.Not)
            if not is_simple or node.dtype.is_float:
                raise BuildError(
                    f'the layout of "{buffer.name}" is not integer arithmetic on sizes'
                )

    def _views_of_handles(self, func: PrimFunc, known: set[Buffer | Var]) -> list[Buffer]:
        """The buffers declared unconditionally on a raw handle. They give its minimum size."""
        views = [stmt.buffer for stmt in func.body if isinstance(stmt, ir.DeclBuffer)]
        return [
            Buffer(view.name, view.dtype, view.shape, view.data)
            for view in views
            if view.data in self.params
            and all(size.is_index for size in view.shape)
            and known.issuperset(variables(*view.shape))
        ]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(param.name for param in self.params)})"

    def unknown_keyword(self, name: str, rest: Iterable[str]) -> ArgumentError:
        cause = f'{self} has no parameter "{name}" left to take a keyword argument'
        return ArgumentError(cause, hint=did_you_mean(name, rest))

    def arrange(self, args: Sequence[object], keywords: Mapping[str, object]) -> Sequence[object]:
        """The arguments in the order of the parameters."""
        rest = [param.name for param in self.params[len(args) :]]
        for name in keywords:
            if name not in rest:
                raise self.unknown_keyword(name, rest)
        if len(args) + len(keywords) != len(self.params):
            missing = [name for name in rest if name not in keywords]
            raise ArgumentError(
                f"{self} takes {len(self.params)} arguments, but got {len(args) + len(keywords)}",
                hint=f"Missing: {', '.join(missing)}. Outputs are arguments too; "
                "kernel.apply(*inputs) allocates them."
                if missing
                else "",
            )
        return [*args, *(keywords[name] for name in rest)]

    def mark_written(self, args: Sequence[object]) -> None:
        """Tell the outputs' libraries that a call may have changed them."""
        torch_tensors.mark_written([args[position] for position in self.written])

    def bind_some(self, args: Mapping[int, object]) -> tuple[dict[int, Layout], dict[Var, int]]:
        """Check some arguments, by position, and return the arrays' layouts and the sizes."""
        values = {n: _value(self.params[n], arg) for n, arg in args.items()}
        found = {n: layout_of(x) if isinstance(x, np.ndarray) else x for n, x in values.items()}
        return {n: x for n, x in found.items() if isinstance(x, Layout)}, self.check_layouts(found)

    def bind(self, args: Sequence[object]) -> Binding:
        """Check and convert the arguments of a call on the CPU."""
        values = [_value(param, arg) for param, arg in zip(self.params, args, strict=True)]
        layouts = (layout_of(x) if isinstance(x, np.ndarray) else x for x in values)
        sizes = self.check_layouts(dict(enumerate(layouts)))
        for view in self.views:
            memory = values[self.params.index(view.data)]
            needed = view.dtype.bytes * math.prod(evaluate(n, sizes) for n in view.shape)
            if isinstance(memory, np.ndarray) and memory.nbytes < needed:
                expected = f'at least {needed} bytes for "{view.name}"'
                raise mismatch(view.data, expected, memory.nbytes)
        return Binding(values, sizes)

    def check_layouts(self, values: Mapping[int, Layout | int | float]) -> dict[Var, int]:
        """Check some or all arguments, by position. Returns the integer parameters and sizes."""
        sizes: dict[Var, int] = {}
        arrays: dict[Buffer, Layout] = {}
        for position, value in values.items():
            param = self.params[position]
            if isinstance(value, Layout):
                if isinstance(param, Buffer):
                    _require_type(param, value)
                    arrays[param] = value
                if position in self.written:
                    _require_writable(param, value)
            elif isinstance(param, Var) and isinstance(value, int):
                sizes[param] = value
        origins = _take_sizes(arrays, sizes)
        is_whole = len(values) == len(self.params)
        for buffer, array in arrays.items():
            if is_whole or sizes.keys() >= set(variables(*buffer.layout)):
                _check_layout(buffer, array, sizes, origins)
        return sizes


def mismatch(param: Buffer | Var, expected: object, got: object, hint: str = "") -> ArgumentError:
    return ArgumentError(f'parameter "{param.name}" expects {expected}, but got {got}', hint=hint)


def data_offset(buffer: Buffer, sizes: Mapping[Var, int]) -> int:
    """The distance in bytes from the buffer's `data` to the array's first element."""
    return evaluate(buffer.elem_offset, sizes) * buffer.dtype.bytes


def _value(param: Buffer | Var, arg: object) -> Array | int | float:
    if isinstance(param, Buffer):
        return as_array(param, arg)
    return _handle(param, arg) if param.dtype is HANDLE else as_scalar(param, arg)


def as_scalar(param: Var, arg: Any) -> int | float:
    dtype = param.dtype
    is_float = isinstance(arg, np.generic) and arg.dtype.name in FORMATS
    if isinstance(arg, numbers.Integral | np.bool_):
        arg = int(arg)
    elif dtype.is_float and (is_float or isinstance(arg, numbers.Real)):
        arg = float(arg)
    else:
        raise mismatch(param, f"a scalar of type {dtype}", type(arg).__name__)
    if _overflows(arg, dtype.float_format) if dtype.is_float else not dtype.holds(arg):
        shown = "a larger number" if isinstance(arg, int) and arg.bit_length() > 256 else arg
        raise mismatch(param, f"a value that fits in {dtype}", shown)
    return float(arg) if dtype.is_float else int(arg)


def _overflows(value: float, form: FloatFormat) -> bool:
    return abs(value) >= form.overflow and not (form.has_infinity and abs(value) == math.inf)


def _handle(param: Var, arg: object) -> Array | int:
    if isinstance(arg, ctypes.c_void_p):
        return arg.value or 0
    array = as_array(param, arg)
    if not array.flags.c_contiguous or array.dtype.hasobject:
        got = f"strides {array.strides} of {array.dtype}"
        raise mismatch(param, "a contiguous array of numbers", got)
    return array


def as_array(param: Buffer | Var, arg: Any) -> Array:
    """A numpy view of the argument's memory. It is writable only if writes reach the argument."""
    if isinstance(arg, np.ndarray):
        return np.asarray(arg)
    try:
        if torch_tensors.is_tensor(arg):
            return torch_tensors.host_array(arg)
        with suppress(BufferError, TypeError, ValueError):  # entry.ll prefers this protocol too.
            return np.asarray(memoryview(arg))
        if hasattr(arg, "__dlpack__"):
            return dlpack.host_array(arg)
        hint = "Convert it with np.asarray."
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        hint = str(error)
    raise mismatch(param, "an array in CPU memory", type(arg).__name__, hint)


@lru_cache(maxsize=64)
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy computes it in Python each time.


def _require_type(param: Buffer, array: Layout) -> None:
    dtype = param.dtype.scalar
    # Compare names, so that this need not import ml_dtypes, which is slow to load.
    if _type_name(array.dtype) != dtype or not array.dtype.isnative:
        got = array.dtype if array.dtype.isnative else f"{array.dtype.name} in swapped byte order"
        hint = f'Convert it: x.astype("{dtype}"), or x.to in PyTorch.'
        raise mismatch(param, f"dtype {dtype}", got, hint)
    if len(array.shape) != len(array_shape(param)):
        raise mismatch(param, f"shape {show_sizes(array_shape(param))}", array.shape)


def _require_writable(param: Buffer | Var, array: Layout) -> None:
    if not array.is_writable:
        hint = "An array that DLPack exports only as a copy is read-only too."
        raise mismatch(param, "a writable array", "a read-only one", hint)
    axes = rules.overlaps_itself(array.shape, array.strides, array.dtype.itemsize, _select)
    if not array.is_contiguous and any(axes):
        got = f"byte strides {array.strides}"
        raise mismatch(param, "an output whose elements do not overlap", got)


def _select(condition: bool, if_true: int, if_false: int) -> int:
    return if_true if condition else if_false


def show_sizes(sizes: Sequence[Expr]) -> str:
    shown = [x.name if isinstance(x, Var) else str(getattr(x, "value", x)) for x in sizes]
    return f"({', '.join(shown)}{',' * (len(shown) == 1)})"


def _take_sizes(arrays: Mapping[Buffer, Layout], sizes: dict[Var, int]) -> dict[Var, Buffer]:
    """Add the implicit sizes to `sizes`, and return the buffer that each came from."""
    origins = {}
    for var, buffer, applies, value in rules.size_candidates(
        (buffer, x.shape, [stride // buffer.dtype.bytes for stride in x.strides], x.size > 0)
        for buffer, x in arrays.items()
    ):
        if applies and var not in sizes:
            if not var.dtype.holds(value):
                hint = f"Declare {var.name} as T.int64()."
                raise mismatch(buffer, f"{var.name} to fit in {var.dtype}", value, hint)
            sizes[var], origins[var] = value, buffer
    return origins


def _check_layout(
    buffer: Buffer, array: Layout, sizes: Mapping[Var, int], origins: Mapping[Var, Buffer]
) -> None:
    def explain(stated: Sequence[Expr]) -> str:
        values = [
            f"{var.name} = {sizes[var]}"
            + (f' from "{origins[var].name}"' if var in origins else "")
            for var in variables(*stated)
        ]
        return f"It is declared {show_sizes(stated)}, with {', '.join(values)}." if values else ""

    shape = tuple(evaluate(size, sizes) for size in array_shape(buffer))
    if array.shape != shape:
        raise mismatch(buffer, f"shape {shape}", array.shape, explain(buffer.shape))
    offset = evaluate(buffer.elem_offset, sizes)
    if buffer.offset_factor and offset % buffer.offset_factor:
        raise mismatch(buffer, f"an offset that is a multiple of {buffer.offset_factor}", offset)
    if not buffer.strides:
        if not array.is_contiguous:
            hint = "Pass np.ascontiguousarray(x), or declare the buffer's strides."
            raise mismatch(buffer, "a C-contiguous array", f"byte strides {array.strides}", hint)
        return
    strides = [evaluate(stride, sizes) * buffer.dtype.bytes for stride in buffer.strides]
    strides += [array.dtype.itemsize] * (buffer.dtype.lanes > 1)
    if array.size and any(rules.strides_differ(shape, strides, array.strides)):
        hint = explain(buffer.strides)
        raise mismatch(buffer, f"byte strides {tuple(strides)}", array.strides, hint)
