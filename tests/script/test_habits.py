"""What people who come from Numba write: each kernel is compared with the same code in Python."""

import math
import textwrap

import numpy as np
import pytest
from support import assert_round_trips

import tensorir
from tensorir import BuildError, ScriptError
from tensorir.script import tir as T

TYPED = """
import math
import numpy as np
from numba import prange
@T.prim_func{}
def main(A: T.Buffer(("m", "n"), "float64"), X: T.Buffer(("n",), "float64"), Y: T.Buffer((3,), "float64")):
"""


def indented(body):
    return textwrap.indent("m, n = A.shape\n" + textwrap.dedent(body), "    ")


def parsed(body, options=""):
    return tensorir.parse(TYPED.format(options) + indented(body))


def assert_as_in_python(mod, body):
    names = {"math": math, "np": np, "prange": range}
    exec("def main(A, X, Y):\n" + indented(body), names)
    expected = [np.arange(15.0).reshape(3, 5), np.array([0.6, 0.05, 0.3, 0.9, 0.7]), np.zeros(3)]
    actual = [array.copy() for array in expected]
    names["main"](*expected), tensorir.interpret(mod, *actual)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-12)


@pytest.mark.parametrize(
    "body",
    [
        "Y[0] = len(A) + 10 * len(A[0]) + 100 * A.size + 1e4 * A.ndim + 1e5 * A[1].shape[0]",
        "for i in range(len(A)):\n  row = A[i]\n  row[1] = A[i][2] + row[len(row) - 1]",
        "i = 0\ni += 1\nrow = A[i]\ni += 1\nY[0] = row[0]",
        "Y[0] = float(m) / n + int(X[0] * 9) + round(X[0] * 9) + bool(X[1]) + m**3 + X[2] ** 2",
        "Y[0] = math.sqrt(m) + np.exp(X[0]) + math.floor(-X[0]) + np.maximum(X[0], math.pi)",
        "for i in reversed(range(1, n, 2)):\n  Y[0] = Y[0] * 10 + i",
        "s = -np.inf\nfor i in prange(n):\n  s = max(s, X[i])\nY[0] = s",
    ],
)
def test_a_habit_has_its_python_meaning(body):
    assert_as_in_python(parsed(body), body)


def test_a_decorated_kernel_calls_the_real_modules():
    @T.prim_func
    def written(A: T.Buffer((2,), "float32")):
        A[0] = math.sqrt(A[1]) + np.arctan2(A[0], math.sqrt(4)) + np.float32(np.abs(A[1]))

    @T.prim_func
    def meant(A: T.Buffer((2,), "float32")):
        A[0] = T.sqrt(A[1]) + T.atan2(A[0], 2.0) + T.abs(A[1])

    assert written.script().replace("written", "meant") == meant.script()
    with pytest.raises(ScriptError, match=r"T\.alloc_buffer"):

        @T.prim_func
        def allocates(A: T.Buffer((2,), "float32")):
            A[0] = np.zeros_like(A)[0]


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("Z = np.zeros(n)", "T.alloc_buffer"),
        ("Y[0] = X.sum()", "Write a loop"),
        ("X[:] = 0", "Write a loop"),
        ("for x in X: pass", "range(len(A))"),
        ("Y[0] = 2**m", "1 << n"),
        ("Y[0] = X[-1]", "does not wrap around"),
        (
            "if m > 1:\n  y = 1\nelif n > 1:\n  y = 2\nY[0] = y",
            'some branches of the "if" on line 8',
        ),
    ],
)
def test_an_error_says_what_to_write(body, advice):
    with pytest.raises((ScriptError, BuildError)) as error:
        tensorir.lower(parsed(body))
    assert advice in str(error.value)


@pytest.mark.parametrize("options", ["", "(s_tir=True)"])
def test_a_variable_that_every_branch_sets_is_defined_after_them(options):
    body = """
        for i in range(n):
            if X[i] > 0.5:
                if i > 1:
                    y, sum = 1, 2
                else:
                    y, sum = X[0], 3
                Y[1] += y
            elif X[i] < 0.1:
                continue
            else:
                y = 0.1
                sum = i
            y += 1
            Y[0] += y * sum
    """
    mod = parsed(body, options)
    assert_as_in_python(mod, body)
    assert_round_trips(mod)


def test_the_branches_give_the_variable_its_type():
    body = "if m > 1:\n  y = T.int8(X[0])\nelse:\n  y: T.int16 = 3\nz = y\nif n > 1:\n  z = y\nY[0] = z"
    assert parsed(body).script().count('(1,), "int16"') == 2


def test_a_name_of_the_python_scope_keeps_its_meaning_after_the_branches():
    text = "y = 7.0" + TYPED.format("") + indented("if m > 1:\n  y = 1\nelse:\n  y = 2\nY[0] = y")
    with pytest.warns(UserWarning, match="enclosing Python scope"):
        assert "Y[0] = T.float64(7.0)" in tensorir.parse(text).script()
