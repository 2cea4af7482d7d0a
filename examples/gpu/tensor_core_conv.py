"""A float16 convolution with its padding, bias and ReLU, as one kernel on tensor cores.

`auto_schedule` turns it into a matrix multiplication with one row per pixel (im2col), and gathers
each tile of that matrix while copying it to shared memory. `scheduled().trace` shows the steps.
"""

import numpy as np
from running import run

import tensorir
from tensorir.script import tir as T

SIDE, INPUTS, OUTPUTS = 14, 32, 48


@T.prim_func
def conv(
    X: T.Buffer((2, SIDE, SIDE, INPUTS), "float16"),
    W: T.Buffer((3, 3, INPUTS, OUTPUTS), "float16"),
    Bias: T.Buffer((OUTPUTS,), "float32"),
    Y: T.Buffer((2, SIDE, SIDE, OUTPUTS), "float16"),
):
    Pad = T.alloc_buffer((2, SIDE + 2, SIDE + 2, INPUTS), "float16")
    Sum = T.alloc_buffer((2, SIDE, SIDE, OUTPUTS), "float32")
    for n, h, w, c in T.grid(2, SIDE + 2, SIDE + 2, INPUTS):
        with T.block("pad"):
            vn, vh, vw, vc = T.axis.remap("SSSS", [n, h, w, c])
            Pad[vn, vh, vw, vc] = T.if_then_else(
                1 <= vh <= SIDE and 1 <= vw <= SIDE, X[vn, vh - 1, vw - 1, vc], T.float16(0)
            )
    for n, h, w, o, r, s, c in T.grid(2, SIDE, SIDE, OUTPUTS, 3, 3, INPUTS):
        with T.block("conv"):
            vn, vh, vw, vo, vr, vs, vc = T.axis.remap("SSSSRRR", [n, h, w, o, r, s, c])
            with T.init():
                Sum[vn, vh, vw, vo] = T.float32(0)
            Sum[vn, vh, vw, vo] += T.float32(Pad[vn, vh + vr, vw + vs, vc]) * T.float32(
                W[vr, vs, vc, vo]
            )
    for n, h, w, o in T.grid(2, SIDE, SIDE, OUTPUTS):
        with T.block("relu"):
            vn, vh, vw, vo = T.axis.remap("SSSS", [n, h, w, o])
            Y[vn, vh, vw, vo] = T.float16(T.max(Sum[vn, vh, vw, vo] + Bias[vo], T.float32(0)))


def scheduled(target="cuda"):
    return tensorir.auto_schedule(conv, target)


def check(run, target="cuda"):
    kernel = tensorir.build(scheduled(target).mod, target)
    x = np.random.randn(2, SIDE, SIDE, INPUTS).astype("float16")
    w = np.random.randn(3, 3, INPUTS, OUTPUTS).astype("float16")
    bias = np.random.randn(OUTPUTS).astype("float32")
    y = np.empty((2, SIDE, SIDE, OUTPUTS), "float16")
    run(kernel, x, w, bias, y)
    padded = np.pad(x.astype("float32"), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcrs,rsco->nhwo", windows, w.astype("float32")) + bias
    np.testing.assert_allclose(y, np.maximum(expected, 0), rtol=1e-3, atol=1e-3)
    return kernel


if __name__ == "__main__":
    print(check(run).get_source())
