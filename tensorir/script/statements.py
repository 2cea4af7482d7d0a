"""Translates the syntax of statements into IR statements."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorir.errors import ScriptError
from tensorir.ir import (
    HANDLE,
    Assert,
    Bind,
    Block,
    Body,
    Call,
    DType,
    Expr,
    For,
    If,
    Jump,
    Load,
    Range,
    Var,
    While,
    calls,
)
from tensorir.ir.traverse import subexprs
from tensorir.script import forms, python, values
from tensorir.script import syntax as s
from tensorir.script.blocks import Header
from tensorir.script.buffers import BufferSpec, Region, store
from tensorir.script.decorations import decoration
from tensorir.script.evaluate import Evaluator, name_of, unpacked
from tensorir.script.frames import IMMUTABLE, Cell, Frame, Frames
from tensorir.script.namespaces import imported
from tensorir.script.scope import Scope, Session


class _Return(Exception):
    """Ends a macro, with its value."""


class _Assignments:
    """Where each name is assigned in a function or macro, to tell lets from mutable scalars."""

    def __init__(self, body: Sequence[s.Node]) -> None:
        self.offsets: dict[str, list[int]] = defaultdict(list)
        for node in s.statements(body):
            pending = [node.target] if isinstance(node, s.Augment) else []
            pending += node.targets if isinstance(node, s.Assign) else ()
            while pending:
                target = pending.pop()
                if isinstance(target, s.Name):
                    self.offsets[target.name].append(node.start)
                pending += target.items if isinstance(target, s.Display) else ()

    def any_between(self, name: str, after: int, until: int) -> bool:
        offsets = self.offsets[name]
        return bisect.bisect(offsets, after) < bisect.bisect(offsets, until)


class StatementBuilder(Frames):
    def __init__(self, session: Session, scope: Scope, node: s.Def) -> None:
        super().__init__(session, scope, node)
        self.assignments = _Assignments(node.body)
        self.scope_end = s.end_of(node.body)
        self.macro_frame: Frame | None = None  # the frame from which the current macro was called
        self.tested: list[str] = []  # the names in the conditions of the open while loops
        self.uninferred: dict[Block, Block] = {}

    def run(self, body: Sequence[s.Node]) -> None:
        """Add statements to the open frame."""
        for node in body:
            self.statement = node
            with self.scope.source.at(node):
                _HANDLERS[type(node)](self, node)

    def _run_scope(self, body: Sequence[s.Node]) -> None:
        outer, self.scope_end = self.scope_end, s.end_of(body)
        self.run(body)
        self.scope_end = outer

    def _suite(self, body: Sequence[s.Node], is_loop: bool = False) -> Body:
        with self.opened() as stmts:
            self.can_break |= is_loop
            if body:
                self._run_scope(body)
        return tuple(stmts)

    def _condition(self, node: s.Node, value: object) -> Expr:
        with self.scope.source.at(node):
            return values.truth(value)

    def expand(self, macro: s.Def, scope: Scope) -> object:
        outer = self.scope, self.statement, self.assignments, self.scope_end, self.macro_frame
        self.scope, self.assignments, self.macro_frame = scope, _Assignments(macro.body), self.frame
        result = None
        try:
            self._run_scope(macro.body)
        except _Return as returned:
            result = returned.args[0]
        self.scope, self.statement, self.assignments, self.scope_end, self.macro_frame = outer
        return result

    # Assignment

    def _assign(self, node: s.Assign) -> None:
        value = self.value(node.value)
        if not node.targets:
            self.perform(values.plain(value))
            return
        source = self.scope.source
        pairs = [pair for target in node.targets for pair in unpacked(target, value, source)]
        if len(pairs) > 1 and any(self._is_place(target) for target, _ in pairs):
            # As in Python, a swap reads both values before it writes either.
            pairs = [(target, self._evaluated(part, "value")) for target, part in pairs]
        for target, part in pairs:
            self._assign_one(target, part)

    def _is_place(self, target: s.Node) -> bool:
        return not isinstance(target, s.Name) or isinstance(self.scope.own(target.name), Cell)

    def _assign_one(self, target: s.Node, value: object) -> None:
        if isinstance(target, s.Name) and not (self._is_place(target) and _is_number(value)):
            self._define(target.name, value)
            return
        place = self.value(target) if isinstance(target, s.Name | s.Subscript) else None
        place = place.as_expr() if isinstance(place, Region) else place
        if not isinstance(place, Load):
            cause = "only a name or an element of a buffer can be assigned"
            raise self.scope.source.error(target, cause)
        self.emit(store(place, value))

    def _evaluated(self, value: object, name: str) -> object:
        """Evaluate `value` now, into a let, if it reads memory or has an effect."""
        if type(value) is tuple:
            return tuple(self._evaluated(item, name) for item in value)
        if type(value) is dict:
            return {key: self._evaluated(item, name) for key, item in value.items()}
        value = value.as_expr() if isinstance(value, Region) else value
        if isinstance(value, Expr) and any(isinstance(n, Load | Call) for n in subexprs(value)):
            return self.let(name, value)
        return value

    def _define(self, name: str, value: object, dtype: DType | None = None) -> None:
        """Bind a name. A number becomes a let, or a mutable scalar if it is assigned again."""
        if isinstance(value, values.Meta):
            self.scope.names[name] = value.value
            return
        if dtype is None and not _is_number(value):
            self.scope.names[name] = self.named(self._evaluated(value, name), name)
            return
        self._check_rebinding(name, is_fresh=dtype is not None)
        changes = self.session.s_tir and self.assignments.any_between(
            name, self.statement.start, self.scope_end
        )
        if changes:
            cell = self.cell(name, dtype or values.expression(value).dtype)
            self.emit(store(cell.as_expr(), value))
            self.scope.names[name] = cell
        elif dtype is not None:
            self.scope.names[name] = self.let(name, values.converted(value, dtype))
        elif isinstance(number := values.operand(value), Expr) and not _is_symbol(number):
            is_outer = name not in self.scope.names and _is_number(self.scope.own(name))
            self.scope.names[name] = self.let(name, number)
            hides = is_outer or name in self.frame.hiding
            if hides and isinstance(let := self.frame.stmts[-1], Bind):
                self.frame.hiding[name] = let
        else:
            self.scope.names[name] = number

    def _check_rebinding(self, name: str, is_fresh: bool) -> None:
        """A let may shadow another, except where the author clearly means to update it."""
        earlier = None if name in self.scope.names or is_fresh else self.scope.own(name)
        if earlier is None or not _is_number(earlier):
            return
        if self.session.s_tir and self.macro_frame is None:
            raise ScriptError(f"{name} cannot change", hint="Copy it to a name of its own first.")
        if isinstance(self.statement, s.Augment) or name in self.tested:
            raise ScriptError(f"{name} cannot change, since it is a let", hint=IMMUTABLE)

    def _augment(self, node: s.Augment) -> None:
        if isinstance(node.target, s.Display):
            raise self.scope.source.error(node.target, f'"{node.op}=" takes one target')
        old = values.plain(self.value(node.target))
        is_slice = isinstance(old, Region) and isinstance(node.target, s.Subscript)
        place = values.expression(old) if is_slice else old
        if isinstance(place, Load) and calls.has_effects(*place.indices):  # Evaluate them once.
            place = replace(place, indices=tuple(self.let("index", x) for x in place.indices))
            change = values.plain(self.value(node.value))
            self.emit(store(place, python.binary(node.op, place, change)))
        else:
            change = values.plain(self.value(node.value))
            self._assign_one(node.target, python.binary(node.op, old, change))

    def _annotate(self, node: s.Annotate) -> None:
        name, kind = name_of(node.target, self.scope.source), self.value(node.annotation)
        value = None if node.value is None else values.plain(self.value(node.value))
        if isinstance(kind, forms.LetType):
            held = values.converted(value, kind.dtype) if kind.dtype else values.argument(value)
            self.scope.names[name] = self.let(name, held)
            return
        with self.scope.source.at(node.annotation):
            dtype = values.data_type(kind)
        if node.value is None:
            self.scope.names[name] = self.cell(name, dtype)
        elif _is_number(value) or isinstance(value, str):
            self._define(name, value, dtype)
        else:
            self._define(name, value)

    # Control flow

    def _assert(self, node: s.Assert) -> None:
        condition = values.plain(self.value(node.condition))
        message = self._message(node)
        if python.is_dynamic(condition):
            self.emit(Assert(self._condition(node.condition, condition), message))
        elif not python.holds(condition):
            raise ScriptError(f"assertion failed: {message}")

    def _message(self, node: s.Assert) -> str:
        match node.message:
            case None:
                return self.scope.source[node.condition]
            case s.Display(items=[s.Constant(), s.Display(items=parts)]):
                # TVM 0.27 prints ("RuntimeError", [...]), and leaves out parts with line breaks.
                return "".join(str(p.value) if isinstance(p, s.Constant) else " " for p in parts)
        return values.text(self.value(node.message), "an assertion's message")

    def _jump(self, node: s.Jump) -> None:
        value = None if node.value is None else self.value(node.value)
        if node.word == "return" and self.macro_frame is not None:
            if self.frame is not self.macro_frame:
                raise ScriptError("a macro cannot return from inside a loop, block or branch")
            raise _Return(value)
        if node.word == "return":
            self.emit(Jump("return", None if value is None else values.expression(value)))
        elif node.word != "pass":
            self.emit(Jump("break" if node.word == "break" else "continue"))

    def _if(self, node: s.If) -> None:
        value = values.plain(self.value(node.condition))
        if python.is_dynamic(value):
            condition = self._condition(node.condition, value)
            self.emit(If(condition, self._suite(node.body), self._suite(node.otherwise)))
        else:
            with self.session.nested():
                self.run(node.body if python.holds(value) else node.otherwise)

    def _while(self, node: s.While) -> None:
        before = len(self.frame.stmts)
        condition = self._condition(node.condition, self.value(node.condition))
        if len(self.frame.stmts) > before:
            raise ScriptError("the condition of a while cannot use a macro that has statements")
        outer = self.tested
        self.tested = outer + re.findall(r"\w+", self.scope.source[node.condition])
        self.emit(While(condition, self._suite(node.body, is_loop=True)))
        self.tested = outer

    def _for(self, node: s.For) -> None:
        source = values.plain(self.value(node.source))
        with self.scope.source.at(node.source):
            if isinstance(source, range):
                source = forms.loop("serial", source.start, source.stop, source.step)
            if not isinstance(source, forms.Loops | tuple | list):
                hint = "Use range(n), T.grid(...), T.serial(n) or a list of constants."
                raise ScriptError(f"cannot loop over {values.describe(source)}", hint=hint)
        if isinstance(source, forms.Loops):
            self._loops(node, source)
            return
        self.session.repeat(len(source) * (s.end_of(node.body) - node.start))
        could_break, self.can_break = self.can_break, False
        for item in [self._evaluated(item, "item") for item in source]:
            for target, part in unpacked(node.target, item, self.scope.source):
                self.scope.names[name_of(target, self.scope.source)] = values.plain(part)
            with self.session.nested():
                self.run(node.body)
        self.can_break = could_break

    def _loops(self, node: s.For, loops: forms.Loops) -> None:
        source, count = self.scope.source, len(loops.ranges)
        found: list[tuple[Var, Range]] = []

        def variable(name: str, position: Any) -> Expr:
            span = loops.ranges[position]
            var = Var(name, span.extent.dtype)
            found.append((var, span))
            if loops.stepping is not None:
                return loops.stepping[0] + var * loops.stepping[1]
            self.loops[var] = span
            return var

        with self.opened(levels=count) as stmts:
            self.can_break = True
            positions = tuple(range(count)) if count > 1 else 0
            for target, at in unpacked(node.target, positions, source):
                name = name_of(target, source)
                if name in self.scope.names and name != "_":
                    raise source.error(target, f"two loops are named {name}")
                if isinstance(at, tuple):
                    self.scope.names[name] = tuple(variable(f"{name}_{i}", i) for i in at)
                else:
                    self.scope.names[name] = variable(name, at)
            self._run_scope(node.body)
        body = tuple(stmts)
        for var, span in reversed(found):
            body = (
                For(var, span.min, span.extent, body, loops.kind, loops.thread, loops.annotations),
            )
            self.places[body[0]] = source, node
        self.emit(body[0])

    def _with(self, node: s.With) -> None:
        value = values.plain(self.value(node.value))
        if isinstance(value, forms.BlockStart):
            self._block(Header(value.name), node.body)
        elif isinstance(value, forms.Init):
            self.header("T.init").state("init", self._suite(node.body))
        elif isinstance(value, forms.Launch | forms.Hints | forms.Binding | BufferSpec | Assert):
            wraps = isinstance(value, forms.Launch | forms.Hints)  # counts its own nesting level
            with self.opened(levels=0 if wraps else 1) as stmts:
                if node.target is None:
                    self.perform(value)
                else:
                    self._define(name_of(node.target, self.scope.source), value)
                self._run_scope(node.body)
            self.frame.stmts += stmts
        else:
            raise self.scope.source.error(
                node.value, f'"with" cannot open {values.describe(value)}'
            )

    def _block(self, header: Header, body: Sequence[s.Node]) -> None:
        with self.opened(header) as stmts:
            self._run_scope(body)
        written = header.as_written(tuple(stmts))
        block = header.completed(written, self.owners)
        self.uninferred[block] = written
        self.emit(block)

    def _def(self, node: s.Def) -> None:
        evaluator = Evaluator(self.session, self.scope)
        kind, options = decoration(node, evaluator)
        if kind != "macro":
            raise ScriptError("a T.prim_func cannot be defined inside another")
        self.scope.names[node.name] = evaluator.closure(node, **options)

    def _class(self, node: s.Class) -> None:
        raise ScriptError("a class cannot be defined inside a function")


def _is_number(value: object) -> bool:
    is_declaration = isinstance(value, Var) and not value.name
    return isinstance(value, Expr | int | float | Region) and not is_declaration


def _is_symbol(value: Expr) -> bool:
    """Whether it is a bare size, index or pointer variable, for which another name is an alias."""
    return not value.children and (value.is_index or value.dtype is HANDLE)


_HANDLERS: dict[type, Callable[[StatementBuilder, Any], None]] = {
    s.Assign: StatementBuilder._assign,
    s.Augment: StatementBuilder._augment,
    s.Annotate: StatementBuilder._annotate,
    s.Assert: StatementBuilder._assert,
    s.Jump: StatementBuilder._jump,
    s.If: StatementBuilder._if,
    s.While: StatementBuilder._while,
    s.For: StatementBuilder._for,
    s.With: StatementBuilder._with,
    s.Def: StatementBuilder._def,
    s.Class: StatementBuilder._class,
    s.Import: lambda builder, node: builder.scope.names.update(imported(node)),
}
