"""Work around LLVM 22's miscompilation of truncating masked stores on AVX-512.

Its back end merges a truncation into a masked store. If the mask, or one register's share of it,
is a constant with one active lane, it then stores that lane at its width before the truncation,
which overwrites the next elements (llvm/llvm-project#179489). The optimiser creates truncations,
masked stores and constant masks of its own, so this runs on optimised IR.
"""

import itertools
import re

_MASKED_STORE = re.compile(
    r"^( +(?:tail )?call void @llvm\.masked\.store\.\S+?\()(<\d+ x (i8|i16|i32)>) (%[^,]+),", re.M
)
_FENCE = "declare float @llvm.arithmetic.fence.f32(float)"


def without_truncating_stores(text: str) -> str:
    """XOR each narrow integer vector with an opaque zero before its masked store."""
    serial = itertools.count()

    def separated(match: re.Match[str]) -> str:
        call, vector, scalar, value = match.groups()
        x, lanes = f"%opaque.{next(serial)}", vector.replace(scalar, "i32")
        return f"""\
  {x}.float = call float @llvm.arithmetic.fence.f32(float 0.0)
  {x}.word = bitcast float {x}.float to i32
  {x}.lane = {"bitcast" if scalar == "i32" else "trunc"} i32 {x}.word to {scalar}
  {x}.first = insertelement {vector} poison, {scalar} {x}.lane, i32 0
  {x}.zero = shufflevector {vector} {x}.first, {vector} poison, {lanes} zeroinitializer
  {x} = xor {vector} {value}, {x}.zero
{call}{vector} {x},"""

    text, count = _MASKED_STORE.subn(separated, text)
    return f"{text}\n{_FENCE}\n" if count and _FENCE not in text else text
