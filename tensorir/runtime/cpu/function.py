"""One compiled function as a Python callable.

Python checks the arguments, and native/entry.ll is a fast path for layouts that have passed. It
looks up a call's dtypes, shapes and strides in the cache of plans, checks what depends on addresses
and scalar values, and runs the function. In every other case it falls back to `call`.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from tensorir import ir
from tensorir.errors import ArgumentError
from tensorir.ir import HANDLE, VOID, Buffer, PrimFunc, Var, calls
from tensorir.ir.arrays import Array, address, layout_of
from tensorir.ir.traverse import own_exprs, subexprs
from tensorir.runtime.call.overlap import place
from tensorir.runtime.call.rules import OVERFLOWS, array_shape
from tensorir.runtime.call.signature import Binding, Signature, as_array, data_offset
from tensorir.runtime.call.torch_tensors import uncompiled
from tensorir.runtime.cpu.abi import Library, Outcome, PackedFunction
from tensorir.runtime.cpu.thread_pool import ThreadPool

_MAX_PLANS = 1024
_BRIEF_STEPS = 20_000  # a few microseconds' worth

# What entry.ll reads: a parameter's kind is its rank, or one of these.
_INTEGER, _FLOAT = -1, -2
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class CompiledFunction:
    def __init__(
        self,
        signature: Signature,
        library: Library,
        symbol: str,
        *,
        may_alias: Callable[[int, int], bool],
        pool: ThreadPool | None,
        keeps_gil: bool,
    ) -> None:
        self.signature = signature
        self._library = library  # The code lives as long as anything that can call it.
        self._address = library.addresses[symbol]
        self._packed = PackedFunction(self._address)
        self._may_alias = cache(may_alias)
        self._pool = pool
        self._keeps_gil = keeps_gil
        self._plans: dict[bytes, bytes] = {}

    @uncompiled
    def call(self, /, *args: object, **keywords: object) -> object:
        signature = self.signature
        arranged = signature.arrange(args, keywords)
        binding = self._bind(arranged)
        place(signature, binding, self._may_alias)
        slots = [
            _slot(param, value, binding)
            for param, value in zip(signature.params, binding.values, strict=True)
        ]
        slots += [binding.sizes[size] for size in signature.implicit_sizes]
        signature.mark_written(arranged)
        outcome = Outcome()
        self._packed(outcome, _words(slots))
        return self._finish(bytes(outcome))

    def with_native_entry(self, entry: int) -> Callable[..., object]:
        """`call` as a built-in function, given the address of entry.ll's function."""
        params = self.signature.params
        if any(isinstance(param, Var) and param.dtype is HANDLE for param in params):
            return self.call
        kinds = [_kind(param) for param in params]
        header = [
            self._address,
            len(params),
            len(self.signature.implicit_sizes),
            sum(2 + 2 * max(kind, 0) for kind in kinds),  # the words in a key
            self._keeps_gil,
            self.signature.returns is not VOID,
        ]

        def builtin(otherwise: Callable[..., object]) -> Callable[..., object]:
            state = (_words(header + kinds), self._plans, self._plan, otherwise, self._finish)
            made: Callable[..., object] = _new_builtin(_method(entry), state, None)
            return made

        return builtin(partial(self._with_views, builtin(self.call)))

    @uncompiled
    def _with_views(
        self, native: Callable[..., object], /, *args: object, **keywords: object
    ) -> object:
        """entry.ll handles neither keywords nor DLPack, so convert those and try it again."""
        arranged = self.signature.arrange(args, keywords)
        pairs = zip(self.signature.params, arranged, strict=True)
        try:
            result = native(*[as_array(p, x) if isinstance(p, Buffer) else x for p, x in pairs])
        except BaseException as error:
            if not isinstance(error, ArgumentError):
                self.signature.mark_written(arranged)
            raise
        self.signature.mark_written(arranged)
        return result

    def _bind(self, args: Sequence[object]) -> Binding:
        binding = self.signature.bind(args)
        if self._pool:
            self._pool.configure()
        return binding

    @uncompiled
    def _plan(self, *args: object) -> bytes:
        """The plan that entry.ll caches for this layout: a rule per parameter, then the sizes."""
        signature, binding = self.signature, self._bind(args)
        words: list[int] = []
        for position, param in enumerate(signature.params):
            if isinstance(param, Buffer):
                array = np.asarray(binding.values[position])
                words += [*layout_of(array).span, data_offset(param, binding.sizes)]
                words += [max(param.align, 1), position in signature.written]
            elif param.dtype.is_float:  # The bit patterns of non-negative floats are ordered.
                limit = min(OVERFLOWS[param.dtype], sys.float_info.max)
                words += [0, _bits(limit) - 1, 2**63 - 1, 0, 0]
            elif param in signature.layout_variables:
                words += [binding.sizes[param], binding.sizes[param], -1, 0, 0]
            else:
                least, greatest = param.dtype.limits
                words += [least, min(greatest, 2**63 - 1), -1, 0, 0]
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        return _words(words + [binding.sizes[size] for size in signature.implicit_sizes])

    def _finish(self, data: bytes) -> object:
        """Raise the failure in an outcome, or return its result."""
        outcome, returns = Outcome.from_buffer_copy(data), self.signature.returns
        if outcome.kind:
            raise outcome.error(self.signature.name)
        if returns is VOID:
            return None
        if returns.is_float:
            return struct.unpack("d", _words([outcome.result]))[0]
        return bool(outcome.result) if returns.kind == "bool" else returns.wrap(outcome.result)


@cache
def _method(entry: int) -> _MethodDef:
    """A built-in function borrows its definition, so that must never be freed."""
    method = _MethodDef(b"kernel", entry, _FASTCALL_WITH_KEYWORDS, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
    return method


def _kind(param: Buffer | Var) -> int:
    if isinstance(param, Buffer):
        return len(array_shape(param))
    return _FLOAT if param.dtype.is_float else _INTEGER


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}Q", *(value % 2**64 for value in values))


def _bits(value: float) -> int:
    return int(struct.unpack("Q", struct.pack("d", value))[0])


def _slot(param: Buffer | Var, value: Array | int | float, binding: Binding) -> int:
    if isinstance(value, np.ndarray):
        offset = data_offset(param, binding.sizes) if isinstance(param, Buffer) else 0
        return address(value) - offset
    return _bits(value) if isinstance(value, float) else value


def is_brief(func: PrimFunc) -> bool:
    """Whether a call is certainly so short that releasing the GIL would be most of its cost."""
    steps = 0
    pending = [(stmt, 1) for stmt in func.body]
    while pending and steps <= _BRIEF_STEPS:
        stmt, repeats = pending.pop()
        nodes = list(subexprs(*own_exprs(stmt)))
        steps += repeats * sum(node.dtype.lanes for node in nodes)
        if isinstance(stmt, ir.While) or any(_calls_out(node) for node in nodes):
            return False
        if isinstance(stmt, ir.For):
            if not isinstance(stmt.extent, ir.IntImm):
                return False
            repeats *= max(stmt.extent.value, 0)
        pending += [(inner, repeats) for body in stmt.bodies for inner in body]
    return steps <= _BRIEF_STEPS


def _calls_out(node: ir.Expr) -> bool:
    return isinstance(node, ir.Call) and node.op in calls.EFFECTFUL | {"call_pure_extern"}
