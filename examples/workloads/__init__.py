"""Unscheduled kernels from real models, with their references: the speed benchmark.

    workload = WORKLOADS["softmax"]
    arrays = workload.arguments()
    tensorir.build(workload.load())(*arrays)
    workload.check(*arrays)

A kernel's inputs come first, and its last parameter is its output.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

import tensorir

from . import with_numpy

TOLERANCE = 1e-4  # on the normwise relative error; integers are exact

# 0 marks a memory-bound kernel.
_FLOPS = {
    "gemm_1024": 2_147_483_648,
    "gemm_ragged": 1_999_998_000,
    "gemm_u8s8": 1_073_741_824,
    "gemv": 33_554_432,
    "batch_matmul": 226_492_416,
    "dense_bias_gelu": 1_811_939_328,
    "attention": 452_984_832,
    "conv1d": 552_960_000,
    "conv2d_3x3_relu": 231_211_008,
    "conv2d_stem": 236_027_904,
    "conv2d_transpose": 67_108_864,
    "conv3d": 1_387_266_048,
    "depthwise": 7_225_344,
    "dilated_conv": 1_284_636_672,
    "group_conv": 28_901_376,
    "softmax": 0,
    "layer_norm": 0,
    "add_mul_relu": 0,
    "transpose": 0,
}


@dataclass(frozen=True)
class Workload:
    name: str
    flops: int

    @property
    def path(self):
        return Path(__file__).parent / "kernels" / f"{self.name}.py"

    @property
    def numpy(self):
        """A function of all the arguments that writes the output."""
        return getattr(with_numpy, self.name)

    @property
    def torch(self):
        """A function of the input tensors that returns the output. Accessing it imports torch."""
        return getattr(import_module(".with_torch", __name__), self.name)

    def load(self):
        return tensorir.load(self.path)

    def arguments(self, seed=0):
        """Random floats in [-1, 1] or full-range integers. The output holds NaN or the minimum."""
        rng = np.random.default_rng(seed)
        arrays = []
        for buffer in self.load()["main"].buffers:
            shape, dtype = [int(size) for size in buffer.shape], str(buffer.dtype)
            if buffer.dtype.is_float:
                arrays.append(rng.uniform(-1, 1, shape).astype(dtype))
            else:
                arrays.append(rng.integers(*buffer.dtype.limits, shape, dtype, endpoint=True))
        output = arrays[-1]
        output.fill(np.nan if output.dtype.kind == "f" else np.iinfo(output.dtype).min)
        return arrays

    def check(self, *arrays):
        """Raise AssertionError unless the last array is the correct output for the other arrays."""
        *inputs, output = arrays
        expected = np.empty_like(output)
        self.numpy(*inputs, expected)
        expected = expected.astype(np.float64)
        error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
        if not error <= (TOLERANCE if output.dtype.kind == "f" else 0):
            raise AssertionError(
                f"{self.name} differs from numpy: the relative error is {error:.2g}"
            )


WORKLOADS = {name: Workload(name, flops) for name, flops in _FLOPS.items()}
