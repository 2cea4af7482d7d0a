"""data/libnet_v1.so and its weights are `counter()`, exported for "llvm -mcpu=x86-64" in model
format 1 and stripped. Once that format is released they must go on working: never write them again.
Until then, `PYTHONPATH=tests python tests/graph/test_export.py` writes them."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.gpu import compiler, needs_cxx
from support.tools import needs_packages, needs_programs

import tensorir
from tensorir import ArgumentError, BuildError, KernelError, TensorIRError, graph
from tensorir.artifact import files
from tensorir.graph import ops
from tensorir.graph.ir import sizes
from tensorir.graph.ir.values import Fixed
from tensorir.graph.runtime import weights_file

pytestmark = needs_cxx

STORED = Path(__file__).with_name("data") / "libnet_v1.so"
TABLE = np.arange(15, dtype="float32").reshape(5, 3)
START = np.float32([100, 200, 300])


def counter(table=TABLE):
    """Looks rows up, and adds their sum to its state."""
    rows = ops.placeholder("rows", [sizes.symbol("n", high=50)], "int64")
    total, found = ops.state("total", START), ops.take(ops.constant(table), rows, 0)
    return graph.Graph(
        (rows,), (("shifted", found + total),), ((total, total + ops.reduce("add", found, [0])),)
    )


def assert_counts(model, table=TABLE):
    model.reset()
    total = START
    for rows in [4, 0], [1], [], [2, 2, 3]:
        np.testing.assert_array_equal(model(np.int64(rows))[0], table[rows] + total)
        total = total + table[rows].sum(0)
    np.testing.assert_array_equal(model.state["total"], total)


@pytest.fixture(scope="module")
def built():
    return graph.build(counter())


@pytest.fixture(scope="module")
def exported(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    built.export_library(folder / "libnet.so")
    return folder


@pytest.fixture
def library(exported, tmp_path):
    """A copy that a test may damage."""
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    return tmp_path / "libnet.so"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_loaded_model_has_sizes_state_and_checks(built, library):
    assert set(contents(library.parent)) == {"libnet.so", "libnet.h", "libnet.safetensors"}
    model, other = graph.load(library), graph.load(library)
    assert repr(model) == repr(built)
    assert_counts(model)
    np.testing.assert_array_equal(other.state["total"], START)
    with pytest.raises(ArgumentError, match="n = 51, but the model takes only 0 to 50"):
        model(np.zeros(51, "int64"))
    with pytest.raises(KernelError, match="the index is 5, and the extent is 5"):
        model(np.int64([5]))


def test_updated_inputs_narrow_floats_and_hostile_names(tmp_path):
    evil = '*/ #error "%s%n" \\\n??/ /* \0 é'
    n = sizes.symbol(f"n{evil}", high=9)
    x = ops.placeholder(evil, [2 * n + 1, 4], "bfloat16")
    cache = ops.placeholder("weights", [2 * n + 1, 4], "bfloat16")
    scale = np.array([1, 2, -3, 0.5], ml_dtypes.bfloat16)
    scaled = x * ops.constant(scale)
    outputs = ("", ops.slice_axis(scaled, 0, 0, n)), ("int", cache)
    g = graph.Graph((x, Fixed("mode", "fast"), cache), outputs, ((cache, cache + scaled),))
    graph.build(g).export_library(tmp_path / "libnet.so")

    model = graph.load(tmp_path / "libnet.so")
    given = np.arange(20).reshape(5, 4).astype(ml_dtypes.bfloat16)
    updated = np.ones_like(given)
    head, old = model(**{evil: given, "weights": updated, "mode": "fast"})
    assert head.dtype == given.dtype and [x.name for x in model.outputs] == ["", "int"]
    np.testing.assert_array_equal(head, (given * scale)[:2])
    np.testing.assert_array_equal(updated, old + given * scale)
    np.testing.assert_array_equal(old, np.ones_like(given))
    with pytest.raises(ArgumentError, match="built for mode = 'fast'"):
        model(given, "slow", updated)

    program = r"""
