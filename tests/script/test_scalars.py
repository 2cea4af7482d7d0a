"""Scalar variables: when an assignment is an update, and the type that the variable gets."""

import textwrap

import numpy as np
import pytest

import tensorir
from tensorir import ScriptError
from tensorir.ir import Allocate
from tensorir.ir.traverse import substmts

MACROS = """
def add(total, x):
    total += x

def add_all(total, X):
    for k in range(4):
        total = total + X[k]

@T.macro(hygienic=False)
def add_to_s(x):
    s = s + x

def halved(n):
    n = n // 2
    return n

def summed(X):
    total = 0
    for k in range(4):
        total += X[k]
    return total
"""
BOTH = pytest.mark.parametrize("s_tir", [False, True])


def kernel(body, dtype, s_tir=True):
    params = (
        f'A: T.Buffer((4,), "{dtype}"), N: T.Buffer((4,), "int32"), Out: T.Buffer((4,), "float64")'
    )
    text = f"{MACROS}@T.prim_func(s_tir={s_tir})\ndef f({params}):\n{textwrap.indent(body, '    ')}"
    func = tensorir.parse(text)["f"]
    for dialect in "classic", "s_tir":
        tensorir.assert_structural_equal(func, tensorir.parse(func.script(dialect))["f"])
    return func


def result(body, array, s_tir=True):
    out = np.zeros(4)
    integers = np.full(4, 2**24 + 1, "int32")
    tensorir.interpret(kernel(body, array.dtype, s_tir), array, integers, out)
    return out.tolist()


@BOTH
@pytest.mark.parametrize("update", ["s += A[i]", "s = s + A[i]", "add(s, A[i])", "add_to_s(A[i])"])
@pytest.mark.parametrize(
    ("start", "dtype", "value", "total"),
    [
        ("0", "float32", 0.25, 1),
        ("0", "float16", 60000, 240000),
        ("0", "int64", 2**40, 2**42),
        ("0", "uint32", 2**31, 2**33),
        ("0", "int8", 100, 400),
        ("False", "float32", 0.25, 1),
        ("0.1", "float64", 0, 0.1),
        ("T.float32(0)", "float64", 1 + 2**-40, 4 + 2**-38),
    ],
)
def test_a_sum_has_the_type_of_its_terms(start, dtype, value, total, update, s_tir):
    body = f"s = {start}\nfor i in range(4):\n  {update}\nOut[0] = s"
    assert result(body, np.full(4, value, dtype), s_tir)[0] == total


@BOTH
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = 0\nfor i in range(4):\n  s = s + A[i]\n  Out[i] = s", [0.5, 2, 2.25, 3]),
        ("s = 0\nfor i in range(4):\n  Out[i] = s / 2\n  s += A[i]", [0, 0.25, 1, 1.125]),
        (
            "a, b, c = 0, 0, 0\nfor i in range(4):\n  Out[i] = a\n  a, b, c = b, c, A[i]",
            [0, 0, 0, 0.5],
        ),
        (
            "best = 0\nat = -1\nfor i in range(4):\n  if A[i] > best:\n    best = A[i]\n    at = i\n"
            "Out[0], Out[1] = best, at",
            [1.5, 1, 0, 0],
        ),
        ("s = 0\nfor i in range(4):\n  t = s + A[i]\n  s = t\n  Out[i] = s", [0.5, 2, 2.25, 3]),
        ("n = 0\nfor i in range(4):\n  Out[i] = 4 // n\n  n += 1", [0, 4, 2, 1]),
        ("x = 1\nif A[0] > 0:\n  x = 0.5\nOut[0] = x", [0.5, 0, 0, 0]),
        ("x = 1\nwhile x < 3:\n  x = x * 1.5\n  Out[0] = x", [3.375, 0, 0, 0]),
        ("x = N[0]\nif A[0] < 0:\n  x = A[0]\nOut[0] = x", [2**24 + 1, 0, 0, 0]),
        ("x = A[0]\nif A[0] > 0:\n  x = 1e300\nOut[0] = x", [1e300, 0, 0, 0]),
        ("s = 0\nadd_all(s, A)\nOut[0] = s", [3, 0, 0, 0]),
        ("Out[0], Out[1] = summed(A), summed(N)", [3, 2**26 + 4, 0, 0]),
        ("n = 8\nOut[0] = halved(n)\nOut[1] = n", [4, 8, 0, 0]),
        ("s: T.int32 = 0\nfor i in range(4):\n  s += A[i]\nOut[0] = s", [1, 0, 0, 0]),
        ("s = 0\nfor i in range(2):\n  s += A[2 * i:2 * i + 2]\nOut[0:2] = s", [0.75, 2.25, 0, 0]),
    ],
)
def test_updates(body, expected, s_tir):
    assert result(body, np.array([0.5, 1.5, 0.25, 0.75], "float32"), s_tir) == expected


@pytest.mark.parametrize(
    ("body", "dtype", "types"),
    [
        ("s = 0\ns += 1\ns += A[0]", "float32", ["float32"]),
        ("a = 0\nb = 0\nb += A[0]\nb = a\na += A[0]", "float32", ["float32", "float32"]),
        ("s = A[0]\ns = 0\ns = 0.1", "float16", ["float16"]),
        ("s = A[0]\ns = 255", "uint8", ["uint8"]),
        ("s = A[0]\ns = -1", "uint8", ["int32"]),
        ("s = 0\ns += A[0]", "uint64", ["uint64"]),
        ("s = False\ns = A[0] > 0", "int8", ["bool"]),
    ],
)
def test_a_variable_is_no_wider_than_it_needs_to_be(body, dtype, types):
    allocations = [x for x in substmts(kernel(body, dtype).body) if isinstance(x, Allocate)]
    assert [x.buffer.dtype for x in allocations] == types


def test_a_classic_let_that_is_read_still_shadows():
    body = "t = A[0]\nfor i in range(3):\n  t = A[i + 1]\n  Out[i] = t\nOut[3] = t"
    with pytest.warns(UserWarning, match="the code after this body reads the outer one"):
        assert result(body, np.arange(4.0), s_tir=False) == [1, 2, 3, 0]


@BOTH
def test_a_variable_of_a_loop_needs_a_first_value(s_tir):
    with pytest.raises(ScriptError, match="first value before that body"):
        kernel("for i in range(2):\n  y = A[i]\nOut[0] = y", "float32", s_tir)


def test_a_classic_let_that_looks_like_an_update_keeps_its_meaning():
    body = "t = A[1]\nfor i in range(3):\n  t = t + A[i]\n  Out[i] = t\nOut[3] = t"
    with pytest.warns(UserWarning, match="the next iteration starts from the outer one"):
        assert result(body, np.arange(4.0), s_tir=False) == [1, 2, 3, 1]


@pytest.mark.parametrize(
    ("body", "s_tir", "cause"),
    [
        ("s = -1\nif N[0] > 0:\n  s = A[0]", True, "no type holds both"),
        ("s = 0\nfor i in range(4):\n  Out[i] = s / 2\n  s += 1", True, "does not apply to int"),
        ("s = 0\nfor i in range(4):\n  s: T.int32 = s + N[i]", False, "never read"),
        ("s: T.let = N[0]\nfor i in range(4):\n  s += 1", True, "s cannot change"),
        ("add(N[0], 1)", False, "total cannot change"),
    ],
)
def test_an_update_that_would_be_lost_is_refused(body, s_tir, cause):
    with pytest.raises(ScriptError, match=cause):
        kernel(body, "uint64", s_tir)
