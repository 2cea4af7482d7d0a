"""A separate package, installed with pip, adds an intrinsic and a target."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.tools import needs_packages

import tensorir

PROJECT = """
[project]
name = "acme"
version = "1"

[project.entry-points."tensorir.intrinsics"]
acme = "acme"

[project.entry-points."tensorir.targets"]
acme_chip = "acme:CHIP"
acme_broken = "acme_missing:CHIP"
"""
MODULE = '''
import tensorir
from tensorir.hardware import Accelerator, ComputeUnit

TILE = """
@T.prim_func
def tile(A: T.Buffer((4, 2), "int64"), B: T.Buffer((2, 4), "int64"), C: T.Buffer((4, 4), "int64")):
"""
LOOPS = """
    for k, i, j in T.grid(2, 4, 4):
        with T.block("update"):
            vk, vi, vj = T.axis.remap("RSS", [k, i, j])
            C[vi, vj] += A[vi, vk] * B[vk, vj]
"""
VECTORS = """
    for k, i in T.grid(2, 4):
        C[i, 0:4] += A[i, k] * B[k, 0:4]
"""
tensorir.TensorIntrin.register("acme.gemm", tensorir.parse(TILE + LOOPS), tensorir.parse(TILE + VECTORS))
CHIP = Accelerator("acme_chip", [], [ComputeUnit("core", ["global"], speed=1)])
'''
USER = """
import sys
import numpy as np, tensorir
from tensorir import te

A, B = te.placeholder((30, 50), "int64"), te.placeholder((50, 21), "int64")
k = te.reduce_axis((0, 50))
func = te.create_prim_func([A, B, te.compute((30, 21), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))])
assert "acme" not in sys.modules
kernel = tensorir.build(tensorir.auto_schedule(func).mod)
print(kernel.explain())
assert "tensorir.intrinsics.npu" not in sys.modules
a, b = np.random.randint(-9, 9, (30, 50)), np.random.randint(-9, 9, (50, 21))
for each in kernel, tensorir.build(func, "acme_chip"):
    np.testing.assert_array_equal(each.apply(a, b), a @ b)
try:
    tensorir.Target("acme_broken")
except tensorir.BuildError as error:
    print(error)
"""


@needs_packages("pip", "setuptools")
@pytest.mark.slow
def test_an_installed_package_is_found_by_its_entry_points(tmp_path):
    source, site = tmp_path / "acme", tmp_path / "site"
    source.mkdir()
    (source / "pyproject.toml").write_text(PROJECT)
    (source / "acme.py").write_text(MODULE)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", USER], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "acme.gemm, in block" in done.stdout
    assert '"acme_broken" (acme_missing:CHIP) failed to load' in done.stdout


@pytest.mark.parametrize("word", ["npu", "l0[abc]", "cube"])
def test_the_compiler_does_not_name_the_npu(word):
    files = Path(tensorir.__file__).parent.rglob("*.py")
    assert not [path for path in files if re.search(rf"\b{word}\b", path.read_text(), re.I)]
