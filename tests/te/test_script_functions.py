"""The functions of `T`, applied to the values of `te`."""

import gc
import weakref

import numpy as np
from support import assert_matches_numpy

import tensorir
from tensorir import te
from tensorir.script import tir as T

A, N = te.placeholder((8,), name="A"), te.placeholder((8,), "int32", "N")
S = te.placeholder((), name="S")
a, n = np.linspace(-3, 4.5, 8, dtype="float32"), np.int32([5, -2, 0, 7, 3, -9, 1, 2])
s = np.array(0.5, "float32")

CASES = [
    (lambda i: T.max(A[i], 0), np.maximum(a, 0)),
    (lambda i: T.abs(N[i]), abs(n)),
    (lambda i: T.Cast("int32", A[i]), a.astype("int32")),
    (lambda i: T.cast(value=A[i], dtype=T.int32), a.astype("int32")),
    (lambda i: T.Select(N[i] > 0, A[i], S), np.where(n > 0, a, s)),
    (lambda i: T.float32(N[i]), n),
    (lambda i: T.q_multiply_shift(N[i], 1 << 30, 31, 0), (n + 1) // 2),
    (lambda i: T.float32(2) * A[i] + T.float32(2) ** A[i], 2 * a + 2**a),
    (lambda i: T.reinterpret("int32", A[i]), a.view("int32")),
    (lambda i: T.Shuffle([T.float32x4(A[i]), S], [4]), np.full(8, s)),
    (lambda i: A[T.min(T.abs(N[i]), 7)], a[np.minimum(abs(n), 7)]),
    (lambda i: (np.int64(2) == T.abs(N[i])).astype("int8"), abs(n) == 2),
    (lambda i: ~T.int32(A[i]).equal(N[i]) | (T.exp(S) > 9), a.astype("int32") != n),
    (lambda i: ~T.abs(N[i]) & 6, ~abs(n) & 6),
    # The right side is out of bounds unless "&" skips it.
    (lambda i: (T.int32(i) < 7) & (T.abs(N[i + 1]) > 2), [*(abs(n[1:]) > 2), False]),
]


def test_functions_and_operators_mix():
    outputs = [te.compute((8,), element) for element, _ in CASES]

    def prepare(*arrays):
        for array, value in zip(arrays, (a, n, s), strict=False):
            array[...] = value

    def reference(*arrays):
        for array, (_, expected) in zip(arrays[3:], CASES, strict=True):
            array[...] = expected

    func = te.create_prim_func([A, N, S, *outputs])
    for program in func, tensorir.auto_schedule(func).mod:
        assert_matches_numpy(program, reference, prepare)


def test_an_external_function_of_a_temporary():
    B = te.compute((8,), lambda i: A[i] + 1)
    C = te.compute((8,), lambda i: T.call_pure_extern("float32", "cbrtf", B[i]))
    assert C.op.input_tensors == [B]
    func = te.create_prim_func([A, C])
    for program in func, tensorir.auto_schedule(func).mod:
        np.testing.assert_allclose(tensorir.build(program).apply(a), np.cbrt(a + 1), rtol=1e-5)


def test_a_combiner_may_use_them_and_read_a_tensor():
    capped = te.comm_reducer(lambda x, y: T.min(T.max(x, y), S), T.min_value)
    k = te.reduce_axis((0, 8))
    func = te.create_prim_func([A, S, te.compute((), lambda: capped(T.abs(A[k]), axis=k))])
    assert tensorir.build(func).apply(a, s) == s


def test_a_function_does_not_keep_its_tensors_alive():
    X = te.placeholder((8,))
    func = te.create_prim_func([X, te.compute((8,), lambda i, X=X: T.exp(X[i]))])
    reference = weakref.ref(X)
    del X
    gc.collect()
    assert reference() is None and func.params
