"""The commands that take an ONNX model."""

from pathlib import Path

import numpy as np
import pytest
from support.gpu import needs_cxx
from support.tools import needs_packages

from tensorir import graph

pytestmark = needs_packages("onnx")

TABLE = np.float32([[1, 2], [3, 4]])
IDS = np.int64([[1, 0, 1]])


def save_model(nodes, inputs, outputs, table=TABLE):
    """`inputs` maps a name to its dtype and shape."""
    from onnx import helper, numpy_helper, save

    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    body = helper.make_graph(
        [helper.make_node(op, operands, [result]) for op, operands, result in nodes],
        "net",
        declared,
        [*map(helper.make_empty_tensor_value_info, outputs)],
        [numpy_helper.from_array(table, "table")],
    )
    save(helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)]), "net.onnx")


@pytest.fixture
def lookup(tensorir):
    nodes = [("Gather", ["table", "ids.1"], "rows"), ("Mul", ["rows", "scale"], "out/0")]
    inputs = {"ids.1": ("int64", ["batch", "length"]), "scale": ("float32", [])}
    save_model(nodes, inputs, ["out/0"])
    np.save("ids.npy", IDS.astype(">i8"))


def test_run_takes_files_and_numbers(tensorir, lookup):
    done = tensorir("run net.onnx ids.1=ids.npy scale=2 -o out/0=out.npy --json")
    assert done.json["outputs"] == {
        "out/0": {"dtype": "float32", "shape": [1, 3, 2], "file": "out.npy"}
    }
    assert done.json["warnings"] == []
    np.testing.assert_array_equal(np.load("out.npy"), 2 * TABLE[IDS])


def test_random_inputs_are_valid_and_names_stay_in_the_folder(tensorir):
    names = ["../up", "/up", "_UP", "\x1b[2J"]
    nodes = [
        ("Gather", ["table", "ids"], names[0]),
        *(("Identity", ["mask"], x) for x in names[1:]),
    ]
    save_model(nodes, {"ids": ("int64", [20]), "mask": ("int64", ["n"])}, names, TABLE[:1])
    done = tensorir("run net.onnx n=3 --save a/b")
    assert done.status == 0 and "warning: used random values for ids, mask" in done.err
    saved = {str(path): np.load(path).tolist() for path in Path().rglob("*.npy")}
    assert saved == {
        "a/b/_._up.npy": [[1, 2]] * 20,
        **{f"a/b/{name}.npy": [1, 1, 1] for name in ("_up", "_UP_2", "__2J")},
    }


def test_a_failure_with_random_inputs_gives_the_sizes(tensorir, lookup):
    np.save("ids.npy", IDS + 1)
    done = tensorir("run net.onnx ids.1=ids.npy")
    assert done.status == 1 and "the index is 2, and the extent is 2" in done.err
    assert "Random inputs were used with batch=1 length=3." in done.err


def test_bench_shows_and_saves_the_profile(tensorir, lookup, monkeypatch):
    monkeypatch.setattr("tensorir.tools.cli.models._BENCH_SECONDS", 0)
    done = tensorir("bench net.onnx --profile --page page.html")
    timing, _, header, row, *_ = done.out.splitlines()
    assert timing.startswith("net.onnx at batch=1, length=128: median ")
    assert header.split()[:3] == ["kernel", "share", "time"]
    assert row.split()[0] in Path("page.html").read_text()


@needs_cxx
def test_build_exports_for_the_given_shapes(tensorir, lookup):
    done = tensorir("build net.onnx --shape ids.1=1,n -o libnet.so --json")
    assert all(Path(done.json[key]).exists() for key in ("library", "header", "weights"))
    model = graph.load("libnet.so")
    assert repr(model.inputs[0]) == "ids.1: int64[1, n]"
    np.testing.assert_array_equal(model(IDS, 3.0)[0], 3 * TABLE[IDS])


@pytest.mark.slow
@needs_cxx
@needs_packages("cloudpickle", "lightgbm")
def test_tune_explain_and_emulate(tensorir):
    save_model([("Relu", ["x"], "y")], {"x": ("float32", ["n"])}, ["y"])
    done = tensorir("tune net.onnx n=4096 --trials 2 --database tuned.db --json")
    assert done.json["values"] == {"n": 4096} and done.json["untuned_seconds"] > 0
    done = tensorir("explain net.onnx --database tuned.db")
    assert done.err == "" and "output  y: float32[n]" in done.out
    np.save("x.npy", np.float32([-1, 2]))
    assert tensorir("run net.onnx x=x.npy --target cuda --emulate").out == "y = [0., 2.]\n"


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run absent.onnx", 1, "cannot read absent.onnx: No such file"),
        ("run short.onnx", 1, "short.onnx is truncated"),
        ("run net.onnx ids=ids.npy", 1, 'no input or size "ids"'),
        ("run net.onnx ids.1=absent.npy", 1, 'cannot read absent.npy for "ids.1"'),
        ("run net.onnx ids.1=floats.npy", 1, "expects int64, but floats.npy has float32"),
        ("run net.onnx scale=floats.npy", 1, "expects the shape [], but floats.npy has [2, 2]"),
        ("run net.onnx ids.1=ids.npy length=4", 1, "length is given as 4, but is 3 in ids.1"),
        ("run net.onnx batch=-1", 1, "batch must be from 0 to"),
        ("run net.onnx -o out=x.npy", 1, 'no output "out"'),
        ("run net.onnx -o out/0=net.onnx", 1, "would replace the model itself"),
        ("run net.onnx --save ids.npy", 1, "cannot make the folder ids.npy"),
        ("run net.onnx --shape size=1", 1, "no input or dimension called 'size'"),
        ("run net.onnx --shape batch=-1", 2, "each size must be a count or a name"),
        ("run net.onnx --emulate", 1, "only CUDA can be emulated"),
        ("bench net.onnx --page no/page.html", 1, "there is no folder no"),
        ("bench net.onnx --function f", 2, "--function is for a script"),
        ("bench script.py --profile", 2, "--profile is for an .onnx model"),
        ("build net.onnx -o net.dll", 1, "cannot tell the output format"),
        ("build net.onnx -o net.so --target cuda", 1, "only a model for a CPU"),
        ("tune net.onnx", 2, "needs --database"),
        ("lower net.onnx", 2, "the commands for a model are"),
    ],
)
def test_errors(tensorir, lookup, line, status, words):
    Path("short.onnx").write_bytes(Path("net.onnx").read_bytes()[:40])
    np.save("floats.npy", TABLE)
    done = tensorir(line)
    assert (done.status, done.out) == (status, "")
    assert words in done.err and done.err.count("error:") == 1
