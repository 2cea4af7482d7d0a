import numpy as np
import pytest

import tensorir
from tensorir import BuildError, KernelError


def build(text):
    return tensorir.build(tensorir.parse(text))


def test_jumps_leave_the_right_loop():
    kernel = build("""
@T.prim_func
def main(A: T.Buffer((8,), "int32"), limit: T.int32) -> T.int32:
    for i in range(1, 8):
        scratch = T.decl_buffer((limit,), "int32")
        scratch[0] = i
        if i == 2:
            continue
        while True:
            A[i] = A[i] + scratch[0]
            if A[i] > 10:
                break
        if A[i] > limit:
            return i
    return -1
""")
    a = np.zeros(8, "i")
    assert kernel(a, 13) == 5
    np.testing.assert_array_equal(a, [0, 11, 0, 12, 12, 15, 0, 0])
    assert kernel(np.zeros(8, "i"), 99) == -1


@pytest.mark.parametrize("kind", ["serial", "parallel"])
def test_a_loop_runs_from_its_start_and_may_be_empty(kind):
    kernel = build(f"""
@T.prim_func
def main(A: T.Buffer((8,), "int32"), start: T.int32, stop: T.int32):
    for i in T.{kind}(start, stop):
        A[i + 3] = i
""")
    a = np.full(8, 9, "i")
    kernel(a, 2, 2)
    kernel(a, 3, -4)
    kernel(a, -2, 3)
    np.testing.assert_array_equal(a, [9, -2, -1, 0, 1, 2, 9, 9])


def test_a_parallel_body_sees_the_values_around_it():
    kernel = build("""
@T.prim_func
def main(A: T.Buffer((4,), "float32"), B: T.Buffer((240,), "float32"), scale: T.float16):
    row = A[T.ramp(0, 1, 4)]
    positive = row > T.float32(0)
    for i in T.parallel(6):
        for j in T.parallel(10):
            B[T.ramp(i * 40 + j * 4, 1, 4)] = T.Select(positive, row, T.broadcast(T.Cast("float32", scale), 4))
""")
    b = np.zeros(240, "f")
    kernel(np.float32([1, -1, 2, -2]), b, 0.5)
    np.testing.assert_array_equal(b, [1, 0.5, 2, 0.5] * 60)


def test_a_failed_bounds_check_in_a_parallel_loop_gives_the_index():
    kernel = build("""
@T.prim_func
def main(I: T.Buffer((500,), "int64"), A: T.Buffer((10,), "int64"), B: T.Buffer((500,), "int64")):
    for i in T.parallel(500):
        B[i] = A[T.check_bounds(I[i], T.int64(10), "A is read outside")]
""")
    index, a, b = np.arange(500) % 10, np.arange(10) * 2, np.zeros(500, np.int64)
    for bad in (10, -1, -(2**63)):
        index[400] = bad
        with pytest.raises(
            KernelError, match=f"A is read outside: the index is {bad}, and the extent is 10"
        ):
            kernel(index, a, b)
    index[400] = 0
    kernel(index, a, b)
    np.testing.assert_array_equal(b, a[index])


def test_names_and_messages_stay_text():
    message = 'a "quoted" \\ é %s {0}\n} define'
    func = tensorir.parse(f"""
@T.prim_func
def main(größe: T.Buffer((4,), "int32"), entry: T.int32):
    for failed in T.parallel(4):
        assert entry > 0, {message!r}
        größe[failed] = entry
""")["main"]
    for name in ('we"ird\n@name', "memset"):
        kernel = tensorir.build(tensorir.IRModule({name: func}))
        a = np.zeros(4, "i")
        kernel(a, 3)
        np.testing.assert_array_equal(a, 3)
        with pytest.raises(KernelError) as error:
            kernel(a, 0)
        assert str(error.value) == message


def test_a_long_body_is_compiled_in_pieces():
    step = """
    x{0} = A[0]
    for i in range(4):
        assert x{0} < limit, "too large"
        A[i] = A[i] + x{0} % 3 + 1"""
    mod = tensorir.parse(
        '@T.prim_func\ndef main(A: T.Buffer((4,), "int32"), limit: T.int32):'
        + "".join(map(step.format, range(60)))
    )
    kernel = tensorir.build(mod)
    assert kernel.get_source().count("define ") > 3
    got, expected = np.arange(4, dtype="i"), np.arange(4, dtype="i")
    kernel(got, 1000)
    tensorir.interpret(mod, expected, 1000)
    np.testing.assert_array_equal(got, expected)
    with pytest.raises(KernelError, match="too large"):
        kernel(np.arange(4, dtype="i"), 50)


@pytest.mark.slow
def test_a_sum_of_ten_thousand_terms():
    total = " + ".join(f"A[{i % 500}]" for i in range(10_000))
    kernel = build(
        f'@T.prim_func\ndef main(A: T.Buffer((500,), "float32")) -> T.float32:\n    return {total}'
    )
    assert kernel(np.arange(500, dtype="f")) == 20 * sum(range(500))


def test_a_gpu_loop_is_refused():
    with pytest.raises(BuildError, match=r"threadIdx\.x"):
        build("""
@T.prim_func
def main(A: T.Buffer((8,), "int32")):
    for i in T.thread_binding(8, thread="threadIdx.x"):
        A[i] = 0
""")
