"""Rewrite the truncating stores that LLVM 22's back ends get wrong.

The optimiser creates truncations, stores and constant masks of its own, so this runs on its output.
"""

import itertools
import re

from tensorir.target import Target

_MASKED_STORE = re.compile(
    r"^( +(?:tail )?call void @llvm\.masked\.store\.\S+?\()(<\d+ x (i8|i16|i32)>) (%[^,]+),", re.M
)
_FENCE = "declare float @llvm.arithmetic.fence.f32(float)"


def work_around_bugs(text: str, target: Target) -> str:
    """Optimised IR, changed so that the target's back end compiles it correctly."""
    if target.arch == "aarch64":
        # It aborts on a truncation from <3 x i64> that feeds a store, unless that is volatile.
        return text.replace("\n  store <3 x i8> ", "\n  store volatile <3 x i8> ")
    return _separate_truncations(text) if "avx512f" in target.features else text


def _separate_truncations(text: str) -> str:
    """XOR each narrow integer vector with an opaque zero before its masked store.

    On AVX-512 a truncation is merged into the store. If the mask, or one register's share of it,
    is a constant with one active lane, that lane is then stored at its width before the
    truncation, which overwrites the next elements (llvm/llvm-project#179489).
    """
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
