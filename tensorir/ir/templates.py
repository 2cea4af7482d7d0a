"""The templates of `T.print_format`: the part of `str.format` that C's printf can do too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from string import Formatter
from typing import NamedTuple

from tensorir.errors import ScriptError
from tensorir.ir.expr import Call, Expr, StringImm

_SPEC = re.compile(r"(\+?0?[0-9]{0,2})(d?|(?:\.[0-9]{1,2})?[efg])")


class Field(NamedTuple):
    """A scalar to print. Its `spec` is empty, or ends in one of the letters d, e, f and g."""

    value: Expr
    spec: str


def escaped(text: str) -> str:
    """The template that prints this text."""
    return text.replace("{", "{{").replace("}", "}}")


def pieces(call: Call) -> Iterator[str | Field]:
    """What a call prints, in order."""
    template, *values = call.args
    assert isinstance(template, StringImm)
    try:
        parts = list(Formatter().parse(template.value))
    except ValueError as error:
        raise ScriptError(f"this template is malformed: {error}") from None
    fields = [(name, conversion) for _, name, _, conversion in parts if name is not None]
    if fields != [("", None)] * len(values):
        raise ScriptError('a template needs one "{}" or "{:format}" for each value')
    rest = iter(values)
    for text, name, spec, _ in parts:
        if text:
            yield text
        if name is not None:
            yield _field(next(rest), spec or "")


def _field(value: Expr, spec: str) -> Field:
    if value.dtype.lanes > 1 or value.dtype.kind in ("handle", "void"):
        raise ScriptError(f"only scalars can be printed, but this is a {value.dtype}")
    found = _SPEC.fullmatch(spec)
    if not found or (spec and value.dtype.is_float and found[2] in ("", "d")):
        hint = 'A format may have "+", "0", a width, and "d", ".3e", ".3f" or ".3g".'
        raise ScriptError(f'a kernel cannot print a {value.dtype} as "{spec[:40]}"', hint=hint)
    return Field(value, spec + "d" if spec and not found[2] else spec)
