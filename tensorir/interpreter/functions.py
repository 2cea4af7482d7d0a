"""Runs a function and its callees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorir import ir
from tensorir.errors import ArgumentError, BuildError, KernelError
from tensorir.interpreter.arguments import Parameters
from tensorir.interpreter.expressions import KNOWN_CALLS
from tensorir.interpreter.memory import all_known
from tensorir.interpreter.scalars import Value, numpy_type
from tensorir.interpreter.scope import Callee, Frame, Scope, Site
from tensorir.interpreter.statements import Return, Statements
from tensorir.ir import IRModule, PrimFunc
from tensorir.ir.call_sizes import with_size_parameters
from tensorir.ir.traverse import body_exprs


def interpret(mod_or_func: IRModule | PrimFunc, *arrays: object) -> Value:
    """Run a function, or a module's entry function, on numpy arrays and scalars."""
    mod = ir.as_module(mod_or_func, ArgumentError)
    if (func := mod.entry) is None:
        raise ArgumentError(
            f'the module has no function "main"; it has {", ".join(mod.functions) or "none"}',
            hint='Pass one function: interpret(mod["name"], ...).',
        )
    if obstacle := _obstacle(mod, func):
        raise obstacle
    with np.errstate(all="ignore"):
        try:
            lanes = _Program(mod).entry(func).run(arrays)
        except RecursionError:
            raise KernelError(f'the calls of "{func.name}" are nested too deeply') from None
    if lanes[0] is None or func.ret_type.kind in ("void", "handle"):
        return None
    result = np.array(lanes, numpy_type(func.ret_type))
    return result if len(lanes) > 1 else result.item()


def can_interpret(mod_or_func: IRModule | PrimFunc) -> bool:
    """Whether it can run without native code: it has no extern, LLVM or opaque calls."""
    mod = ir.as_module(mod_or_func, ArgumentError)
    return mod.entry is not None and _obstacle(mod, mod.entry) is None


def _obstacle(mod: IRModule, entry: PrimFunc) -> KernelError | None:
    """The error for the first call that cannot be interpreted, in `entry` or its callees."""
    reached = [entry]
    for func in reached:
        for call in body_exprs(func.body):
            if not isinstance(call, ir.Call):
                continue
            site, first = Site(func, None, call), call.args[0] if call.args else None
            name = first.value if isinstance(first, ir.StringImm) else None
            if call.op not in KNOWN_CALLS:
                what = call.op if name is None else f'{call.op} "{name}"'
                hint = "Build the function with tensorir.build to run native code."
                return site.error(f"the interpreter cannot run {what}", hint)
            if call.op == "reinterpret" and ir.HANDLE in (call.dtype, call.args[0].dtype):
                return site.error("the interpreter cannot reinterpret a pointer")
            if call.op == "call_func":
                if name is None or name not in mod.functions:
                    hint = "Interpret the module that has both functions."
                    return site.error(f'{site.actor} calls "{name}", which is not defined', hint)
                if mod[name] not in reached:
                    reached.append(mod[name])
    return None


class _Function:
    def __init__(self, scope: Scope) -> None:
        statements = Statements(scope)
        self._parameters = Parameters(statements)
        self._body = statements.body(scope.func.body)
        self._frame_size = scope.frame_size
        self._name = scope.func.name

    def run(self, arguments: Sequence[object]) -> list[Value]:
        frame: Frame = [None] * self._frame_size
        self._parameters.take_arguments(frame, arguments)
        return self._finish(frame)

    def call(self, arguments: list[list[Value]]) -> list[Value]:
        for lanes in arguments:
            all_known(lanes, f'is passed to "{self._name}"')
        frame: Frame = [None] * self._frame_size
        self._parameters.take_values(frame, arguments)
        return self._finish(frame)

    def _finish(self, frame: Frame) -> list[Value]:
        try:
            self._body(frame)
        except Return as result:
            return result.lanes
        return [None]


class _Program:
    """Translates each function on its first call, which allows recursion."""

    def __init__(self, mod: IRModule) -> None:
        try:
            self._mod = with_size_parameters(mod)
        except BuildError as error:
            raise ArgumentError(error.cause, place=error.place, hint=error.hint) from None
        self._functions: dict[str, _Function] = {}

    def entry(self, func: PrimFunc) -> _Function:
        """Its sizes come from arrays, even if other functions pass them as arguments."""
        sized = self._mod[func.name]
        func = func if sized is func else replace(sized, params=func.params)
        return _Function(Scope(func, self._callee))

    def function(self, name: str) -> _Function:
        if name not in self._functions:
            self._functions[name] = _Function(Scope(self._mod[name], self._callee))
        return self._functions[name]

    def _callee(self, name: str) -> Callee:
        return lambda arguments: self.function(name).call(arguments)
