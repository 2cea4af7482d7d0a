"""The text of a printed value. runtime/cpu/native/print.ll gives the same."""

from __future__ import annotations

import math

import numpy as np

from tensorir.interpreter.scalars import Value
from tensorir.ir import BOOL, DType


def formatted(value: Value, dtype: DType, spec: str) -> str:
    if spec:
        number = int(value) if spec.endswith("d") else float(value)
        return f"%{spec}" % number
    if not dtype.is_float:
        return str(bool(value) if dtype is BOOL else int(value))
    number = float(value)
    if not math.isfinite(number):
        return repr(number)
    # The fewest digits that give the value back. A narrow float is printed as a float32.
    rounded = float if dtype.bits == 64 else np.float32
    candidates = (float(f"{number:.{digits}e}") for digits in range(17))
    return repr(next(short for short in candidates if float(rounded(short)) == number))
