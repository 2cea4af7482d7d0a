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
    "argmax_vocab": 0,
    "attention_causal_2048": 2_148_532_224,  # those that the mask keeps
    "attention_decode_gqa": 33_554_432,
    "cumsum": 0,
    "dyn_attention_decode": 1_572_864,
    "dyn_m_at1": 4_718_592,
    "dyn_m_at128": 603_979_776,
    "dyn_mnk": 250_000_000,
    "einsum_bilinear": 134_217_728,
    "embedding": 0,
    "gelu_pow": 0,
    "gemm_f64": 268_435_456,
    "linear_m1_in_out": 4_718_592,
    "linear_m4": 18_874_368,
    "lm_head_m1": 77_194_752,
    "nchw_3x3_56": 231_211_008,
    "nchw_3x3_7_deep": 231_211_008,
    "rope_pairs": 0,
    "s8s8_requantize_m256": 1_207_959_552,
    "scaled_matmul": 268_435_456,
    "sin_cos": 0,
}

# The planner was not developed on these, so they show how it does on other programs.
_HELD_OUT_FLOPS = {
    "conv1d_stride2": 1_327_104_000,
    "depthwise_5x5_swish": 5_644_800,
    "patch_embedding": 231_211_008,
    "rms_norm": 0,
    "attention_bias": 134_217_728,
    "attention_window": 470_024_192,
    "group_norm_silu": 0,
    "log_softmax": 0,
    "lora": 102_236_160,
    "lstm_cell": 33_554_432,
    "int8_weights_m2": 46_137_344,
    "codebook_distances": 196_608_000,
    "pixel_shuffle": 0,
    "linear_recurrence": 0,
    "transition": 205_520_896,
}

_BYTES = {"embedding": (2 * 512 + 256) * 768 * 4}

# The values of symbolic sizes for a run. The compiler is not told them.
_SIZES = {
    "dyn_attention_decode": {"t": 512},
    "dyn_m_at1": {"m": 1},
    "dyn_m_at128": {"m": 128},
    "dyn_mnk": {"m": 500, "n": 500, "k": 500},
}


@dataclass(frozen=True)
class Workload:
    name: str
    flops: int
    bytes: int = 0  # those that it touches, if that is less than all of its arrays

    @property
    def path(self):
        return Path(__file__).parent / "kernels" / f"{self.name}.py"

    @property
    def sizes(self):
        return _SIZES.get(self.name, {})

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
        """Random floats in [-1, 1], or integers of 8 bits. The output holds NaN or the minimum."""
        rng = np.random.default_rng(seed)
        arrays = []
        for buffer in self.load()["main"].buffers:
            shape = [self.sizes.get(str(size)) or int(size) for size in buffer.shape]
            dtype = str(buffer.dtype)
            if buffer.dtype.is_float:
                arrays.append(rng.uniform(-1, 1, shape).astype(dtype))
            else:
                limits = buffer.dtype.limits if buffer.dtype.bits == 8 else (0, 255)
                arrays.append(rng.integers(*limits, shape, dtype, endpoint=True))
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


WORKLOADS = {name: Workload(name, flops, _BYTES.get(name, 0)) for name, flops in _FLOPS.items()}
HELD_OUT = {name: Workload(name, flops) for name, flops in _HELD_OUT_FLOPS.items()}