#include <stdio.h>
#include "libnet.h"
int main(void) {
  static uint16_t memory[4][100];
  int64_t whole[] = {21, 4}, half[] = {10, 4};
  TensorIRArray weights, x[4];
  TensorIRError error;
  for (int i = 0; i < 4; i++) {
    TensorIRArray array = {memory[i], TENSORIR_BFLOAT16, 2, i == 2 ? half : whole, NULL};
    x[i] = array;
  }
  if (net_map_weights("libnet.safetensors", &weights)) return 1;
  if (net_run(&x[0], &x[1], 10, &x[2], &x[3], &weights, &error)) puts(error.message);
  return 0;
}"""
    printed = run_c(program, tmp_path, "libnet.so")
    assert 'n*/ #error "%s%n"' in printed


PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "libnet.h"

int main(int count, char **words) {
  int64_t rows[] = {4, 0}, shape[] = {2, 3};
  float y[6];
  TensorIRArray input = {rows, TENSORIR_INT64, 1, shape, NULL};
  TensorIRArray output = {y, TENSORIR_FLOAT32, 2, shape, NULL}, weights, state;
  TensorIRError error;
  void *memory = malloc(net_state_bytes);
  if (net_map_weights(count > 1 ? words[1] : "libnet.safetensors", &weights))
    return puts("no weights") < 0;
  for (int call = 0; call < 4; call++) {
    if (call % 2 == 0) net_reset_state(memory, &weights, &state);
    if (call == 3) rows[0] = 5;
    if (net_run(&input, &output, &state, &weights, &error)) return puts(error.message) < 0;
    printf("%g %g, ", y[0], y[5]);
  }
  return 1;
}
"""
PRINTED = "112 302, 124 318, 112 302, "


def run_c(text, folder, code, *words, language=("-xc", "-std=c99"), cc=None, emulator=()):
    (folder / "main.c").write_text(text)
    command = [cc or compiler(), *language, "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c"]
    command += ["-xnone", folder / code, "-o", "main", "-lm", "-lpthread"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    command = [*emulator, folder / "main", *words]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=60)


@pytest.mark.parametrize("language", [("-xc", "-std=c99"), ("-xc++", "-std=c++11")])
def test_c_maps_the_weights_resets_the_state_and_runs(library, language):
    printed = run_c(PROGRAM, library.parent, library, language=language)
    assert printed.startswith(PRINTED)
    assert "the index is 5, and the extent is 5" in printed


def test_c_refuses_other_weights(library):
    weights = library.with_suffix(".safetensors").read_bytes()
    library.with_name("short").write_bytes(weights[:-1])
    library.with_name("foreign").write_bytes(bytes(len(weights)))
    assert "not exported with this library" in run_c(PROGRAM, library.parent, library, "foreign")
    for name in "short", "absent":
        assert subprocess.check_output(["./main", name], cwd=library.parent) == b"no weights\n"


