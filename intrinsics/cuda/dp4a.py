"""The dot product of four bytes, added to a 32-bit sum in one instruction."""

from __future__ import annotations

import tensorir

_KERNEL = """
@T.prim_func
def dot(
    A: T.Buffer((4,), "{a}", scope="{scope}", offset_factor=1),
    B: T.Buffer((4,), "{b}", scope="{scope}", offset_factor=1),
    C: T.Buffer((1,), "{word}", scope="local", offset_factor=1),
):
"""
_DESCRIPTION = """
    for k in range(4):
        with T.block("update"):
            vk = T.axis.reduce(4, k)
            C[0] = C[0] + T.Cast("{word}", A[vk]) * T.Cast("{word}", B[vk])
"""
_IMPLEMENTATION = """
    C[0] = T.dp4a(A[0:4], B[0:4], C[0], dtype="{word}")
"""


def _register(name: str, **types: str) -> None:
    texts = ((_KERNEL + body).format(**types) for body in (_DESCRIPTION, _IMPLEMENTATION))
    desc, impl = (tensorir.parse(text)["dot"] for text in texts)
    tensorir.TensorIntrin.register(name, desc, impl, features=["cuda"])


_TYPES = {"s8": "int8", "u8": "uint8", "s32": "int32", "u32": "uint32"}
for _types in ("s8", "s8", "s32"), ("u8", "s8", "s32"), ("s8", "u8", "s32"), ("u8", "u8", "u32"):
    _a, _b, _word = map(_TYPES.__getitem__, _types)
    _register(f"dp4a_{''.join(_types)}", a=_a, b=_b, word=_word, scope="shared")
    _register(f"dp4a_{''.join(_types)}_local", a=_a, b=_b, word=_word, scope="local")
