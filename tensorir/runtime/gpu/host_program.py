"""Evaluates the host code of a GPU function into a list of allocations and launches.

Host code accesses no memory, so its steps depend only on sizes and scalars. They are computed once,
and reused by every call that has the same values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from tensorir import ir
from tensorir.artifact.device_program import HostFunction, Launch
from tensorir.errors import KernelError
from tensorir.interpreter import scalars
from tensorir.interpreter.expressions import Expressions
from tensorir.interpreter.scope import Closure, Frame, Scope
from tensorir.ir import HANDLE, DType, Expr, Var
from tensorir.ir.traverse import variables
from tensorir.runtime.cpu.abi import MAX_ALLOCATION, Failure, implicit_sizes
from tensorir.target.gpu import Gpu


class Allocation(NamedTuple):
    data: Var
    size: int
    name: str


class Release(NamedTuple):
    data: Var


class LaunchStep(NamedTuple):
    launch: Launch
    grid: tuple[int, int, int]
    dynamic_shared_bytes: int
    scalars: Mapping[Var, np.generic]  # those of the launch's arguments that are not parameters


Step: TypeAlias = Allocation | Release | LaunchStep
_Code: TypeAlias = Callable[[Frame], Iterator[Step]]


def packed(value: scalars.Value, dtype: DType) -> np.generic:
    """A scalar in the representation that a kernel takes."""
    if not dtype.is_float:
        make = np.uint8 if dtype is ir.BOOL else scalars.numpy_type(dtype).type
        integer: np.generic = make(value)
        return integer
    number: np.generic = scalars.constant(float(value), dtype)
    return number.view(f"uint{dtype.bits}") if dtype.is_narrow_float else number


def _no_callee(name: str) -> NoReturn:
    raise AssertionError(f"the host's part of a function calls {name}")


class HostProgram:
    def __init__(self, host: HostFunction, gpu: Gpu) -> None:
        func = host.func
        self._name, self._launches, self._gpu = func.name, host.launches, gpu
        self._scope = Scope(func, _no_callee)
        self._exprs = Expressions(self._scope)
        self._params = [param for param in func.params if isinstance(param, Var)]
        self._slots = {x: self._scope.define(x) for x in (*self._params, *implicit_sizes(func))}
        self.reads: set[Var] = set()  # the variables that the steps depend on
        self._code = self._body(func.body)

    def steps(self, values: Mapping[Var, int | float]) -> Iterator[Step]:
        """`values` has the scalar parameters and the implicit sizes."""
        frame: Frame = [None] * self._scope.frame_size
        for var, slot in self._slots.items():
            frame[slot] = scalars.constant(values[var], var.dtype)
        return self._code(frame)

    def _value(self, root: Expr) -> Closure:
        self.reads.update(variables(root))
        return np.errstate(all="ignore")(self._exprs.value(root))

    def _size(self, root: Expr) -> Closure:
        self.reads.update(variables(root))
        return np.errstate(all="ignore")(self._exprs.index(root))

    def _body(self, body: ir.Body) -> _Code:
        with self._scope.nested():
            parts = [self._stmt(stmt) for stmt in body if not isinstance(stmt, ir.DeclBuffer)]
        releases = [Release(stmt.buffer.data) for stmt in body if isinstance(stmt, ir.Allocate)]

        def run(frame: Frame) -> Iterator[Step]:
            for part in parts:
                yield from part(frame)
            yield from releases

        return run

    def _stmt(self, stmt: ir.Stmt) -> _Code:
        match stmt:
            case ir.For() if stmt.id in self._launches:
                return self._launch(self._launches[stmt.id])
            case ir.For():
                return self._loop(stmt)
            case ir.If():
                holds = self._value(stmt.condition)
                then_case, else_case = map(self._body, stmt.bodies)
                return lambda frame: then_case(frame) if holds(frame) else else_case(frame)
            case ir.Attr():
                return self._body(stmt.body)
            case ir.Allocate():
                return self._allocate(stmt.buffer)
            case ir.Bind():
                return self._bind(stmt)
            case ir.Assert():
                return self._assert(stmt)
        raise AssertionError(f"the host cannot run {stmt}")

    def _loop(self, loop: ir.For) -> _Code:
        start, extent = self._size(loop.min), self._size(loop.extent)
        with self._scope.nested():
            slot, body = self._scope.define(loop.loop_var), self._body(loop.body)

        def run(frame: Frame) -> Iterator[Step]:
            first = start(frame)
            for value in range(first, first + extent(frame)):
                frame[slot] = value
                yield from body(frame)

        return run

    def _bind(self, stmt: ir.Bind) -> _Code:
        value, slot = self._value(stmt.value), self._scope.define(stmt.var)

        def run(frame: Frame) -> Iterator[Step]:
            frame[slot] = value(frame)
            yield from ()

        return run

    def _assert(self, stmt: ir.Assert) -> _Code:
        holds = self._value(stmt.condition)

        def run(frame: Frame) -> Iterator[Step]:
            if not holds(frame):
                raise Failure.ASSERTION.error(self._name, stmt.message)
            yield from ()

        return run

    def _allocate(self, buffer: ir.Buffer) -> _Code:
        shape = [self._size(extent) for extent in buffer.shape]

        def run(frame: Frame) -> Iterator[Step]:
            size = buffer.dtype.bytes * math.prod(max(extent(frame), 0) for extent in shape)
            if size > MAX_ALLOCATION:
                raise Failure.MEMORY.error(self._name, buffer.name, size)
            yield Allocation(buffer.data, size, buffer.name)

        return run

    def _launch(self, launch: Launch) -> _Code:
        x, y, z = map(self._size, launch.grid)
        shared = self._size(launch.dynamic_shared_bytes)
        own = [arg for arg in launch.args if arg.dtype is not HANDLE and arg not in self._params]
        values = {var: self._value(var) for var in own}

        def run(frame: Frame) -> Iterator[Step]:
            if min(grid := (x(frame), y(frame), z(frame))) > 0:
                args = {var: packed(value(frame), var.dtype) for var, value in values.items()}
                step = LaunchStep(launch, grid, max(shared(frame), 0), args)
                yield _within_limits(step, self._gpu)

        return run


def _within_limits(start: LaunchStep, gpu: Gpu) -> LaunchStep:
    launch = start.launch
    for axis, extent, limit in zip("xyz", start.grid, gpu.max_grid, strict=True):
        if extent > limit:
            raise KernelError(
                f'"{launch.kernel}" needs {extent:,} blocks along blockIdx.{axis} for these '
                f"arguments, but the limit is {limit:,}",
                hint="Give each block more work"
                + ("." if limit == gpu.max_grid[0] else ", or bind that loop to blockIdx.x."),
            )
    require_shared(launch, start.dynamic_shared_bytes, gpu.max_shared_bytes, "the target")
    return start


def require_shared(launch: Launch, dynamic_bytes: int, limit: int, owner: str) -> None:
    if (needed := launch.static_shared_bytes + dynamic_bytes) > limit:
        raise KernelError(
            f'"{launch.kernel}" needs {needed:,} bytes of shared memory for these arguments, '
            f"but {owner} allows a block {limit:,}"
        )
