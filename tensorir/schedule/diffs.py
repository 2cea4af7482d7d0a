"""Diffs of a program's text before and after a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from tensorir.ir.printer import display

_CONTEXT = 3


class Diff(str):
    """A unified diff that displays as plain text at a prompt, and highlighted in a notebook."""

    __slots__ = ()

    def show(self) -> None:
        """Print the diff, in colour in a terminal or a notebook."""
        display.show(str(self), "diff")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        return display.for_notebook(str(self), "diff")


class Row(NamedTuple):
    sign: str  # "+", "-", " ", or "@" for a hunk header
    number: int  # 1-based line number: in the old text for "-", otherwise in the new
    text: str


def unified(old: str, new: str) -> Diff:
    lines = (row.sign + row.text for row in rows(old.split("\n"), new.split("\n")))
    return Diff("\n".join(["--- before", "+++ after", *lines]))


def rows(old: Sequence[str], new: Sequence[str]) -> Iterator[Row]:
    """Changes of indentation are ignored, unless nothing else differs. Otherwise one new loop would
    mark its whole body as changed."""
    before, after = ([line.lstrip() for line in lines] for lines in (old, new))
    compared = (old, new) if before == after else (before, after)
    for hunk in SequenceMatcher(None, *compared, autojunk=False).get_grouped_opcodes(_CONTEXT):
        (_, a, _, b, _), (_, _, a_end, _, b_end) = hunk[0], hunk[-1]
        yield Row("@", b + 1, f"@ -{a + 1},{a_end - a} +{b + 1},{b_end - b} @@")
        for tag, a, a_end, b, b_end in hunk:
            if tag != "equal":
                yield from (Row("-", n + 1, old[n]) for n in range(a, a_end))
            yield from (Row(" " if tag == "equal" else "+", n + 1, new[n]) for n in range(b, b_end))
