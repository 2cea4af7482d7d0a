"""Symbolic dimensions, and the arithmetic on them that exporters write."""

import time

import numpy as np
import pytest
from support.tools import needs_packages

pytestmark = needs_packages("onnx", "onnxruntime")
pytest.importorskip("onnx")

from graph.onnx_import.models import check, evaluator, floats, parsed  # noqa: E402

from tensorir import graph  # noqa: E402
from tensorir.errors import ArgumentError, ModelError  # noqa: E402
from tensorir.graph.ir.operators import Constant, Formula  # noqa: E402

NUMBERS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3}, int64 five = {5},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1}, float half = {0.5}"""


def shapes_of(g):
    return [str(list(x.shape)) for x in g.results]


def test_a_reshape_to_a_computed_shape_is_a_view():
    model = parsed(f"""g (float[batch, seq, 12] x) => (y) <{NUMBERS}, int64[1] heads = {{3}}> {{
        shape = Shape(x)
        batch = Gather(shape, zero)
        batches = Unsqueeze(batch, first)
        lengths = Slice(shape, second, rest)
        wanted = Concat<axis = 0>(batches, lengths, heads, rest)
        y = Reshape(x, wanted)
    }}""")
    g = check(model, {"x": floats(2, 5, 12)}, {"x": floats(1, 1, 12)})
    assert (shapes_of(g), len(g.values()), g.conditions) == (["[batch, seq, 3, 4]"], 2, set())


def test_the_guard_around_expand_is_folded():
    model = parsed(f"""g (float[batch, seq] x) => (y) <{NUMBERS}> {{
        lengths = Shape<start = 1>(x)
        wanted = Concat<axis = 0>(lengths, rest, lengths)
        rank = Shape(wanted)
        ones = ConstantOfShape<value = int64[1] {{1}}>(rank)
        marks = Mul(ones, rest)
        is_kept = Equal(wanted, marks)
        shape = Where(is_kept, ones, wanted)
        y = Expand(x, shape)
    }}""")
    assert shapes_of(check(model, {"x": floats(2, 3)})) == ["[seq, batch, seq]"]


@pytest.mark.parametrize(
    ("lines", "length"),
    [
        ("m = Div(n, three)", "(n // 3)"),
        ("m = Min(n, five)", "min(5, n)"),
        ("f = Cast<to = 1>(n) h = Mul(f, half) c = Ceil(h) m = Cast<to = 7>(c)", "((n + 1) // 2)"),
        ("r = Mod(n, three) m = Sub(n, r)", None),
        ("a = Sub(five, n) q = Div(a, two) m = Add(q, n)", None),
        ("a = Neg(n) r = Mod<fmod = 1>(a, three) m = Abs(r)", None),
        ("c = Less(n, five) m = Where(c, two, n)", None),
        ("c = Equal(n, two) d = Greater(n, five) e = Or(c, d) m = Cast<to = 7>(e)", None),
        ("s = Shape(x) t = Tile(s, counts) m = ReduceProd<keepdims = 0>(t)", "n * n"),
    ],
)
def test_arithmetic_on_a_size_gives_a_shape(lines, length):
    model = parsed(f"""g (float[n] x) => (y, m) <{NUMBERS}, int64[1] counts = {{2}}> {{
        n = Size(x)
        {lines}
        y = Range(zero, m, one)
    }}""")
    g = check(model, *({"x": floats(n)} for n in (0, 1, 2, 5, 8)))
    assert length is None or shapes_of(g)[0] == f"[{length}]"


def test_a_size_can_be_data():
    model = parsed("""g (float[n] x) => (y, s) {
        s = Shape(x)
        f = Cast<to = 1>(s)
        root = Sqrt(f)
        y = Div(x, root)
    }""")
    check(model, {"x": floats(3)}, {"x": floats(9)})


def test_a_slice_of_a_table_requires_that_the_length_fits():
    text = f"""g (float[seq] x) => (y) <{NUMBERS}> {{
        length = Shape(x)
        rows = Slice(table, first, length)
        y = Add(x, rows)
    }}"""
    g = check(parsed(text, table=floats(100)), {"x": floats(100)}, {"x": floats(0)})
    assert (shapes_of(g), [*map(str, g.conditions)]) == (["[seq]"], ["seq <= 100"])
    with pytest.raises(ArgumentError, match="seq <= 100"):
        evaluator(g)(floats(101))


def test_a_range_is_a_formula():
    model = parsed(f"""g (float[past] cache, float[seq] x) => (y) <{NUMBERS}> {{
        past = Size(cache)
        seq = Size(x)
        total = Add(past, seq)
        y = Range(past, total, one)
    }}""")
    g = check(model, {"cache": floats(4), "x": floats(3)})
    assert shapes_of(g) == ["[seq]"] and [type(x.op) for x in g.values()] == [Formula]


def test_dimensions_that_must_be_equal_become_one():
    model = parsed("g (float[a, 3] x, float[?, c] z) => (y) { y = Add(x, z) }")
    g = check(model, {"x": floats(2, 3), "z": floats(2, 3)})
    assert [str(x.shape) for x in g.inputs] == ["(a, 3)"] * 2 and not g.conditions


def test_a_dimension_named_by_arithmetic_is_checked():
    model = parsed("""g (float[past] cache, float[seq] x, float["past + 1"] mask) => (y) {
        whole = Concat<axis = 0>(cache, x)
        y = Mul(whole, mask)
    }""")
    g = check(model, {"cache": floats(4), "x": floats(3), "mask": floats(7)})
    with pytest.raises(ArgumentError):
        evaluator(g)(floats(4), floats(3), floats(6))


TWO_INPUTS = "g (float[batch, seq, 4] x, float[batch, ?] z) => (x, z) {}"


@pytest.mark.parametrize(
    ("shapes", "wanted"),
    [
        ({"batch": 2}, ["[2, seq, 4]", "[2, z_1]"]),
        ({"x": (1, 7, 4)}, ["[1, 7, 4]", "[1, z_1]"]),
        ({"z": ["batch", "seq"], "seq": np.int64(3)}, ["[batch, 3, 4]", "[batch, 3]"]),
    ],
)
def test_shapes_fixes_sizes(shapes, wanted):
    assert shapes_of(graph.from_onnx(parsed(TWO_INPUTS), shapes=shapes)) == wanted


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"bacth": 2}, "(?s)no input or dimension called 'bacth'.*batch"),
        ({"batch": -1}, "not a size"),
        ({"x": 3}, "must be a tuple"),
        ({"x": (1, 7)}, "has 3 axes, not 2"),
        ({"x": (1, 7, 5)}, "gives 5 for a dimension that is 4"),
        ({"batch": 2, "z": (3, 1)}, "gives 3 for a dimension that is 2"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, cause):
    with pytest.raises(ModelError, match=cause):
        graph.from_onnx(parsed(TWO_INPUTS), shapes=shapes)


def test_an_input_without_a_shape_needs_one():
    model = parsed("g (float[] x) => (y) { y = Relu(x) }")
    with pytest.raises(ModelError, match="no shape for the input 'x'"):
        graph.from_onnx(model)
    assert shapes_of(graph.from_onnx(model, shapes={"x": ("n", 2)})) == ["[n, 2]"]


def test_arithmetic_on_weights_is_left_to_the_compiler():
    text = "g (float[20] x) => (y) { t = Transpose(w) s = Mul(t, t) y = MatMul(x, s) }"
    g = check(parsed(text, w=floats(30, 20)), {"x": floats(20)})
    assert [x.shape for x in g.values() if isinstance(x.op, Constant)] == [(30, 20)]


def test_a_deep_model_imports_in_linear_time():
    def seconds(depth):
        layers = (
            f"s{n} = Shape(x{n}) r{n} = Relu(x{n}) x{n + 1} = Reshape(r{n}, s{n})"
            for n in range(depth)
        )
        model = parsed(f"g (float[b, 8] x0) => (x{depth}) {{ {' '.join(layers)} }}")
        start = time.process_time()
        assert len(graph.from_onnx(model).values()) > depth
        return time.process_time() - start

    assert seconds(1200) < 40 * seconds(120)
