"""Reading a script from a file or standard input, and mapping errors to its lines."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorir.errors import BuildError, KernelError, ScheduleError, ScriptError, TensorIRError
from tensorir.ir import Block, For, PrimFunc, Stmt
from tensorir.ir.printer import Excerpt
from tensorir.ir.traverse import own_exprs, subexprs, substmts
from tensorir.script.frames import Place
from tensorir.script.limits import MAX_SOURCE
from tensorir.script.modules import decoded, parse_with_places
from tensorir.tools.cli.options import STDIN


class Script:
    def __init__(self, path: str) -> None:
        self.name = "<stdin>" if path == STDIN else path
        self.data = _read(path)
        self.text = decoded(self.data, self.name)
        self.mod, self.places = parse_with_places(self.text, self.name)

    def function(self, name: str | None) -> PrimFunc:
        """The function that a command should call."""
        if name is not None:
            return self.mod[name]
        if self.mod.entry is None:
            choices = ", ".join(name for name, f in self.mod.functions.items() if not f.private)
            hint = f"Choose one with --function: {choices}." if choices else ""
            raise ScriptError('no function is called "main"', hint=hint, filename=self.name)
        return self.mod.entry

    @contextmanager
    def locating(self, function: str = "") -> Iterator[None]:
        """Make the compiler's errors point at the file's lines, not the printed program's."""
        try:
            yield
        except (BuildError, KernelError, ScheduleError) as error:
            raise self.located(error, function) from None

    def located(self, error: TensorIRError, function: str = "") -> ScriptError:
        """The error, located at its statement; failing that, at the function that it names, or at
        `function`."""
        excerpt = error.place() if callable(error.place) else error.place
        result = ScriptError(error.cause, place=excerpt, hint=error.hint, filename=self.name)
        if not isinstance(excerpt, Excerpt):
            named = (word for word in re.findall(r"\w+", error.cause) if word in self.mod.functions)
            if not excerpt and (place := self.places.get(next(named, function))):
                place[0].locate(result, place[1])
            return result
        exact = next(filter(None, map(self._place_of, excerpt.nodes)), None)
        if place := exact or self.places.get(excerpt.function):
            place[0].locate(result, place[1])
        if excerpt and not exact:
            result.place = f"  In the transformed program:\n{excerpt}"
        return result

    def _place_of(self, node: object) -> Place | None:
        statements = [stmt for stmt in self.places if isinstance(stmt, Stmt)]
        if isinstance(node, For | Block):  # These keep their ids through every pass.
            found = (s for s in statements if isinstance(s, For | Block) and s.id == node.id)
            return next((self.places[stmt] for stmt in found), None)
        if isinstance(node, Stmt):
            return self.places.get(node)
        for func in self.mod.functions.values():
            for stmt in substmts(func.body):
                if any(part is node for part in subexprs(*own_exprs(stmt))):
                    return self._place_of(stmt)
        return None


def _read(path: str) -> bytes:
    most = 4 * MAX_SOURCE + 4  # One character too many, which the parser then refuses.
    try:
        if path == STDIN:
            return sys.stdin.buffer.read(most) if sys.stdin else b""
        with Path(path).open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise ScriptError(f"cannot read it: {error.strerror}", filename=path or '""') from None
