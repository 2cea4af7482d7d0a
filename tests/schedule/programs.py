"""Small programs to schedule, and a short way to write more."""

from textwrap import dedent, indent

import pytest

import tensorir

SYMBOLIC = "T.int32()"
every_size = pytest.mark.parametrize(
    "n", ["T.int64(7)", SYMBOLIC], ids=["ragged int64", "symbolic"]
)


def kernel(*statements, n=8, **buffers):
    """A function of buffers such as `A="n, 4"` or `To="n: int32"`; the default type is float32."""
    lines = [f"n = {n}" if n == SYMBOLIC else f"n = T.meta_var({n})"]
    for name, layout in buffers.items():
        shape, _, dtype = str(layout).partition(": ")
        lines.append(f'{name} = T.match_buffer(p_{name}, [{shape}], "{dtype or "float32"}")')
    body = "\n".join([*lines, *map(dedent, statements)])
    params = ", ".join(f"p_{name}: T.handle" for name in buffers)
    return tensorir.parse(f"@T.prim_func\ndef main({params}):\n{indent(body, '    ')}")["main"]


def alloc(name, shape, dtype="float32"):
    return f'{name} = T.alloc_buffer([{shape}], "{dtype}")'


def block(name, body, init=None, **extents):
    """A block in loops of its own. `vi` follows loop `i`, and reduces unless the output has it."""
    output = body.rpartition("\n")[2].partition("=")[0]
    kinds = "".join("S" if f"v{loop}" in output else "R" for loop in extents)
    names = ", ".join(extents)
    inside = [f'{", ".join(f"v{loop}" for loop in extents)} = T.axis.remap("{kinds}", [{names}])']
    inside += [f"with T.init():\n    {init}"] * (init is not None) + [body]
    header = f"for {names} in T.grid({', '.join(map(str, extents.values()))}):"
    return f"{header}\n    with T.block({name!r}):\n" + indent("\n".join(inside), " " * 8)


MATMUL = block("C", "C[vi, vj] += A[vi, vk] * B[vk, vj]", "C[vi, vj] = 0.0", i="n", j="n", k="n")


def double(n=8):
    return kernel(block("B", "B[vi, vj] = A[vi, vj] * 2.0", i="n", j="n"), n=n, A="n, n", B="n, n")


def matmul(n=8):
    return kernel(MATMUL, n=n, A="n, n", B="n, n", C="n, n")


def matmul_relu(n=8):
    relu = block("D", "D[vi, vj] = T.max(C[vi, vj], 0.0)", i="n", j="n")
    return kernel(alloc("C", "n, n"), MATMUL, relu, n=n, A="n, n", B="n, n", D="n, n")


def row_sum(n=8, update="S[vi] += A[vi, vk]", start="0.0"):
    return kernel(block("S", update, f"S[vi] = {start}", i="n", k="n"), n=n, A="n, n", S="n")


def chain(n=8, consumer="C[vi, vj] = B[vi, vj] + 1.0"):
    return kernel(
        alloc("B", "n, n"),
        block("B", "B[vi, vj] = A[vi, vj] * 2.0", i="n", j="n"),
        block("C", consumer, i="n", j="n"),
        n=n, A="n, n", C="n, n",
    )  # fmt: skip


def diamond(n=8):
    return kernel(
        alloc("B", "n"),
        alloc("C", "n"),
        block("B", "B[vi] = A[vi] * 2.0", i="n"),
        block("C", "C[vi] = B[vi] + 1.0", i="n"),
        block("D", "D[vi] = B[vi] * C[vi]", i="n"),
        n=n, A="n", D="n",
    )  # fmt: skip


def window(n=8):
    """Each output sums three neighbouring cells of a temporary."""
    return kernel(
        alloc("B", "n + 2"),
        block("B", "B[vi] = A[vi] * 2.0", i="n + 2"),
        block("C", "C[vi] += B[vi + vk]", "C[vi] = 0.0", i="n", k=3),
        n=n, A="n + 2", C="n",
    )  # fmt: skip


def relax(n=8):
    """In place: a cell needs the one above and to its right."""
    update = block("relax", "A[vi + 1, vj] = A[vi, vj + 1] * 0.5", i="n - 1", j="n - 1")
    return kernel(update, n=n, A="n, n")


def overwritten():
    """The input of block "B" changes before its output is used."""
    return kernel(
        alloc("B", "n"),
        block("B", "B[vi] = A[vi] * 2.0", i="n"),
        block("clear", "A[vi] = 0.0", i="n"),
        block("C", "C[vi] = B[vi] + A[vi]", i="n"),
        A="n", C="n",
    )  # fmt: skip


def nested(n=8):
    """A producer and its consumer inside a block that owns their temporary."""
    inner = [
        alloc("Row", "n"),
        block("Row", "Row[vj] = A[vr, vj] * 2.0", j="n"),
        block("C", "C[vr, vj] = Row[vj] + 1.0", j="n"),
    ]
    return kernel(block("rows", "\n".join([*inner, "# vr"]), r="n"), n=n, A="n, n", C="n, n")
