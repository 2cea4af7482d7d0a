"""An encoder layer of BERT-base as one module, scheduled automatically. Needs PyTorch.

It is checked against `torch.nn.TransformerEncoderLayer`, and timed beside it.
"""

import statistics
import time

import numpy as np

import tensorir
from tensorir.script import ir as I
from tensorir.script import tir as T

TOKENS, WIDTH, HEADS, HIDDEN = 384, 768, 12, 3072
DEPTH, EPSILON = WIDTH // HEADS, 1e-12


@T.macro
def dense(X, W, Y):
    for i, j, k in T.grid(TOKENS, W.shape[0], W.shape[1]):
        with T.block("dense"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = 0.0
            Y[vi, vj] += X[vi, vk] * W[vj, vk]


@T.macro
def project_add_and_normalize(X, W, Bias, Residual, Norm, Y):
    Dense, Sum = T.alloc_buffer((TOKENS, WIDTH)), T.alloc_buffer((TOKENS, WIDTH))
    Mean, Variance = T.alloc_buffer((TOKENS,)), T.alloc_buffer((TOKENS,))
    dense(X, W, Dense)
    for i, j in T.grid(TOKENS, WIDTH):
        with T.block("add"):
            vi, vj = T.axis.remap("SS", [i, j])
            Sum[vi, vj] = Dense[vi, vj] + Bias[vj] + Residual[vi, vj]
    for i, j in T.grid(TOKENS, WIDTH):
        with T.block("mean"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                Mean[vi] = 0.0
            Mean[vi] += Sum[vi, vj] * (1 / WIDTH)
    for i, j in T.grid(TOKENS, WIDTH):
        with T.block("variance"):
            vi, vj = T.axis.remap("SR", [i, j])
            with T.init():
                Variance[vi] = 0.0
            Variance[vi] += (Sum[vi, vj] - Mean[vi]) * (Sum[vi, vj] - Mean[vi])
    for i, j in T.grid(TOKENS, WIDTH):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            scale = T.meta_var(T.rsqrt(Variance[vi] / WIDTH + EPSILON))
            Y[vi, vj] = (Sum[vi, vj] - Mean[vi]) * scale * Norm[0, vj] + Norm[1, vj]


@I.ir_module
class Layer:
    @T.prim_func(private=True)
    def queries_keys_values(
        X: T.Buffer((TOKENS, WIDTH)),
        W: T.Buffer((3 * WIDTH, WIDTH)),
        Bias: T.Buffer((3 * WIDTH,)),
        Y: T.Buffer((TOKENS, 3 * WIDTH)),
    ):
        Dense = T.alloc_buffer((TOKENS, 3 * WIDTH))
        dense(X, W, Dense)
        for i, j in T.grid(TOKENS, 3 * WIDTH):
            with T.block("bias"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Dense[vi, vj] + Bias[vj]

    @T.prim_func(private=True)
    def attention(QKV: T.Buffer((TOKENS, 3, HEADS, DEPTH)), Y: T.Buffer((TOKENS, HEADS, DEPTH))):
        Q, K = T.alloc_buffer((HEADS, TOKENS, DEPTH)), T.alloc_buffer((HEADS, TOKENS, DEPTH))
        Score, Exp = (
            T.alloc_buffer((HEADS, TOKENS, TOKENS)),
            T.alloc_buffer((HEADS, TOKENS, TOKENS)),
        )
        Max, Sum = T.alloc_buffer((HEADS, TOKENS)), T.alloc_buffer((HEADS, TOKENS))
        Context = T.alloc_buffer((HEADS, TOKENS, DEPTH))
        for h, i, d in T.grid(HEADS, TOKENS, DEPTH):
            with T.block("queries"):
                vh, vi, vd = T.axis.remap("SSS", [h, i, d])
                Q[vh, vi, vd] = QKV[vi, 0, vh, vd] * DEPTH**-0.5
        for h, i, d in T.grid(HEADS, TOKENS, DEPTH):
            with T.block("keys"):
                vh, vi, vd = T.axis.remap("SSS", [h, i, d])
                K[vh, vi, vd] = QKV[vi, 1, vh, vd]
        for h, i, j, d in T.grid(HEADS, TOKENS, TOKENS, DEPTH):
            with T.block("score"):
                vh, vi, vj, vd = T.axis.remap("SSSR", [h, i, j, d])
                with T.init():
                    Score[vh, vi, vj] = 0.0
                Score[vh, vi, vj] += Q[vh, vi, vd] * K[vh, vj, vd]
        for h, i, j in T.grid(HEADS, TOKENS, TOKENS):
            with T.block("max"):
                vh, vi, vj = T.axis.remap("SSR", [h, i, j])
                with T.init():
                    Max[vh, vi] = T.min_value("float32")
                Max[vh, vi] = T.max(Max[vh, vi], Score[vh, vi, vj])
        for h, i, j in T.grid(HEADS, TOKENS, TOKENS):
            with T.block("exp"):
                vh, vi, vj = T.axis.remap("SSS", [h, i, j])
                Exp[vh, vi, vj] = T.exp(Score[vh, vi, vj] - Max[vh, vi])
        for h, i, j in T.grid(HEADS, TOKENS, TOKENS):
            with T.block("sum"):
                vh, vi, vj = T.axis.remap("SSR", [h, i, j])
                with T.init():
                    Sum[vh, vi] = 0.0
                Sum[vh, vi] += Exp[vh, vi, vj]
        for h, i, d, j in T.grid(HEADS, TOKENS, DEPTH, TOKENS):
            with T.block("context"):
                vh, vi, vd, vj = T.axis.remap("SSSR", [h, i, d, j])
                with T.init():
                    Context[vh, vi, vd] = 0.0
                Context[vh, vi, vd] += Exp[vh, vi, vj] * QKV[vj, 2, vh, vd]
        for h, i, d in T.grid(HEADS, TOKENS, DEPTH):
            with T.block("normalize"):
                vh, vi, vd = T.axis.remap("SSS", [h, i, d])
                Y[vi, vh, vd] = Context[vh, vi, vd] / Sum[vh, vi]

    @T.prim_func(private=True)
    def after_attention(
        X: T.Buffer((TOKENS, WIDTH)),
        W: T.Buffer((WIDTH, WIDTH)),
        Bias: T.Buffer((WIDTH,)),
        Residual: T.Buffer((TOKENS, WIDTH)),
        Norm: T.Buffer((2, WIDTH)),
        Y: T.Buffer((TOKENS, WIDTH)),
    ):
        project_add_and_normalize(X, W, Bias, Residual, Norm, Y)

    @T.prim_func(private=True)
    def feed_forward(
        X: T.Buffer((TOKENS, WIDTH)),
        Up: T.Buffer((HIDDEN, WIDTH)),
        UpBias: T.Buffer((HIDDEN,)),
        Down: T.Buffer((WIDTH, HIDDEN)),
        DownBias: T.Buffer((WIDTH,)),
        Norm: T.Buffer((2, WIDTH)),
        Y: T.Buffer((TOKENS, WIDTH)),
    ):
        Wide, Gelu = T.alloc_buffer((TOKENS, HIDDEN)), T.alloc_buffer((TOKENS, HIDDEN))
        dense(X, Up, Wide)
        for i, j in T.grid(TOKENS, HIDDEN):
            with T.block("gelu"):
                vi, vj = T.axis.remap("SS", [i, j])
                x = T.meta_var(Wide[vi, vj] + UpBias[vj])
                Gelu[vi, vj] = 0.5 * x * (1.0 + T.erf(x * 0.5**0.5))
        project_add_and_normalize(Gelu, Down, DownBias, X, Norm, Y)

    @T.prim_func
    def main(
        X: T.Buffer((TOKENS, WIDTH)),
        In: T.Buffer((3 * WIDTH, WIDTH)),
        InBias: T.Buffer((3 * WIDTH,)),
        Out: T.Buffer((WIDTH, WIDTH)),
        OutBias: T.Buffer((WIDTH,)),
        Up: T.Buffer((HIDDEN, WIDTH)),
        UpBias: T.Buffer((HIDDEN,)),
        Down: T.Buffer((WIDTH, HIDDEN)),
        DownBias: T.Buffer((WIDTH,)),
        Norm1: T.Buffer((2, WIDTH)),
        Norm2: T.Buffer((2, WIDTH)),
        Y: T.Buffer((TOKENS, WIDTH)),
    ):
        QKV = T.alloc_buffer((TOKENS, 3 * WIDTH))
        Mixed, Middle = T.alloc_buffer((TOKENS, WIDTH)), T.alloc_buffer((TOKENS, WIDTH))
        Layer.queries_keys_values(X, In, InBias, QKV)
        Layer.attention(QKV, Mixed)
        Layer.after_attention(Mixed, Out, OutBias, X, Norm1, Middle)
        Layer.feed_forward(Middle, Up, UpBias, Down, DownBias, Norm2, Y)


def seconds(call):
    """The median time of a few calls, after the other library's idle threads stop spinning."""
    time.sleep(0.15)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main():
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, HIDDEN, 0.0, "gelu", EPSILON, batch_first=True
    ).eval()
    for parameter in layer.parameters():  # Biases start as zeros, which would hide a mistake.
        parameter += 0.02 * torch.randn_like(parameter)
    x = torch.randn(1, TOKENS, WIDTH)

    start = time.perf_counter()
    kernel = tensorir.build(tensorir.auto_schedule(Layer).mod)
    print(f"scheduled and built in {time.perf_counter() - start:.1f} s")

    *weights, scale1, shift1, scale2, shift2 = (p.numpy() for p in layer.parameters())
    norms = np.stack([scale1, shift1]), np.stack([scale2, shift2])
    y = np.empty((TOKENS, WIDTH), np.float32)
    calls = (lambda: kernel(x[0].numpy(), *weights, *norms, y)), (lambda: layer(x))
    calls[0]()
    expected = calls[1]()[0].numpy()
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    if not error < 1e-4:
        raise SystemExit(f"it differs from PyTorch: the relative error is {error}")

    ours, theirs = np.array([[seconds(call) for call in calls] for _ in range(9)]).T
    print(f"relative error {error:.0e}")
    print(f"tensorir {np.median(ours) * 1e3:.1f} ms, PyTorch {np.median(theirs) * 1e3:.1f} ms")
    print(f"{np.median(theirs / ours):.2f}x PyTorch")


if __name__ == "__main__":
    main()
