import math
import runpy
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest

import tensorir
from tensorir import ScriptError
from tensorir.script import ir as I
from tensorir.script import parse_function, tirx
from tensorir.script import tir as T

WIDTH = 4
FILL = """
@T.prim_func
def fill(A: T.Buffer((6, 4), "float32")):
    for i, j in T.grid(6, 4):
        A[i, j] = 2
"""


def assert_is_fill(func):
    tensorir.assert_structural_equal(func, tensorir.parse(FILL)["fill"])


def test_values_come_from_closures_globals_and_enclosing_locals():
    def make(rows, dtype):  # Only an annotation uses dtype, so it is in no closure.
        @T.prim_func
        def fill(A: T.Buffer((rows, WIDTH), dtype)):
            for i, j in T.grid(rows, WIDTH):
                A[i, j] = 2

        return fill

    assert_is_fill(make(6, "float32"))
    assert_is_fill(make(np.int64(6), np.float32))


def test_a_def_can_be_decorated_after_its_scope_has_gone():
    def make(shape):
        def fill(A: T.Buffer(shape)):
            for i, j in T.grid(*A.shape):
                A[i, j] = 2

        return fill

    assert_is_fill(T.prim_func(private=True)(make([6, 4])))


def test_python_values_behave_as_in_python():
    @dataclass
    class Config:
        shape: tuple
        relu: bool

    config, table, bits = Config((6, 4), False), {"value": np.array([1.0, 4.0])}, 32

    @tirx.prim_func(s_tir=True)
    def fill(A: T.Buffer(config.shape, f"float{bits}")):
        assert len(config.shape) == 2
        for (*index,) in T.grid(*[size for size in config.shape if size > 0]):
            if config.relu:
                A[index] = never_defined  # noqa: F821
            else:
                A[index] = math.sqrt(table["value"][-1])

    assert_is_fill(fill)


def test_python_helpers_build_expressions():
    def leaky(x, slope=0.5):
        return T.if_then_else(x > 0, x, x * slope)

    def row_sum(buffer, row):
        return buffer[row, 0] + buffer[row, 1]

    def twice(step, x):
        return step(step(x))

    @T.prim_func
    def kernel(A: T.Buffer((2, 2)), B: T.Buffer((2,))):
        for i in range(2):
            B[i] = twice(lambda y: y + 1, leaky(row_sum(A, i), slope=0.25))

    out = np.zeros(2, "float32")
    tensorir.interpret(kernel, np.array([[1, 2], [-3, -5]], "float32"), out)
    assert out.tolist() == [5, 0]


def test_a_failing_helper_is_reported_at_its_call():
    def helper(x):
        raise KeyError("oops")

    with pytest.raises(ScriptError, match="helper failed: KeyError") as caught:

        @T.prim_func
        def kernel(A: T.Buffer((2,))):
            A[0] = helper(A[1])

    assert isinstance(caught.value.__cause__, KeyError)


def test_constants_work_in_ordinary_python():
    assert (T.int64(3).dtype, T.int64(3).value) == ("int64", 3)
    assert T.bool(True).dtype == "bool"
    assert str(T.max(T.exp(T.float32(1)), 0)) == "T.max(T.exp(T.float32(1.0)), T.float32(0.0))"


def test_macros():
    value = 2

    @T.macro
    def hygienic(buffer, i):
        for j in range(WIDTH):
            buffer[i, j] = value

    @T.macro(hygienic=False)
    def unhygienic():
        hygienic(A, i)  # noqa: F821

    @T.prim_func
    def fill(A: T.Buffer((6, 4))):
        value = 3
        for i in range(6):
            unhygienic()

    assert_is_fill(fill)


def test_a_module_whose_functions_call_each_other():
    @tensorir.script.ir_module
    class Kernels:
        I.module_attrs({"version": 1})
        size = 2

        @T.prim_func
        def main(A: T.Buffer((size,))):
            cls = Kernels
            A[0] = cls.last(A) * 2

        @T.prim_func(private=True)
        def last(A: T.Buffer((size,))) -> T.float32:
            return A[1]

    array = np.array([0, 3], "float32")
    tensorir.interpret(Kernels, array)
    assert array.tolist() == [6, 3]
    assert Kernels.attrs == {"version": 1}
    tensorir.assert_structural_equal(Kernels, tensorir.parse(Kernels.script()))


def run_file(tmp_path, text):
    path = tmp_path / "kernels.py"
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return runpy.run_path(str(path))


def test_postponed_annotations(tmp_path):
    names = run_file(
        tmp_path,
        '''
        from __future__ import annotations
        from tensorir.script import ir as I, tir as T

        def make(rows):
            def inner(cols):
                @I.ir_module
                class Module:
                    @T.prim_func
                    def fill(A: T.Buffer((rows, cols), "float32")):
                        """A docstring
        that is not indented."""
                        for i, j in T.grid(6, 4):
        # Nor is this.
                            A[i, j] = 2
                return Module
            return inner(4)
        ''',
    )
    assert_is_fill(names["make"](6)["fill"])


@pytest.mark.parametrize(
    ("annotation", "value", "line", "column"),
    [
        ("T.Buffer(4)", "B[0]", 7, 16),
        ("T.Bufer(4)", "0", 6, 19),
        ("T.Buffer(4, dtyp=0)", "0", 6, 19),
    ],
)
def test_errors_point_into_the_file(tmp_path, annotation, value, line, column):
    text = f"""
        from tensorir.script import tir as T
        if True:
            @T.prim_func(
                private=True)
            def kernel(A: {annotation}):
                A[0] = {value}
        """
    with pytest.raises(ScriptError) as caught:
        run_file(tmp_path, text)
    place = (caught.value.filename, caught.value.line, caught.value.column)
    assert place == (str(tmp_path / "kernels.py"), line, column)


def test_a_notebook_cell_and_the_command_line(tmp_path):
    cell = "from tensorir.script import ir as I, tir as T\n@I.ir_module\nclass Module:"
    cell += textwrap.indent(FILL, "    ") + "Module.show()"
    in_notebook = f"import IPython; IPython.InteractiveShell(ipython_dir={str(tmp_path)!r}).run_cell({cell!r})"
    for program in (cell, in_notebook):
        run = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, check=True
        )
        assert_is_fill(tensorir.parse(run.stdout)["fill"])


def test_source_that_python_has_not_kept():
    run = subprocess.run(
        [sys.executable],
        input="from tensorir.script import tir as T" + FILL,
        capture_output=True,
        text=True,
    )
    assert "the source code of <stdin> is not available" in run.stderr


def test_parse_function_takes_a_python_scope():
    text = FILL.replace("6", "sizes.real").replace("= 2", "= two()")
    assert_is_fill(parse_function(text, {"sizes": 6, "two": lambda: 2}))


def test_a_module_may_choose_the_dialect(tmp_path):
    text = """
        from tensorir.script import ir as I, tir as T

        @I.ir_module(s_tir=True)
        class Module:
            @T.prim_func
            def main():
                B = T.alloc_buffer((4,))
    """
    for mod in run_file(tmp_path, text)["Module"], tensorir.parse(text):
        assert isinstance(mod["main"].body[0], tensorir.ir.Allocate)
