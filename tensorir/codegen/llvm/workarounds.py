"""Rewrite the truncating stores and the wide loads that LLVM 22's back ends get wrong.

The optimiser creates truncations, shuffles and constant masks of its own, so this runs on its
output.
"""

import itertools
import re
from collections import Counter

from tensorir.target import Target

_MASKED_STORE = re.compile(
    r"^( +(?:tail )?call void @llvm\.masked\.store\.\S+?\()(<\d+ x (i8|i16|i32)>) (%[^,]+),", re.M
)
_BITS = {"i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}
_LOAD = re.compile(rf"^  (%[\w.]+) = load <(\d+) x ({'|'.join(_BITS)})>(.*)", re.M)
_SHUFFLE = re.compile(r"= shufflevector <[^>]+> ([^,]+), <[^>]+> ([^,]+),")
_ONE_SOURCE = re.compile(r"<[^>]+> %[\w.]+, <[^>]+> poison,")
_FENCE = "declare float @llvm.arithmetic.fence.f32(float)"


def work_around_bugs(text: str, target: Target) -> str:
    """Optimised IR, changed so that the target's back end compiles it correctly."""
    if target.arch == "aarch64":
        # It aborts on a truncation from <3 x i64> that feeds a store, unless that is volatile.
        return text.replace("\n  store <3 x i8> ", "\n  store volatile <3 x i8> ")
    if target.arch == "x86_64" and "shufflevector" in text:
        text = "\ndefine ".join(map(_fence_wide_loads, text.split("\ndefine ")))
    return _separate_truncations(text) if "avx512f" in target.features else text


def _fence_wide_loads(function: str) -> str:
    """Pad a load that feeds several shuffles, and put it behind a barrier, as `Value.fenced` does
    for the program's own shuffles. The loop vectorizer makes more, from strided accesses."""
    uses = Counter(name for pair in _SHUFFLE.findall(function) for name in {*pair})
    sources: dict[str, str] = {}

    def fenced(match: re.Match[str]) -> str:
        x, lanes, scalar, rest = match[1], int(match[2]), match[3], match[4]
        if uses[x] < 2 or lanes * _BITS[scalar] <= 128:
            return match[0]
        whole = 1 << (lanes - 1).bit_length()  # The fence works only on powers of two.
        own, padded = f"<{lanes} x {scalar}>", f"<{whole} x {scalar}>"
        floats, y = f"<{whole * _BITS[scalar] // 32} x float>", f"%fence.{x[1:]}"

        sources[f"{own} {x}, {own} poison,"] = f"{padded} {y}.back, {padded} poison,"

        def mask(count: int) -> str:
            return f"<{count} x i32> <{', '.join(f'i32 {n % lanes}' for n in range(count))}>"

        return f"""\
  {y}.load = load {own}{rest}
  {y}.padded = shufflevector {own} {y}.load, {own} poison, {mask(whole)}
  {y}.floats = bitcast {padded} {y}.padded to {floats}
  {y}.hidden = call {floats} @llvm.arithmetic.fence({floats} {y}.floats)
  {y}.back = bitcast {floats} {y}.hidden to {padded}
  {x} = shufflevector {padded} {y}.back, {padded} poison, {mask(lanes)}"""

    function = _LOAD.sub(fenced, function) if uses else function
    return _ONE_SOURCE.sub(lambda x: sources.get(x[0], x[0]), function) if sources else function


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
