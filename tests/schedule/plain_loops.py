"""Short programs of plain loops over symbolic sizes, and their comparison at several sizes."""

import re
import textwrap
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from schedule.checks import assert_replays
from support import assert_round_trips, random_arguments, results
from support.checks import assert_arguments_equal

import tensorir

_LAYOUTS = {
    **dict.fromkeys("ABC", '(n, n), "int32"'),
    **dict.fromkeys("XYZ", '(n,), "int32"'),
    **dict.fromkeys("FG", '(n,), "float32"'),
    "L": '(wide,), "int32"',
    "S": '(4,), "int32"',
}

_TEXT = (Path(__file__).parent / "samples/plain_loops.txt").read_text(encoding="utf-8")
# Bodies for `program`, by title. Each has something that a careless transformation would break.
AWKWARD = dict(part.split("\n", 1) for part in re.split(r"^# ", _TEXT, flags=re.MULTILINE)[1:])


def program(body):
    """A function of X and the other arrays that `body` names. `n` is an int32, `wide` an int64."""
    used = [name for name in _LAYOUTS if name == "X" or re.search(rf"\b{name}\b", body)]
    lines = ["n = T.int32()", *["wide = T.int64()"] * ("L" in used)]
    lines += (f"{name} = T.match_buffer({name}_, {_LAYOUTS[name]})" for name in used)
    text = textwrap.indent("\n".join([*lines, textwrap.dedent(body)]), "    ")
    params = ", ".join(f"{name}_: T.handle" for name in used)
    return tensorir.parse(f"@T.prim_func(s_tir=True)\ndef main({params}):\n{text}\n")


def assert_alike(original, scheduled, sizes=(0, 1, 2, 6)):
    """Interpreted and built, `scheduled` does what `original` does."""
    assert_round_trips(scheduled, ["classic"])
    runs = {"the interpreter": partial(tensorir.interpret, scheduled)}
    runs["the kernel"] = tensorir.build(scheduled)
    for n in sizes:
        arguments = random_arguments(original, sizes={"n": n, "wide": n}, whole=True)
        expected = results(partial(tensorir.interpret, original), arguments)
        for who, run in runs.items():
            assert_arguments_equal(
                original, results(run, arguments), expected, f"at n = {n}, {who}"
            )


@contextmanager
def raised(body, **options):
    """A schedule after `raise_loops`. It must then replay, and compute what the program does."""
    original = program(body)
    sch = tensorir.Schedule(original)
    sch.raise_loops()
    assert tensorir.check(sch.mod) == []
    yield sch
    assert_replays(original, sch)
    assert_alike(original, sch.mod, **options)


def kinds(sch, block):
    """The kinds of a block's iterators."""
    sch = sch.copy()
    return " ".join(it.kind for it in sch.get(sch.get_block(block)).iter_vars)
