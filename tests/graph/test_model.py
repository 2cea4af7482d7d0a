"""Built models: their calls, their state and their kernels."""

import io
import pickle
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.graphs import graph_of, random, weight
from support.random_graphs import RandomGraph, softmax

import tensorir
from tensorir import ArgumentError, BuildError, KernelError, ScheduleError, graph
from tensorir.graph import ops
from tensorir.graph.backend import compiling
from tensorir.graph.ir import sizes
from tensorir.graph.ir.values import located

TABLE, W = random([10, 8]), random([8, 8])
HOSTILE = "</pre><script>alert(1)</script>\n\x1b[2J"


def small_graph():
    n = sizes.symbol("n", 0, 100)
    ids, x = ops.placeholder("ids", [n], "int64"), ops.placeholder("x", [n, 8], "float32")
    with located(HOSTILE):
        y = ops.relu(ops.matmul(ops.take(ops.constant(TABLE), ids, 0) + x, ops.constant(W)))
    return graph_of([ids, x], y, x)


def expected(ids, x):
    return np.maximum((TABLE[ids] + x) @ W, 0)


def inputs(n):
    return np.arange(n) % 10, random([n, 8])


@pytest.fixture(scope="module")
def model():
    return graph.build(small_graph())


@pytest.mark.parametrize("n", [0, 1, 7, 100])
def test_one_build_serves_every_size(model, n):
    ids, x = inputs(n)
    y, same = model(ids, x)
    np.testing.assert_allclose(y, expected(ids, x), atol=1e-5)
    assert np.array_equal(same, x) and not np.shares_memory(same, x)


def test_inputs_may_be_named_strided_or_read_only(model):
    ids, x = np.broadcast_to(np.int64(3), [4]), random([8, 8]).T[::-2]
    np.testing.assert_allclose(model(x=x, ids=ids)[0], expected(ids, x), atol=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m, i, x: m(i, x[:, :5]), r'"x" expects the shape \[n, 8\], but got \[3, 5\]'),
        (lambda m, i, x: m(i[:2], x), r'got \[3, 8\]\n  Here n = 2, from "ids"'),
        (lambda m, i, x: m(i, x[0]), r'"x" expects the shape'),
        (lambda m, i, x: m(*inputs(101)), "n = 101, but the model takes only 0 to 100"),
        (lambda m, i, x: m(i, x.astype("float64")), '"x" expects float32, but got float64'),
        (lambda m, i, x: m(i, x.astype(">f4")), '"x" expects float32, but got >f4'),
        (lambda m, i, x: m(i, "text"), '"x" expects an array'),
        (lambda m, i, x: m(i), 'lacks the input "x"'),
        (lambda m, i, x: m(i, x, x), r"takes only the inputs \(ids, x\)"),
        (lambda m, i, x: m(i, y=x), 'has no input "y"'),
        (lambda m, i, x: m(i, x, ids=i), '"ids" is given twice'),
    ],
)
def test_a_wrong_call_names_its_cause(model, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(model, *inputs(3))


@pytest.mark.parametrize("index", [10, -1, 2**40])
def test_an_index_out_of_range_fails_the_call(model, index):
    with pytest.raises(KernelError, match=f"the index is {index}"):
        model(np.array([index]), random([1, 8]))


def test_an_index_is_checked_against_its_own_axis():
    x, at = ops.placeholder("x", [4, 6], "float32"), ops.placeholder("at", [2], "int64")
    model = graph.build(
        graph_of(
            [x, at],
            *(
                ops.take(ops.slice_axis(x, 1, 2, n), ops.take(at, ops.full([1], k, "int64"), 0), 1)
                for k, n in enumerate([3, 1])
            ),
        )
    )
    data = random([4, 6])
    assert np.array_equal(np.hstack(model(data, np.array([2, 0]))), data[:, [4, 2]])
    for wrong in [3, 0], [0, 1]:
        with pytest.raises(KernelError, match="out of bounds"):
            model(data, np.array(wrong))


def test_an_index_into_a_uniform_table_is_checked_too():
    at = ops.placeholder("at", [2], "int64")
    model = graph.build(graph_of([at], ops.take(ops.constant(np.ones((5, 3), "float32")), at, 0)))
    assert model(np.array([4, 0]))[0].sum() == 6
    with pytest.raises(KernelError, match="the index is 5"):
        model(np.array([0, 5]))


def test_sizes_that_must_agree_are_checked_in_each_call():
    a, b = (ops.placeholder(name, [sizes.symbol(name)], "float32") for name in "ab")
    model = graph.build(
        graph_of([a, b], a + b + ops.slice_axis(ops.constant(W[0]), 0, 0, a.shape[0]))
    )
    np.testing.assert_allclose(model(W[1, :3], W[2, :3])[0], W[:3, :3].sum(0), atol=1e-6)
    for lengths, message in [((3, 4), "b == a"), ((9, 9), "a <= 8")]:
        with pytest.raises(ArgumentError, match=f"needs {message}"):
            model(*(random([n]) for n in lengths))


def test_threads_call_one_model_at_once(model):
    calls = [inputs(n % 100) for n in range(400)]
    with ThreadPoolExecutor(8) as threads:
        for call, (y, _) in zip(calls, threads.map(lambda x: model(*x), calls), strict=True):
            np.testing.assert_allclose(y, expected(*call), atol=1e-5)


def test_state_and_updated_inputs():
    total, x = ops.state("total", np.float32([1, 2])), ops.placeholder("x", [2], "float32")
    other = ops.placeholder("other", [2], "float32")
    model = graph.build(graph_of([x, other], total, updates=[(total, total + other), (x, total)]))
    wide, ones = np.zeros(4, "float32"), np.ones(2, "float32")
    assert model(wide[::2], ones)[0].tolist() == [1, 2] and wide.tolist() == [1, 0, 2, 0]
    model.profile(wide[::2], ones)
    assert model.state["total"].tolist() == [2, 3] and wide.tolist() == [1, 0, 2, 0]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: model(np.zeros(2, "float32"), ones), range(500)))
    assert model.state["total"].tolist() == [502, 503]
    model.reset()
    assert model.state["total"].tolist() == [1, 2]
    with pytest.raises(ArgumentError, match='updates input "x", which overlaps "other"'):
        model(wide[:2], wide[1:3])
    with pytest.raises(ArgumentError, match="read-only"):
        model(np.broadcast_to(np.float32(0), [2]), ones)


