"""Each workload in PyTorch, for benchmarks. These take the inputs and return the output."""

import torch
import torch.nn.functional as F


def gemm_1024(A, B):
    return torch.mm(A, B)


def gemm_ragged(A, B):
    return torch.mm(A, B)


def gemm_u8s8(A, W):
    # Not exact on every CPU: compare it with numpy before quoting its time.
    return torch._int_mm(A, W.T)


def gemv(W, X):
    return torch.mv(W, X)


def batch_matmul(A, B):
    return torch.bmm(A, B.transpose(1, 2))


def dense_bias_gelu(X, W, Bias):
    return F.gelu(F.linear(X, W, Bias))


def attention(Q, K, V):
    return F.scaled_dot_product_attention(Q[None], K[None], V[None])[0]


def conv1d(X, W):
    return F.conv1d(X, W, padding=1)


def conv2d_3x3_relu(X, W, Bias):
    return (
        F.conv2d(X.permute(0, 3, 1, 2), W.permute(3, 2, 0, 1), Bias, padding=1)
        .relu_()
        .permute(0, 2, 3, 1)
    )


def conv2d_stem(X, W):
    return F.conv2d(X, W, stride=2, padding=3)


def conv2d_transpose(X, W):
    return F.conv_transpose2d(
        X.permute(0, 3, 1, 2), W.permute(2, 3, 0, 1), stride=2, padding=1
    ).permute(0, 2, 3, 1)


def conv3d(X, W):
    return F.conv3d(X.permute(0, 4, 1, 2, 3), W.permute(4, 3, 0, 1, 2), padding=1).permute(
        0, 2, 3, 4, 1
    )


def depthwise(X, W):
    return F.conv2d(
        X.permute(0, 3, 1, 2), W.permute(2, 0, 1).unsqueeze(1), padding=1, groups=32
    ).permute(0, 2, 3, 1)


def dilated_conv(X, W):
    return F.conv2d(X.permute(0, 3, 1, 2), W.permute(3, 2, 0, 1), padding=2, dilation=2).permute(
        0, 2, 3, 1
    )


def group_conv(X, W):
    return F.conv2d(X.permute(0, 3, 1, 2), W.permute(3, 2, 0, 1), padding=1, groups=32).permute(
        0, 2, 3, 1
    )


def softmax(X):
    return torch.softmax(X, dim=1)


def layer_norm(X, Gamma, Beta):
    return F.layer_norm(X, (768,), Gamma, Beta, 1e-5)


def add_mul_relu(A, B, C):
    return torch.add(A, B).mul_(C).relu_()


def transpose(X):
    return X.T.contiguous()


def argmax_vocab(X):
    return X.argmax(1).int()


def attention_causal_2048(Q, K, V):
    return F.scaled_dot_product_attention(
        Q[None], K[None], V[None], is_causal=True, enable_gqa=False
    )[0]


def attention_decode_gqa(Q, K, V):
    return F.scaled_dot_product_attention(
        Q[None], K[None], V[None], is_causal=False, enable_gqa=True
    )[0]


def cumsum(X):
    return X.cumsum(1)


def dyn_attention_decode(Q, K, V):
    return F.scaled_dot_product_attention(
        Q[None], K[None], V[None], is_causal=False, enable_gqa=False
    )[0]


def dyn_m_at1(X, W):
    return X @ W.T


def dyn_m_at128(X, W):
    return X @ W.T


def dyn_mnk(X, W):
    return X @ W


def einsum_bilinear(A, W, B):
    return torch.einsum("bi,oij,bj->bo", A, W, B)


def embedding(Ids, Table, P):
    return F.embedding(Ids.view(torch.int32), Table).add_(P)


def gelu_pow(X):
    return 0.5 * X * (1.0 + torch.tanh(0.7978845608 * (X + 0.044715 * torch.pow(X, 3.0))))


def gemm_f64(X, W):
    return X @ W


def linear_m1_in_out(X, W):
    return X @ W


def linear_m4(X, W):
    return X @ W.T


def lm_head_m1(X, W):
    return X @ W.T


def nchw_3x3_56(X, W, Bias):
    return F.conv2d(X, W, Bias, stride=1, padding=1).relu_()


def nchw_3x3_7_deep(X, W, Bias):
    return F.conv2d(X, W, Bias, stride=1, padding=1).relu_()


def rope_pairs(X, Cos, Sin):
    return torch.view_as_real(
        torch.view_as_complex(X.view(9, 512, 32, 2)) * torch.complex(Cos, Sin)
    ).view(9, 512, 64)


def s8s8_requantize_m256(X, W):
    return ((torch._int_mm(X, W.T) + 2048) >> 12).clamp_(-128, 127).to(torch.int8)


def scaled_matmul(A, B):
    return (A @ B.T).mul_(0.125)


def sin_cos(X):
    x = X * 100
    return x.sin() + x.cos()


def conv1d_stride2(X, W):
    return F.conv1d(X[None], W, stride=2, padding=1)[0]


def depthwise_5x5_swish(X, W):
    return F.silu(F.conv2d(X[None], W[:, None], stride=2, padding=2, groups=144))[0]


def patch_embedding(X, W, Bias):
    return F.conv2d(X[None], W, Bias, stride=16).reshape(768, 196).T


def rms_norm(X, Gain):
    return F.rms_norm(X, (4096,), Gain, 1e-6)


def attention_bias(Q, K, V, Bias):
    return F.scaled_dot_product_attention(Q[None], K[None], V[None], Bias[None], scale=1.0)[0]


def attention_window(Q, K, V):
    seen = torch.ones(1024, 1024, dtype=torch.bool).tril().triu(-255)
    return F.scaled_dot_product_attention(Q[None], K[None], V[None], seen, scale=0.09)[0]


def group_norm_silu(X, Gamma, Beta):
    return F.silu(F.group_norm(X[None], 32, Gamma, Beta))[0]


def log_softmax(X):
    return torch.log_softmax(X, 1)


def lora(X, W, Down, Up):
    return torch.addmm(X @ W.T, X @ Down.T, Up.T, alpha=2)


def lstm_cell(X, W, Cell):
    i, f, g, o = (X @ W.T).chunk(4, 1)
    return o.sigmoid() * (f.sigmoid() * Cell + i.sigmoid() * g.tanh()).tanh()


def int8_weights_m2(X, W, Scale):
    return torch._weight_int8pack_mm(X, W, Scale)


def codebook_distances(X, Code):
    return torch.addmm(Code.square().sum(1), X, Code.T, alpha=-2).add_(X.square().sum(1, True))


def pixel_shuffle(X):
    return F.pixel_shuffle(X, 2)


def linear_recurrence(Gate, X):
    rows = [X[0]]
    for gate, x in zip(Gate[1:], X[1:], strict=True):
        rows.append(torch.addcmul(x, gate, rows[-1]))
    return torch.stack(rows)


def transition(X, Scale, Shift, W):
    act = torch.addcmul(Shift[:, None, None], X, Scale[:, None, None]).relu_()
    return F.avg_pool2d(F.conv2d(act[None], W[:, :, None, None]), 2)[0]
