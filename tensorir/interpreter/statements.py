"""Translates statements to closures."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tensorir import ir
from tensorir.interpreter.expressions import Expressions
from tensorir.interpreter.memory import View, all_known, allocate, known, locator, row_major
from tensorir.interpreter.scalars import Value
from tensorir.interpreter.scope import Closure, Frame, Scope
from tensorir.ir import Buffer, Expr, Var


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


class Return(Exception):
    def __init__(self, lanes: list[Value]) -> None:
        self.lanes = lanes


def _in_order(steps: Sequence[Closure]) -> Closure:
    def run(frame: Frame) -> None:
        for step in steps:
            step(frame)

    return steps[0] if len(steps) == 1 else run


class Statements:
    """Translates the statements of one function."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.exprs = Expressions(scope)

    def body(self, body: ir.Body) -> Closure:
        with self.scope.nested():
            return _in_order([_TRANSLATIONS[type(stmt)](self, stmt) for stmt in body])

    def sizes(self, roots: Iterable[Expr]) -> Closure:
        """A closure that evaluates the sizes to a list."""
        closures = [self.exprs.index(root) for root in roots]
        return lambda frame: [closure(frame) for closure in closures]

    def layout(self, buffer: Buffer) -> Closure:
        """A buffer's offset, shape and strides."""
        offset = self.exprs.index(buffer.elem_offset)
        sizes, strides = self.sizes(buffer.shape), self.sizes(buffer.strides)

        def run(frame: Frame) -> tuple[int, list[int], list[int]]:
            shape = sizes(frame)
            return offset(frame), shape, strides(frame) or row_major(shape)

        return run

    def declare(self, buffer: Buffer) -> Closure:
        """A view of the memory that the buffer's `data` points to."""
        data = known(self.exprs.value(buffer.data), "is used as an address")
        layout, slot = self.layout(buffer), self.scope.define(buffer)

        def run(frame: Frame) -> None:
            frame[slot] = View(buffer, data(frame), *layout(frame))

        return run

    def _condition(self, root: Expr) -> Closure:
        return known(self.exprs.value(root), "is used as a condition")

    def _store(self, stmt: ir.Store) -> Closure:
        if stmt.value.dtype.lanes > 1 and ir.calls.has_effects(*stmt.indices):  # once, not per lane
            lets = [ir.Bind(ir.Var("index", x.dtype, is_data=True), x) for x in stmt.indices]
            return self.body((*lets, replace(stmt, indices=tuple(let.var for let in lets))))
        slot, site = self.scope.slot(stmt.buffer), self.scope.site(stmt)
        indices = [self.exprs.index_lanes(index) for index in stmt.indices]
        width, lanes = stmt.buffer.dtype.lanes, range(stmt.value.dtype.lanes)
        elements = [[index[k // width % len(index)] for index in indices] for k in lanes]
        locators = [locator(slot, element, site, "writes") for element in elements]
        if len(lanes) == 1 and stmt.predicate is None:
            locate, value = locators[0], self.exprs.value(stmt.value)
            return lambda frame: frame[slot].write(locate(frame), value(frame), site)
        values = self.exprs.values(stmt.value)
        predicate = self.exprs.values(ir.TRUE if stmt.predicate is None else stmt.predicate)

        def run(frame: Frame) -> None:
            computed, mask = values(frame), all_known(predicate(frame), "is used as a mask")
            active = [k for k in lanes if mask[k * len(mask) // len(lanes)]]
            positions = [locators[k](frame) + k % width for k in active]
            for k, position in zip(active, positions, strict=True):
                frame[slot].write(position, computed[k], site)

        return run

    def _bind(self, stmt: ir.Bind) -> Closure:
        values, slot = self.exprs.values(stmt.value), self.scope.define(stmt.var)
        slots, is_index = slice(slot, slot + stmt.var.dtype.lanes), stmt.var.is_index

        def run(frame: Frame) -> None:
            lanes = values(frame)
            frame[slots] = all_known(lanes, "is used as an index") if is_index else lanes

        return run

    def _allocate(self, buffer: Buffer) -> Closure:
        site, layout = self.scope.site(None), self.layout(buffer)
        slot, data = self.scope.define(buffer), self.scope.define(buffer.data)

        def run(frame: Frame) -> None:
            view = frame[slot] = allocate(site, buffer, *layout(frame))
            frame[data] = view.data

        return run

    def _match(self, match: ir.MatchBuffer) -> Closure:
        buffer, region, site = match.buffer, match.source.region, self.scope.site(None)
        source, extra = self.scope.slot(match.source.buffer), len(region) - len(buffer.shape)
        corner = self.sizes(span.min for span in region)
        extents = self.sizes(span.extent for span in region[extra:])
        take_shape, shape = self._take(buffer.shape), self.sizes(buffer.shape)
        take_strides, strides = self._take(buffer.strides), self.sizes(buffer.strides)
        take_offset = self._take([buffer.elem_offset])
        offset = self.sizes([buffer.elem_offset])
        slot, data = self.scope.define(buffer), self.scope.define(buffer.data)

        def run(frame: Frame) -> None:
            take_shape(frame, extents(frame))
            view = frame[slot] = frame[source].matched(buffer, corner(frame), shape(frame))
            take_strides(frame, view.strides)
            take_offset(frame, [view.offset])
            rest = 0 if isinstance(buffer.elem_offset, Var) else view.offset - offset(frame)[0]
            frame[data] = view.data._replace(address=view.data.address + rest * buffer.dtype.bytes)
            for axis, stated in enumerate(strides(frame)):
                if stated != view.strides[axis] and view.shape[axis] > 1:
                    raise site.error(
                        f"{site.actor} matches {buffer.name} with stride {stated} on axis {axis}, "
                        f"but the stride of {match.source.buffer.name} is {view.strides[axis]}"
                    )

        return run

    def _take(self, stated: Sequence[Expr]) -> Callable[[Frame, Sequence[int]], None]:
        """Define the new variables in `stated`; the closure binds each to its value in `actual`."""
        places = [
            (place, self.scope.define(size))
            for place, size in enumerate(stated)
            if isinstance(size, Var) and size not in self.scope
        ]

        def run(frame: Frame, actual: Sequence[int]) -> None:
            for place, slot in places:
                frame[slot] = actual[place]

        return run

    def _assert(self, stmt: ir.Assert) -> Closure:
        condition, site = self._condition(stmt.condition), self.scope.site(stmt)

        def run(frame: Frame) -> None:
            if not condition(frame):
                raise site.error(f"an assertion of {site.actor} failed: {stmt.message}")

        return run

    def _jump(self, stmt: ir.Jump) -> Closure:
        values = None if stmt.value is None else self.exprs.values(stmt.value)

        def run(frame: Frame) -> None:
            if stmt.kind == "return":
                raise Return(all_known(values(frame), "is returned") if values else [None])
            raise _Break if stmt.kind == "break" else _Continue

        return run

    def _for(self, stmt: ir.For) -> Closure:
        start, extent = self.exprs.index(stmt.min), self.exprs.index(stmt.extent)
        with self.scope.nested():
            slot, body = self.scope.define(stmt.loop_var), self.body(stmt.body)

        def run(frame: Frame) -> None:
            first = start(frame)
            for value in range(first, first + extent(frame)):
                frame[slot] = value
                try:
                    body(frame)
                except _Continue:
                    continue
                except _Break:
                    break

        return run

    def _while(self, stmt: ir.While) -> Closure:
        condition, body = self._condition(stmt.condition), self.body(stmt.body)

        def run(frame: Frame) -> None:
            while condition(frame):
                try:
                    body(frame)
                except _Continue:
                    continue
                except _Break:
                    break

        return run

    def _if(self, stmt: ir.If) -> Closure:
        condition = self._condition(stmt.condition)
        then_case, else_case = self.body(stmt.then_case), self.body(stmt.else_case)
        return lambda frame: then_case(frame) if condition(frame) else else_case(frame)

    def _block(self, block: ir.Block) -> Closure:
        with self.scope.nested():
            if block is not self.scope.func.body[0] or block.name_hint != "root":
                self.scope.block = block.name_hint
            predicate = None if block.predicate == ir.TRUE else self._condition(block.predicate)
            values = [self.exprs.index(it.binding) for it in block.iter_vars]
            slots = [self.scope.define(it.var) for it in block.iter_vars]
            steps = [*map(self._allocate, block.alloc_buffers)]
            steps += map(self._match, block.match_buffers)
            if block.init:
                steps.append(self._init(block))
            steps.append(self.body(block.body))
        bindings = list(zip(slots, values, strict=True))

        def run(frame: Frame) -> None:
            if predicate is None or predicate(frame):
                for slot, value in bindings:
                    frame[slot] = value(frame)
                for step in steps:
                    step(frame)

        return run

    def _init(self, block: ir.Block) -> Closure:
        reduced = [it for it in block.iter_vars if it.kind == "reduce"]
        starts = [(self.scope.slot(it.var), self.exprs.index(it.dom.min)) for it in reduced]
        init = self.body(block.init)

        def run(frame: Frame) -> None:
            for slot, start in starts:
                if frame[slot] != start(frame):
                    return
            init(frame)

        return run


_TRANSLATIONS: dict[type, Callable[[Statements, Any], Closure]] = {
    ir.Store: Statements._store,
    ir.Bind: Statements._bind,
    ir.Allocate: lambda self, stmt: self._allocate(stmt.buffer),
    ir.DeclBuffer: lambda self, stmt: self.declare(stmt.buffer),
    ir.Evaluate: lambda self, stmt: self.exprs.values(stmt.value),
    ir.Assert: Statements._assert,
    ir.Jump: Statements._jump,
    ir.For: Statements._for,
    ir.While: Statements._while,
    ir.Attr: lambda self, stmt: self.body(stmt.body),
    ir.If: Statements._if,
    ir.Block: Statements._block,
}
