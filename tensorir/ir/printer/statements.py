"""Prints statements."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from tensorir.ir.build import equals
from tensorir.ir.dtype import FLOAT32, INT32
from tensorir.ir.equality import structural_equal
from tensorir.ir.expr import TRUE, ZERO, Binary, Buffer, Call, Expr, Var
from tensorir.ir.printer.expressions import (
    MARK_END,
    MARK_START,
    ExprPrinter,
    call,
    constant_stop,
    listed,
)
from tensorir.ir.printer.spelling import quoted
from tensorir.ir.stmt import (
    Allocate,
    Assert,
    Attr,
    Attributes,
    Bind,
    Block,
    Body,
    DeclBuffer,
    Evaluate,
    For,
    If,
    IterVar,
    Jump,
    Range,
    Stmt,
    Store,
    While,
)
from tensorir.ir.traverse import variables

INDENT = "    "


class StmtPrinter(ExprPrinter):
    def __init__(
        self, s_tir: bool, marked: Collection[int] = (), marked_ids: Collection[int] = ()
    ) -> None:
        super().__init__(s_tir, marked)
        self.marked_ids = marked_ids  # the `id` field of each loop and block to mark
        self.block_word = "sblock" if s_tir else "block"
        self.lines: list[str] = []
        self.depth = 0
        self.loops: dict[Expr, For] = {}
        self.owners: dict[Var, Buffer] = {}  # by pointer

    def line(self, text: str, stmt: Stmt | None = None) -> None:
        self.lines.append(INDENT * self.depth + (self.mark(stmt, text) if stmt else text))

    def mark(self, stmt: Stmt, text: str) -> str:
        if isinstance(stmt, For | Block):
            chosen = stmt.id in self.marked_ids
        else:
            chosen = id(stmt) in self.marked
        return f"{MARK_START}{text}{MARK_END}" if chosen else text

    @contextmanager
    def indented(self) -> Iterator[None]:
        before = len(self.lines)
        self.depth += 1
        with self.names.scope():
            yield
        if len(self.lines) == before:
            self.line("T.evaluate(0)")
        self.depth -= 1

    def statements(self, body: Body) -> None:
        for stmt in body:
            self._statement(stmt)

    def suite(self, body: Body) -> None:
        with self.indented():
            self.statements(body)

    def attributes(self, attrs: Attributes) -> str:
        def entry(key: str) -> str:
            value = self.attribute(attrs[key])
            if key == "target" and isinstance(attrs[key], str | dict):
                value = f"T.target({value})"
            if self.s_tir and key.startswith("tir."):
                key = f"tirx{key[3:]}"
            return f"{quoted(key)}: {value}"

        return "{" + ", ".join(map(entry, sorted(attrs))) + "}"

    # Buffers

    def buffer_arguments(
        self, buffer: Buffer, typed: bool = False, data: bool = False, source: Buffer | None = None
    ) -> str:
        """The arguments that differ from the parser's defaults, which for a view are `source`'s."""
        parts = [self._sizes(buffer.shape)]
        if typed or buffer.dtype is not FLOAT32:
            parts.append(quoted(buffer.dtype))
        if data:
            parts.append(f"data={self.expr(buffer.data)}")
        if buffer.strides:
            parts.append(f"strides={self._sizes(buffer.strides)}")
        plain_offset = buffer.elem_offset == ZERO and not buffer.offset_factor
        if not plain_offset and not self.has_implicit_offset(buffer):
            parts.append(f"elem_offset={self.expr(buffer.elem_offset)}")
        if buffer.scope != "global" or (source and source.scope != "global"):
            parts.append(f"scope={quoted(buffer.scope)}")
        if buffer.align:
            parts.append(f"align={buffer.align}")
        if buffer.offset_factor:
            parts.append(f"offset_factor={buffer.offset_factor}")
        return ", ".join(parts)

    def _sizes(self, sizes: Sequence[Expr]) -> str:
        return f"({', '.join(map(self.expr, sizes))}{',' * (len(sizes) == 1)})"

    def has_implicit_offset(self, buffer: Buffer) -> bool:
        """Whether the offset is the fresh variable that `offset_factor` alone would create."""
        offset = buffer.elem_offset
        return (
            buffer.offset_factor != 0
            and isinstance(offset, Var)
            and self.names.get(offset) is None
            and offset.dtype is (buffer.shape[0].dtype if buffer.shape else INT32)
            and offset not in variables(*buffer.shape, *buffer.strides)
        )

    def define_buffer(self, buffer: Buffer) -> str:
        name = self.names.get(buffer) or self.names.define(buffer)
        self.owners.setdefault(buffer.data, buffer)
        for field, var in ("data", buffer.data), ("elem_offset", buffer.elem_offset):
            if isinstance(var, Var) and self.names.get(var) is None:
                self.names.alias(var, f"{name}.{field}")
        return name

    def declare(self, free: Sequence[Var]) -> None:
        if free:
            names = (self.names.get(var) or self.names.define(var) for var in free)
            self.line(f"{', '.join(names)} = {', '.join(f'T.{var.dtype}()' for var in free)}")

    def match_buffer(self, buffer: Buffer, matched: str, source: Buffer | None = None) -> None:
        sizes = buffer.layout[:-1] if self.has_implicit_offset(buffer) else buffer.layout
        self.declare([var for var in variables(*sizes) if self.names.get(var) is None])
        arguments = self.buffer_arguments(buffer, source=source)
        self.line(f"{self.define_buffer(buffer)} = T.match_buffer({matched}, {arguments})")

    def _new_buffer(self, function: str, buffer: Buffer, stmt: Stmt | None = None) -> None:
        owner = self.owners.get(buffer.data)
        arguments = self.buffer_arguments(buffer, data=isinstance(stmt, DeclBuffer), source=owner)
        self.line(f"{self.define_buffer(buffer)} = T.{function}({arguments})", stmt)

    # Statements

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store():
                self._store(stmt)
            case For():
                self._for(stmt)
            case Block():
                self._block(stmt)
            case If():
                self._if(stmt)
            case Allocate(buffer) if self.s_tir:
                self._new_buffer("alloc_buffer", buffer, stmt)
            case Allocate(buffer) | DeclBuffer(buffer):
                self._new_buffer("decl_buffer", buffer, stmt)
            case Bind(var, value):
                text, kind = self.expr(value), f"T.{var.dtype}"
                annotation = f"T.let[{kind}]" if self.s_tir else kind
                self.line(f"{self.names.define(var)}: {annotation} = {text}", stmt)
            case Evaluate(value):
                text = "T.int32(0)" if value == ZERO else self.expr(value)
                self.line(text if isinstance(value, Call) else f"T.evaluate({text})", stmt)
            case Assert(condition, message):
                self.line(f"assert {self.expr(condition)}, {quoted(message)}", stmt)
            case Jump(word, result):
                self.line(word if result is None else f"return {self.expr(result)}", stmt)
            case While(condition, body):
                self.line(f"while {self.expr(condition)}:", stmt)
                self.suite(body)
            case Attr(node, key, hint, body):
                parts = self.attribute(node), quoted(key), self.attribute(hint)
                self.line(f"with T.attr({', '.join(parts)}):", stmt)
                self.suite(body)

    def _store(self, stmt: Store) -> None:
        name, mask = self.name(stmt.buffer), stmt.predicate
        if mask is None:
            pieces = [*self.access(stmt.buffer, stmt.indices, slices=True), " = ", stmt.value]
        elif self.s_tir:
            pieces = call("masked_store", name, stmt.value, *stmt.indices, mask)
        else:
            pieces = [name, ".vstore(", *listed(stmt.indices), ", ", stmt.value]
            pieces += ", predicate=", mask, ")"
        self.line(self.text(pieces), stmt)

    def _if(self, stmt: If, word: str = "if") -> None:
        self.line(f"{word} {self.expr(stmt.condition)}:", stmt)
        self.suite(stmt.then_case)
        match stmt.else_case:
            case (If() as chained,):
                self._if(chained, "elif")
            case (_, *_):
                self.line("else:")
                self.suite(stmt.else_case)

    def _for(self, stmt: For) -> None:
        nest = _grid(stmt)
        if len(nest) > 1:
            source = self.text(call("grid", *(loop.extent for loop in nest)))
        else:
            source = self.loop_range(stmt)
        with self.names.scope():
            names = ", ".join(self.mark(loop, self.names.define(loop.loop_var)) for loop in nest)
            if stmt.kind == "launch_thread":
                self.line(f"with {source} as {names}:")
            else:
                self.line(f"for {names} in {source}:")
                self.loops |= {loop.loop_var: loop for loop in nest}
            self.suite(nest[-1].body)

    def loop_range(self, loop: For) -> str:
        arguments = [self._bounds(Range(loop.min, loop.extent))]
        if loop.kind == "launch_thread":
            arguments.insert(0, quoted(loop.thread))
        elif loop.kind == "thread_binding":
            arguments.append(f"thread={quoted(loop.thread)}")
        if loop.annotations:
            arguments.append(f"annotations={self.attributes(loop.annotations)}")
        plain = loop.kind == "serial" and not loop.annotations
        return f"{'range' if plain else f'T.{loop.kind}'}({', '.join(arguments)})"

    def _bounds(self, span: Range) -> str:
        if equals(span.min, 0):
            return self.expr(span.extent)
        stop = constant_stop(span.min, span.extent)
        total = Binary("+", span.min, span.extent) if stop is None else stop
        return self.text([span.min, ", ", total])

    # Blocks

    def _block(self, block: Block) -> None:
        self.line(f"with T.{self.block_word}({quoted(block.name_hint)}):", block)
        with self.indented():
            self._iterators(block.iter_vars)
            if block.predicate != TRUE:
                self.line(f"T.where({self.expr(block.predicate)})")
            own = {*block.alloc_buffers, *(view.buffer for view in block.match_buffers)}
            claims_own = any(region.buffer in own for region in (*block.reads, *block.writes))
            if not claims_own:
                self._claims(block)
            self.block_buffers(block)
            if claims_own:
                self._claims(block)
            if block.init:
                self.line("with T.init():")
                self.suite(block.init)
            self.statements(block.body)

    def _claims(self, block: Block) -> None:
        self.line(f"T.reads({', '.join(map(self.region, block.reads))})")
        self.line(f"T.writes({', '.join(map(self.region, block.writes))})")
        if block.annotations:
            self.line(f"T.{self.block_word}_attr({self.attributes(block.annotations)})")

    def block_buffers(self, block: Block) -> None:
        for buffer in block.alloc_buffers:
            self._new_buffer("sblock_alloc_buffer" if self.s_tir else "alloc_buffer", buffer)
        for view in block.match_buffers:
            self.match_buffer(view.buffer, self.region(view.source), view.source.buffer)

    def _iterators(self, iterators: Sequence[IterVar]) -> None:
        for remappable, group in groupby(iterators, self._is_remappable):
            run = list(group)
            if remappable and len(run) > 1:
                kinds = "".join(it.kind[0].upper() for it in run)
                loops = self.text(listed(it.binding for it in run))
                names = ", ".join(self.names.define(it.var) for it in run)
                self.line(f'{names} = T.axis.remap("{kinds}", {loops})')
                continue
            for it in run:
                bounds, binding = self._bounds(it.dom), self.expr(it.binding)
                domain = bounds if equals(it.dom.min, 0) else f"({bounds})"
                self.line(f"{self.names.define(it.var)} = T.axis.{it.kind}({domain}, {binding})")

    def _is_remappable(self, it: IterVar) -> bool:
        loop = self.loops.get(it.binding)
        if loop is None or it.kind not in ("spatial", "reduce"):
            return False
        return _same(loop.min, it.dom.min) and _same(loop.extent, it.dom.extent)


def _same(a: Expr, b: Expr) -> bool:
    return a == b or structural_equal(a, b)


def _grid(loop: For) -> list[For]:
    """`loop`, and the loops directly inside it that can share its T.grid."""

    def is_plain(stmt: For) -> bool:
        return stmt.kind == "serial" and equals(stmt.min, 0) and not stmt.annotations

    nest = [loop]
    while is_plain(nest[-1]) and len(nest[-1].body) == 1:
        inner = nest[-1].body[0]
        if not isinstance(inner, For) or not is_plain(inner):
            break
        if any(outer.loop_var is var for var in variables(inner.extent) for outer in nest):
            break
        nest.append(inner)
    return nest
