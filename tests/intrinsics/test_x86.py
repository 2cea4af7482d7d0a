"""AVX-512 and AMX. tests/test_checking.py verifies each intrinsic that the host has."""

import platform
import re
import shutil
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from support.tools import needs_programs

import tensorir
from tensorir import KernelError, Target, TensorIntrin
from tensorir.codegen.export import features
from tensorir.target import host

from .batches import Batch
from .contractions import convolution, gemm, operands, tensorized

AMX = "llvm -mattr=+amx-int8,+amx-bf16"
HAS_AMX = "amx-int8" in Target().features
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
without_amx = pytest.mark.skipif(HAS_AMX, reason="needs a CPU without AMX")

TILES = {"ldtilecfg": 1, "tileloadd": 4, "tilestored": 4, "tilerelease": 1}
INSTRUCTIONS = {
    "f32_avx512_14x32": {r"vfmadd\d+ps.*zmm": 28},
    "u8s8_vnni": {"vpdpbusd.*zmm": 24},
    "u8s8_avxvnni": {"vpdpbusd.*ymm": 12},
    "bf16_avx512": {"vdpbf16ps.*zmm": 24},
    "u8s8_amx": {"tdpbusd": 4, **TILES},
    "s8s8_amx": {"tdpbssd": 4, **TILES},
    "bf16_amx": {"tdpbf16ps": 4, **TILES},
}


def test_the_instructions_are_in_the_assembly():
    functions = {name: TensorIntrin.get(f"x86.gemm_{name}").impl for name in INSTRUCTIONS}
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids"
    text = tensorir.build(tensorir.IRModule(functions), target).get_source("asm")
    bodies = dict(re.findall(r"^kernel_(\w+):$(.*?)^\.Lfunc_end", text, re.M | re.S))
    for name, wanted in INSTRUCTIONS.items():
        for pattern, least in wanted.items():
            assert len(re.findall(pattern, bodies[name])) >= least, (name, pattern)


def near_zero(case):
    """Operands on which an instruction that flushes would go wrong, and the least on which it does
    not. Each sum has two terms, which add exactly."""

    def with_terms(first, second):
        a, b, c = (np.zeros_like(x) for x in operands(case.func))
        a[-1, [0, -1]], b[[0, -1], -1] = zip(first, second, strict=True)
        return a, b, c

    def cancelling(scale):  # 129 * 129 - 130 * 128 is 1.
        unit = scale / 128
        return with_terms((129 * unit, 129 * unit), (-130 * unit, 128 * unit))

    return [
        with_terms((1, 0), (2.0**-130, 2.0**10)),
        with_terms((0, 1), (2.0**10, -(2.0**-130))),
        with_terms((0, 0), (2.0**-70, 2.0**-70)),
        cancelling(2.0**-57),
        cancelling(2.0**-56),
    ]


@pytest.mark.parametrize(("name", "label"), [("bf16_avx512", "bf16"), ("u8s8_avxvnni", "u8s8")])
def test_a_scheduled_product_runs_natively(name, label):
    name, case = f"x86.gemm_{name}", gemm(label, 13, 70, 37)
    if name not in TensorIntrin.available():
        pytest.skip(f"this CPU cannot run {name}")
    sch = tensorir.auto_schedule(case.func, intrinsics=[name])
    assert tensorized(sch) == [name]
    kernel = tensorir.build(sch.mod)
    for a, b, c in [operands(case.func), *(near_zero(case) if label == "bf16" else ())]:
        kernel(a, b, c)
        assert c.any()
        np.testing.assert_array_equal(c, case.answer(a.astype("d"), b.astype("d")))


@on_x86
@needs_programs("cc", install="apt-get install gcc")
@pytest.mark.slow
def test_amx_in_an_exported_library(tmp_path, monkeypatch):
    """On the CPU's own tiles if it has them, and otherwise on amx_model.c."""
    batch, floats = Batch(AMX), gemm("bf16")
    batch.add_scheduled("x86.gemm_u8s8_amx", convolution("u8s8"))
    arrays = [operands(floats.func), *near_zero(floats)]
    batch.add_scheduled("x86.gemm_bf16_amx", floats, arrays=arrays)
    for label in "u8s8", "s8s8", "bf16":
        batch.add_intrinsic(f"x86.gemm_{label}_amx", depth=3)
    others = {key: bits for key, bits in features._X86.items() if "amx-" not in bits}
    monkeypatch.setattr(features, "_X86", features._X86 if HAS_AMX else others)
    shutil.copy(Path(__file__).with_name("amx_model.c"), tmp_path)
    batch.link(tmp_path, "cc", "-O1", "amx_model.c", "-Wl,--wrap=syscall")

    done = batch.run(**{"NATIVE": "1"} if HAS_AMX else {})
    batch.check(done)
    assert re.fullmatch(b"" if HAS_AMX else b"[23] threads, 0 unreleased", done.stderr)
    refused = batch.run(REFUSE="1")
    assert refused.stderr.startswith(b"3 the module cannot run here: Linux refused the use of AMX")


@on_x86
@without_amx
def test_a_built_kernel_that_is_refused_the_tiles_raises():
    """Linux does refuse them on this CPU, once the build is told that the CPU lacks nothing."""
    case, target = gemm("s8s8", 64, 64, 64), Target(f"{AMX} -num-cores=2")
    sch = tensorir.auto_schedule(case.func, target)
    target.features = Target().features
    with pytest.raises(KernelError, match=r"Linux refused the use of AMX.*-mattr=-amx-tile"):
        tensorir.build(sch.mod, target)(*operands(case.func))


@on_x86
@without_amx
def test_the_host_has_no_amx_that_linux_does_not_offer(monkeypatch):
    shown = {"avx2": True, "amx-tile": True, "amx-int8": True}
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: shown)
    assert host.host.__wrapped__().features == {"avx2": True, "amx-tile": False, "amx-int8": False}
