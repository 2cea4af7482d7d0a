"""The interface of onnx.backend, and the standard's operator cases."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.tools import needs_packages

pytestmark = needs_packages("onnx")
onnx = pytest.importorskip("onnx")

import ml_dtypes  # noqa: E402
from graph.onnx_import.models import evaluator, floats, parsed  # noqa: E402

from tensorir.errors import ArgumentError, ModelError  # noqa: E402
from tensorir.graph import onnx_backend  # noqa: E402


def counting(model):
    """A prepared model, and the list of the graphs that it has compiled."""
    graphs = []
    return onnx_backend.BackendRep(model, lambda g: graphs.append(g) or evaluator(g)), graphs


def test_the_interface():
    model = parsed("g (float[n] x, float[n] z) => (y) { y = Sub(x, z) }")
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:1")
    assert onnx_backend.is_compatible(model) and not onnx_backend.is_compatible(model, "CUDA")
    prepared, x, z = onnx_backend.prepare(model), floats(3), floats(3) * 3
    np.testing.assert_array_equal(prepared.run([x, z])[0], x - z)
    np.testing.assert_array_equal(prepared.run({"z": z[:2], "x": x[:2]})["y"], (x - z)[:2])
    for wrong, cause in ([x], "1 are given"), ([x, z.astype(float)], r"'z' must be float32\[n\]"):
        with pytest.raises(ArgumentError, match=cause):
            prepared.run(wrong)
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    np.testing.assert_array_equal(onnx_backend.run_node(node, [x, np.float32(0)])[0], x.clip(max=0))


@pytest.mark.parametrize("inputs", ["float[3] x", "seq(float[3]) s, float[3] x"])
def test_an_unsupported_operator_is_refused_before_the_run(inputs):
    model = parsed(f"g ({inputs}) => (y) {{ y = NonZero(x) }}")
    assert not onnx_backend.is_compatible(model)
    with pytest.raises(ModelError, match="NonZero"):
        onnx_backend.prepare(model)


def test_only_the_inputs_that_shapes_need_are_specialised():
    prepared, graphs = counting(
        parsed("g (int64[4] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")
    )
    for start, shape in enumerate([(2, 2), (2, 2), (1, 4), (2, 2)]):
        x = np.arange(start, start + 4)
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])[0], x.reshape(shape))
    assert [g.results[0].shape for g in graphs] == [(2, 2), (1, 4)]


def test_sizes_that_the_general_version_excludes_get_their_own():
    prepared, graphs = counting(parsed("g (float[n] x, float[m] z) => (y) { y = Add(x, z) }"))
    for n, m in (3, 3), (4, 4), (3, 1):
        np.testing.assert_array_equal(
            prepared.run([floats(n), floats(m)])[0], floats(n) + floats(m)
        )
    assert len(graphs) == 2
    with pytest.raises(ArgumentError):
        prepared.run([floats(3), floats(2)])


def test_a_shape_that_depends_on_a_tensor_of_data_is_refused():
    text = "g (int64[9, 2] x) => (y) { s = ReduceMax<axes = [0], keepdims = 0>(x) y = ConstantOfShape(s) }"
    with pytest.raises(ModelError, match="depends on data"):
        onnx_backend.run_model(parsed(text, opset=13), [np.ones((9, 2), "int64")])


def test_sequences_and_optionals_are_specialised_on_their_structure():
    prepared, graphs = counting(
        parsed("""g (seq(float[]) s, float[2] x, optional(float[2]) o) => (longer, has, o) {
            longer = SequenceInsert(s, x)
            has = OptionalHasElement(o)
        }""")
    )
    for given, optional in ([], None), ([floats(3)], floats(2)), ([-floats(3)], floats(2)):
        results = prepared.run([given, floats(2), optional])
        np.testing.assert_equal([*results], [[*given, floats(2)], optional is not None, optional])
    assert len(graphs) == 2


def test_types_that_tensorir_lacks_are_converted_at_the_boundary():
    prepared, _ = counting(parsed("g (int4[1, 2] x) => (y) { y = Transpose(x) }", opset=21))
    x = np.array([[-8, 7]], ml_dtypes.int4)
    (y,) = prepared.run([x])
    assert (y.dtype, y.tolist()) == (x.dtype, [[-8], [7]])


def counts(*arguments):
    script = Path(__file__).parents[3] / "scripts" / "check_onnx.py"
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return int(done.stdout.split()[0])


@pytest.mark.slow
def test_no_case_of_the_standard_is_wrong():
    """The expanded cases repeat the others, and would double the time."""
    assert counts("--evaluate", "^(?!.*_expanded)") >= 1479
