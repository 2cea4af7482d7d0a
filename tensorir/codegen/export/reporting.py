"""Emit functions that return a status code and an error message to a C caller."""

from __future__ import annotations

from tensorir.codegen.llvm.writer import Function, Module, Value, when
from tensorir.ir import HANDLE, INT32, INT64, DType
from tensorir.runtime.cpu.abi import MESSAGE_BYTES, Status


def literal(text: str) -> str:
    """Escape text for use in a printf format."""
    return text.replace("%", "%%")


def null(code: Function) -> Value:
    return Value(code, HANDLE, "null")


def load(dtype: DType, pointer: Value, offset: int = 0) -> Value:
    """`offset` is in bytes."""
    return pointer.code.value(HANDLE, f"getelementptr i8, {pointer}, i64 {offset}").load(dtype)


def text(code: Function, words: str) -> Value:
    return Value(code, HANDLE, code.module.string(words))


class Reporting(Function):
    """A function whose last parameter is a `TensorIRError *`, which may be null."""

    def __init__(self, module: Module, symbol: str) -> None:
        super().__init__(module, symbol)
        self.error = self.register(HANDLE, "error")

    def integer(self, number: int) -> Value:
        return self.constant(number, INT64)

    def refuse(self, condition: Value, status: Status, form: str, *values: Value) -> None:
        """Emit code that returns `status` if `condition` holds, with a printf-style message."""
        with when(condition):
            with when(self.error.compare("!=", null(self))):
                snprintf = self.module.declare("snprintf", "i32", "ptr, i64, ptr, ...")
                arguments = [self.error, self.integer(MESSAGE_BYTES), text(self, form), *values]
                self.call(INT32, f"(ptr, i64, ptr, ...) {snprintf}", arguments)
            self.leave(self.constant(status, INT32))

    def leave(self, status: Value) -> None:
        self.emit(f"ret {status}")
        self.start(self.name("unreached"))

    def succeed(self, *parameters: Value) -> None:
        self.emit("ret i32 0")
        self.finish(*parameters, self.error, internal=False)
