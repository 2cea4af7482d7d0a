"""Passes symbolic sizes from one function of a module to another.

A call passes buffers as pointers. If the callee has symbolic sizes, they follow the arguments. A
call that omits them takes them from the buffers that its pointers belong to.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorir.errors import BuildError
from tensorir.ir import build, calls, printer
from tensorir.ir.dtype import INT64
from tensorir.ir.equality import structural_equal
from tensorir.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    Address,
    Buffer,
    Call,
    Expr,
    IntImm,
    Load,
    StringImm,
    Var,
)
from tensorir.ir.function import IRModule, PrimFunc
from tensorir.ir.rewrite import Rewriter, Substitution
from tensorir.ir.stmt import Assert, Block, Body, Evaluate, Stmt
from tensorir.ir.traverse import callees, defined_buffers, subexprs, variables

_CALLS = ("call_func", "call_extern")


@functools.lru_cache(maxsize=4)
def with_size_parameters(module: IRModule) -> IRModule:
    """The module in which each callee's symbolic sizes are parameters, and each call passes them.

    A call checks that its buffers agree with each other, and with the callee's layouts.
    """
    sized = {name: func for name, func in module.functions.items() if _has_symbolic_sizes(func)}
    bodies = (func.body for func in module.functions.values() if sized)
    called = {
        name: sized[name] for body in bodies for name in callees(body, *_CALLS) if name in sized
    }
    if not called:
        return module
    functions = {}
    for name, func in module.functions.items():
        params = (*func.params, *_sizes(func)) if name in called else func.params
        functions[name] = replace(func, params=params, body=_Caller(func, called).body(func.body))
    return IRModule(functions, module.attrs)


def _sizes(func: PrimFunc) -> list[Var]:
    bare = (size for buffer in func.buffers for size in buffer.layout if isinstance(size, Var))
    return [size for size in dict.fromkeys(bare) if size not in func.params]


def _has_symbolic_sizes(func: PrimFunc) -> bool:
    return any(size in (*x.shape, *x.strides) for size in _sizes(func) for x in func.buffers)


class _Caller(Rewriter):
    def __init__(self, func: PrimFunc, called: Mapping[str, PrimFunc]) -> None:
        super().__init__()
        self.func, self.called = func, called
        self.in_scope = list(func.buffers)
        self.sources: dict[Buffer, Buffer] = {}  # of views
        self.current: Stmt | None = None

    def body(self, body: Body) -> Body:
        outer = len(self.in_scope)
        result = super().body(body)
        del self.in_scope[outer:]
        return result

    def stmt(self, stmt: Stmt) -> Body:
        self.current, outer = stmt, len(self.in_scope)
        self.in_scope += defined_buffers(stmt)
        if isinstance(stmt, Block):
            self.sources |= {view.buffer: view.source.buffer for view in stmt.match_buffers}
            result = super().stmt(stmt)
            del self.in_scope[outer:]
            return result
        if isinstance(stmt, Evaluate) and isinstance(call := stmt.value, Call):
            call, checks = self._completed(replace(call, args=tuple(map(self.expr, call.args))))
            if calls.name_of(call) in self.called:
                return *checks, Evaluate(call)
        return super().stmt(stmt)

    def node(self, node: Expr) -> Expr:
        if not isinstance(node, Call):
            return node
        call, checks = self._completed(node)
        for check in checks:  # The call may be conditional, so it must evaluate its own checks.
            index = build.select(check.condition, 0, -1)
            zero = Call(calls.CHECK_BOUNDS, (index, ONE, StringImm(check.message)), index.dtype)
            call = replace(call, args=(*call.args[:-1], call.args[-1] + zero))
        return call

    def _completed(self, call: Call) -> tuple[Call, list[Assert]]:
        callee = self.called.get(calls.name_of(call)) if call.op in _CALLS else None
        if callee is None or len(call.args) - 1 != len(callee.params):
            return call, []
        sizes, values, checks = _sizes(callee), dict[Var, Expr](), list[Assert]()
        pairs = list(self._pairs(callee, call.args[1:], sizes))
        for formal, actual, _, _ in pairs:
            if formal in sizes and formal not in values:
                values[formal] = actual
                is_extent = any(formal in buffer.shape for buffer in callee.buffers)
                cause = f'{actual} is out of range for the size {formal} of "{callee.name}"'
                checks.append(Assert(_fits(actual, formal, is_extent), cause))
        known = Substitution({var: build.cast(var.dtype, x) for var, x in values.items()})
        for formal, actual, is_unused, message in pairs:
            if values.keys() >= {*variables(formal)}:
                expected = known.expr(formal)
                if not structural_equal(expected, actual):
                    is_equal = build.binary("==", expected, actual)
                    checks.append(Assert(build.any_of([is_unused, is_equal]), message))
        for check in checks:
            if check.condition == FALSE:
                raise self._error(check.message)
        passed = [self._value(callee, size, known.values) for size in sizes]
        return replace(call, args=(*call.args, *passed)), [x for x in checks if x.condition != TRUE]

    def _value(self, callee: PrimFunc, size: Var, values: Mapping[Var, Expr]) -> Expr:
        if size in values:
            return values[size]
        if not any(size in (*x.shape, *x.strides) for x in callee.buffers):
            return IntImm(0, size.dtype)  # an offset, which the pointer includes
        raise self._error(
            f'cannot infer the size {size.name} from the pointers passed to "{callee.name}"',
            "Pass a buffer with the parameter's axes. T.decl_buffer and T.match_buffer make one "
            "from a part of another.",
        )

    def _pairs(
        self, callee: PrimFunc, args: Sequence[Expr], sizes: Sequence[Var]
    ) -> Iterator[tuple[Expr, Expr, Expr, str]]:
        """For each size and stride of a symbolic parameter: its expression in the callee, its
        value, the condition under which it does not matter, and the message for a mismatch."""
        for param, arg in zip(callee.params, args, strict=True):
            if not isinstance(param, Buffer) or not param.shape:
                continue
            is_symbolic = not {*sizes}.isdisjoint(variables(*param.shape, *param.strides))
            if not is_symbolic or (given := self._buffer_of(arg, len(param.shape))) is None:
                continue
            where = f'"{self.func.name}" passes {given.name} as {param.name} of "{callee.name}"'
            if given.dtype is not param.dtype:
                raise self._error(
                    f"{where}, but one holds {given.dtype} and the other {param.dtype}"
                )
            shape, strides = (x[-len(param.shape) :] for x in (given.shape, self._strides(given)))
            if any(isinstance(node, Load | Call) for node in subexprs(*shape, *strides)):
                hint = "Assign the value to a name, and use that in the layout."
                raise self._error(f"{where}, but its layout reads memory", hint)
            for axis, (formal, actual) in enumerate(zip(param.shape, shape, strict=True)):
                yield formal, actual, FALSE, f"{where}, but the size of axis {axis} is not {formal}"
            if param.strides or given.strides or given in self.sources:
                formals = param.strides or _row_major(param.shape)
                for axis, (formal, actual) in enumerate(zip(formals, strides, strict=True)):
                    message = f"{where}, but the stride of axis {axis} is not {formal}"
                    yield formal, actual, shape[axis] <= 1, message

    def _buffer_of(self, pointer: Expr, rank: int) -> Buffer | None:
        """The buffer whose last `rank` axes start at a pointer, if there is exactly one."""
        if isinstance(pointer, Address):
            inner = pointer.indices[-rank:]
            is_start = len(inner) == rank and all(build.equals(index, 0) for index in inner)
            return pointer.buffer if is_start else None
        found = [x for x in self.in_scope if x.data is pointer and len(x.shape) == rank]
        found = [x for x in found if build.equals(x.elem_offset, 0)]
        return found[0] if len(found) == 1 else None

    def _strides(self, buffer: Buffer) -> Sequence[Expr]:
        while buffer in self.sources:
            buffer = self.sources[buffer]
        return buffer.strides or _row_major(buffer.shape)

    def _error(self, cause: str, hint: str = "") -> BuildError:
        return BuildError(cause, place=printer.excerpt(self.func, [self.current]), hint=hint)


def _row_major(shape: Sequence[Expr]) -> list[Expr]:
    strides: list[Expr] = [ONE]
    for size in shape[:0:-1]:
        strides.insert(0, size * strides[0])
    return strides


def _fits(value: Expr, size: Var, is_extent: bool) -> Expr:
    """Whether a value can be given to a size of the callee."""
    if isinstance(value, Var) and value.is_index and value.dtype.bits <= size.dtype.bits:
        return TRUE
    least = IntImm(0 if is_extent else size.dtype.limits[0], INT64)
    return build.all_of([value >= least, value <= IntImm(size.dtype.limits[1], INT64)])
