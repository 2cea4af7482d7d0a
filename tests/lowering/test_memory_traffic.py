"""Transposed loads, prefetches and reused temporaries."""

import numpy as np
import pytest
from support import assert_round_trips, assert_same_results, random_arguments

import tensorir
from tensorir.ir import Allocate, Call, Shuffle
from tensorir.ir.traverse import body_exprs, substmts


def lowered_alike(mod, **sizes):
    lowered = tensorir.lower(mod)
    assert_round_trips(lowered)
    assert_same_results(mod, mod, random_arguments(mod, sizes=sizes))
    return lowered["main"].body


def has(body, kind):
    return any(isinstance(node, kind) for node in body_exprs(body))


@pytest.mark.parametrize(
    ("rows", "lanes", "dtype"), [(4, 6, "float32"), (8, 12, "int8"), (16, 16, "float64")]
)
def test_an_unrolled_strided_load_becomes_shuffles(kernel, rows, lanes, dtype):
    buffers = f'A: T.Buffer((20, "n"), "{dtype}"), B: T.Buffer((20, 20), "{dtype}")'
    loops = f"for i in T.unroll(1, {rows + 1}):\n  for j in T.vectorized({lanes}):\n"
    mod = kernel(buffers, loops + "    B[i, j] = A[j + 2, i] + A[j, 0]")
    body = tensorir.lower(mod, check_bounds=False)["main"].body
    assert has(body, Shuffle)
    assert_same_results(mod, mod, random_arguments(mod, sizes={"n": 21}))


@pytest.mark.parametrize(
    "statement",
    [
        "B[i, j] = A[j, i * 2]",
        "B[i, j] = T.if_then_else(A[0, 0] < 2.0 and i < 5, Narrow[j, i], 0.0)",
        "B[i, j] = A[j, i]\n    A[0, 7] = 1.0",
    ],
    ids=["not adjacent", "conditional", "overwritten"],
)
def test_other_loads_stay_as_they_are(kernel, statement):
    buffers = "A: T.Buffer((8, 16)), Narrow: T.Buffer((8, 5)), B: T.Buffer((8, 8))"
    mod = kernel(buffers, f"for i in T.unroll(8):\n  for j in T.vectorized(8):\n    {statement}")
    assert not has(lowered_alike(mod), Shuffle)


@pytest.mark.parametrize("n", [1, 13, 16, 31])
def test_a_masked_load_of_every_other_element(kernel, n):
    buffers = 'A: T.Buffer(("n * 2 - 1",)), B: T.Buffer(("n",))'
    mod = kernel(buffers, "for i in T.vectorized(B.shape[0]):\n  B[i] = A[i * 2]")
    assert_same_results(mod, mod, random_arguments(mod, sizes={"n": n}))
    assert "gather" not in tensorir.build(mod).get_source()


def test_a_marked_loop_has_its_lines_fetched_at_the_start_of_its_body(kernel):
    mod = kernel(
        "A: T.Buffer((3, 4, 40)), B: T.Buffer((3, 4, 40))",
        """
        for t in range(3):
            A[t, 0, 0] = 1.0
            for i in T.serial(4, annotations={"tir.prefetch_stores": True}):
                for j in T.vectorized(40):
                    B[t, i, j] = A[t, i, j]
        """,
    )
    fetch, *rest = lowered_alike(mod)[-1].body
    assert has([fetch], Call) and not has(rest, Call)
    assert (fetch.extent, fetch.body[0].extent) == (4, 4)  # 160 bytes may lie in four lines.


def chain(*steps):
    lines = [
        f"{name} = T.alloc_buffer(({size},))"
        for name, size in (("X", 3000), ("Y", 3000), ("Z", 4000))
    ]
    return "\n".join(lines + [f"for i in range(3000):\n  {step}" for step in steps])


@pytest.mark.parametrize(
    ("last", "sizes"),
    [
        ("B[i] = Z[2999 - i]", [3000, 3000]),
        ("B[i] = Z[2999 - i] + X[i]", [3000, 3000, 3000]),
    ],
)
def test_a_temporary_takes_the_memory_of_a_dead_one(kernel, last, sizes):
    steps = "X[i] = A[i]", "Y[i] = X[2999 - i] * 2.0", "Z[i] = Y[2999 - i] + Y[i]", last
    body = lowered_alike(kernel("A: T.Buffer((3000,)), B: T.Buffer((3000,))", chain(*steps)))
    assert [s.buffer.shape[0] for s in substmts(body) if isinstance(s, Allocate)] == sizes


def test_a_loop_prefetches_the_vectors_of_a_later_iteration():
    mod = tensorir.parse("""
@T.prim_func
def main(A: T.Buffer((64, 32)), S: T.Buffer((64,)), B: T.Buffer((32,))):
    for k in T.serial(64, annotations={"tir.prefetch_loads": 100}):
        for j in T.vectorized(32):
            B[j] += A[k, j] * S[k]
""")
    fetches = [
        line
        for line in tensorir.lower(mod).script().splitlines()
        if "T.prefetch" in line or "address_of" in line
    ]
    assert len(fetches) == 1 and "A_1[" in fetches[0] and "3200" in fetches[0]
    a, b = np.ones((64, 32), "float32"), np.zeros(32, "float32")
    tensorir.build(mod)(a, a[:, 0].copy(), b)
    assert (b == 64).all()
