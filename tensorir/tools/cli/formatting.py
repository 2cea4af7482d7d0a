"""The `fmt` command: reprints each kernel of a script, and leaves the other text unchanged.

The IR and the script parser drop comments, so Python's own parser and tokenizer are used to locate
them. Neither executes anything.
"""

from __future__ import annotations

import ast
import codecs
import re
import warnings
from argparse import Namespace
from itertools import zip_longest

from tensorir.artifact.files import save
from tensorir.errors import ScriptError, TensorIRError
from tensorir.ir import structural_equal
from tensorir.ir.printer import underlined
from tensorir.ir.printer.functions import FunctionPrinter
from tensorir.script import parse
from tensorir.script.source import imports_tirx
from tensorir.tools.cli import comments
from tensorir.tools.cli.lost_text import first_lost_text
from tensorir.tools.cli.options import STDIN
from tensorir.tools.cli.output import Output
from tensorir.tools.cli.scripts import Script

_IMPORT_OF_T = re.compile(r"^([# \t]*from [\w.]+ import .*\b)tirx?( as T\b)", re.MULTILINE)


def fmt(options: Namespace, output: Output) -> None:
    prints = not (options.write or options.check)
    if prints and len(options.files) > 1:
        raise TensorIRError("only one script can be printed", hint="Add --write or --check.")
    if options.write and STDIN in options.files:
        raise TensorIRError("--write needs a file, and cannot rewrite standard input")
    changed = output.data["changed"] = []
    for path in options.files:
        with output.collecting_errors():
            script = Script(path)
            formatter = _Formatter(script, options.dialect, options.expand)
            old, new = formatter.text, formatter.formatted()
            if prints:
                output.script = output.data["script"] = new
            if new == old:
                continue
            if options.write:
                save(path, _encoded_like(script, new))
            changed.append(script.name)
            if options.check:
                pairs = zip_longest(old.split("\n"), new.split("\n"))
                line = next(n for n, (a, b) in enumerate(pairs, 1) if a != b)
                raise formatter.error("fmt would change this file, from here on", line)


def _encoded_like(script: Script, text: str) -> bytes:
    """Encode with the file's own line endings, encoding and byte-order mark."""
    text = text.replace("\n", "\r\n") if "\r\n" in script.text else text
    marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le"}
    for mark, encoding in (marks | {codecs.BOM_UTF16_BE: "utf-16-be"}).items():
        if script.data.startswith(mark):
            return mark + text.encode(encoding)
    return text.encode()


class _Formatter:
    def __init__(self, script: Script, dialect: str | None, may_expand: bool) -> None:
        self.script, self.dialect, self.may_expand = script, dialect, may_expand
        self.text = re.sub(r"\r\n?", "\n", script.text.removeprefix("\ufeff"))
        self.lines = self.text.split("\n")

    def error(self, cause: str, line: int, span: range = range(1), hint: str = "") -> ScriptError:
        line = min(line, len(self.lines))
        place = underlined([(line, self.lines[line - 1], set(span))])
        where = {"line": line, "column": span.start + 1}
        return ScriptError(cause, place=place, hint=hint, filename=self.script.name, **where)

    def formatted(self) -> str:
        try:
            with warnings.catch_warnings(action="ignore"):  # The first parse reported them.
                return self._verified(self._rewritten())
        except (RecursionError, MemoryError):
            cause = "an expression is nested too deeply to be formatted"
            raise ScriptError(cause, filename=self.script.name) from None

    def _rewritten(self) -> str:
        tree = self._tree()
        kernels = {name: self._def_of(name, tree) for name in self.script.mod}
        owners = {
            node: f"{owner.name}."
            for owner in ast.walk(tree)
            if isinstance(owner, ast.ClassDef)
            for node in ast.walk(owner)
        }
        calls = {name: owners.get(node, "") + node.name for name, node in kernels.items()}
        found, lines = comments.comments_of(self.text), list(self.lines)
        for name, node in sorted(kernels.items(), key=lambda item: -item[1].lineno):
            printed = self._printed(name, node, calls)
            try:
                new = ast.parse("\n".join(printed)).body[0]
            except SyntaxError as error:
                raise self.error(f"cannot format {node.name}: {error.msg}", node.lineno) from None
            assert isinstance(new, ast.FunctionDef)
            if not self.may_expand and (loss := first_lost_text(node, new)):
                hint = "Nothing has been changed. Add --expand to format it anyway."
                raise self.error(loss[1], loss[0].lineno, self._span(loss[0]), hint)
            merged = comments.carried_over(node, self.lines, found, new, printed)
            lines[comments.first_line(node) - 1 : node.end_lineno] = merged
        text = "\n".join(lines).removesuffix("\n") + "\n"
        if self.dialect is not None:  # A kernel without blocks takes its dialect from the import.
            name = "tirx" if self.dialect == "s_tir" else "tir"
            text = _IMPORT_OF_T.sub(rf"\1{name}\2", text)
        return text

    def _tree(self) -> ast.AST:
        code = (line for line in self.lines if line.strip() and not line.lstrip().startswith("#"))
        has_margin = next(code, "")[:1].isspace()  # as in an editor's selection
        try:
            return ast.increment_lineno(ast.parse("if 1:\n" * has_margin + self.text), -has_margin)
        except (SyntaxError, ValueError) as error:
            line = max((getattr(error, "lineno", None) or 1) - has_margin, 1)
            cause = f"fmt needs valid Python: {getattr(error, 'msg', error)}"
            raise self.error(cause, line) from None

    def _def_of(self, name: str, tree: ast.AST) -> ast.FunctionDef:
        source, node = self.script.places[name]
        line = source.error(node, "").line
        defs = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        return next(node for node in defs if comments.first_line(node) <= line <= node.lineno)

    def _printed(self, name: str, node: ast.FunctionDef, calls: dict[str, str]) -> list[str]:
        mod = self.script.mod
        own = "s_tir" if imports_tirx(self.text) or _says_s_tir(node) else "classic"
        printer = FunctionPrinter((self.dialect or own) == "s_tir")
        printer.siblings = {other: (calls[other], mod[other].ret_type) for other in mod}
        printer.function(mod[name], node.name)
        kept = [f"@{x}" for x in map(ast.unparse, node.decorator_list) if "prim_func" not in x]
        return [*kept, *(line for line in printer.lines if not line.lstrip().startswith("#"))]

    def _span(self, node: ast.expr | ast.stmt) -> range:
        """The node's columns on its first line. Python's offsets count bytes."""
        line = self.lines[node.lineno - 1].encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        return range(len(line[: node.col_offset].decode()), len(line[:end].decode()))

    def _verified(self, text: str) -> str:
        """A final check that the new text parses to the same program."""
        try:
            again = parse(text)
        except ScriptError as error:
            reason = error.cause
        else:
            if list(again) == list(self.script.mod) and structural_equal(again, self.script.mod):
                return text
            reason = "it would change the program"
        cause = f"the printed form does not fit in this file: {reason}"
        hint = "Nothing has been changed. A name in the file may shadow one that kernels use."
        raise ScriptError(cause, hint=hint, filename=self.script.name)


def _says_s_tir(node: ast.FunctionDef) -> bool:
    return any(
        (isinstance(part, ast.Attribute) and part.attr.startswith("sblock"))
        or (isinstance(part, ast.keyword) and ast.unparse(part) == "s_tir=True")
        for part in ast.walk(node)
    )
