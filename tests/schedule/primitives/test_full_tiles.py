"""`separate_full_tiles`."""

import pytest
from schedule.checks import blocks, loops, refused, tile
from schedule.plain_loops import AWKWARD, raised

from tensorir.ir import TRUE


def nest(inner):
    return f"for i in range(n):\n    for j in {inner}:\n        A[i, j] = A[i, j] * 2 + X[j]"


@pytest.mark.parametrize(
    "inner", ["range(n)", "range(i + 1)", "range(i, n)", "range(n - i)", "range(1, n - 1)"]
)
def test_a_full_tile_has_constant_loops_and_no_predicate(inner):
    with raised(nest(inner), sizes=(0, 1, 3, 6, 8)) as sch:
        _, _, i1, _ = tile(sch, "A", 2, 3)
        full = sch.separate_full_tiles(i1)
        assert blocks(sch) == ["A_full_tile", "A_full", "A"]
        assert loops(sch, full) == "i_1:2 j_1:3" and sch.get(full).predicate == TRUE
        sch.vectorize(sch.get_loops(full)[1])


def test_the_tiles_of_an_affine_schedule():
    with raised(nest("range(i + 1)")) as sch:
        text = "{ A[i, j] -> [floor(i/2), floor(j/2), i, j] }"
        sch.apply_affine_schedule(sch.get_loops("A")[:1], text)
        assert loops(sch, sch.separate_full_tiles(sch.get_loops("A")[2])) == "c2:2 c3:2"


def test_a_nest_that_is_always_full_is_replaced():
    with raised("for i in range(1, 4):\n    S[i] = S[i - 1] + 1") as sch:
        sch.separate_full_tiles(sch.get_loops("S")[0])
        assert blocks(sch) == ["S_full_tile", "S_full"]


def test_an_init_and_loop_kinds_are_kept():
    body = "for i in range(n):\n    X[i] = 1\n    for k in range(1, 4):\n        X[i] += S[k]"
    with raised(body) as sch:
        i0, _, i1, k1 = tile(sch, "X", 4, 2)
        sch.parallel(i0)
        sch.unroll(k1)
        full = sch.separate_full_tiles(i1)
        assert [sch.get(x).kind for x in sch.get_loops(full)] == ["serial", "unroll"]


def test_int64_and_int32_loops():
    with raised(AWKWARD["an int64 triangle"]) as sch:
        sch.separate_full_tiles(tile(sch, "L", 2, 2)[2])


def test_a_tile_that_is_larger_than_its_loop():
    with raised("for i in range(4):\n    S[i] = i") as sch:
        _, inner = sch.split(sch.get_loops("S")[0], [None, 8])
        sch.separate_full_tiles(inner)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (AWKWARD["a carried scalar"], "not a perfect nest"),
        ("for i in range(n):\n    for j in range(X[i] % 3):\n        Y[i] += j", "bounds"),
        ("for i in range(n):\n    if i % 2 == 0:\n        X[i] = 1", "not linear"),
        ("for i in range(4):\n    for j in range(i):\n        S[i] = j", "no tile of"),
    ],
    ids=["imperfect", "loaded bound", "modulo", "triangle"],
)
def test_refusals(body, cause):
    with raised(body, sizes=()) as sch:
        top = sch.get_loops(blocks(sch)[-1])[0]
        with refused(sch, cause):
            sch.separate_full_tiles(top)
