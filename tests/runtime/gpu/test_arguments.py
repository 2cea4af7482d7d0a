"""A GPU kernel's arguments are checked before any device is sought."""

import sys

import numpy as np
import pytest
from support.device_programs import gpu_kernel
from support.libcuda import DeviceArray

from tensorir import ArgumentError
from tensorir.runtime.call import dlpack

FOUR = np.zeros(4, "float32")
READ_ONLY = np.frombuffer(bytes(16), "float32")


class Exporter:
    """Says that a numpy array is in CUDA memory, by DLPack before version 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        return self.array.__dlpack__()


class VersionedExporter(Exporter):
    def __dlpack__(self, stream, **options):
        return self.array.__dlpack__(**options)


def by_interface(array):
    return DeviceArray(array, data=(array.ctypes.data, not array.flags.writeable))


@pytest.mark.parametrize(
    ("target", "wrap"),
    [
        ("opencl", np.asarray),
        ("cuda", np.asarray),
        ("cuda", by_interface),
        ("cuda", VersionedExporter),
    ],
)
def test_the_rules_for_arrays_are_the_cpus(target, wrap):
    kernel = gpu_kernel(target)["mirror"]
    for a, b, cause in [
        (FOUR, np.zeros(4), '"B" expects dtype float32, but got float64'),
        (FOUR, np.zeros(5, "float32"), r'"B" expects shape \(4,\), but got \(5,\)'),
        (FOUR.reshape(2, 2), FOUR, r'"A" expects shape \(n,\), but got \(2, 2\)'),
        (np.zeros(8, "float32")[::2], FOUR, '"A" expects a C-contiguous array'),
        (FOUR, READ_ONLY, '"B" expects a writable array'),
        (FOUR, FOUR, "but got the same array"),
        (FOUR[1:], FOUR[:3], "but got an array that overlaps it"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            kernel(wrap(a), wrap(b))


@pytest.mark.parametrize(
    ("args", "keywords", "cause"),
    [
        ((FOUR, FOUR), {}, "takes 3 arguments, but got 2"),
        ((FOUR, FOUR), {"alfa": 2}, 'Did you mean "alpha"'),
        ((FOUR, FOUR, "2"), {}, "a scalar of type float32, but got str"),
        ((FOUR, FOUR, 1e39), {}, "a value that fits in float32"),
        (([0.0] * 4, FOUR, 2), {}, "an array in CUDA or CPU memory, but got list"),
        ((DeviceArray(FOUR, mask=FOUR), FOUR, 2), {}, "an array without a mask"),
        ((DeviceArray(FOUR, data=None), FOUR, 2), {}, "Its interface is malformed"),
        ((DeviceArray(FOUR, strides=(4, 4)), FOUR, 2), {}, "Its interface is malformed"),
        ((Exporter(np.zeros(4, "complex64")), FOUR, 2), {}, "do not support complex64"),
    ],
)
def test_other_bad_arguments(args, keywords, cause):
    with pytest.raises(ArgumentError, match=cause):
        gpu_kernel("cuda")(*args, **keywords)


def test_opencl_refuses_a_cuda_array():
    with pytest.raises(ArgumentError, match="an array in CPU memory, but got DeviceArray"):
        gpu_kernel("opencl")(DeviceArray(FOUR), FOUR, 2)


@pytest.mark.parametrize("exporter", [Exporter, VersionedExporter])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float64"])
def test_a_dlpack_capsule_is_read_and_released(exporter, dtype):
    whole = np.zeros((4, 6), dtype)
    for array in (whole, whole[1:, ::2].T, whole[1, 2, ...]):
        references = sys.getrefcount(array)
        address, layout = dlpack.describe(exporter(array), 1)
        assert address == array.ctypes.data
        assert (layout.dtype, layout.shape, layout.strides) == (dtype, array.shape, array.strides)
        assert sys.getrefcount(array) == references
