"""`multiversion`."""

import pytest
from schedule.checks import accepted, assert_interpreted_alike, blocks, refused
from support import random_arguments

import tensorir
from tensorir import Schedule

ROWS = tensorir.parse("""
@T.prim_func
def main(a: T.handle, S: T.Buffer((2,), "float32")):
    n = T.int32()
    A = T.match_buffer(a, (2, n), "float32")
    Twice = T.alloc_buffer((2, n), "float32")
    for i in range(2):
        with T.block("row"):
            vi = T.axis.spatial(2, i)
            Alias = T.decl_buffer((2, n), "float32", data=Twice.data)
            for j in range(n):
                with T.block("twice"):
                    vj = T.axis.spatial(n, j)
                    Alias[vi, vj] = A[vi, vj] * 2.0
    for i, k in T.grid(2, n):
        with T.block("S"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                S[vi] = 0.0
            S[vi] += Twice[vi, vk]
""")


def test_each_version_has_its_own_schedule():
    with accepted(ROWS) as sch:
        versions = sch.multiversion("root", sch.get_size("n"), [1, 4])
        assert [sch.get(x).name_hint for x in versions] == ["root_v0", "root_v1", "root_v2"]
        sch.split(sch.get_loops("S_v1")[1], [None, 2])
        sch.parallel(sch.get_loops("S_v2")[0])
    for n in 0, 1, 2, 4, 5:
        assert_interpreted_alike(ROWS, sch.mod, random_arguments(ROWS, sizes={"n": n}))


def test_an_inner_block_and_limits_that_no_size_reaches():
    with accepted(ROWS) as sch:
        sch.multiversion("row", sch.get_size("n") * 2**30, [-1, 2**40])
    assert blocks(sch)[:5] == ["row", "row_v0", "twice_v0", "row_v1", "twice_v1"]


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ([], "from 1 to 15 increasing integers"),
        ([4, 4], "from 1 to 15 increasing integers"),
        (range(16), "from 1 to 15 increasing integers"),
        ([2**70], "too large"),
        ([1.5], "limits must be a list in which each is an integer"),
    ],
)
def test_bad_limits(limits, cause):
    sch = Schedule(ROWS)
    n = sch.get_size("n")
    with refused(sch, cause):
        sch.multiversion("root", n, limits)


def test_refusals():
    sch = Schedule(ROWS)
    n = sch.get_size("n")
    with refused(sch, "4 is not an expression of the function's symbolic sizes"):
        sch.multiversion("root", 4, [1])
    with refused(sch, 'block "S" has an init'):
        sch.multiversion("S", n, [1])
