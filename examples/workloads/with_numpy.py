"""Each workload in numpy: the reference result. The last argument is written in place."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def gemm_1024(A, B, C):
    np.matmul(A, B, out=C)


def gemm_ragged(A, B, C):
    np.matmul(A, B, out=C)


def gemm_u8s8(A, W, C):
    # integer matmul does not reach BLAS; float64 does, and holds every such sum exactly
    C[...] = A.astype(np.float64) @ W.astype(np.float64).T


def gemv(W, X, Y):
    np.matmul(W, X, out=Y)


def batch_matmul(A, B, C):
    np.matmul(A, B.transpose(0, 2, 1), out=C)


def dense_bias_gelu(X, W, Bias, Y):
    h = X @ W.T
    h += Bias
    # numpy has no erf: Abramowitz and Stegun 7.1.26 gives erfc within 1.5e-7
    a = np.abs(h)
    t = 1 / (1 + (0.3275911 * 0.7071067811865476) * a)
    p = t * (
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    )
    erfc = p * np.exp(np.maximum(-0.5 * a * a, -60))
    np.subtract(np.maximum(h, 0), 0.5 * a * erfc, out=Y)


def attention(Q, K, V, Out):
    s = (Q * 0.125) @ K.transpose(0, 2, 1)
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    np.matmul(s, V, out=Out)
    Out /= s.sum(axis=2, keepdims=True)


def conv1d(X, W, Y):
    pad = np.pad(X[0], ((0, 0), (1, 1)))
    cols = sliding_window_view(pad, 3, axis=1).transpose(0, 2, 1)
    np.matmul(W.reshape(384, 240), cols.reshape(240, 3000), out=Y[0])


def conv2d_3x3_relu(X, W, Bias, Y):
    pad = np.pad(X[0], ((1, 1), (1, 1), (0, 0)))
    win = sliding_window_view(pad, (3, 3), axis=(0, 1))
    y = Y.reshape(3136, 64)
    np.matmul(win.transpose(0, 1, 3, 4, 2).reshape(3136, 576), W.reshape(576, 64), out=y)
    y += Bias
    np.maximum(y, 0, out=y)


def conv2d_stem(X, W, Y):
    pad = np.pad(X[0], ((0, 0), (3, 3), (3, 3)))
    win = sliding_window_view(pad, (7, 7), axis=(1, 2))[:, ::2, ::2]
    cols = win.transpose(0, 3, 4, 1, 2).reshape(147, 12544)
    np.matmul(W.reshape(64, 147), cols, out=Y.reshape(64, 12544))


def conv2d_transpose(X, W, Y):
    taps = np.matmul(X.reshape(64, 256), W).reshape(4, 4, 8, 8, 128)
    full = np.zeros((18, 18, 128), np.float32)
    for r in range(4):
        for s in range(4):
            full[r : r + 16 : 2, s : s + 16 : 2] += taps[r, s]
    Y[0] = full[1:17, 1:17]


def conv3d(X, W, Y):
    pad = np.pad(X[0], ((1, 1), (1, 1), (1, 1), (0, 0)))
    win = sliding_window_view(pad, (3, 3, 3), axis=(0, 1, 2))
    cols = win.transpose(0, 1, 2, 4, 5, 6, 3).reshape(6272, 1728)
    np.matmul(cols, W.reshape(1728, 64), out=Y.reshape(6272, 64))


def depthwise(X, W, Y):
    pad = np.pad(X[0], ((1, 1), (1, 1), (0, 0)))
    win = sliding_window_view(pad, (3, 3), axis=(0, 1))
    np.einsum("hwcrs,rsc->hwc", win, W, out=Y[0])


def dilated_conv(X, W, Y):
    pad = np.pad(X[0], ((2, 2), (2, 2), (0, 0)))
    win = sliding_window_view(pad, (5, 5), axis=(0, 1))[..., ::2, ::2]
    cols = win.transpose(0, 1, 3, 4, 2).reshape(1089, 2304)
    np.matmul(cols, W.reshape(2304, 256), out=Y.reshape(1089, 256))


def group_conv(X, W, Y):
    pad = np.pad(X[0], ((1, 1), (1, 1), (0, 0))).reshape(30, 30, 32, 8)
    win = sliding_window_view(pad, (3, 3), axis=(0, 1))
    cols = win.transpose(2, 0, 1, 4, 5, 3).reshape(32, 784, 72)
    np.matmul(
        cols, W.reshape(72, 32, 8).transpose(1, 0, 2), out=Y.reshape(784, 32, 8).transpose(1, 0, 2)
    )


def softmax(X, Y):
    np.subtract(X, X.max(axis=1, keepdims=True), out=Y)
    np.exp(Y, out=Y)
    Y /= Y.sum(axis=1, keepdims=True)


def layer_norm(X, Gamma, Beta, Y):
    np.subtract(X, X.mean(axis=1, keepdims=True), out=Y)
    Y *= (1 / np.sqrt(np.einsum("ij,ij->i", Y, Y) / 768 + 1e-5))[:, None]
    Y *= Gamma
    Y += Beta


def add_mul_relu(A, B, C, Y):
    np.add(A, B, out=Y)
    Y *= C
    np.maximum(Y, 0, out=Y)


def transpose(X, Y):
    np.copyto(Y, X.T)


def argmax_vocab(X, Y):
    Y[...] = X.argmax(1)


def attention_causal_2048(Q, K, V, Y):
    s = (Q * 0.125).reshape(4, -1, 64) @ K.transpose(0, 2, 1)
    s.reshape(4, 2048, -1)[...] += np.triu(np.full((2048, 2048), -np.inf, "f4"), 1)
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    Y[...] = (s @ V / s.sum(axis=2, keepdims=True)).reshape(Y.shape)


def attention_decode_gqa(Q, K, V, Y):
    s = (Q * 0.08838834764831845).reshape(8, -1, 128) @ K.transpose(0, 2, 1)
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    Y[...] = (s @ V / s.sum(axis=2, keepdims=True)).reshape(Y.shape)


def cumsum(X, Y):
    np.cumsum(X, 1, out=Y)


def dyn_attention_decode(Q, K, V, Y):
    s = (Q * 0.125).reshape(12, -1, 64) @ K.transpose(0, 2, 1)
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    Y[...] = (s @ V / s.sum(axis=2, keepdims=True)).reshape(Y.shape)


def dyn_m_at1(X, W, Y):
    np.matmul(X, W.T, out=Y)


def dyn_m_at128(X, W, Y):
    np.matmul(X, W.T, out=Y)


def dyn_mnk(X, W, Y):
    np.matmul(X, W, out=Y)


def einsum_bilinear(A, W, B, Y):
    Y[...] = ((B @ W.reshape(-1, 128).T).reshape(64, 64, 128) * A[:, None]).sum(2)


def embedding(Ids, Table, P, Y):
    np.add(Table[Ids], P, out=Y)


def gelu_pow(X, Y):
    Y[...] = 0.5 * X * (1 + np.tanh(0.7978845608 * (X + 0.044715 * X * X * X)))


def gemm_f64(X, W, Y):
    np.matmul(X, W, out=Y)


def linear_m1_in_out(X, W, Y):
    np.matmul(X, W, out=Y)


def linear_m4(X, W, Y):
    np.matmul(X, W.T, out=Y)


def lm_head_m1(X, W, Y):
    np.matmul(X, W.T, out=Y)


def nchw_3x3_56(X, W, Bias, Y):
    pad = np.pad(X, ((0, 0), (0, 0), (1, 1), (1, 1)))
    win = np.lib.stride_tricks.sliding_window_view(pad, (3, 3), axis=(2, 3))[:, :, ::1, ::1]
    np.matmul(
        W.reshape(64, -1),
        win.transpose(0, 1, 4, 5, 2, 3).reshape(1, 576, -1),
        out=Y.reshape(1, 64, -1),
    )
    Y += Bias[:, None, None]
    np.maximum(Y, 0, out=Y)


def nchw_3x3_7_deep(X, W, Bias, Y):
    pad = np.pad(X, ((0, 0), (0, 0), (1, 1), (1, 1)))
    win = np.lib.stride_tricks.sliding_window_view(pad, (3, 3), axis=(2, 3))[:, :, ::1, ::1]
    np.matmul(
        W.reshape(512, -1),
        win.transpose(0, 1, 4, 5, 2, 3).reshape(1, 4608, -1),
        out=Y.reshape(1, 512, -1),
    )
    Y += Bias[:, None, None]
    np.maximum(Y, 0, out=Y)


def rope_pairs(X, Cos, Sin, Y):
    np.multiply(X.view("c8"), Cos + 1j * Sin, out=Y.view("c8"))


def s8s8_requantize_m256(X, W, Y):
    Y[...] = np.clip(((X.astype("f8") @ W.astype("f8").T).astype("i4") + 2048) >> 12, -128, 127)


def scaled_matmul(A, B, Y):
    np.matmul(A, B.T, out=Y)
    Y *= 0.125


def sin_cos(X, Y):
    x = X * np.float32(100)
    np.add(np.sin(x), np.cos(x), out=Y)


def conv1d_stride2(X, W, Y):
    win = sliding_window_view(np.pad(X, ((0, 0), (1, 1))), 3, axis=1)[:, ::2]
    np.matmul(W.reshape(384, -1), win.transpose(0, 2, 1).reshape(-1, 1500), out=Y)


def depthwise_5x5_swish(X, W, Y):
    win = sliding_window_view(np.pad(X, ((0, 0), (2, 2), (2, 2))), (5, 5), axis=(1, 2))
    conv = np.einsum("chwrs,crs->chw", win[:, ::2, ::2], W)
    np.divide(conv, 1 + np.exp(-conv), out=Y)


def patch_embedding(X, W, Bias, Y):
    patches = X.reshape(3, 14, 16, 14, 16).transpose(1, 3, 0, 2, 4).reshape(196, 768)
    np.matmul(patches, W.reshape(768, 768).T, out=Y)
    Y += Bias


def rms_norm(X, Gain, Y):
    np.multiply(X, 1 / np.sqrt(np.einsum("ij,ij->i", X, X) / 4096 + 1e-6)[:, None], out=Y)
    Y *= Gain


def attention_bias(Q, K, V, Bias, Y):
    s = Q @ K.transpose(0, 2, 1) + Bias
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    np.divide(s @ V, s.sum(axis=2, keepdims=True), out=Y)


def attention_window(Q, K, V, Y):
    s = Q @ K.transpose(0, 2, 1) * np.float32(0.09)
    s[:, ~(np.tri(1024, dtype=bool) & ~np.tri(1024, k=-256, dtype=bool))] = -1e9
    s -= s.max(axis=2, keepdims=True)
    np.exp(s, out=s)
    np.divide(s @ V, s.sum(axis=2, keepdims=True), out=Y)


def group_norm_silu(X, Gamma, Beta, Y):
    x = X.reshape(32, -1)
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    x = x.reshape(X.shape) * Gamma[:, None, None] + Beta[:, None, None]
    np.divide(x, 1 + np.exp(-x), out=Y)


def log_softmax(X, Y):
    np.subtract(X, X.max(axis=1, keepdims=True), out=Y)
    Y -= np.log(np.exp(Y).sum(axis=1, keepdims=True))


def lora(X, W, Down, Up, Y):
    np.matmul(X, W.T, out=Y)
    Y += X @ Down.T @ Up.T * 2


def lstm_cell(X, W, Cell, Y):
    i, f, g, o = np.split(X @ W.T, 4, axis=1)
    state = Cell / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
    np.divide(np.tanh(state), 1 + np.exp(-o), out=Y)


def int8_weights_m2(X, W, Scale, Y):
    np.multiply(X @ W.astype(np.float32).T, Scale, out=Y)


def codebook_distances(X, Code, Y):
    np.matmul(X * -2, Code.T, out=Y)
    Y += np.einsum("ik,ik->i", X, X)[:, None]
    Y += np.einsum("jk,jk->j", Code, Code)


def pixel_shuffle(X, Y):
    Y.reshape(16, 96, 2, 96, 2)[...] = X.reshape(16, 2, 2, 96, 96).transpose(0, 3, 1, 4, 2)


def linear_recurrence(Gate, X, Y):
    Y[0] = X[0]
    for t in range(1, 512):
        np.multiply(Y[t - 1], Gate[t], out=Y[t])
        Y[t] += X[t]


def transition(X, Scale, Shift, W, Y):
    act = np.maximum(X * Scale[:, None, None] + Shift[:, None, None], 0)
    conv = (W @ act.reshape(256, -1)).reshape(128, 28, 2, 56).sum(2)
    np.multiply(conv[..., ::2] + conv[..., 1::2], 0.25, out=Y)
