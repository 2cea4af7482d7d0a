"""Emit `T.print_format`, as calls of runtime/cpu/native/print.ll."""

from collections.abc import Sequence

from tensorir.codegen.llvm import arithmetic
from tensorir.codegen.llvm.frame import Frame
from tensorir.codegen.llvm.writer import Function, Value, when
from tensorir.ir import BOOL, INT64, VOID, Call, DType, templates

_FLOAT64 = DType("float64")


def emit_print(frame: Frame, call: Call, args: Sequence[Value]) -> Value:
    code, values = frame.code, iter(args[1:])
    code.module.support.add("print")
    for piece in templates.pieces(call):
        if isinstance(piece, str):
            _text(code, piece)
        else:
            _number(code, next(values).frozen(), piece.spec)
    return Value(code, VOID, "")


def _text(code: Function, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    code.call_c(
        VOID, "tensorir_print_text", f"ptr {code.module.constant(data)}", f"i32 {len(data)}"
    )


def _number(code: Function, value: Value, spec: str) -> None:
    if value.dtype is BOOL and not spec:
        for condition, word in (value, "True"), (~value, "False"):
            with when(condition):
                _text(code, word)
    elif not value.dtype.is_float and spec[-1:] in ("", "d"):
        form = f"%{spec[:-1]}ll{'u' if value.dtype == 'uint64' else 'd'}"
        wide = arithmetic.cast(INT64, value)
        code.call_c(VOID, "tensorir_print_integer", f"ptr {code.module.string(form)}", wide)
    else:
        wide = arithmetic.cast(_FLOAT64, value)
        wide = wide.compare("!=", wide).select(wide.intrinsic("fabs"), wide)  # C prints "-nan".
        if spec:
            code.call_c(VOID, "tensorir_print_float", f"ptr {code.module.string(f'%{spec}')}", wide)
        else:
            code.call_c(VOID, "tensorir_print_shortest", wide, f"i32 {value.dtype.bits}")