def test_an_object_file_needs_no_compiler(built, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    built.export_library(tmp_path / "libnet.o")
    assert run_c(PROGRAM, tmp_path, "libnet.o").startswith(PRINTED)
    with pytest.raises(TensorIRError, match="it is an object file"):
        graph.load(tmp_path / "libnet.o")


@pytest.mark.slow
@needs_programs(
    "aarch64-linux-gnu-gcc",
    "qemu-aarch64",
    install="apt-get install qemu-user gcc-aarch64-linux-gnu",
)
def test_another_architecture(tmp_path):
    model = graph.build(counter(), "llvm -mtriple=aarch64-linux-gnu")
    model.export_library(tmp_path / "libnet.o")
    options = {"cc": "aarch64-linux-gnu-gcc", "emulator": ["qemu-aarch64"]}
    printed = run_c(PROGRAM, tmp_path, "libnet.o", language=("-std=c99", "-static"), **options)
    assert printed.startswith(PRINTED)


@needs_packages("safetensors")
def test_safetensors_reads_the_weights(library):
    from safetensors.numpy import load_file

    tensors = load_file(library.with_suffix(".safetensors"))
    stored = [x.ravel().tolist() for name, x in tensors.items() if name.startswith("weights.")]
    assert sorted(stored) == [TABLE.ravel().tolist(), START.tolist()]


def test_loading_needs_no_compiler(library):
    code = """
import sys, numpy
from tensorir import graph
print(graph.load(sys.argv[1])(numpy.int64([1]))[0], *sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code, library], text=True)
    assert printed.startswith("[[103. 204. 305.]]")
    assert not {"llvmlite", "lark", "islpy", "torch", "onnx"} & set(printed.split())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (None, "cannot read the weights .*libnet.safetensors: No such file"),
        (lambda data: data[:-4], r"its weights have \d+ bytes, but .*libnet.safetensors has \d+"),
        (lambda data: b"", "does not hold the weights that were exported with it"),
        (lambda data: data[:50] + b"?" + data[51:], "does not hold the weights"),
    ],
    ids=["missing", "truncated", "empty", "foreign"],
)
def test_wrong_weights_are_refused(library, damage, words):
    weights = library.with_suffix(".safetensors")
    if damage:
        weights.write_bytes(damage(weights.read_bytes()))
    else:
        weights.unlink()
    with pytest.raises(TensorIRError, match=words):
        graph.load(library)


def test_other_libraries_are_refused(built, tmp_path, monkeypatch):
    path = tmp_path / "libnet.so"
    with pytest.raises(TensorIRError, match=r"cannot load .*libnet.so: No such file"):
        graph.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(weights_file, "VERSION", newer := weights_file.VERSION + 1)
        built.export_library(path)
    with pytest.raises(TensorIRError, match=rf"(?s)model format {newer}.*Upgrade tensorir"):
        graph.load(path)
    kernel = tensorir.parse("@T.prim_func\ndef main(A: T.Buffer((1,))):\n    A[0] = 1")
    tensorir.build(kernel).export_library(path)
    with pytest.raises(TensorIRError, match=r"not a model; tensorir.load_module loads those"):
        graph.load(path)


def test_a_checkpoint_of_the_same_name_is_kept(built, tmp_path):
    checkpoint = {"model.safetensors": b'\x10\0\0\0\0\0\0\0{"__metadata__":{"format":"pt"}}'}
    (tmp_path / "model.safetensors").write_bytes(checkpoint["model.safetensors"])
    with pytest.raises(BuildError, match=r"would replace .*model.safetensors, which tensorir did"):
        built.export_library(tmp_path / "model.so")
    assert contents(tmp_path) == checkpoint


@pytest.fixture(scope="module")
def retrained():
    return graph.build(counter(-TABLE))


def test_exporting_again_does_not_disturb_a_loaded_model(retrained, library):
    old = graph.load(library)
    retrained.export_library(library)
    assert_counts(graph.load(library), -TABLE)
    assert_counts(old)


def test_a_failed_export_leaves_the_old_files(retrained, library, monkeypatch):
    def write(path, *args, original=files.write_atomically):
        if path.suffix == ".safetensors":
            raise OSError(28, os.strerror(28))
        original(path, *args)

    library.write_bytes(b"an earlier library")
    before = contents(library.parent)
    with monkeypatch.context() as patch:
        patch.setenv("CC", "false")
        with pytest.raises(BuildError, match="could not link"):
            retrained.export_library(library)
    monkeypatch.setattr(files, "write_atomically", write)
    with pytest.raises(TensorIRError, match=r"cannot write .*safetensors: No space left"):
        retrained.export_library(library)
    assert contents(library.parent) == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
def test_format_1_still_loads():
    assert_counts(graph.load(STORED))


if __name__ == "__main__":
    STORED.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, STORED.name)
        graph.build(counter(), "llvm -mcpu=x86-64").export_library(made, name="net")
        subprocess.run(["strip", "-o", STORED, made], check=True)
        shutil.copy(made.with_suffix(".safetensors"), STORED.parent)
