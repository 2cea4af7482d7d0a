import re
import subprocess

import numpy as np
import pytest
from support import math_errors
from support.math_errors import BINARY, REFERENCES, SHORT_EXPONENTS
from support.tools import needs_programs

import tensorir
from tensorir.ir import calls

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
SKYLAKE = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"
ARM = "llvm -mtriple=aarch64-linux-gnu"

each_type = pytest.mark.parametrize("dtype", ["float32", "float64"])
needs_x86 = pytest.mark.skipif(tensorir.Target().arch != "x86_64", reason="runs x86 code")


def bound(name, dtype):
    """In ulp. Where long double is only float64, the reference has an error of its own."""
    if name == "fmod":
        return 0
    is_rough = dtype == "float64" and np.finfo(np.longdouble).nmant == 52
    return (2.6 if name in ("tanh", "sigmoid") else 2) + 2 * is_rough


def assert_accurate(name, arguments, got, slack=0):
    errors = math_errors.ulp_errors(name, arguments, got)
    worst = errors.argmax()
    call = f"{name}{tuple(x[worst] for x in arguments)} = {got[worst]}"
    assert errors[worst] <= bound(name, got.dtype) + slack, call


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(np.signbit(a) | np.isnan(a), np.signbit(b) | np.isnan(b))


def elementwise(formulas, dtype, loop="range", lanes=8):
    """A row of Y for each formula in `a` and `b`. The length must be a multiple of `lanes`."""
    index = f"i * {lanes} + j"
    stores = "; ".join(f"Y[{row}, {index}] = {formula}" for row, formula in enumerate(formulas))
    return tensorir.parse(f"""
@T.prim_func
def main(A: T.Buffer(("n",), "{dtype}"), B: T.Buffer(("n",), "{dtype}"), Y: T.Buffer(({len(formulas)}, "n"), "{dtype}")):
    n = T.int64()
    for i in range(n // {lanes}):
        for j in {loop}({lanes}):
            a = A[{index}]
            b = B[{index}]
            {stores}
""")  # fmt: skip


def formula(name):
    return f"T.{name}(a, b)" if name in BINARY else f"T.{name}(a)"


def test_every_inexact_function_is_measured():
    exact = {"sqrt", "fabs", "negative", "floor", "ceil", "trunc", "round", "nearbyint"}
    assert set(calls.FLOAT_MATH) - set(REFERENCES) == exact | {"copysign", "nextafter", "fma"}


@each_type
@pytest.mark.parametrize("name", REFERENCES)
def test_a_function_is_accurate_and_has_the_special_cases_of_c(name, dtype):
    arguments = math_errors.arguments(name, dtype, 4001)
    kernel = tensorir.build(math_errors.program(name, dtype))
    assert_accurate(name, arguments, kernel.apply(*arguments))


@pytest.mark.slow
@each_type
@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("target", ["llvm", pytest.param("llvm -mcpu=x86-64", marks=needs_x86)])
def test_accuracy_and_bits_at_every_width_with_and_without_fma(target, name, dtype):
    arguments = math_errors.arguments(name, dtype, 50_000, seed=1)
    first, *others = (
        tensorir.build(math_errors.program(name, dtype, lanes), target).apply(*arguments)
        for lanes in (1, 3, 16)
    )
    assert_accurate(name, arguments, first, slack=0.25 * (target != "llvm" and name != "fmod"))
    for other in others:
        assert_same_bits(first, other)


@each_type
def test_a_lane_depends_on_neither_the_width_nor_the_other_lanes(dtype):
    """These are the functions with a branch. Most vectors have both rare and usual lanes."""
    formulas = [formula(name) for name in ("sin", "cos", "tan", "fmod")]
    a, b = (x[-2000:].copy() for x in math_errors.arguments("fmod", dtype, 2000))
    scalar = tensorir.build(elementwise(formulas, dtype, lanes=1))
    expected = np.hstack([scalar.apply(a[i : i + 1], b[i : i + 1]) for i in range(len(a))])
    assert_same_bits(scalar.apply(a, b), expected)
    assert_same_bits(
        tensorir.build(elementwise(formulas, dtype, "T.vectorized", 5)).apply(a, b), expected
    )


@each_type
def test_a_constant_exponent_gives_the_bits_of_one_that_is_data(dtype):
    exponents = [*SHORT_EXPONENTS, 0, 5]
    formulas = ["T.pow(a, b)", *(f"T.pow(a, T.{dtype}({y}))" for y in exponents)]
    kernel = tensorir.build(elementwise(formulas, dtype, "T.vectorized"))
    a = math_errors.arguments("exp", dtype, 1000)[0][:1000]
    for row, exponent in enumerate(exponents, 1):
        b = np.full_like(a, exponent)
        results = kernel.apply(a, b)
        assert_same_bits(results[row], results[0])
        assert_accurate("pow", [a, b], results[row])