def test_an_input_may_be_the_models_own_state():
    state, x = ops.state("s", np.float32([1, 2])), ops.placeholder("x", [2], "float32")
    new = ops.scatter(state, [ops.constant(np.int64([1]))], ops.full([1], 9, "float32"), "replace")
    model = graph.build(graph_of([x], new - x, updates=[(state, new)]))
    assert model(model.state["s"])[0].tolist() == [0, 7]


def test_the_steps_of_an_unrolled_loop_share_a_kernel():
    x, data = ops.placeholder("x", [sizes.symbol("n"), 20, 8], "float32"), random([3, 20, 8])
    y, wanted = ops.squeeze(ops.slice_axis(x, 1, 0, 1), 1), data[:, 0]
    for step in range(19, 0, -2):
        y = ops.matmul(y, ops.constant(W)) * (1 / step) + ops.squeeze(
            ops.slice_axis(x, 1, step, 1), 1
        )
        wanted = wanted @ W / step + data[:, step]
    model = graph.build(graph_of([x], y))
    assert len(model.kernels) <= 3 and "check_bounds" not in tensorir.lower(model.mod).script()
    np.testing.assert_allclose(model(data)[0], wanted, atol=1e-5)


def test_a_broadcast_row_of_an_empty_tensor_is_not_read():
    x = ops.placeholder("x", [sizes.symbol("n"), 4], "float32")
    y = ops.elementwise("exp", ops.reindex(x, x.shape, lambda i, j: [0, j]))
    assert graph.build(graph_of([x], y))(random([0, 4]))[0].shape == (0, 4)


@pytest.mark.slow
def test_a_strided_convolution_of_any_image_size_is_scheduled():
    x = ops.placeholder("x", [1, 32, sizes.symbol("h", 3), sizes.symbol("w", 3)], "float32")
    model = graph.build(
        graph_of([x], ops.conv(x, weight(32, 32, 3, 3), [2, 2], [1, 1], [0, 0], [0, 0]))
    )
    assert "unscheduled" not in model.explain(*model.kernels)


def test_a_model_does_not_depend_on_its_graph_after_the_build():
    w = W.copy()
    x = ops.placeholder("x", [8, 8], "float32")
    model = graph.build(graph_of([x], x + ops.constant(w)))
    w[:] = 0
    assert np.array_equal(model(np.zeros_like(W))[0], W)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 1e-5), ("float16", 2e-3), (ml_dtypes.bfloat16, 2e-2)]
)
def test_attention_with_a_cache_and_a_row_that_is_all_masked(dtype, tolerance):
    new, past = sizes.symbol("new", 1), sizes.symbol("past")
    q, cache = (
        ops.placeholder("q", [4, new, 16], dtype),
        ops.placeholder("cache", [2, past, 16], dtype),
    )
    keys = ops.concat([cache, ops.slice_axis(q, 0, 0, 2)], 1)
    model = graph.build(
        graph_of([q, cache], ops.attention(q, keys, keys, 0.25, causal_offset=past - 1))
    )
    for count, length in (1, 0), (1, 70), (40, 0), (19, 33):
        a, b = random([4, count, 16]).astype(dtype), random([2, length, 16]).astype(dtype)
        k = np.concatenate([b, a[:2]], 1).astype(float).repeat(2, 0)
        scores = np.where(
            np.tri(count, count + length, length - 1), a.astype(float) @ k.mT / 4, -np.inf
        )
        with np.errstate(invalid="ignore"):
            wanted = np.nan_to_num(softmax(scores, -1)) @ k
        np.testing.assert_allclose(model(a, b)[0].astype(float), wanted, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 22])
