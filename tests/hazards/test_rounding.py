"""A schedule keeps the bits, except where it reorders a reduction or an accumulation is fused."""

import ml_dtypes
import numpy as np
import pytest
from schedule.checks import assert_replays, refused
from schedule.programs import SYMBOLIC, alloc, block, kernel
from support import assert_round_trips
from support.gpu import each_dialect, runner

import tensorir
from tensorir import Schedule, te
from tensorir.lowering.common.fuse_multiply_add import has_fma

N = 67
needs_fma = pytest.mark.skipif(not has_fma(tensorir.Target()), reason="the CPU has no FMA")


def floats(count, shape=N, dtype="float32"):
    return np.random.default_rng(0).uniform(-1, 1, (count, *np.atleast_1d(shape))).astype(dtype)


def maps(*statements):
    blocks = [block(text.partition("[")[0].split()[-1], text, i=N) for text in statements]
    return kernel(alloc("P", N), *blocks, A=N, B=N, C=N)


def run(program, a, b, c):
    tensorir.build(getattr(program, "mod", program))(a, b, c := c.copy())
    return c


@pytest.mark.parametrize(
    ("statement", "wanted"),
    [
        ("C[vi] = A[vi] * B[vi] + A[vi]", lambda a, b, c: a * b + a),
        ("C[vi] = A[vi] - B[vi] * C[vi]", lambda a, b, c: a - b * c),
        ("C[vi] = A[vi] * B[vi] - C[vi]", lambda a, b, c: a * b - c),
        ("C[vi] = C[vi] * A[vi] + A[vi] * B[vi]", lambda a, b, c: c * a + a * b),
        ("C[vi] += A[vi] * B[vi] + B[vi] * B[vi]", lambda a, b, c: c + (a * b + b * b)),
        ('C[vi] += T.Cast("float32", A[vi] * B[vi])', lambda a, b, c: c + a * b),
    ],
)
def test_a_product_is_rounded(statement, wanted):
    arrays, sch = floats(3), Schedule(maps(statement))
    np.testing.assert_array_equal(run(sch, *arrays), wanted(*arrays))
    sch.vectorize(*sch.get_loops("C"))
    np.testing.assert_array_equal(run(sch, *arrays), wanted(*arrays))


@needs_fma
@pytest.mark.parametrize(
    ("statement", "sign"),
    [
        ("C[vi] += A[vi] * B[vi]", 1),
        ("C[vi] = A[vi] * B[vi] + C[vi]", 1),
        ("C[vi] -= A[vi] * B[vi]", -1),
        ("C[vi] = T.fma(A[vi], B[vi], C[vi])", 1),
    ],
)
def test_an_accumulation_is_fused(statement, sign):
    a, b, c = floats(3)
    fused = (c + sign * a.astype("float64") * b).astype("float32")
    assert (fused != c + sign * a * b).any()
    np.testing.assert_array_equal(run(maps(statement), a, b, c), fused)


@pytest.mark.parametrize("step", ["compute_inline", "reverse_compute_inline"])
@pytest.mark.parametrize(
    ("producer", "consumer"),
    [
        ("P[vi] = A[vi] * B[vi]", "C[vi] = P[vi] + A[vi]"),
        ("P[vi] = A[vi] * B[vi]", "C[vi] += P[vi]"),
        ("P[vi] = C[vi] + A[vi] * B[vi]", "C[vi] = P[vi]"),
        ("P[vi] = C[vi]", "C[vi] = P[vi] - A[vi] * B[vi]"),
        ("P[vi] = A[vi]", "x = P[vi] * B[vi]\nC[vi] += x"),
    ],
)
def test_inlining_keeps_the_rounding(step, producer, consumer):
    func = kernel(
        alloc("P", N), block("P", producer, i=N), block("C", consumer, i=N), A=N, B=N, C=N
    )
    sch, arrays = Schedule(func), floats(3)
    getattr(sch, step)("P" if step == "compute_inline" else "C")
    assert_round_trips(sch.mod)
    np.testing.assert_array_equal(run(sch, *arrays), run(func, *arrays))


@pytest.mark.parametrize("call", ["T.pow(A[vi], P[vi])", "T.sin(P[vi])", "T.exp(P[vi]) * A[vi]"])
@pytest.mark.parametrize("value", [2.0, 0.5, -1.0, 3.0, 0.7])
def test_a_constant_argument_gives_the_same_bits_as_data(call, value):
    constant = maps(f"C[vi] = {call}".replace("P[vi]", f"T.float32({value})"))
    loaded = maps(f"C[vi] = {call}".replace("P[vi]", "B[vi]"))
    a, b, c = floats(3)
    a[:4], b[:] = (-0.0, -np.inf, np.inf, np.nan), value
    wanted, got = (
        np.nan_to_num(run(func, a, b, c), nan=7).view("u4") for func in (loaded, constant)
    )
    np.testing.assert_array_equal(got, wanted)


def test_softmax_of_large_scaled_scores_is_finite():
    x = te.placeholder((4, 96), name="X")
    scaled = te.compute(x.shape, lambda i, j: x[i, j] * 0.7, name="scaled")
    k = te.reduce_axis((0, 96), name="k")
    top = te.compute((4,), lambda i: te.max(scaled[i, k], axis=k), name="top")
    y = te.compute(x.shape, lambda i, j: te.exp(scaled[i, j] - top[i]), name="Y")
    scores = floats(1, (4, 96))[0] * np.float32(1e12)
    got = tensorir.build(tensorir.auto_schedule(te.create_prim_func([x, y])).mod).apply(scores)
    np.testing.assert_array_equal(got, scores == scores.max(1, keepdims=True))


EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    7.0,
    -7.0,
    0.1,
    5.5,
    -2.0,
    6e4,
    4e9,
    -4e9,
    1e-40,
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("op", "function"), [("//", np.floor_divide), ("%", np.remainder)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floor_division_of_floats_is_numpys(dtype, op, function):
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    a, b = (x.ravel().astype(kind) for x in np.meshgrid(EDGES, EDGES))
    layout = f"{a.size}: {dtype}"
    func = kernel(block("C", f"C[vi] = A[vi] {op} B[vi]", i=a.size), A=layout, B=layout, C=layout)
    sch = Schedule(func)
    sch.vectorize(sch.split(*sch.get_loops("C"), [None, 8])[1])
    wanted = function(a, b).astype("float64")
    for call in (
        lambda *x: tensorir.interpret(func, *x),
        tensorir.build(func),
        tensorir.build(sch.mod),
    ):
        call(a, b, c := np.zeros_like(a))
        np.testing.assert_array_equal(c.astype("float64"), wanted)
        assert (np.signbit(c.astype("float64")) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("size", [3000, SYMBOLIC.replace("32", "64")])
@pytest.mark.parametrize(
    "statement",
    [
        "B[i] = (i * i * i * c + i) % c",
        "B[i] = A[(i * i * i * c + i) % c % 3000]",
        "B[i] = i * c * c // c",
    ],
)
def test_a_hash_of_a_loop_variable_wraps(size, statement):
    mod = tensorir.parse(f"""
@T.prim_func
def main(a: T.handle, b: T.handle):
    n = {size if isinstance(size, str) else f"T.meta_var(T.int64({size}))"}
    A, B = T.match_buffer(a, (3000,), "int64"), T.match_buffer(b, (n,), "int64")
    c = T.meta_var(T.int64(2654435761))
    for i in range(n):
        {statement}
""")
    a, (wanted, got) = np.arange(3000), np.zeros((2, 3000), "int64")
    tensorir.interpret(mod, a, wanted)
    tensorir.build(mod)(a, got)
    assert (wanted != a).any()
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("start", "value"), [("seed", "i * 1000003 % 1000003"), (2**24, "i * j * 1000003 % 1000003")]
)
def test_a_hash_of_a_loop_with_a_large_start_wraps(start, value):
    mod = tensorir.parse(f"""
@T.prim_func
def main(b: T.handle, seed: T.int64):
    n = T.int64()
    B = T.match_buffer(b, (n, n), "int64")
    for i in range({start}, {start} + n):
        for j in range({start}, {start} + n):
            B[i - {start}, j - {start}] = {value}
""")
    wanted, got = np.zeros((2, 4, 4), "int64")
    tensorir.interpret(mod, wanted, 2**50)
    tensorir.build(mod)(got, 2**50)
    assert wanted.all()
    np.testing.assert_array_equal(got, wanted)


def narrow_sum(dtype, shape, axis):
    x, k = te.placeholder(shape, dtype, "X"), te.reduce_axis((0, shape[axis]), "k")
    total = te.compute(
        (shape[1 - axis],), lambda i: te.sum(x[(i, k) if axis else (k, i)], axis=k), "S"
    )
    return te.create_prim_func([x, total])


@pytest.mark.parametrize("shape", [(1, 2**17), (6, 8192)])
def test_an_automatic_float16_sum_does_not_overflow(shape):
    x = np.resize(np.float16([1000, -1000]), shape)
    kernel = tensorir.build(tensorir.auto_schedule(narrow_sum("float16", shape, 1)).mod)
    np.testing.assert_array_equal(kernel.apply(x), 0)


@each_dialect
def test_an_automatic_float16_sum_on_a_gpu_does_not_overflow(target):
    x, total = np.resize(np.float16([1000, -1000]), (2, 32768)), np.ones(2, "float16")
    runner(tensorir.auto_schedule(narrow_sum("float16", x.shape, 1), target), target)(x, total)
    np.testing.assert_array_equal(total, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("update", "init"),
    [
        ("S[vi] += A[vi, vk]", "S[vi] = 1.0"),
        ("S[vi] += A[vi, vk]", None),
        ("S[vi] -= A[vi, vk] * -A[vi, vk]", "S[vi] = 1.0"),
        ('S[vi] += T.Cast("float32", A[vi, vk])', "S[vi] = 1.0"),
        ("total = S[vi] + A[vi, vk]\nS[vi] = total", "S[vi] = 1.0"),
    ],
)
def test_an_automatic_narrow_sum_is_rounded_once(dtype, update, init):
    func = kernel(block("S", update, init, i=3, k=5000), A=f"3, 5000: {dtype}", S=f"3: {dtype}")
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    sch, total = tensorir.auto_schedule(func), np.ones(3, kind)
    assert_replays(func, sch)
    tensorir.build(sch.mod)(np.ones((3, 5000), kind), total)
    np.testing.assert_array_equal(total.astype("float32"), np.float32(5001).astype(kind))


def test_only_a_narrow_sum_can_be_widened():
    sch = Schedule(narrow_sum("float32", (2, 8), 1))
    sch.cache_write("S", 0, "local")
    with refused(sch, "is not a sum or a product of floats narrower than float32"):
        sch.widen_accumulator("S")
