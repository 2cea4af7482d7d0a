"""Scanning C source without parsing it."""

from __future__ import annotations

import re
from collections.abc import Iterable

NAMESPACE = "::tensorir_emulator"

_MAX_WIDTH = 160
_OPAQUE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_BRACKET = re.compile(r"[(\[{}\])]")


def code_only(source: str) -> str:
    """The source with comments and the contents of literals blanked out, keeping all positions."""

    def blank(match: re.Match[str]) -> str:
        blanks, first = re.sub(r"[^\n]", " ", match[0]), match[0][0]
        return blanks if first == "/" else first + blanks[2:] + first

    return _OPAQUE.sub(blank, source)


def closing(code: str, opening: int) -> int:
    """The position of the bracket that closes the one at `opening`, or else the end."""
    depth = 0
    for bracket in _BRACKET.finditer(code, opening):
        depth += 1 if bracket[0] in "([{" else -1
        if not depth:
            return bracket.start()
    return len(code)


def parts(code: str, separator: str, start: int = 0, end: int | None = None) -> list[slice]:
    """Split at the separators that are outside all brackets."""
    end = len(code) if end is None else end
    found, position = [], start
    while position < end:
        if code[position] in "([{":
            position = closing(code, position)
        elif code[position] == separator:
            found.append(slice(start, position))
            start = position + 1
        position += 1
    return [*found, slice(start, end)]


def line_at(source: str, position: int) -> int:
    return source.count("\n", 0, position) + 1


def excerpt(source: str, numbers: Iterable[int]) -> str:
    """Lines of the source, as an error shows them."""
    lines = source.split("\n")
    known = sorted({number for number in numbers if 0 < number <= len(lines)})
    return "\n".join(f"{number:6} | {shortened(lines[number - 1])}" for number in known)


def shortened(line: str) -> str:
    line = line.strip()
    return line if len(line) <= _MAX_WIDTH else line[: _MAX_WIDTH - 3] + "..."
