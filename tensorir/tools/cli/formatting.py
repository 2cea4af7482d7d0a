"""The `fmt` command: reprints each kernel of a script, and leaves the other text unchanged.

A kernel whose printed form would lose text, such as a constant's name, is only respaced.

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
from tensorir.tools.cli import comments, dialects
from tensorir.tools.cli.lost_text import loses_text
from tensorir.tools.cli.options import STDIN
from tensorir.tools.cli.output import Output
from tensorir.tools.cli.scripts import Script
from tensorir.tools.cli.spacing import respaced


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

    def error(self, cause: str, line: int) -> ScriptError:
        line = min(line, len(self.lines))
        place = underlined([(line, self.lines[line - 1], {0})])
        return ScriptError(cause, place=place, filename=self.script.name, line=line, column=1)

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
        defs = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        macros = [node for node in defs if not any(node in ast.walk(x) for x in kernels.values())]
        constants = {node.name for node in macros} | _assigned_outside_defs(tree)
        found, lines = comments.comments_of(self.text), list(self.lines)
        reprinted: dict[ast.FunctionDef, list[str]] = {}
        for name, node in kernels.items():
            printed = self._printed(name, node, calls)
            try:
                new = ast.parse("\n".join(printed)).body[0]
            except SyntaxError as error:
                raise self.error(f"cannot format {node.name}: {error.msg}", node.lineno) from None
            assert isinstance(new, ast.FunctionDef)
            if self.may_expand or not loses_text(node, new, self.script.mod[name], constants):
                reprinted[node] = comments.carried_over(node, self.lines, found, new, printed)
        if self.dialect and (kept := set(kernels.values()) - set(reprinted)):
            outer = (x for x in macros if not any(x is not y and x in ast.walk(y) for y in macros))
            for node in *kept, *outer:
                if self._dialect_of(node) != self.dialect:
                    dialects.rename(node, lines, self.dialect)
        for node in sorted(kernels.values(), key=lambda node: -node.lineno):
            rows = slice(comments.first_line(node) - 1, node.end_lineno)
            margin = lines[node.lineno - 1][: node.col_offset]
            lines[rows] = reprinted.get(node) or respaced(lines[rows], margin)
        text = "\n".join(lines).removesuffix("\n") + "\n"
        return dialects.with_import(text, self.dialect) if self.dialect else text

    def _dialect_of(self, node: ast.FunctionDef) -> str:
        return "s_tir" if imports_tirx(self.text) or dialects.says_s_tir(node) else "classic"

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
        printer = FunctionPrinter((self.dialect or self._dialect_of(node)) == "s_tir")
        printer.siblings = {other: (calls[other], mod[other].ret_type) for other in mod}
        printer.function(mod[name], node.name)
        kept = [f"@{x}" for x in map(ast.unparse, node.decorator_list) if "prim_func" not in x]
        return [*kept, *(line for line in printer.lines if not line.lstrip().startswith("#"))]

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
        if self.dialect and not self.may_expand:
            hint = "Nothing has been changed. Convert it by hand, or add --expand to reprint it."
        raise ScriptError(cause, hint=hint, filename=self.script.name)


def _assigned_outside_defs(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    inner = (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.FunctionDef))
    return set().union(*map(_assigned_outside_defs, inner))