def test_random_graphs(seed):
    case = RandomGraph(seed)
    model = graph.build(case.graph())
    case.check(lambda arrays, symbols: model(*arrays))


def test_an_operator_may_be_a_function_with_several_results():
    func = tensorir.parse("""
@T.prim_func
def histogram(Index: T.Buffer(("n",), "int64"), Counts: T.Buffer((4,), "int32"), Twice: T.Buffer(("n",), "int64")):
    for i in range(Index.shape[0]):
        Counts[Index[i]] += 1
        Twice[i] = Index[i] * 2
""")
    x = ops.placeholder("x", [sizes.symbol("n")], "int64")
    counts, twice = ops.call(func, [ops.flip(x, 0)])
    model = graph.build(graph_of([x], counts + 1, twice))
    for _ in range(2):
        assert [y.tolist() for y in model(np.array([3, 0, 3]))] == [[2, 1, 1, 3], [6, 0, 6]]
    with pytest.raises(tensorir.ModelError, match=r"Index of histogram must be int64\[n\]"):
        ops.call(func, [ops.cast(x, "int32")])


def test_a_model_says_how_to_store_it(model):
    with pytest.raises(tensorir.TensorIRError, match="export_library"):
        pickle.dumps(model)


def test_the_kernels_print_and_parse(model):
    assert list(tensorir.parse(model.mod.script())) == model.kernels
    name = model.kernels[-2]
    assert name in model.explain() and "sch.vectorize" in model.explain(name)
    with pytest.raises(ArgumentError, match=f'Did you mean "{name}"'):
        model.explain(name + "x")


def test_a_profile_lists_every_kernel_and_keeps_names_as_text(model, tmp_path):
    profile = model.profile(*inputs(50))
    assert sorted(row.kernel for row in profile) == sorted(model.kernels)
    assert sum(row.share for row in profile) == pytest.approx(1)
    profile.save(tmp_path / "profile.html")
    page = (tmp_path / "profile.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;alert" in page
    assert "\x1b" not in f"{profile}{model.explain()}{small_graph()}"


def test_a_kernel_takes_the_users_schedule(model):
    name = next(x for x in model.kernels if x.startswith("matmul"))
    sch = model.schedule(name, fresh=True)
    sch.unroll(sch.get_loops("matmul")[-1])
    mine, call = model.with_schedules({name: sch}), inputs(9)
    assert tensorir.structural_equal(mine.schedule(name).mod, sch.mod)
    assert "sch.vectorize" in model.explain(name) and "sch.vectorize" not in mine.explain(name)
    np.testing.assert_allclose(mine(*call)[0], expected(*call), atol=1e-5)

    with pytest.raises(ScheduleError, match="not a schedule of the kernel"):
        model.with_schedules({name: model.schedule(model.kernels[0], fresh=True)})
    sch.transform_layout("matmul", "X1", lambda i, j: (j, i))
    with pytest.raises(ScheduleError, match="must keep the layouts"):
        model.with_schedules({name: sch})


def test_a_second_build_takes_its_kernels_from_the_cache(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TENSORIR_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", Terminal())
    x = ops.placeholder("x", [8, 8], "float32")
    graph.build(graph_of([x], x * weight(8)))
    assert "compiling" in sys.stderr.getvalue()
    monkeypatch.setattr(compiling.Worker, "compile", None)
    assert np.array_equal(graph.build(graph_of([x], x * ops.constant(W[0])))(W)[0], W * W[0])


@pytest.mark.slow
def test_trials_go_to_the_heaviest_kernels(tmp_path):
    x, w = ops.placeholder("x", [sizes.symbol("n"), 4], "float32"), random([300, 64])
    wide = ops.matmul(
        ops.broadcast_to(ops.mean(x, [1], keep=True), [x.shape[0], 300]) + 1, ops.constant(w)
    )
    source, path = graph_of([x], ops.elementwise("tanh", wide)), tmp_path / "records.db"
    with pytest.raises(BuildError, match="needs a value for the size n"):
        graph.build(source, trials=4)
    model, data = (
        graph.build(source, trials=4, database=path, sizes={"n": 500}, progress=False),
        random([5, 4]),
    )
    np.testing.assert_allclose(
        model(data)[0], np.tanh((data.mean(1, keepdims=True) + 1) * w.sum(0)), atol=1e-4
    )
    with sqlite3.connect(path) as records:
        (script,) = (line for line in records.iterdump() if "prim_func" in line)
    assert "tanh" in script
    assert tensorir.structural_equal(graph.build(source, database=path).mod, model.mod)
