"""The state of one LLVM function: its variables, its temporaries, and its cleanup on failure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensorir.codegen.llvm.aliasing import PointerUse
from tensorir.codegen.llvm.shape import Shapes
from tensorir.codegen.llvm.writer import Function, Module, Value, escape
from tensorir.errors import BuildError
from tensorir.ir import HANDLE, INT32, INT64, VOID, Buffer, IRModule, PrimFunc, Var
from tensorir.runtime.cpu.abi import MAX_ALLOCATION, Failure

_LARGEST_ON_STACK = 32 << 10
_STACK_BUDGET = 128 << 10
_REGISTER_TILE = 2 << 10  # Buffers this small may fit in registers; 1/4 of the budget is theirs.


@dataclass(frozen=True)
class Program:
    """A lowered module, and the LLVM module that is being generated from it."""

    source: IRModule
    output: Module
    uses: Mapping[str, PointerUse]
    shapes: Shapes = field(default_factory=Shapes)

    @staticmethod
    def symbol(name: str) -> str:
        """The prefix prevents a clash with a C function such as `exp` or `memset`."""
        return f'@"kernel_{escape(name)}"'


@dataclass
class _Temporary:
    pointer: Value
    on_stack: bool
    unwind: str  # the cleanup block that a failure jumps to while this is the newest temporary


class Frame:
    """One function being emitted. One outlined from `parent` captures the variables it uses."""

    def __init__(
        self, program: Program, func: PrimFunc, symbol: str, parent: Frame | None = None
    ) -> None:
        self.program = program
        self.func = func
        self.code = Function(program.output, symbol)
        self.outcome = self.code.register(HANDLE, "outcome")
        self.values: dict[Var, Value] = {}
        self.captured: dict[Var, Value] = {}
        self.temporaries: list[_Temporary] = []
        self.can_fail = False
        self._parent = parent
        self._shadowed: list[tuple[Var, Value | None]] = []
        self._unwinding: list[tuple[_Temporary, str]] = []
        self._budget: int = parent._budget if parent else self._share_of_stack()
        self._stack_used: int = min(parent._stack_used, self._budget * 3 // 4) if parent else 0

    def _share_of_stack(self) -> int:
        return _STACK_BUDGET // max(use.call_depth for use in self.program.uses.values())

    def outline(self, hint: str) -> Frame:
        symbol = self.program.output.symbol(f"{self.func.name}_{hint}")
        return Frame(self.program, self.func, symbol, self)

    def call_piece(self, piece: Frame, *outputs: tuple[Value, Value]) -> None:
        """Finish an outlined frame and call it. Each output is a (parameter, argument) pair."""
        parameters = (parameter for parameter, _ in outputs)
        piece.finish(*parameters, *piece.parameters(piece.captured))
        arguments = [*(argument for _, argument in outputs), *map(self.lookup, piece.captured)]
        status = self.code.call(INT32, piece.code.symbol, [self.outcome, *arguments])
        if piece.can_fail:
            self.pass_on(status)

    def define(self, var: Var, value: Value) -> None:
        if value.dtype is not var.dtype:
            raise BuildError(f'"{var.name}" is {var.dtype}, but its value is {value.dtype}')
        self._shadowed.append((var, self.values.get(var)))
        self.values[var] = value

    def lookup(self, var: Var) -> Value:
        if value := self.values.get(var) or self.captured.get(var):
            return value
        if self._parent is None:
            raise BuildError(f'"{var.name}" is used in "{self.func.name}" but is not defined there')
        outer = self._parent.lookup(var)
        if outer.is_constant:
            return Value(self.code, outer.dtype, outer.text)
        value = self.captured[var] = self.code.register(var.dtype, var.name)
        return value

    @contextmanager
    def scope(self) -> Iterator[None]:
        """On exit, undefine the variables and free the temporaries that were created inside."""
        variables, temporaries = len(self._shadowed), len(self.temporaries)
        yield
        self.release_from(temporaries)
        del self.temporaries[temporaries:]
        while len(self._shadowed) > variables:
            var, outer = self._shadowed.pop()
            if outer is None:
                del self.values[var]
            else:
                self.values[var] = outer

    def parameters(self, values: Mapping[Var, Value]) -> list[str]:
        """Parameter declarations. Pointers are marked noalias if no two of them can alias."""
        use = self.program.uses[self.func.name]
        distinct = not use.may_be_aliased and use.derived.isdisjoint(values)
        return [
            f"ptr noalias {value.text}" if distinct and value.dtype is HANDLE else str(value)
            for value in values.values()
        ]

    def allocate(self, buffer: Buffer, shape: Sequence[Value | int]) -> None:
        fixed = buffer.dtype.bytes * math.prod(max(n, 0) for n in shape if isinstance(n, int))
        varying = [size for size in shape if isinstance(size, Value)]
        if fixed > MAX_ALLOCATION:
            raise BuildError(
                f'"{buffer.name}" needs {fixed:,} bytes, over the limit of 1 TiB for a temporary',
                hint="Compute it inside its consumer's loops, or inline it.",
            )
        allowed = self._budget if fixed <= _REGISTER_TILE else self._budget * 3 // 4
        padded = -(-fixed // 64) * 64
        if not varying and fixed <= _LARGEST_ON_STACK and self._stack_used + padded <= allowed:
            self._stack_used += padded
            pointer = self.code.alloca(f"[{max(fixed, 1)} x i8]", buffer.name, align=64)
            self.code.call(VOID, "@llvm.lifetime.start", [pointer])
            self.temporaries.append(_Temporary(pointer, True, self._unwind))
        else:
            pointer = self._acquire(buffer, fixed, varying)
            temporary = _Temporary(pointer, False, self.code.name("unwind"))
            self._unwinding.append((temporary, self._unwind))
            self.temporaries.append(temporary)
        self.define(buffer.data, pointer)

    def size(self, fixed: int, extents: Iterable[Value]) -> Value:
        """`fixed` times the extents. On overflow it saturates, and allocating it then fails."""
        size = self.code.constant(fixed, INT64)
        for extent in extents:
            count = extent.intrinsic("smax", 0)
            size = self.code.call(INT64, "@llvm.smul.fix.sat", [size, count, "i32 0"])
        return size

    def _acquire(self, buffer: Buffer, fixed: int, varying: Sequence[Value]) -> Value:
        code = self.code
        size = self.size(fixed, varying)
        code.module.support.add("workspace")
        acquire = code.module.declare("tensorir_acquire", "noalias align 64 ptr", "i64", "nounwind")
        pointer = code.call(HANDLE, acquire, [size])
        succeeded = pointer.compare("!=", Value(code, HANDLE, "null"))
        self.require(succeeded, Failure.MEMORY, buffer.name, size)
        return pointer

    def release_from(self, depth: int) -> None:
        """Emit code that frees the temporaries from index `depth` on, newest first."""
        for temporary in reversed(self.temporaries[depth:]):
            self._release(temporary)

    def _release(self, temporary: _Temporary) -> None:
        if temporary.on_stack:
            self.code.call(VOID, "@llvm.lifetime.end", [temporary.pointer])
        else:
            self.code.call_c(VOID, "tensorir_release", temporary.pointer, attributes="nounwind")

    @property
    def _unwind(self) -> str:
        return self.temporaries[-1].unwind if self.temporaries else "failed"

    def require(self, condition: Value, kind: Failure, message: str, *details: Value) -> None:
        """Emit a check: if `condition` is false, record the failure in the outcome and return."""
        code = self.code
        passed, failed = code.name("passed"), code.name("failed")
        code.branch(condition, passed, failed)
        code.start(failed)
        code.module.support.add("failure")
        numbers = [f"i64 {kind.value}", *map(str, details), "i64 0", "i64 0"][:3]
        text = f"ptr {code.module.string(message)}"
        code.call_c(VOID, "tensorir_fail", self.outcome, text, *numbers, attributes="cold")
        code.jump(self._unwind)
        code.start(passed)
        self.can_fail = True

    def pass_on(self, status: Value) -> None:
        """Emit code that returns a failure if the callee's `status` is one."""
        passed = self.code.name("passed")
        self.code.branch(status.compare("==", 0), passed, self._unwind)
        self.code.start(passed)
        self.can_fail = True

    def finish(self, *parameters: Value | str, internal: bool = True, inline: bool = False) -> None:
        code = self.code
        code.emit(f"ret {code.constant(0, INT32)}")
        for temporary, onward in self._unwinding:
            code.start(temporary.unwind)
            self._release(temporary)
            code.jump(onward)
        code.start("failed")
        code.emit(f"ret {code.constant(1, INT32)}")
        code.finish(self.outcome, *parameters, internal=internal, inline=inline)
