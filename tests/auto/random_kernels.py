"""Random kernels of the kinds that models have, at awkward sizes and in any layout."""

import random

from auto import kernels as k

SIZES = 1, 2, 3, 5, 8, 16, 17, 24, 33, 48, 64, 70


def random_kernel(seed):
    rng = random.Random(seed)
    return rng.choice([product] * 5 + [convolution, convolution, attention, chain])(rng)


def product(rng):
    """A batch of products over one or two axes of each role, with a prologue and an epilogue."""
    roles = {"b": rng.random() < 0.3, "ie": 1, "jf": 1, "kl": 1}
    axes = {}
    for names, is_present in roles.items():
        for name in names[: is_present + (is_present and rng.random() < 0.3)]:
            sizes = SIZES if name in "ijk" else SIZES[:5]
            axes[name] = "mnp"[len(axes) % 3] if rng.random() < 0.15 else rng.choice(sizes)
    a, b, c = (
        rng.sample(own, len(own)) if rng.random() < 0.5 else own
        for own in ([x for x in axes if x in names] for names in ("biekl", "bjfkl", "biejf"))
    )
    x, w, cell = (", ".join(order) for order in (a, b, c))
    shapes = {"X": [axes[x] for x in a], "W": [axes[x] for x in b]}
    dtype, update = "float32", "{0} += {1}"
    match rng.randrange(9):
        case 0:
            dtype, term = "float64", f"X[{x}] * W[{w}]"
        case 1:
            term = f"X[{x}] * W[{w}] * {rng.choice([0.25, 0.3])}"
        case 2:
            shapes["G"], term = [axes["k"]], f"T.tanh(X[{x}]) * G[k] * W[{w}]"
        case 3 | 4:
            shapes["X"].append(rng.choice(["int8", "uint8"])), shapes["W"].append("int8")
            shapes["Z"], dtype = [axes["j"], "int8"], "int32"
            zeros = rng.choice(["", " - 7"]), rng.choice(["", " - T.int32(Z[j])"])
            term = f"(T.int32(X[{x}]){zeros[0]}) * (T.int32(W[{w}]){zeros[1]})"
        case 5:
            packed = rng.choice("jk")
            shapes["W"].append("uint8")
            shapes["S"] = [axes["j"], axes["k"]]
            word = f"T.int32(W[{w.replace(packed, f'{packed} // 2')}])"
            term = f"X[{x}] * (T.float32(({word} >> {packed} % 2 * 4) & 15) * S[j, k // 16])"
        case 6:
            update, term = "{0} = T.max({0}, {1})", f"X[{x}] + W[{w}]"
        case _:
            term = f"X[{x}] * W[{w}]"
    spatial, shape = {x: axes[x] for x in c}, [axes[x] for x in c]
    reduce = {x: size for x, size in axes.items() if x in "kl"}
    if rng.random() < 0.5 or any(isinstance(size, str) for size in reduce.values()):
        init = rng.choice(["0", "0", "1", None])
        blocks = [k.block("Y", spatial, update.format(f"Y[{cell}]", term), reduce, init)]
        return k.program({**shapes, "Y": shape}, {}, *blocks, dtype=dtype)
    return k.program(
        {**shapes, "Bias": [axes["j"]], "Y": shape},
        {"Sum": shape},
        k.block("Sum", spatial, update.format(f"Sum[{cell}]", term), reduce),
        k.block("Y", spatial, f"Y[{cell}] = T.max(Sum[{cell}] + Bias[j], 0)"),
        dtype=dtype,
    )


def convolution(rng):
    groups = rng.choice([1, 1, 1, 2, 8])
    inputs, outputs = (groups * rng.choice([1, 3, 8, 12]) for _ in "io")
    return k.conv2d(
        rng.choice([1, 1, 2, "m"]),
        inputs,
        rng.choice([4, 7, 14, 19]),
        outputs,
        rng.choice([1, 3, 3, 5]),
        rng.choice(["nhwc", "nchw"]),
        stride=rng.choice([1, 1, 2]),
        dilation=rng.choice([1, 1, 2]),
        groups=groups,
        relu=rng.random() < 0.5,
    )


def attention(rng):
    queries, keys = (rng.choice([1, 4, 33, 64, 100, name]) for name in "mn")
    return k.attention(
        rng.choice([1, 3]), queries, keys, rng.choice([8, 20, 32]), rng.random() < 0.5
    )


def chain(rng):
    m, n = (rng.choice([*SIZES, 300, name]) for name in "mn")
    return rng.choice(
        [
            k.softmax(m, n, axis=rng.randrange(2)),
            k.rms_norm(2, m, n),
            k.mlp(m, 24, 40),
            k.reduction((m, 5, n), rng.choice(["", "i", "k", "ik", "j"])),
            k.permute((m, 3, n), "".join(rng.sample("ijk", 3))),
            k.max_pool(rng.choice(SIZES), 21, rng.choice(["nhwc", "nchw"])),
        ]
    )
