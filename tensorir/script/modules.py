"""Parses a whole script into a module."""

from __future__ import annotations

import os
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tensorir.errors import ScriptError
from tensorir.ir import Attribute, IRModule, PrimFunc, Stmt, Var
from tensorir.script import budget, forms, python, values
from tensorir.script import syntax as s
from tensorir.script.decorations import decoration
from tensorir.script.evaluate import Evaluator, name_of, unpacked
from tensorir.script.frames import Place
from tensorir.script.functions import build_function, sibling
from tensorir.script.limits import MAX_SOURCE
from tensorir.script.namespaces import Namespace, imported
from tensorir.script.reader import read
from tensorir.script.scope import Scope, Session
from tensorir.script.source import Source, imports_tirx

# The `__main__` section is skipped, so it may contain any Python code.
_MAIN_GUARD = re.compile(
    r"""\nif __name__ *== *['"]__main__['"] *:.*(?:\n(?:[ \t#].*)?$)*+""", re.M
)


def parse(text: str, filename: str = "<script>") -> IRModule:
    """Parse a script into a module, with each function under its own name. Nothing is executed."""
    return _ModuleReader(text, filename, {}).module()


def parse_with_places(text: str, filename: str) -> tuple[IRModule, Mapping[Stmt | str, Place]]:
    """Like `parse`, but also return the source location of each statement and function name."""
    reader = _ModuleReader(text, filename, {})
    return reader.module(), reader.session.places


def load(path: str | os.PathLike[str]) -> IRModule:
    """Parse a script file into a module. It must be UTF-8, or UTF-16 with a byte-order mark."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(4 * MAX_SOURCE + 1)
    except (OSError, ValueError, TypeError) as error:
        is_text = isinstance(path, str) and "\n" in path
        reason = getattr(error, "strerror", None) or error
        cause = "load expects a file name" if is_text else f"cannot read {path}: {reason}"
        raise ScriptError(cause, hint="For text, use tensorir.parse." * is_text) from None
    return parse(decoded(data, os.fspath(path)), os.fspath(path))


def decoded(data: bytes, filename: str) -> str:
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        source = Source(data.decode(encoding, "replace"), filename)
        position = source.text.index("\ufffd")
        cause = f"the file is not {encoding.upper()}: it has a byte 0x{data[error.start]:02x} here"
        raise source.error(s.Node(position, position + 1), cause, "Save it as UTF-8.") from None


def from_source(
    program: str, extra_vars: Mapping[str, object] | None = None
) -> IRModule | PrimFunc:
    """Like `parse`, but return a single function as a PrimFunc. The text may use `extra_vars`."""
    reader = _ModuleReader(program, "<script>", extra_vars or {})
    mod = reader.module()
    return mod if reader.has_class or len(mod.functions) > 1 else next(iter(mod.functions.values()))


def parse_function(text: str, scope: Mapping[str, object]) -> PrimFunc:
    """Parse trusted text that defines one function, with `scope` as its Python scope."""
    functions = _ModuleReader(text, "<script>", scope, trusted=True).module().functions
    if len(functions) != 1:
        raise ScriptError(f"expected one function, but found {len(functions)}")
    return next(iter(functions.values()))


class _ModuleReader:
    def __init__(
        self, text: str, filename: str, given: Mapping[str, object], trusted: bool = False
    ) -> None:
        if not isinstance(text, str):
            hint = "To read a file, use tensorir.load." if isinstance(text, os.PathLike) else ""
            raise ScriptError(f"expected a script's text, but got {type(text).__name__}", hint=hint)
        self.source = Source(text, filename)
        self.source.text = _MAIN_GUARD.sub(lambda run: "\n" * run[0].count("\n"), self.source.text)
        self.names: dict[str, object] = {}
        self.scope = Scope(self.source, ChainMap(self.names, dict(given)), trusted)
        self.session = Session()
        self.evaluator = Evaluator(self.session, self.scope)
        self.tirx = imports_tirx(text)
        self.functions: dict[str, PrimFunc] = {}
        self.attrs: dict[str, Attribute] = {}
        self.has_class = False

    def module(self) -> IRModule:
        body = read(self.source)
        with budget.limited(len(self.source.text)):
            self._run(body)
        if not self.functions and not self.has_class:
            first = next((node for node in body if isinstance(node, s.Def)), s.Node(0, 0))
            hint = "Define one with a def decorated with @T.prim_func."
            raise self.source.error(first, "the script has no function", hint)
        return IRModule(self.functions, self.attrs)

    def _run(self, body: Sequence[s.Node], owner: str = "") -> None:
        siblings = {
            node.name: sibling(node, self.evaluator)
            for node in body
            if isinstance(node, s.Def)
            and any(s.last_name(d) == "prim_func" for d in node.decorators)
        }
        self.names |= siblings
        if owner:
            self.names[owner] = Namespace(owner, siblings)
        for node in body:
            with self.source.at(node):
                self._statement(node)
            if isinstance(node, s.Def) and (declared := siblings.get(node.name)):
                func = self.functions.get(declared.name)
                known = replace(declared, result=func.ret_type) if func else declared
                siblings[node.name] = self.names[node.name] = known

    def _statement(self, node: s.Node) -> None:
        match node:
            case s.Def():
                self._def(node)
            case s.Class():
                if self.has_class:
                    raise ScriptError("a script can have only one module class")
                self.has_class = True
                self.tirx |= any(map(self._asks_for_s_tir, node.decorators))
                self._run(node.body, node.name)
            case s.Import():
                self.names |= imported(node)
            case s.Assign(targets=[_, *_]):
                value = self.evaluator(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case s.Annotate(value=s.Node() as written):
                self._assign(node.target, self.evaluator(written))
            case s.Assign(value=s.Constant()) | s.Jump(word="pass"):
                pass
            case s.Assign() if s.last_name(node.value) == "module_attrs":
                given = self.evaluator(node.value)
                self.attrs |= values.expect(given, forms.Annotations, "this", "a call").attrs
            case s.If():
                with self.session.nested():
                    holds = python.holds(values.plain(self.evaluator(node.condition)))
                    self._run(node.body if holds else node.otherwise)
            case _:
                hint = "Outside functions, use only imports, constants, macros and a module."
                raise ScriptError("this statement belongs inside a function", hint=hint)

    def _asks_for_s_tir(self, decorator: s.Node) -> bool:
        options = decorator.arguments if isinstance(decorator, s.Call) else ()
        given = (x.value for x in options if isinstance(x, s.Keyword) and x.name.name == "s_tir")
        return any(python.holds(values.plain(self.evaluator(value))) for value in given)

    def _assign(self, targets: s.Node, value: object) -> None:
        for target, part in unpacked(targets, value, self.source):
            name, part = name_of(target, self.source), values.plain(part)
            if isinstance(part, Var) and not part.name:
                part = Var(name, part.dtype)
            self.names[name] = part

    def _def(self, node: s.Def) -> None:
        kind, options = decoration(node, self.evaluator)
        if kind == "macro":
            self.names[node.name] = self.evaluator.closure(node, **options)
            return
        func = build_function(node, self.scope, {**options, "tirx": self.tirx}, self.session)
        if func.name in self.functions:
            raise ScriptError(f"two functions are named {func.name}")
        self.functions[func.name] = func
