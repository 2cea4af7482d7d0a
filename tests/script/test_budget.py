"""No script takes unbounded time or memory."""

import textwrap

import numpy as np
import pytest

import tensorir
from tensorir import ScriptError, te
from tensorir.script import budget, parse_function
from tensorir.script import tir as T

HEAD = '@T.prim_func\ndef f(Out: T.Buffer((8,), "int32"), n: T.int32):\n'
TABLE = "t = [0] * 2000\n"
SHARED = "a = b = [0]\n" + "a = [a] * 9\nb = [b] * 9\n" * 12


def parsed(body):
    return tensorir.parse(HEAD + textwrap.indent(body, "    "))


def squared(times):
    return "x = T.meta_var(n)\n" + "x = T.meta_var(x * x + 1)\n" * times


def doubling(line):
    calls = "".join(f"def m{n + 1}(): m{n}(); m{n}()\n" for n in range(25))
    return f"def m0():\n  {line}\n{calls}m25()"


@pytest.mark.parametrize(
    "body",
    [
        "x = 1.5 in range(10 ** 12)",
        "x = n in range(10 ** 12)",
        "x = max(range(10 ** 30))",
        "x = [0] * 10 ** 12",
        "x = [[0] * 1000 for _ in range(1000)]",
        "x = [j for i in range(1000) for j in range(1000) if False]",
        "x = 9 ** 9 ** 9",
        "x = 1 << 10 ** 12",
        "x = 3\n" + "x = x * x\n" * 40,
        "x = 'ab'\n" + "x = x + x\n" * 40,
        "x = 'ab'\n" + "x = f'{x}{x}'\n" * 40,
        "x = f'{1:99999999999}'",
        "x = '%.9999999999f' % 1",
        "x = '%*d' % (10 ** 10, 1)",
        "x = '%(a)s' * 5000 % {'a': 'x' * 5000}",
        SHARED + "x = a == b",
        *(
            f"{TABLE}x = [{use} for _ in range(1000)]"
            for use in ("t[1:]", "[*t]", "1 in t", "t == t", "zip(t, t)", "T.max(*t)")
        ),
        TABLE + "x = [a for a, *b in [t] * 1000]",
        *(
            f"{squared(10)}y = [{use} for _ in range(1000)]"
            for use in ("abs(x)", "x > 0 and False", "range(x, n)", "'%s' % (x,)")
        ),
        squared(10) + "Out[0] = x\n" * 100,
        doubling("pass"),
        doubling("with T.block(): Out[n] = 0"),
        "for i in range(2):\n" + textwrap.indent(doubling("Out[0] = undefined"), "  "),
    ],
    ids=lambda body: body[-32:],
)
def test_work_is_limited(body, monkeypatch):
    monkeypatch.setattr(budget, "MAX_WORK", 100_000)
    with pytest.raises(ScriptError, match="more work than the limit"):
        parsed(body)


def test_a_large_table_can_be_used_many_times():
    body = (
        "t = [3] * 65536\nOut[0] = sum([t[i] + len(t) for i in range(2000)]) + (5 in range(10**12))"
    )
    assert parsed(body)["f"].body[0].value == 2000 * 65539 + 1


def test_a_long_script_is_given_more(monkeypatch):
    monkeypatch.setattr(budget, "MAX_WORK", 0)
    parsed("for i in range(1, n):\n  with T.block(): Out[i] = Out[i - 1] * 2\n" * 50)


def test_lists_do_not_nest_without_limit():
    with pytest.raises(ScriptError, match="nested deeper than the limit"):
        parsed("x = ()\n" + "x = (x,)\n" * 20)


def iterated(step, x):
    for _ in range(60):
        x = step(x)
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: parsed(squared(40)),
        lambda: parsed("Out[0] = " + "abs(" * 60 + "n" + ")" * 60),
        lambda: parsed(
            "with T.block():\n  v0 = T.axis.S(8, n)\n"
            + "".join(f"  v{n + 1} = T.axis.S(8, v{n} * v{n})\n" for n in range(60))
        ),
        lambda: parse_function(
            f"{HEAD}  Out[0] = helper(n)", {"helper": lambda n: iterated(lambda x: x * x, n)}
        ),
        lambda: iterated(lambda x: T.max(x, x), T.int32()),
        lambda: iterated(abs, T.int32()),
        lambda: te.compute((4,), lambda i: iterated(lambda x: x * x + 1, i)),
    ],
)
def test_an_expression_cannot_grow_exponentially(make):
    with pytest.raises(ScriptError, match="more nodes than the limit"):
        make()


def test_a_name_shares_a_value_without_growth():
    mod = parsed("x = n + 1\n" + "x = x * x + 1\n" * 40 + "Out[0] = x")
    expected = 2
    for _ in range(40):
        expected = (expected * expected + 1) % 2**32
    tensorir.build(tensorir.parse(mod.script()))(out := np.zeros(8, "int32"), 1)
    assert out.view("uint32")[0] == expected
