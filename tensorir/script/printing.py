"""`print` in a kernel. It becomes a call of `T.print_format`, with a template and scalars."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorir.errors import ScriptError
from tensorir.ir import VOID, Call, Expr, StringImm, calls, templates
from tensorir.ir.templates import Field
from tensorir.script import budget, values
from tensorir.script.buffers import Array, Region
from tensorir.script.syntax import record
from tensorir.script.values import Value


@record
class Text(Value):
    """An f-string that is an argument of `print`, and so may contain run-time values."""

    parts: Sequence[str | Field]
    noun = "an f-string"


def print_format(template: object, *scalars: object) -> Call:
    text = StringImm(values.text(template, "a template"))
    call = Call(calls.PRINT, (text, *map(values.expression, scalars)), VOID)
    budget.spend(sum(1 for _ in templates.pieces(call)))  # This also checks the template.
    return call


def print_(*objects: object, sep: object = " ", end: object = "\n", flush: object = True) -> Call:
    separator = " " if sep is None else values.text(sep, "sep")
    parts = [*_joined(objects, separator), "\n" if end is None else values.text(end, "end")]
    budget.spend_on_values([part for part in parts if isinstance(part, str)])
    template = "".join(
        templates.escaped(x) if isinstance(x, str) else f"{{:{x.spec}}}" if x.spec else "{}"
        for x in parts
    )
    return print_format(template, *(x.value for x in parts if isinstance(x, Field)))


def _joined(objects: Sequence[object], separator: str) -> Iterator[str | Field]:
    for position, value in enumerate(objects):
        yield separator if position else ""
        yield from shown(value)


def shown(value: object) -> Iterator[str | Field]:
    """The parts that print a value as Python's `str` would."""
    value = values.plain(value)
    if isinstance(value, Text):
        yield from value.parts
    elif isinstance(value, Expr | Region):
        yield Field(values.expression(value), "")
    elif isinstance(value, tuple | list):
        items = (repr(x) if type(x) is str else x for x in value)
        yield from ("(", *_joined([*items], ", "), ",)" if len(value) == 1 else ")")
    elif isinstance(value, int) and value.bit_length() > 256:
        raise ScriptError("this constant is too large to print")
    elif value is None or isinstance(value, str | int | float):
        yield str(value)
    else:
        hint = "Print its elements in a loop." * isinstance(value, Array)
        raise ScriptError(f"{values.describe(value)} cannot be printed", hint=hint)
