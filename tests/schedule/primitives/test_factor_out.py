"""`factor_out`."""

import numpy as np
import pytest
from schedule.checks import accepted, assert_interpreted_alike, blocks, refused
from support import assert_same_results, random_arguments

import tensorir
from tensorir import Schedule

QUANTIZED = "(A[vi, vk] - 3) * (B[vk, vj] + Z[vj])"
SCALED = "A[vi, vk] * B[vk, vj] * 0.125"


def product(term, dtype="int32", init="0", cell="C[vi, vj]", rows="n", depth="5", kinds="RSS"):
    start = f"with T.init(): {cell} = {init}" if init else ""
    return tensorir.parse(f"""
@T.prim_func
def main(a: T.handle, B: T.Buffer((5, 4), "{dtype}"), Z: T.Buffer((4,), "{dtype}"), c: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n, 5), "{dtype}")
    C = T.match_buffer(c, (n, 4), "{dtype}")
    Alias = T.decl_buffer((n, 4), "{dtype}", data=C.data)
    for k, i, j in T.grid({depth}, {rows}, 4):
        with T.block("C"):
            vk, vi, vj = T.axis.remap("{kinds}", [k, i, j])
            {start}
            {cell} = {cell} + {term}
""")


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_integers_wrap_as_before(dtype):
    mod = product(f"{QUANTIZED} * Z[0]".replace("- 3", f"- T.{dtype}(3)"), dtype, "Z[vj]")
    with accepted(mod, compare=assert_interpreted_alike) as sch:
        sch.factor_out("C", [128, -(2**70) - 1])
    assert blocks(sch) == ["C_a_sum", "C_b_sum", "C_products", "C_total"]
    arguments, rng = random_arguments(mod, sizes={"n": 3}), np.random.default_rng(0)
    for array in arguments:
        array[...] = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype)
    assert_same_results(mod, sch.mod, arguments)


@pytest.mark.parametrize(
    ("term", "init"),
    [
        (QUANTIZED, ""),
        ("(vk + vi) * (B[vk, vj] - -2147483648)", "vi"),
        ("(1 + vj) * (7 - A[vi, vk]) * vi", "0"),
    ],
)
def test_other_terms(term, init):
    with accepted(product(term, init=init), compare=assert_interpreted_alike) as sch:
        sch.factor_out("C")


@pytest.mark.parametrize("n", [0, 3])
def test_an_extent_that_may_be_negative(n):
    with accepted(product(QUANTIZED, rows="n - 1"), n=n) as sch:
        sch.factor_out("C")


def test_the_handle_is_the_sum_of_products():
    sch = Schedule(product(QUANTIZED))
    block = sch.get_block("C")
    sch.parallel(sch.get_loops(block)[1])
    assert block in sch.factor_out(block)
    assert sch.get(block).name_hint == "C_products"
    assert sch.get(sch.get_loops(block)[1]).kind == "parallel"


def test_a_sum_that_overflows_before_it_is_scaled_is_computed_again():
    mod = product(SCALED, "float32", "Z[vj]")
    with accepted(mod, compare=assert_interpreted_alike) as sch:
        sch.factor_out("C")
    a, b, z, c = random_arguments(mod, sizes={"n": 3})
    a[0], a[1, 2], b[:, 0] = 2.0**127, np.nan, 1.0
    assert_same_results(mod, sch.mod, [a, b, z, c])
    tensorir.interpret(sch.mod, a, b, z, c)
    assert c[0, 0] == 5 * 2.0**124


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"term": "A[vi, vk] * B[vk, vj]"}, "nothing can be moved out"),
        ({"term": SCALED.replace("125", "1"), "dtype": "float32"}, "nothing can be moved out"),
        ({"term": QUANTIZED, "dtype": "float32"}, "nothing can be moved out"),
        ({"term": SCALED, "dtype": "float32", "init": ""}, "needs an init"),
        ({"term": QUANTIZED + " + 1"}, "is not a sum"),
        ({"term": "(A[vi, vk] - k) * B[vk, vj]"}, "uses the loop variable k"),
        ({"term": "(A[vi, vk] - Alias[vi, vj]) * B[vk, vj]"}, "the terms read"),
        ({"init": "vk"}, "needs an init that only sets its result"),
        ({"init": "Alias[vi, vj]"}, "reads the block's output"),
        ({"cell": "C[vi, 0]"}, "different values of vj may use one element"),
        ({"kinds": "RSR"}, "does not sum over its reduce iterators"),
        ({"depth": "T.min(n, 5)"}, "may be empty"),
    ],
)
def test_refusals(options, cause):
    sch = Schedule(product(**{"term": QUANTIZED, **options}))
    with refused(sch, cause):
        sch.factor_out("C")


@pytest.mark.parametrize("shifts", [[0], [1, 0]])
def test_bad_shifts(shifts):
    sch = Schedule(product(SCALED, "float32"))
    with refused(sch, "shifts must be two integers"):
        sch.factor_out("C", shifts)
