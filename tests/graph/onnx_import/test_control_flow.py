"""Branches, loops, sequences, functions and the user's own operators."""

import numpy as np
import pytest
from support.tools import needs_packages

pytestmark = needs_packages("onnx", "onnxruntime")
pytest.importorskip("onnx")

from graph.onnx_import.models import check, evaluator, floats, parsed  # noqa: E402

import tensorir  # noqa: E402
from tensorir import graph  # noqa: E402
from tensorir.errors import ArgumentError, ModelError  # noqa: E402
from tensorir.graph import ops  # noqa: E402


def branching(condition, then, otherwise, inputs="float[n] x, bool c"):
    return parsed(f"""g ({inputs}) => (y) <int64 one = {{1}}, int64[1] first = {{0}}> {{
        {condition}
        y = If(c) <then_branch = t () => (a) {{ {then} }}, else_branch = e () => (b) {{ {otherwise} }}>
    }}""")


def test_a_branch_that_is_never_taken_is_not_converted():
    condition = "s = Shape(x) r = Size(s) c = Equal(r, one)"
    model = branching(condition, "a = Neg(x)", "b = local.Unknown(x)", "float[n] x")
    np.testing.assert_array_equal(evaluator(graph.from_onnx(model))(floats(3))[0], -floats(3))


def test_a_condition_that_is_data_selects():
    model = branching("", "a = Neg(x)", "b = Exp(x)")
    check(model, *({"x": floats(3), "c": np.array(c)} for c in (True, False)))


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("a = Concat<axis = 0>(x, x)", "shape of its result depends on its condition"),
        ("i = Cast<to = 7>(x) a = Gather(x, i)", "could be out of range"),
    ],
)
def test_a_branch_that_cannot_always_run_is_refused(then, cause):
    with pytest.raises(ModelError, match=f"If, at y: .*{cause}"):
        graph.from_onnx(branching("", then, "b = Exp(x)"))


def test_a_test_for_a_size_of_one_becomes_a_requirement():
    condition = "n = Size(x) c = Equal(n, one)"
    model = branching(condition, "a = Squeeze(x, first)", "b = Identity(x)", "float[n] x")
    g = check(model, {"x": floats(3)})
    with pytest.raises(ArgumentError):
        evaluator(g)(floats(1))


def looping(count, stop="more = Identity(go)", rows=True):
    row, output = (", float[n] row", ", rows") if rows else ("", "")
    return parsed(f"""g (float[n] x) => (y{output})
        <int64 count = {{{count}}}, bool yes = {{1}}, int64 two = {{2}}, float limit = {{9}}> {{
        y{output} = Loop(count, yes, x) <
            body = b (int64 i, bool go, float[n] old) => (bool more, float[n] new{row}) {{
                new = Add(old, x)
                f = Cast<to = 1>(i)
                row = Mul(old, f)
                {stop}
            }}>
    }}""")


def test_a_loop_is_unrolled_until_its_count_or_its_condition():
    assert check(looping(5), {"x": floats(3)}).results[1].shape[0] == 5
    assert check(looping(2**62, "more = Less(i, two)"), {"x": floats(3)}).results[1].shape[0] == 3
    y, rows = evaluator(graph.from_onnx(looping(0)))(floats(3))
    assert (y.tolist(), rows.shape) == (floats(3).tolist(), (0, 3))


def test_a_loop_may_stop_early_on_data_if_its_shapes_stay():
    stop = "top = ReduceMax<keepdims = 0>(new) more = Less(top, limit)"
    check(looping(6, stop, rows=False), *({"x": np.float32([1, n])} for n in (1, 4, 20)))
    with pytest.raises(ModelError, match="number of steps depends on data"):
        graph.from_onnx(looping(6, stop))


def test_a_long_loop_is_refused():
    with pytest.raises(ModelError, match="more than 1024 steps"):
        graph.from_onnx(looping(2000))


def test_a_scan_with_axes_and_directions():
    model = parsed("""g (float[n] start, float[n, 4] x) => (total, sums) {
        total, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[n] old, float[n] item) => (float[n] new, float[n] row) {
                new = Add(old, item)
                row = Neg(new)
            }>
    }""")
    check(model, {"start": floats(3), "x": floats(3, 4)})


def test_sequences_of_chunks_of_a_symbolic_axis():
    model = parsed("""g (float[n] x) => (y) <int64 two = {2}, int64 three = {3}, int64 first = {0}> {
        n = Size(x)
        more = Add(n, two)
        each = Div(more, three)
        parts = SplitToSequence(x, each)
        head = SequenceAt(parts, first)
        tail = SequenceErase(parts, first)
        turned = SequenceInsert(tail, head)
        y = ConcatFromSequence<axis = 0>(turned)
    }""")
    check(model, {"x": floats(9)}, {"x": floats(7)})


FUNCTIONS = """g (float[n] x) => (y) { h = local.Outer<slope = 0.5>(x) y = local.Inner(h) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <slope> (x) => (y) { h = local.Inner<alpha: float = @slope>(x) y = Add(h, x) }
    <domain: "local", opset_import: ["": 18]>
    Inner <alpha: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""


def test_functions_pass_attributes_on_and_have_defaults():
    x = -abs(floats(4))
    g = graph.from_onnx(parsed(FUNCTIONS))
    np.testing.assert_allclose(evaluator(g)(x)[0], x * 1.5 * 0.25)
    assert "# h/h/y" in str(g)


def test_a_python_function_replaces_an_operator():
    def shifted(x, alpha):
        return ops.relu(x) + alpha

    g = graph.from_onnx(parsed(FUNCTIONS), operators={"LeakyRelu": shifted})
    np.testing.assert_allclose(evaluator(g)(np.float32([-3, 1]))[0], [0.25, 2.75])


def test_a_prim_func_adds_an_operator():
    double = tensorir.parse("""
@T.prim_func
def double(A: T.Buffer(("n",), "float32"), B: T.Buffer(("n",), "float32")):
    for i in range(A.shape[0]):
        B[i] = A[i] * 2
""")
    model = parsed("g (float[n] x) => (y) { h = local.Double(x) y = Neg(h) }")
    built = graph.build(graph.from_onnx(model, operators={"local::Double": double}))
    np.testing.assert_array_equal(built(floats(5))[0], -2 * floats(5))
    with pytest.raises(ModelError, match="must be a PrimFunc or a Python function"):
        graph.from_onnx(model, operators={"local::Double": 2})
