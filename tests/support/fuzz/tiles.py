"""Small intrinsics for the fuzzer, written with scalars, with vectors and with strided views."""

from functools import cache

import tensorir
from tensorir import ir

TILE = 2
DTYPES = ("int32", "float32")

_DESCRIPTION = """
@T.prim_func
def tile({handles}):
{strides}
{buffers}
    with T.block("root"):
        T.reads({reads})
        T.writes({writes})
{body}
"""

_LANES = """\
        for i in range(2):
            with T.block("lane"):
                vi = T.axis.spatial(2, i)
                C[vi] = {}"""

_PRODUCT = """\
        for i, j, k in T.grid(2, 2, 2):
            with T.block("cell"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]"""

_PRODUCT_BY_ROWS = """\
        for k, i in T.grid(2, 2):
            C[i, 0:2] = C[i, 0:2] + T.broadcast(A[i, k], 2) * B[k, 0:2]"""

_PAIR = """\
        for i in range(2):
            with T.block("lane"):
                vi = T.axis.spatial(2, i)
                B[vi] = A[vi] + 1
                C[vi] = A[vi] - 1"""

_PAIR_BY_VECTORS = """\
        B[0:2] = A[0:2] + 1
        C[0:2] = A[0:2] - 1"""

# Rank, buffers, the buffers that are read, description, implementation.
_KINDS = {
    "copy": (1, "AC", "A", _LANES.format("A[vi]"), "        C[0:2] = A[0:2]"),
    "add": (1, "ABC", "AB", _LANES.format("A[vi] + B[vi]"), _LANES.format("B[vi] + A[vi]")),
    "product": (2, "ABC", "CAB", _PRODUCT, _PRODUCT_BY_ROWS),
    "pair": (1, "ABC", "A", _PAIR, _PAIR_BY_VECTORS),
}


def _function(rank, buffers, reads, body, dtype, *, strided):
    whole = ", ".join(["0:2"] * rank)
    matches = [
        f'    {name} = T.match_buffer({name.lower()}, {(TILE,) * rank}, "{dtype}", offset_factor=1'
        + (f", strides=[row_{name}, 1])" if strided else ")")
        for name in buffers
    ]
    text = _DESCRIPTION.format(
        handles=", ".join(f"{name.lower()}: T.handle" for name in buffers),
        strides="\n".join(f"    row_{name} = T.int32()" for name in buffers if strided),
        buffers="\n".join(matches),
        reads=", ".join(f"{name}[{whole}]" for name in reads),
        writes=", ".join(
            f"{name}[{whole}]" for name in buffers if name not in reads or name == "C"
        ),
        body=body,
    )
    return tensorir.parse(text).entry


@cache
def register_tiles():
    for kind, (rank, buffers, reads, description, implementation) in _KINDS.items():
        for dtype in DTYPES:
            tensorir.TensorIntrin.register(
                f"fuzz_{kind}_{dtype}",
                _function(rank, buffers, reads, description, dtype, strided=False),
                _function(rank, buffers, reads, implementation, dtype, strided=rank > 1),
            )


def tile_for(block):
    """The intrinsic that a block looks like and how many loops it takes, or None."""
    match block.body:
        case (ir.Store(value=ir.Load()),):
            kind, depth = "copy", 1
        case (ir.Store(value=ir.Binary(op="+", a=ir.Load(), b=ir.Load())),):
            kind, depth = "add", 1
        case (ir.Store(value=ir.Binary(op="+", b=ir.Binary(op="*", a=ir.Load(), b=ir.Load()))),):
            kind, depth = "product", 3
        case (ir.Store(value=ir.Binary(op="+", a=ir.Load())), ir.Store(value=ir.Binary(op="-"))):
            kind, depth = "pair", 1
        case _:
            return None
    dtype = block.body[0].buffer.dtype
    return (f"fuzz_{kind}_{dtype}", depth) if dtype in DTYPES else None
