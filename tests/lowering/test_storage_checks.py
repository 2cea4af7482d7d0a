"""Unknown scopes, and uses of temporaries that nothing has written."""

import pytest
from schedule.checks import refused
from schedule.programs import SYMBOLIC, alloc, block, double, kernel
from support import assert_same_results

import tensorir
from tensorir import BuildError, Schedule
from tensorir.hardware import Memory

COPY_OUT = block("B", "B[vi] = S[vi]", i="n")


def program(*statements, n=8):
    return kernel(alloc("S", "n"), alloc("U", "n"), *statements, n=n, A="n", B="n", K="n: int32")


@pytest.mark.parametrize("n", [8, SYMBOLIC])
@pytest.mark.parametrize(
    "statements",
    [
        [COPY_OUT],
        [block("S", "S[vi] += A[vk]", i="n", k="n"), COPY_OUT],
        [block("S", "S[vi] = T.exp(U[vi]) + A[vi]", i="n"), COPY_OUT],
        [block("B", "if S[vi] > 0.0:\n    B[vi] = 1.0", i="n")],
    ],
)
def test_a_temporary_that_is_never_initialized(statements, n):
    with pytest.raises(BuildError, match="uses S, which is never initialized"):
        tensorir.build(program(*statements, n=n))


def test_an_element_that_is_left_out():
    with pytest.raises(BuildError, match=r"uses S\[7\] at \(i=7\), before anything writes it"):
        tensorir.build(program(block("S", "S[vi] = A[vi]", i=7), COPY_OUT))


@pytest.mark.parametrize(
    "statements",
    [
        [block("S", "S[K[vi]] = A[vi]", i=8), COPY_OUT],
        [block("S", "S[vi] = U[vi]", i=8), block("B", "B[vi] = A[vi]", i=8)],
        [block("S", "S[vi] = T.Select(A[vi] > 0.0, 1.0, U[vi])", i=8), COPY_OUT],
        [block("S", "S[vi] = A[vi]", i=7), block("B", "B[vi] = T.Select(vi < 7, S[vi], 0.0)", i=8)],
    ],
)
def test_a_use_that_is_not_certain_builds(statements):
    assert tensorir.build(program(*statements)).get_source()


def test_a_misspelt_scope():
    sch = Schedule(double())
    with refused(sch, "'locl' is not the name of a storage scope", hint='"local"'):
        sch.cache_write("B", 0, "locl")
    with pytest.raises(BuildError, match='S is in scope "shard", which no target has'):
        tensorir.build(kernel('S = T.alloc_buffer([1], scope="shard")', "S[0] = A[0]", A=1))


@pytest.mark.parametrize("scope", ["local.A", "shared.dyn", "wmma.accumulator", "ub", "tcm"])
def test_a_scope_of_any_target_is_known(scope):
    Memory("tcm", 1024)
    sch = Schedule(double())
    sch.cache_write("B", 0, scope)
    tensorir.assert_equivalent(double(), sch.mod)


def test_a_use_that_depends_on_a_size_is_not_certain():
    func = program(block("B", "B[vi] = T.if_then_else(n > 100, S[vi], A[vi])", i="n"), n=SYMBOLIC)
    assert_same_results(func, func, sizes={"n": 3})


def test_a_callee_may_copy_padding_to_its_callers_temporary():
    mod = tensorir.parse("""
@T.prim_func(private=True)
def pad(A: T.Buffer((3,), "float32"), Out: T.Buffer((4,), "float32")):
    S = T.alloc_buffer((4,), "float32")
    for i in range(3):
        S[i] = A[i]
    for i in range(4):
        Out[i] = S[i]

@T.prim_func
def main(A: T.Buffer((3,), "float32"), B: T.Buffer((3,), "float32")):
    Padded = T.alloc_buffer((4,), "float32")
    pad(A, Padded)
    for i in range(3):
        B[i] = Padded[i]
""")
    assert_same_results(mod, mod)