@each_type
def test_results_that_the_type_holds_are_exact(dtype):
    formulas = ["T.exp10(a)", "T.log10(b)", "T.log2(T.exp2(a))", "T.cbrt(a * a * a)"]
    formulas += ["T.pow(a + 10.0 - a, a)", "T.pow(a - 3.0 - a, a)", "T.hypot(3.0 * a, 4.0 * a)"]
    n = np.arange(11)
    got = tensorir.build(elementwise(formulas, dtype, lanes=1)).apply(
        n.astype(dtype), (10**n).astype(dtype)
    )
    np.testing.assert_array_equal(got, [10**n, n, n, n, 10**n, (-3) ** n, 5 * n])


def test_a_narrow_float_is_computed_in_float32():
    formulas = ["T.sin(a)", "T.expm1(a)", "T.pow(a, b)", "T.pow(a, T.Cast(a.dtype, 3))"]
    a, b = np.random.default_rng(0).uniform(0, 4, (2, 64)).astype("float16")
    narrow, wide = (
        tensorir.build(elementwise(formulas, dtype, "T.vectorized")).apply(
            a.astype(dtype), b.astype(dtype)
        )
        for dtype in ("float16", "float32")
    )
    assert_same_bits(narrow, wide.astype("float16"))


def optimized(formulas, loop="T.vectorized", lanes=8):
    return tensorir.build(elementwise(formulas, "float32", loop, lanes), HASWELL).get_source()


def test_sine_and_cosine_share_their_reduction_and_polynomials():
    alone, both = (
        optimized([text]).count("call <8 x float> @llvm.fma")
        for text in ("T.sin(a * b)", "T.sin(a * b) + T.cos(a * b)")
    )
    assert both == alone > 0


def test_a_cube_is_two_multiplies():
    text = optimized(["T.pow(a, 3.0)"])
    assert set(re.findall(r"= (?:tail )?(f\w+|call) <8 x", text)) == {"fmul"}


def test_llvm_vectorizes_a_plain_loop_despite_the_rare_branch():
    assert "call <8 x float> @llvm.fma" in optimized(["T.sin(a)"], "range", lanes=1)


@pytest.mark.slow
@each_type
@pytest.mark.parametrize(("target", "bits"), [(HASWELL, 256), (SKYLAKE, 512), (ARM, 128)])
def test_no_function_is_computed_lane_by_lane(target, bits, dtype):
    lanes = bits // np.finfo(dtype).bits
    program = elementwise(list(map(formula, REFERENCES)), dtype, "T.vectorized", lanes)
    text = tensorir.build(program, target).get_source("asm")
    assert not re.search(r"\tv(add|sub|mul|div|sqrt|fn?m\w+|cvt\w+)s[sd]\t", text)
    assert not re.search(r"\tf(add|sub|mul|div|sqrt|n?madd)\t[sd]\d", text)
    called = set(re.findall(r"\t(?:callq|bl)\t([a-z]\w+?)f?(?:@PLT)?$", text, re.MULTILINE))
    assert called & {*REFERENCES} == {"sin", "cos", "tan", "fmod"}


MAIN = """
#include <stdio.h>
#include "ops.h"

static {type} a[{n}], b[{n}], y[{rows}][{n}];

int main(void) {{
  int64_t shape[] = {{{rows}, {n}}};
  TensorIRArray A = {{a, {code}, 1, shape + 1}}, B = {{b, {code}, 1, shape + 1}};
  TensorIRArray Y = {{y, {code}, 2, shape}};
  TensorIRError error;
  if (!fread(a, sizeof a, 1, stdin) || !fread(b, sizeof b, 1, stdin)) return 1;
  return ops_main(&A, &B, &Y, &error) || !fwrite(y, sizeof y, 1, stdout);
}}
"""


@pytest.mark.slow
@needs_programs("aarch64-linux-gnu-gcc", "qemu-aarch64", install="see docs/cpus.md")
@each_type
@pytest.mark.parametrize("loop", ["range", "T.vectorized"])
def test_an_exported_library_is_accurate_on_neon(tmp_path, loop, dtype):
    a, b = (x[:12_000] for x in math_errors.arguments("pow", dtype, 12_000))
    program = elementwise(list(map(formula, REFERENCES)), dtype, loop, lanes=4)
    tensorir.build(program, ARM).export_library(tmp_path / "ops.o")
    type_, code = {"float32": "float", "float64": "double"}[dtype], f"TENSORIR_{dtype.upper()}"
    source = MAIN.format(type=type_, code=code, n=len(a), rows=len(REFERENCES))
    (tmp_path / "main.c").write_text(source)
    command = ["aarch64-linux-gnu-gcc", "-static", "main.c", "ops.o", "-lm", "-lpthread", "-ldl"]
    subprocess.run(command, cwd=tmp_path, check=True)
    output = subprocess.check_output(
        ["qemu-aarch64", tmp_path / "a.out"], input=a.tobytes() + b.tobytes()
    )
    for name, got in zip(REFERENCES, np.frombuffer(output, dtype).reshape(-1, len(a)), strict=True):
        assert_accurate(name, [a, b] if name in BINARY else [a], got)
