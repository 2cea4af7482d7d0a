"""Files, external data, invalid models and unsupported operators."""

import contextlib
import random
import sys

import numpy as np
import pytest
from support.tools import needs_packages

pytestmark = needs_packages("onnx")
onnx = pytest.importorskip("onnx")

from graph.onnx_import.models import evaluator, floats, parsed  # noqa: E402

from tensorir import graph  # noqa: E402
from tensorir.errors import ModelError  # noqa: E402
from tensorir.graph.ir.operators import Constant  # noqa: E402

WEIGHT = floats(20, 30)


def linear():
    return parsed("g (float[n, 20] x) => (y) { y = MatMul(x, w) }", w=WEIGHT)


def with_external_data(folder, **fields):
    folder.mkdir(exist_ok=True)
    model, fields = linear(), {"location": "weights.bin", "offset": "64", **fields}
    (tensor,) = model.graph.initializer
    (folder / "weights.bin").write_bytes(bytes(64) + tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=value)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def weight_of(source):
    (array,) = (x.op.array for x in graph.from_onnx(source).values() if isinstance(x.op, Constant))
    np.testing.assert_array_equal(array, WEIGHT)
    return array


def test_external_data_is_mapped(tmp_path):
    array = weight_of(with_external_data(tmp_path))
    assert not array.flags.writeable
    while not isinstance(array, np.memmap):
        array = array.base
    assert array.filename == tmp_path / "weights.bin"


def test_a_model_and_its_data_may_both_be_links_into_one_folder(tmp_path):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in ("model.onnx", "1f"), ("weights.bin", "2e"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    weight_of(tmp_path / "snapshot" / "model.onnx")


@pytest.mark.parametrize("location", ["../weights.bin", "a/../../weights.bin", "absolute", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    outside = with_external_data(tmp_path).with_name("weights.bin")
    path = with_external_data(
        tmp_path / "model", location=str(outside) if location == "absolute" else location
    )
    (tmp_path / "model" / "link").symlink_to(outside)
    with pytest.raises(ModelError, match="leaves the model's folder"):
        graph.from_onnx(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": "gone.bin"}, "'w': the data file 'gone.bin' is missing"),
        ({"offset": "68"}, "truncated: it has 2464 bytes, and 2468 are needed"),
        ({"offset": "-4"}, "place of its external data is invalid"),
        ({"length": "many"}, "place of its external data is invalid"),
        ({"length": "8"}, "needs 2400 bytes, but has 8"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, fields, cause):
    with pytest.raises(ModelError, match=cause):
        graph.from_onnx(with_external_data(tmp_path, **fields))


def test_external_data_needs_the_path_of_the_model(tmp_path):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    with pytest.raises(ModelError, match="Pass the path of the model"):
        graph.from_onnx(model)


def test_a_file_that_is_no_model_is_refused(tmp_path):
    path, data = tmp_path / "model.onnx", linear().SerializeToString()
    with pytest.raises(ModelError, match=r"cannot read .*model.onnx: No such file"):
        graph.from_onnx(path)
    for content, cause in [
        (data[: len(data) // 2], "is truncated"),
        (b"", "is not an ONNX model"),
        (b"<html>Not found</html>", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=cause):
            graph.from_onnx(path)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModelError, match=r"pip install tensorir\[onnx\]"):
        graph.from_onnx("model.onnx")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("y = Add(x, nowhere)", "nothing computes 'nowhere'"),
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "computes 'y' twice"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y, z = Neg(x)", "cannot have 2 outputs"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Softmax<axis = 1.0>(x)", "'axis' must be of type int"),
        ("y = Softmax<axes = 1>(x)", "no attribute 'axes'"),
        ("y = Softmax<axis = 2>(x)", "no axis 2"),
        ("y = Not(x)", r"cannot be a tensor\(float\)"),
        ("y = Conv(x, x)", "kernel"),
        ("y = MatMul(x, x)", "cannot multiply"),
        ("y = Gelu(x)", "not in opset 18"),
        ("y = Cast<to = 8>(x)", "string is not supported"),
        ("s = ArgMax<keepdims = 0>(x) y = Reshape(x, s)", "input 1 depends on data"),
    ],
)
def test_an_invalid_model_is_refused(lines, cause):
    with pytest.raises(ModelError, match=cause):
        graph.from_onnx(parsed(f"g (float[2, 3] x) => (y) {{ {lines} }}"))


def test_nodes_may_be_out_of_order_or_unused():
    model = parsed("g (float[2] x) => (y) { y = Neg(a) unused = NonZero(x) a = Abs(x) }")
    np.testing.assert_array_equal(evaluator(graph.from_onnx(model))(floats(2))[0], -abs(floats(2)))


def test_a_recursive_function_is_refused():
    model = parsed("""g (float[2] x) => (y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        F (x) => (y) { a = local.F(x) b = local.F(x) y = Add(a, b) }""")
    with pytest.raises(ModelError, match="recursive"):
        graph.from_onnx(model)


EVERYTHING = """g (float[n] x, bool c) => (y, z) {
        [first] a = NonZero(x)
        [second] b = local.Mystery(a)
        [call] d = local.F(b)
        [branch] y = If(c) <
            then_branch = t () => (e) { [inner] e = local.Mystery(d) },
            else_branch = e () => (f) { f = Neg(d) }>
        [aside] z = Softmax<axis = 3>(x)
    }
    <domain: "local", opset_import: ["": 18]> F (x) => (y) { [noise] y = RandomNormalLike(x) }"""


def test_one_error_lists_every_unsupported_operator():
    with pytest.raises(ModelError) as error:
        graph.from_onnx(parsed(EVERYTHING))
    assert error.value.cause.splitlines() == [
        "cannot compile this model:",
        "  NonZero, at first: the shape of its result depends on data",
        "  local::Mystery, at second, branch/then_branch/inner: not supported",
        "  RandomNormalLike, at call/noise: random numbers are not supported",
        "  Softmax, at aside: there is no axis 3 in a tensor with 1 axes",
    ]


def test_damage_gives_a_model_error_or_a_graph():
    text = """g (float[n, 2, 4, 4] x) => (y) <int64[2] shape = {0, -1}, int64[1] one = {1}> {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        p = AveragePool<kernel_shape = [2, 2]>(c)
        r = Reshape(p, shape)
        s = Slice(r, one, one, one)
        m = MeanVarianceNormalization<axes = [1]>(r)
        y = Concat<axis = 1>(m, s)
    }"""
    data, chance = parsed(text, w=floats(2, 2, 1, 1)).SerializeToString(), random.Random(0)
    assert graph.from_onnx(data).results[0].rank == 2
    for _ in range(500):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.choice([0, 1, 2, 3, 7, 127, 255])
        with contextlib.suppress(ModelError):
            assert str(graph.from_onnx(bytes(damaged)))
