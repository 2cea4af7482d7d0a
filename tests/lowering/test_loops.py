import re

import numpy as np
import pytest
from support import assert_round_trips, assert_same_results, random_arguments

import tensorir
from tensorir import BuildError, Target
from tensorir.ir import For
from tensorir.ir.traverse import substmts
from tensorir.lowering.cpu.passes import stages

PAIR = 'A: T.Buffer((37,), "int32"), B: T.Buffer((37,), "int32")'
ANY = 'A: T.Buffer(("n",), "int32"), B: T.Buffer(("n",), "int32")'


def loops_of(mod):
    return [stmt for stmt in substmts(tensorir.lower(mod)["main"].body) if isinstance(stmt, For)]


@pytest.mark.parametrize("kind", ["parallel", "vectorized"])
def test_a_loop_that_is_proved_to_race_does_not_build(kernel, kind):
    mod = kernel(PAIR, f"for i in T.{kind}(36):\n  A[i + 1] = A[i]")
    with pytest.raises(BuildError, match=rf"{kind} loop i share A\[\d+\]"):
        tensorir.build(mod)


def test_a_loop_in_doubt_runs_serially_unless_it_is_marked_independent(kernel):
    body = "for i in T.parallel(37{}):\n  B[A[i] % 3] += 1"
    with pytest.warns(UserWarning, match="runs serially.*depends on data"):
        assert [loop.kind for loop in loops_of(kernel(PAIR, body.format("")))] == ["serial"]
    marked = body.format(', annotations={"tir.independent_iterations": True}')
    assert [loop.kind for loop in loops_of(kernel(PAIR, marked))] == ["parallel"]


@pytest.mark.parametrize(
    "body",
    [
        "B[i] = A[i] * 3 + i",
        "B[i] = A[29 - i] + A[i // 2]",
        "A[i] = A[i + 1]",
        "if A[i] > 0:\n    B[i] = 100 // A[i]\n  else:\n    B[i] = A[i + 1]",
        "B[i] = T.if_then_else(i >= 2, A[i - 2], -1)",
        "x = A[i] + 1\n  B[i] = x * x",
        "S = T.decl_buffer((2,), 'int32')\n  S[0] = A[i]\n  S[1] = 7\n  B[i] = S[0] * S[1]",
        "for k in range(3):\n    B[i] += A[i + k]",
    ],
)
def test_these_become_vector_statements(kernel, body):
    mod = kernel(PAIR, f"for i in T.vectorized(30):\n  {body}")
    assert "i" not in [loop.loop_var.name for loop in loops_of(mod)]
    assert_same_results(mod, mod)


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 100])
def test_a_symbolic_extent_becomes_full_vectors_and_a_masked_one(kernel, size):
    mod = kernel(ANY, "for i in T.vectorized(A.shape[0]):\n  B[i] = A[i] + 1")
    assert len(loops_of(mod)) == 1
    assert "predicate=" in tensorir.lower(mod).script()
    assert_same_results(mod, mod, random_arguments(mod, sizes={"n": size}))


def test_only_the_last_tile_pays_for_its_guard(kernel):
    body = "for t in range(5):\n  for i in T.vectorized(8):\n    if t * 8 + i < 37:\n      B[t * 8 + i] = 1"
    mod = kernel(PAIR, body)
    lowered = tensorir.lower(mod).script()
    assert re.findall(r"T.Broadcast\(1, (\d+)\)", lowered) == ["8", "5"]
    assert "predicate=" not in lowered and "if " not in lowered
    assert_same_results(mod, mod)


@pytest.mark.parametrize(
    "body",
    [
        "for k in range(i):\n    B[i] += A[k]",
        "while B[i] < 30:\n    B[i] += 7",
        "for k in T.vectorized(1, 3):\n    if k == 1:\n      B[i] = A[i + k]",
    ],
)
def test_a_loop_with_no_vector_form_stays_a_loop(kernel, body):
    mod = kernel(PAIR, f"for i in T.vectorized(30):\n  {body}")
    assert "i" in [loop.loop_var.name for loop in loops_of(mod)]
    assert_same_results(mod, mod)


def test_small_loops_unroll_on_request(kernel):
    body = "for i in T.serial(9, annotations={{'pragma_auto_unroll_max_step': {}}}):\n  for j in range(4):\n    B[i * 4 + j] = j"
    assert [len(loops_of(kernel(PAIR, body.format(steps)))) for steps in (0, 4, 64)] == [2, 1, 0]


def test_unrolling_has_a_limit(kernel):
    body = "for i in T.unroll(1000):\n  for j in T.unroll(1000):\n    B[0] += A[(i + j) % 37]"
    with pytest.raises(BuildError, match="more than the limit"):
        tensorir.build(kernel(PAIR, body))


@pytest.mark.slow
def test_each_pass_keeps_the_meaning_and_prints():
    import gemm

    original = gemm.matmul(13, 35, 6)
    sch = tensorir.Schedule(original)
    gemm.tensorize(sch)
    a, b, expected = random_arguments(original)
    tensorir.interpret(original, a, b, expected)
    for name, func in stages(sch.mod["main"], sch.mod, Target(), check_bounds=True):
        assert_round_trips(func)
        c = np.zeros_like(expected)
        tensorir.interpret(func, a, b, c)
        np.testing.assert_allclose(c, expected, atol=1e-5, err_msg=name)
    assert not re.search(r"T\.(block|unroll|vectorized|match_buffer)", func.script())
