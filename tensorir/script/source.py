"""The source text of a script, and errors with locations in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tensorir.errors import ScriptError
from tensorir.ir.printer import underlined
from tensorir.script.limits import MAX_SOURCE
from tensorir.script.syntax import Node

_IMPORT_OF_T = re.compile(r"^[# \t]*from [\w.]+ import .*\b(tirx?) as T\b", re.MULTILINE)


def imports_tirx(text: str) -> bool:
    """Whether `T` is imported only as `tirx`, TVM 0.27's name. Commented-out imports count."""
    return "tirx" in text and set(_IMPORT_OF_T.findall(text)) == {"tirx"}


class Source:
    """Text that starts at `first_line` of a file."""

    def __init__(self, text: str, filename: str = "<script>", first_line: int = 1) -> None:
        if len(text) > MAX_SOURCE:
            raise ScriptError(f"{filename} is longer than the limit of {MAX_SOURCE} characters")
        # A leading line break lets the first line's indentation be handled like any other's.
        self.text = "\n" + text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.filename = filename
        self.first_line = first_line

    def error(self, node: Node, cause: str, hint: str = "") -> ScriptError:
        return self.locate(ScriptError(cause, hint=hint), node)

    def locate(self, error: ScriptError, node: Node) -> ScriptError:
        """Set the location of `error` to `node`, unless it already has one."""
        if not error.line:
            start = max(1, min(node.start, len(self.text.rstrip())))
            line_start = self.text.rfind("\n", 0, start) + 1
            line = self.text[line_start:].partition("\n")[0]
            column = start - line_start
            stop = max(column + 1, min(node.end - line_start, len(line.rstrip()), column + 200))
            error.filename, error.column = self.filename, column + 1
            error.line = self.first_line + self.text.count("\n", 1, start)
            error.place = underlined([(error.line, line, set(range(column, stop)))])
        return error

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Errors that are raised inside without a location get that of `node`."""
        try:
            yield
        except ScriptError as error:
            self.locate(error, node)
            raise

    def __getitem__(self, node: Node) -> str:
        return self.text[node.start : node.end]
