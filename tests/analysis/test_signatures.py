"""The regions that are inferred for a block that declares none."""

import pytest

import tensorir
from tensorir import ir
from tensorir.arith.block_regions import infer_regions
from tensorir.ir.traverse import substmts

PROGRAM = """
@T.prim_func
def main(A: T.Buffer((32,), "int32"), B: T.Buffer((8, 32), "int32"), C: T.Buffer((32,), "int32")):
    for i, k in T.grid(8, 4):
        with T.block("outer"):
            vi, vk = T.axis.remap("SR", [i, k])
            {}
"""


def shown(regions):
    def axis(span):
        return str(span.min) if span.extent == 1 else f"{span.extent} from {span.min}"

    return "; ".join(f"{r.buffer}[{', '.join(map(axis, r.region))}]" for r in regions)


CASES = {
    "in order of first use": ("C[vi] = B[vi, vk] + A[vk]", "B[vi, vk]; A[vk]", "C[vi]"),
    "a stencil": ("C[vi] = A[vi + 2] + A[vi]", "A[3 from vi]", "C[vi]"),
    "an update": ("C[vi] = C[vi] + A[vk]", "C[vi]; A[vk]", "C[vi]"),
    "an update with an init": ("with T.init():\n    C[vi] = 0\nC[vi] += A[vk]", "A[vk]", "C[vi]"),
    "an inner loop": (
        "for j in range(4):\n    C[vi * 4 + j] = B[vi, 7 - j]",
        "B[vi, 4 from 4]",
        "C[4 from vi * 4]",
    ),
    "a vector": ("C[T.ramp(vi, 2, 4)] = A[0:4]", "A[4 from 0]", "C[7 from vi]"),
    "a gather": ("C[vi] = B[vi, A[vk]]", "B[vi, A[vk]]; A[vk]", "C[vi]"),
    "a gather in an inner loop": (
        "for j in range(4):\n    C[vi] = B[vi, A[j]]",
        "B[vi, 32 from 0]; A[4 from 0]",
        "C[vi]",
    ),
    "a private buffer": (
        'S = T.alloc_buffer((1,), "int32")\nS[0] = A[vi]\nC[vi] = S[0]',
        "A[vi]",
        "C[vi]",
    ),
    "a view": (
        'Row = T.match_buffer(B[vi, 8:16], (8,), "int32", offset_factor=1)\nRow[vk] = 0',
        "",
        "B[vi, 8 from 8]",
    ),
    "an inner block with a predicate": (
        'for a, b in T.grid(2, 4):\n    with T.block("inner"):\n'
        "        v = T.axis.spatial(6, a * 4 + b)\n        T.where(a * 4 + b < 6)\n"
        "        C[v] = A[vi + v]",
        "A[6 from vi]",
        "C[6 from 0]",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_inferred_regions(case):
    body, reads, writes = CASES[case]
    func = tensorir.parse(PROGRAM.format(body.replace("\n", "\n" + " " * 12)))["main"]
    _, block, *_ = (stmt for stmt in substmts(func.body) if isinstance(stmt, ir.Block))
    assert [*map(shown, infer_regions(block))] == [reads, writes]
