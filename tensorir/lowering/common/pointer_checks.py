"""Check that a region accessed through a pointer fits in the memory that it points to: an alias, a
callee's parameter, the bytes of a `memcpy`, or an element whose address is passed to C."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import calls_in
from tensorir.analysis.call_regions import box_at, is_external
from tensorir.analysis.effects import Context, callee_of, effects_of
from tensorir.analysis.layouts import byte_range
from tensorir.analysis.memory import Memory, Pointer
from tensorir.analysis.polyhedra import find_point
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site, holds, walk
from tensorir.arith import Facts, Poly
from tensorir.errors import BuildError
from tensorir.ir import (
    HANDLE,
    INT64,
    Address,
    Assert,
    Bind,
    Block,
    Body,
    Buffer,
    Call,
    DeclBuffer,
    Evaluate,
    Expr,
    IntImm,
    PrimFunc,
    Stmt,
    StringImm,
    Var,
    build,
    calls,
    printer,
)
from tensorir.ir.rewrite import map_expr
from tensorir.ir.traverse import defined_buffers
from tensorir.lowering.common.open_blocks import as_let, named, under_lets


class _Overlay(NamedTuple):
    name: str
    buffer: Buffer | None  # None if only the pointer is known; it may then point at the end
    pointer: Expr
    targets: Sequence[Pointer]

    @property
    def message(self) -> str:
        owners = dict.fromkeys(target.memory.owner.name for target in self.targets)
        return f"{self.name} does not fit in the memory of {' or '.join(owners)}"

    @property
    def shape(self) -> Sequence[Expr]:
        return self.buffer.shape if self.buffer else ()

    @property
    def axes(self) -> Iterator[tuple[Expr, Expr]]:
        """The indices of an address, each with the size of its axis."""
        if isinstance(self.pointer, Address) and self.buffer:
            yield from zip(self.pointer.indices, self.pointer.buffer.shape, strict=True)

    def margins(self, target: Pointer, facts: Facts) -> tuple[Poly, Poly]:
        """The spare bytes before and after it, if the pointer is at the start of a target."""
        low, high = byte_range(self.buffer, facts) if self.buffer else (Poly.of(0), Poly.of(0))
        first, end = byte_range(target.memory.owner, facts)
        if not target.memory.is_temporary:
            low -= arith.minimum(first, Poly.of(0), facts)
        return low, end - high

    def doubts(self, site: Site) -> list[Poly]:
        """The margins, in bytes and then along each axis, that are not proved non-negative."""
        sizes = site.polys(self.shape)
        if any(size == 0 for size in sizes):
            return []
        site = site.assuming(tuple(size - 1 for size in sizes if not size.is_data))
        margins: list[tuple[Poly, Site]] = []
        for target in self.targets:
            before, after = self.margins(target, site.facts)
            here = site.assuming(target.guard)
            margins += (before + target.start, here), (after - target.start, here)
        for axis in self.axes:
            index, size = (site.poly(part) for part in axis)
            margins += (index, site), (size - index - 1, site)
        return [margin for margin, here in margins if not holds((margin,), here)]

    def test(self, site: Site) -> Expr:
        """The condition that it fits. The pointer and the layout must have no loads or calls."""
        options = []
        for target in self.targets:
            base, start = None, target.start
            if len(self.targets) > 1 or not arith.is_expressible(start):
                # Measure from a view if possible, since naming its source would pin that in place.
                base, start = target.memory.owner.data, Poly.of(0)
                known = site.pointers(target.view[0].data) if target.view else ()
                if target.view and len(known) == 1 and arith.is_expressible(known[0].start):
                    base, start = target.view[0].data, known[0].start
            distance = arith.to_expr(start, INT64)
            if base is not None:
                here, there = (Call("reinterpret", (end,), INT64) for end in (self.pointer, base))
                distance += here - there
            before, after = (arith.to_expr(x, INT64) for x in self.margins(target, Facts()))
            options.append(build.all_of([before + distance >= 0, distance <= after]))
        inside = [side for index, size in self.axes for side in (index >= 0, index < size)]
        fits = build.all_of([*inside, build.any_of(options)])
        return build.any_of([*(size <= 0 for size in self.shape), fits])


def _declared(stmt: Stmt, site: Site) -> Iterator[_Overlay]:
    """An alias, and any allocation that a negative stride may extend below its start."""
    if isinstance(stmt, DeclBuffer):
        data = stmt.buffer.data
        yield _Overlay(stmt.buffer.name, stmt.buffer, data, site.pointers(data))
    else:
        for buffer in stmt.alloc_buffers if isinstance(stmt, Block) else defined_buffers(stmt):
            if buffer.strides:
                own = Pointer(Memory(buffer, 0, is_temporary=True), Poly.of(0))
                yield _Overlay(f"the layout of {buffer.name}", buffer, buffer.data, [own])


def _passed(call: Call, site: Site) -> Iterator[_Overlay]:
    """What a call is passed. GPU built-ins, and views as a whole, are checked by other passes."""
    callee = callee_of(call)
    reaches, _ = effects_of(call, site.scope.memory.context)
    for position, (_, extent, _) in reaches.items() if callee else ():
        pointer = call.args[position]
        targets = site.pointers(pointer)
        is_trusted = extent is None and is_external(call, site)
        if not isinstance(pointer, Address) and all(
            x.view and (is_trusted or (extent and box_at(pointer, x, extent, site)))
            for x in targets
        ):
            continue
        name = f"argument {position} of {callee}"
        overlay = _Overlay(name, extent, pointer, targets)
        if extent is None and isinstance(pointer, Address):  # An element, unless provably the end.
            is_end = all(overlay.margins(x, site.facts)[1] == x.start for x in targets)
            element = build.new_buffer(name, pointer.buffer.dtype, ())
            overlay = overlay if is_end else overlay._replace(buffer=element)
        yield overlay


def _doubtful(overlays: Iterable[_Overlay], site: Site) -> list[_Overlay]:
    return [x for x in overlays if all(y.memory.has_size for y in x.targets) and x.doubts(site)]


def verify_pointers(func: PrimFunc, context: Context) -> bool:
    """Whether every overlay is proved to fit. One that is proved not to is an error."""
    fits = True
    for stmt, site in walk(func.body, Site.of(func, context=replace(context, aliases=()))):
        passed = [(_passed(call, here), here) for call, here in calls_in(stmt, site)]
        for overlays, here in (_declared(stmt, site), site), *passed:
            for overlay in _doubtful(overlays, here):
                fits, reached = False, find_point(here.guard)
                is_sure = len(overlay.targets) == 1 and reached is not None and reached.is_certain
                if is_sure and any(here.facts.nonnegative(-x - 1) for x in overlay.doubts(here)):
                    raise BuildError(overlay.message, place=printer.excerpt(func, [stmt]))
    return fits


def insert_pointer_checks(func: PrimFunc, context: Context) -> PrimFunc:
    """Runs after `open_blocks`, which has bound the data in layouts to lets."""
    return _Checker().function(func, replace(context, aliases=()))


class _Checker(SiteRewriter):
    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Evaluate) and isinstance(call := stmt.value, Call):
            lets, doubtful, call = self.prepared(replace(call, args=(*map(self.expr, call.args),)))
            new: Body = (Evaluate(call),)
        else:
            lets, doubtful = [], _doubtful(_declared(stmt, self.site), self.site)
            new = super().stmt(stmt)
        return *lets, *(Assert(x.test(self.site), x.message) for x in doubtful), *new

    def node(self, node: Expr) -> Expr:
        if not isinstance(node, Call):
            return node
        lets, doubtful, call = self.prepared(node)
        node, zero = call, IntImm(0, INT64)
        for overlay in doubtful:  # A check that fails on a GPU gives -1, and the call is skipped.
            index = build.select(overlay.test(self.site), zero, zero - 1)
            check = Call(calls.CHECK_BOUNDS, (index, zero + 1, StringImm(overlay.message)), INT64)
            null = Call("reinterpret", (zero,), HANDLE)
            skipped = null if node.dtype is HANDLE else build.const(0, node.dtype)
            node = build.select(check >= 0, node, skipped)
        return under_lets(lets, node)

    def prepared(self, call: Call) -> tuple[list[Bind], list[_Overlay], Call]:
        """If a call needs checks, bind the arguments that they would re-evaluate to lets."""
        lets: list[Bind] = []

        def pinned(arg: Expr) -> Expr:
            if isinstance(arg, Address):
                return arg.with_children([named(index, "index", lets) for index in arg.indices])
            if isinstance(arg, Call) and arg.op == "tvm_access_ptr":
                return arg.with_children([arg.args[0], *map(pinned, arg.args[1:])])
            value = as_let(arg, "argument", lets) if arg.children else arg
            if isinstance(value, Var) and value is not arg and value.dtype is HANDLE:
                self.site.scope.memory.bind(value, arg, self.site.facts)
            return value

        if not _doubtful(_passed(call, self.site), self.site):
            return [], [], call
        call = replace(call, args=tuple(map(pinned, call.args)))
        doubtful = _doubtful(_passed(call, self.site), self.site)
        return lets, [_with_named_layout(overlay, lets) for overlay in doubtful], call


def _with_named_layout(overlay: _Overlay, lets: list[Bind]) -> _Overlay:
    """A callee computes a size such as `n * 2` exactly, though `n` is data to its caller."""

    def exact(size: Expr) -> Expr:
        if size.is_index or not size.children:
            return size
        wide = map_expr(size, lambda node: node if node.children else build.cast(INT64, node))
        return as_let(wide, "size", lets)

    if (buffer := overlay.buffer) is None:
        return overlay
    shape, strides = (tuple(map(exact, part)) for part in (buffer.shape, buffer.strides))
    return overlay._replace(buffer=replace(buffer, shape=shape, strides=strides))
