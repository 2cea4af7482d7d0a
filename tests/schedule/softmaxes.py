"""Attention programs in the forms that users write, and a numpy reference for them."""

import re
import textwrap

import numpy as np

import tensorir

SIZES = {"h": "heads", "i": "s", "j": "t", "k": "2", "d": "2"}
LOWEST = 'T.min_value("float32")'
MINUS_INF = 'T.float32("-inf")'


def stage(name, axes, statement, init=None, sizes=SIZES):
    """A block in its own loops. An upper-case axis is reduced."""
    names = axes.lower()
    loops, kinds = ", ".join(f"{x}_" for x in names), "".join("SR"[x.isupper()] for x in axes)
    lines = [f"for {loops}, in T.grid({', '.join(sizes[x] for x in names)}):"]
    lines += [f'    with T.block("{name}"):']
    lines += [f'        {", ".join(names)} = T.axis.remap("{kinds}", [{loops}])']
    if init is not None:
        cell = statement[: statement.index("]") + 1]
        lines += ["        with T.init():", f"            {cell} = {init}"]
    return "\n".join([*lines, textwrap.indent(statement, " " * 8)]).replace(", in T", " in T")


def maximum(scores="X[h, i, j]", init=LOWEST, axes="hiJ"):
    return stage("max", axes, f"M[h, i] = T.max(M[h, i], {scores})", init)


def total(term="E[h, i, j]", axes="hiJ"):
    return stage("sum", axes, f"L[h, i] += {term}", "0.0")


def context(term="P[h, i, j] * V[h // 2, j, d]", output="Y", axes="hidJ"):
    return stage("context", axes, f"{output}[h, i, d] += {term}", "0.0")


def scale(value="S[h, i, j] * 0.5"):
    return stage("scale", "hij", f"X[h, i, j] = {value}")


def exponent(value="T.exp(X[h, i, j] - M[h, i])"):
    return stage("exp", "hij", f"E[h, i, j] = {value}")


SCORE = stage("score", "hijK", "S[h, i, j] += Q[h, i, k] * K[h // 2, j, k]", "0.0")
PROB = stage("prob", "hij", "P[h, i, j] = E[h, i, j] / L[h, i]")
DIVIDE = stage("divide", "hid", "Y[h, i, d] = U[h, i, d] / L[h, i]")
SHAPES = {
    **dict.fromkeys("QYUZ", "heads, s, 2"),
    **dict.fromkeys("KV", "(heads + 1) // 2, t, 2"),
    **dict.fromkeys("SXEPBD", "heads, s, t"),
    **dict.fromkeys("MLRW", "heads, s"),
}


def program(*stages, params="QKVY", dtype="float32", heads=2, s=3, t=5):
    """The buffers that are not in `params` are temporaries. A size of None is symbolic."""
    body = "\n".join(stages)
    used = [name for name in SHAPES if re.search(rf"\b{name}[\[.]", body)]
    lines = [f"{name} = T.int32()" for name, size in (("s", s), ("t", t)) if size is None]
    lines += [f'{x} = T.match_buffer({x}_, ({SHAPES[x]}), "float32")' for x in params]
    lines += [f'{x} = T.alloc_buffer(({SHAPES[x]}), "float32")' for x in used if x not in params]
    text = textwrap.indent("\n".join([*lines, body]), "    ").replace("float32", dtype)
    for name, size in {"heads": heads, "s": s, "t": t}.items():
        text = text if size is None else re.sub(rf"\b{name}\b", str(size), text)
    signature = ", ".join(f"{name}_: T.handle" for name in params)
    return tensorir.parse(f"@T.prim_func\ndef main({signature}):\n{text}")


def attention(scores="S[h, i, j] * 0.5", init=LOWEST, divides_last=False, **options):
    ending = [context("E[h, i, j] * V[h // 2, j, d]", "U"), DIVIDE]
    ending = ending if divides_last else [PROB, context()]
    return program(
        SCORE, scale(scores), maximum(init=init), exponent(), total(), *ending, **options
    )


def reference(scores, values):
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True) @ np.repeat(values, 2, axis=0)
