"""Source excerpts for error messages, with line numbers and underlining."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

from tensorir.ir.function import PrimFunc
from tensorir.ir.printer.expressions import MARK_END, MARK_START
from tensorir.ir.printer.functions import FunctionPrinter
from tensorir.ir.stmt import Block, For, Store

MAX_LINES = 5
MAX_WIDTH = 110


class Excerpt(str):
    """Keeps its nodes, so that a caller with the original file can report locations in that."""

    function: str
    nodes: Sequence[object]

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str(self),)


def summary(node: For | Block) -> str:
    """A one-line summary of a loop's range, or of what a block writes."""
    printer = FunctionPrinter(False)
    if isinstance(node, For):
        text = printer.loop_range(node)
    elif len(node.body) == 1 and isinstance(node.body[0], Store):
        printer.statements(node.body)
        text = printer.lines[0]
    else:
        text = "writes " * bool(node.writes) + ", ".join(map(printer.region, node.writes))
    return text if len(text) <= MAX_WIDTH else f"{text[: MAX_WIDTH - 3]}..."


def excerpt(func: PrimFunc, nodes: Iterable[object]) -> str:
    """The lines of `func.script()` that contain the nodes. Nodes not in `func` are skipped.

    Loops and blocks are found by `id`, so an older version of the node also matches.
    """
    nodes = list(nodes)
    ids = {node.id for node in nodes if isinstance(node, For | Block)}
    printer = FunctionPrinter(False, {id(node) for node in nodes}, ids)
    printer.script(func)
    marked = [(n, line) for n, line in enumerate(printer.lines, 1) if MARK_START in line]
    text = Excerpt(underlined([(number, *_unmarked(line)) for number, line in marked[:MAX_LINES]]))
    text.function, text.nodes = func.name, nodes
    return text


def _unmarked(line: str) -> tuple[str, set[int]]:
    """The line without its marks, and the columns that they enclosed."""
    kept: list[str] = []
    columns = set()
    depth = 0
    for char in line:
        if char in (MARK_START, MARK_END):
            depth += 1 if char == MARK_START else -1
            continue
        if depth:
            columns.add(len(kept))
        kept.append(char)
    return "".join(kept), columns


def underlined(lines: Sequence[tuple[int, str, set[int]]]) -> str:
    """Lay out lines, each given as its number, its text and the columns to underline."""
    margins = (min(len(text) - len(text.lstrip()), *marks) for _, text, marks in lines)
    indent = min(margins, default=0)
    shown = []
    for number, text, columns in lines:
        start = indent if max(columns) < indent + MAX_WIDTH else max(indent, min(columns) - 30)
        visible = text[start : start + MAX_WIDTH]
        before, after = "..." * (start > indent), "..." * (len(text) > start + MAX_WIDTH)
        carets = "".join(
            ("^" if column in columns else " ") * _width(char)
            for column, char in enumerate(visible + " " * (not after), start)
        )
        printable = "".join(char if char.isprintable() else " " for char in visible)
        shown.append(f"{number:6} | {before}{printable}{after}".rstrip())
        shown.append(f"{'':6} | {' ' * len(before)}{carets}".rstrip())
    return "\n".join(shown)


def _width(char: str) -> int:
    if unicodedata.combining(char):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1
