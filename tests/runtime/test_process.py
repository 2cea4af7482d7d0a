"""What the runtime needs from the operating system, and what it leaves in the process."""

import ctypes
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from support.gpu import needs_cxx, needs_opencl

import tensorir

FILL = "@T.prim_func\ndef main(A: T.Buffer((4,))):\n    for i in {}:\n        A[i] = {}"
THREADS = 'T.thread_binding(4, "threadIdx.x")'


def filling(value, target="llvm"):
    loop = "range(4)" if target == "llvm" else THREADS
    return tensorir.build(tensorir.parse(FILL.format(loop, value)), target)


def printed(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


class HeapStatistics(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
    )


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.slow
def test_a_dropped_kernel_frees_its_memory(target):
    statistics = ctypes.CFUNCTYPE(HeapStatistics)(("mallinfo2", ctypes.CDLL(None)))
    mod = tensorir.parse(FILL.format("range(4)" if target == "llvm" else THREADS, 1))

    def used_after(builds):
        for _ in range(builds):
            tensorir.build(mod, target)
        gc.collect()
        return statistics().in_use

    used = [used_after(32) for _ in range(5)]
    assert min(np.diff(used)) / 32 < 500


def test_a_kernel_outlives_the_kernels_that_were_linked_with_it():
    kept = [filling(n) for n in range(40)][::13]
    gc.collect()
    assert [kernel.apply()[0] for kernel in kept] == [0, 13, 26, 39]


@needs_cxx
def test_loading_needs_no_memfd_in_python_and_keeps_no_descriptor(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for n in range(3):
        filling(n).export_library(tmp_path / "lib.so")
        before = os.listdir("/proc/self/fd")
        assert tensorir.load_module(tmp_path / "lib.so").apply()[0] == n
        assert os.listdir("/proc/self/fd") == before


@needs_opencl
def test_opencl_in_a_forked_child_works_or_says_why_not():
    code = f"""
import os, sys, tensorir
def build():
    return tensorir.build(tensorir.parse({FILL.format(THREADS, 1)!r}), "opencl")
def in_child(function):
    if not os.fork():
        try:
            print(function().sum())
        except tensorir.KernelError as error:
            print(error.cause)
        sys.exit()
    assert os.wait()[1] == 0
kernel = build()
in_child(kernel.apply)
kernel.apply()
in_child(kernel.apply)
in_child(lambda: build().apply())
assert kernel.apply().all()
"""
    refusal = "OpenCL cannot be used in a process that was forked after OpenCL had started"
    assert printed(code).splitlines() == ["4.0", refusal, refusal]


TRYING = f"""
import tensorir
mod = tensorir.parse({FILL.format("range(4)", 1)!r})
tensorir.interpret(mod, numpy.zeros(4, "f"))
for call in lambda: tensorir.build(mod), lambda: tensorir.tune(mod), lambda: tensorir.Target("llvm -mattr=-fma"):
    try:
        call()
    except tensorir.BuildError as error:
        print(error)
"""


def test_windows_parses_and_interprets_and_refuses_to_compile():
    windows = """import os, sys, numpy, random, threading, logging, concurrent.futures.thread
del os.register_at_fork, os.geteuid, os.fork
sys.modules.update(resource=None, fcntl=None)"""
    text = printed(windows + TRYING)
    assert text.count("kernels need POSIX") == text.count("On Windows, use WSL") == 3


def test_without_llvmlite_the_error_lists_the_platforms():
    text = printed("import sys, numpy; sys.modules['llvmlite'] = None" + TRYING)
    assert text.count("the compiler needs llvmlite") == text.count("Apple silicon") == 3
