"""Mutated text either parses, and then round-trips, or raises a ScriptError that has a place."""

import os
import random
import re
import textwrap
from pathlib import Path

import pytest

import tensorir
from tensorir import ScriptError
from tensorir.script import namespaces, python

ROUNDS = int(os.environ.get("TENSORIR_FUZZ_ROUNDS", "150"))
TOKEN = re.compile(r'T\.[\w.]+|"[^"\n]*"|\d+\.\d+|\w+|\s+|.')
ODD = [
    *(
        "0",
        "-1",
        "2**63",
        "1e999",
        "0.5",
        "None",
        "True",
        '""',
        '"x"',
        '"int8x4"',
        '"handle"',
        "()",
    ),
    *("[]", "{}", "(1, 2)", "[[0]]", "*", "**", ":", ",", "=", "\n", "\t", "\\", '"', "'''", "é"),
    *("\0", "lambda x: x", "T", "f'{i}'", "[q for q in range(3)]", "T.int32()", "T.handle()"),
    *("T.Ramp(0, 1, 4)", "T.uint8(3)", "T.bool(True)", "not", "in", "is", "if", "else", "10**99"),
    *(f"T.{name}" for name in namespaces.T.entries),
    *python.BUILTINS,
]


def seeds():
    """Each function of the samples on its own, under its file's constants and macros."""
    for path in sorted((Path(__file__).parent / "samples").glob("*.tir")):
        head, *functions = re.split(r"(?m)^(?= *@T\.prim_func)", path.read_text(encoding="utf-8"))
        for function in functions:
            yield head, function.replace("Kernels.twice(", 'T.call_extern("float32", "f", ')


def kind(token):
    return "T" if token.startswith("T.") else token[0] if token[0] == '"' else token[0].isalnum()


def mutated(text, rng):
    if rng.random() < 0.2:
        lines = text.split("\n")
        line = lines.pop(rng.randrange(len(lines)))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(lines))
            lines.insert(at, re.match(" *", lines[at])[0] + line.strip())
        return "\n".join(lines)
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        at = rng.choice([at for at, token in enumerate(tokens) if token.strip()])
        alike = [token for token in tokens + ODD if token and kind(token) == kind(tokens[at])]
        other = rng.choice(alike if rng.random() < 0.6 else ODD)
        tokens[at] = rng.choice((other, other, other, other, "", f"{tokens[at]} {other}"))
    return "".join(tokens)


def check(text):
    """Whether the text parsed."""
    try:
        mod = tensorir.parse(text)
    except ScriptError as error:
        # A cause means that one of our own functions failed in a way that nobody foresaw.
        assert error.__cause__ is None, text
        assert error.line > 0 and "^" in str(error), text
        return False
    for dialect in ("classic", "s_tir"):
        tensorir.assert_structural_equal(mod, tensorir.parse(mod.script(dialect)))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(list(seeds()))))
def test_mutated_functions(number):
    head, function = list(seeds())[number]
    assert check(head + function)
    rng = random.Random(number)
    parsed = sum(check(head + mutated(function, rng)) for _ in range(ROUNDS))
    assert 0 < parsed < ROUNDS


def test_mutated_top_level():
    rng = random.Random(0)
    parsed = 0
    for head in sorted({head for head, _ in seeds()}):
        function = textwrap.indent("@T.prim_func\ndef f(): pass", "    " * ("class" in head))
        parsed += sum(check(mutated(head + function, rng)) for _ in range(ROUNDS))
    assert parsed > 0


OPERANDS = [
    *(
        "A",
        "A[i, 0]",
        "A[i, 0:4]",
        "A[0:2, :]",
        "A.data",
        "i",
        "n",
        "x",
        "p",
        "i < 2",
        "T.int64(3)",
    ),
    *(
        "0",
        "1",
        "4",
        "-1",
        "2**40",
        "10**400",
        "0.5",
        "1e999",
        "True",
        "None",
        "()",
        "(4, 4)",
        "[i, 0]",
    ),
    *(
        '"float32"',
        '"int8x4"',
        '"void"',
        '"handle"',
        '"n"',
        '"S"',
        '""',
        '{"k": 1}',
        "{i: 1}",
        "T.int32",
    ),
    *(
        "T.int32()",
        "T.uint8(3)",
        "T.Ramp(0, 1, 4)",
        "range(4)",
        "range(n)",
        "lambda a, b: a",
        "T",
        "B",
    ),
]
CONTEXTS = [
    *("{}", "v = {}", "A[i, 1] = {}", "T.evaluate({})", "for v in {}: pass", "with {}: pass"),
    *("if {}: pass", "v = {}; T.evaluate(v)", "A[0, {}] = 0", "v, w = {}", "v: T.int32 = {}"),
]
KERNEL = """
@T.prim_func(s_tir={})
def f(A: T.Buffer((4, 4), "float32"), B: T.Buffer((), "int8x4"), n: T.int32, x: T.float64, p: T.handle):
    for i in range(4):
        with T.block("b"):
            {}
"""


@pytest.mark.slow
def test_every_function_and_operator_on_any_operands():
    rng = random.Random(0)
    functions = [f"T.{name}" for name in namespaces.T.entries] + list(python.BUILTINS)
    functions += [f"T.axis.{name}" for name in ("S", "remap")] + ["T.tvm_tuple", "T.ptx.mma"]
    functions += [f"{b}.{name}" for b in "AB" for name in ("vload", "vstore", "access_ptr", "view")]
    operators = "+ - * / // % ** << >> & | ^ == < and or in is".split()  # noqa: SIM905
    parsed = 0
    for _ in range(10 * ROUNDS):
        a, b, c = (f"({rng.choice(OPERANDS)})" for _ in range(3))
        arguments = ", ".join(rng.choices(OPERANDS, k=rng.choice((0, 1, 1, 2, 2, 2, 3, 3, 4, 5))))
        call = f"{rng.choice(functions)}({arguments})"
        other = (
            f"{a} {rng.choice(operators)} {b}",
            f"{a}[{b}]",
            f"{a}[{b}:{c}]",
            f"-{a}",
            f"{a} if {b} else {c}",
        )
        text = call if rng.random() < 0.7 else rng.choice(other)
        parsed += check(KERNEL.format(rng.random() < 0.5, rng.choice(CONTEXTS).format(text)))
    assert parsed > ROUNDS // 10
