import re

import pytest
from schedule.programs import SYMBOLIC, alloc, kernel, window
from schedule.programs import block as nest
from workloads import WORKLOADS

import tensorir


def block(axes, *lines, loop="range(8)"):
    body = "\n".join(f"            {line}" for line in (axes, *lines))
    return tensorir.parse(f"""
@T.prim_func
def main(A: T.Buffer((9,), "int32"), B: T.Buffer((9,), "int32")):
    S = T.alloc_buffer((9,), "int32")
    for i in {loop}:
        with T.block("b"):
{body}
""")


SPATIAL, REDUCE = "v = T.axis.spatial(8, i)", "v = T.axis.reduce(8, i)"
SUM_WITH_INIT = "with T.init():", "    B[0] = 0", "B[0] += A[v]"


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_workloads_have_no_faults(name):
    assert tensorir.check(WORKLOADS[name].load()) == []


@pytest.mark.parametrize(
    ("mod", "kind", "message"),
    [
        (block("v = T.axis.spatial(4, i)", "B[v] = 0"), "signature", "outside its domain 0:4"),
        (block(SPATIAL, "T.reads(A[v])", "B[v] = A[v + 1]"), "signature", "T.reads leaves out"),
        (block(SPATIAL, "T.writes()", "B[v] = 0"), "signature", "T.writes leaves out"),
        (block(SPATIAL, "B[v + 1] = B[v]"), "signature", "v is spatial"),
        (block(REDUCE, "B[0] = B[0] * 2 + A[v]"), "signature", "not commutative"),
        (block(SPATIAL, "B[v] = A[v + 2]"), "bounds", "reads A[9] at (i=7)"),
        (block(REDUCE, *SUM_WITH_INIT, loop="T.parallel(8)"), "race", "share B[0]"),
        (block(SPATIAL, "B[v] = S[v]"), "unwritten", "reads S["),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_fault(mod, kind, message):
    (problem,) = tensorir.check(mod)
    assert problem.kind == kind
    assert message in problem.message
    assert "^^^" in str(problem) or kind == "race"


def test_what_depends_on_data_is_not_reported():
    assert tensorir.check(block(SPATIAL, "B[A[v]] = 1")) == []


def test_unwritten_cells_are_reported_with_sizes_that_are_not_zero():
    use = nest("use", "B[vi] = S[vi]", i=4)
    total = nest("S", "S[vi] += A[vk]", "S[vi] = 0.0", i=4, k="n")
    assert tensorir.check(kernel(alloc("S", "4"), total, use, n=SYMBOLIC, A="n", B="4")) == []
    some = nest("S", "S[vi] = A[vi]", i="T.min(n, 4)")
    (problem,) = tensorir.check(kernel(alloc("S", "4"), some, use, n=SYMBOLIC, A="n", B="4"))
    assert re.search("before it is written when n = [123]$", problem.message)


def test_a_false_kind_is_shown_by_instances_that_run():
    assert tensorir.check(block("v = T.axis.spatial(16, i * 2)", "B[v // 2] = 0")) == []
    (problem,) = tensorir.check(block(SPATIAL, "B[v % 7] = 0"))
    assert "(i=0) writes B[0]; (i=7) writes it" in problem.message


def test_a_rolling_buffer_has_a_true_signature():
    sch = tensorir.Schedule(window())
    sch.compute_at("B", sch.get_loops("C")[0])
    sch.rolling_buffer("B", 0)
    assert tensorir.check(sch.mod) == []


def test_assert_equivalent():
    doubled = block(SPATIAL, "B[v] = A[v] * 2")
    tensorir.assert_equivalent(doubled, block(SPATIAL, "B[7 - v] = A[7 - v] + A[7 - v]"))
    with pytest.raises(AssertionError, match=r"B\[7\] is -?\d+, and should be"):
        tensorir.assert_equivalent(doubled, block(SPATIAL, "B[v] = A[v] * 2 + v // 7"))
    with pytest.raises(tensorir.TensorIRError, match="different parameters"):
        tensorir.assert_equivalent(doubled, WORKLOADS["gemv"].load())


SHIPPED = [name for name in tensorir.TensorIntrin.available() if name.startswith(("x86.", "arm."))]


@pytest.mark.parametrize("name", sorted({*SHIPPED, "x86.gemm_f32_avx512", "arm.gemm_f32_neon"}))
def test_the_shipped_intrinsics_are_what_they_describe(name):
    assert tensorir.verify_intrinsic(name) is None


def test_verify_intrinsic_runs_native_code():
    def unary(body):
        return tensorir.parse(
            f"@T.prim_func\ndef f(A: T.Buffer((1,)), B: T.Buffer((1,))):\n    B[0] = {body}"
        )["f"]

    for name in "sinf", "cosf":
        native = unary(f'T.call_pure_extern("float32", "{name}", A[0])')
        tensorir.TensorIntrin.register(f"test.{name}", unary("T.sin(A[0])"), native)
    tensorir.verify_intrinsic("test.sinf")
    with pytest.raises(tensorir.TensorIRError, match=r"differs from its description: B\[0\] is"):
        tensorir.verify_intrinsic("test.cosf")


def test_a_gpu_schedule_is_compared_on_the_cpu():
    text = """
@T.prim_func
def main(A: T.Buffer((8,), "float32")):
    for i in {}:
        with T.attr(0, "note", 1):
            A[i] += {}
"""
    plain, bound = "range(8)", 'T.thread_binding(8, "threadIdx.x")'
    original = tensorir.parse(text.format(plain, 1.0))
    tensorir.assert_equivalent(original, tensorir.parse(text.format(bound, 1.0)))
    with pytest.raises(AssertionError, match="differs"):
        tensorir.assert_equivalent(original, tensorir.parse(text.format(bound, 2.0)))


def test_an_init_may_read_what_the_block_around_it_only_lists_as_written():
    inner = nest("sum", "S[vi] += A[v, vk]", "S[vi] = S[vi] * 0.5", i=2, k=4).replace(
        "\n", "\n        "
    )
    outer = f'for t in range(3):\n    with T.block("step"):\n        v = T.axis.opaque(3, t)\n        {inner}'
    assert tensorir.check(kernel(outer, A="3, 4", S=2)) == []


def test_a_tensor_core_update_is_not_called_a_false_reduction():
    update = 'C[vi, vj] += T.Cast("float32", A[vi, vk]) * T.Cast("float32", B[vk, vj])'
    half = "64, 64: float16"
    func = kernel(
        nest("C", update, "C[vi, vj] = 0.0", i=64, j=64, k=64), A=half, B=half, C="64, 64"
    )
    sch = tensorir.auto_schedule(func, "cuda")
    assert "tensorize" in [step.name for step in sch.trace.insts]
    assert tensorir.check(sch.mod) == []
