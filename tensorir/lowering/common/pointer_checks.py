"""Check that a region accessed through a pointer fits in the memory that it points to: an alias, a
callee's parameter, the bytes of a `memcpy`, or an element whose address is passed to C."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import calls_in, is_whole_view
from tensorir.analysis.domains import holds
from tensorir.analysis.effects import Context, callee_of, effects_of
from tensorir.analysis.layouts import byte_range
from tensorir.analysis.memory import Memory, Pointer
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site, walk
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
    Let,
    PrimFunc,
    Stmt,
    StringImm,
    Var,
    build,
    calls,
    printer,
)
from tensorir.ir.traverse import defined_buffers
from tensorir.lowering.common.open_blocks import named


class _Overlay(NamedTuple):
    name: str
    buffer: Buffer | None  # None if only the pointer is known; it may then point at the end
    pointer: Expr
    targets: Sequence[Pointer]

    @property
    def message(self) -> str:
        owners = dict.fromkeys(target.memory.owner.name for target in self.targets)
        return f"{self.name} does not fit in the memory of {' or '.join(owners)}"

    def margins(self, target: Pointer, facts: Facts) -> tuple[Poly, Poly]:
        """The spare bytes before and after it, if the pointer is at the start of a target."""
        low, high = byte_range(self.buffer, facts) if self.buffer else (Poly.of(0), Poly.of(0))
        first, end = byte_range(target.memory.owner, facts)
        if not target.memory.is_temporary:
            low -= arith.minimum(first, Poly.of(0), facts)
        return low, end - high

    def doubts(self, site: Site) -> Iterator[Poly]:
        """The margins that are not proved non-negative."""
        sizes = [
            arith.index_poly(n, site.facts) for n in (self.buffer.shape if self.buffer else ())
        ]
        site = site.assuming(tuple(size - 1 for size in sizes if not size.is_data))
        if all(target.memory.has_size for target in self.targets) and not any(
            x == 0 for x in sizes
        ):
            for target in self.targets:
                before, after = self.margins(target, site.facts)
                ends = before + target.start, after - target.start
                yield from (margin for margin in ends if not holds((margin,), site))

    def test(self) -> Expr:
        """The condition that it fits. The pointer and the layout must have no loads or calls."""
        options = [size <= 0 for size in (self.buffer.shape if self.buffer else ())]
        for target in self.targets:
            if len(self.targets) == 1 and arith.is_expressible(target.start):
                start = arith.to_expr(target.start, INT64)
            else:
                ends = self.pointer, target.memory.owner.data
                here, base = (Call("reinterpret", (end,), INT64) for end in ends)
                start = here - base
            before, after = (arith.to_expr(x, INT64) for x in self.margins(target, Facts()))
            options.append(build.all_of([before + start >= 0, start <= after]))
        return build.any_of(options)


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
    """What a call is passed. Views and GPU built-ins are checked by other passes."""
    callee = callee_of(call)
    reaches, _ = effects_of(call, site.scope.memory.context)
    for position, (_, extent, _) in reaches.items() if callee else ():
        pointer = call.args[position]
        targets = site.pointers(pointer)
        if any(x.view and (extent is None or is_whole_view(x, extent, site)) for x in targets):
            continue
        name = f"{extent.name} of {callee}" if extent else f"argument {position} of {callee}"
        overlay = _Overlay(name, extent, pointer, targets)
        if extent is None and isinstance(pointer, Address):  # An element, unless provably the end.
            is_end = all(overlay.margins(x, site.facts)[1] == x.start for x in targets)
            element = build.new_buffer(name, pointer.buffer.dtype, ())
            overlay = overlay if is_end else overlay._replace(buffer=element)
        yield overlay


def verify_pointers(func: PrimFunc, context: Context) -> bool:
    """Whether every overlay is proved to fit. One that is proved not to is an error."""
    fits = True
    for stmt, site in walk(func.body, Site.of(func, context=replace(context, aliases={}))):
        found = [(overlay, site) for overlay in _declared(stmt, site)]
        found += [(x, here) for call, here in calls_in(stmt, site) for x in _passed(call, here)]
        for overlay, here in found:
            for margin in overlay.doubts(here):
                if len(overlay.targets) == 1 and here.facts.nonnegative(-margin - 1):
                    raise BuildError(overlay.message, place=printer.excerpt(func, [stmt]))
                fits = False
    return fits


def insert_pointer_checks(func: PrimFunc, context: Context) -> PrimFunc:
    """Runs after `open_blocks`, which has bound the loads in layouts to lets."""
    return _Checker().function(func, replace(context, aliases={}))


class _Checker(SiteRewriter):
    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Evaluate) and isinstance(stmt.value, Call):
            args = tuple(map(self.expr, stmt.value.args))
            lets, doubtful, call = self.prepared(replace(stmt.value, args=args))
            return *lets, *(Assert(x.test(), x.message) for x in doubtful), Evaluate(call)
        doubtful = [x for x in _declared(stmt, self.site) if any(True for _ in x.doubts(self.site))]
        return *(Assert(x.test(), x.message) for x in doubtful), *super().stmt(stmt)

    def node(self, node: Expr) -> Expr:
        if not isinstance(node, Call):
            return node
        lets, doubtful, result = self.prepared(node)
        node = result
        for overlay in doubtful:  # A check that fails on a GPU gives -1, and the call is skipped.
            zero = IntImm(0, INT64)
            index = build.select(overlay.test(), zero, IntImm(-1, INT64))
            check = Call(calls.CHECK_BOUNDS, (index, zero + 1, StringImm(overlay.message)), INT64)
            is_pointer = node.dtype is HANDLE
            other = (
                Call("reinterpret", (zero,), HANDLE) if is_pointer else build.const(0, node.dtype)
            )
            node = build.select(check >= 0, node, other)
        for let in reversed(lets):
            node = Let(let.var, let.value, node)
        return node

    def prepared(self, call: Call) -> tuple[list[Bind], list[_Overlay], Call]:
        """If a call needs checks, bind the arguments that they would re-evaluate to lets."""
        lets: list[Bind] = []

        def doubtful(call: Call) -> list[_Overlay]:
            return [x for x in _passed(call, self.site) if any(True for _ in x.doubts(self.site))]

        def pinned(arg: Expr) -> Expr:
            if isinstance(arg, Address):
                return arg.with_children([*map(pinned, arg.indices)])
            if isinstance(arg, Call) and arg.op == "tvm_access_ptr":
                return arg.with_children([arg.args[0], *map(pinned, arg.args[1:])])
            value = named(arg, "argument", lets)
            if isinstance(value, Var) and value is not arg and value.dtype is HANDLE:
                self.site.scope.memory.bind(value, arg, self.site.facts)
            return value

        if not doubtful(call):
            return [], [], call
        call = replace(call, args=tuple(map(pinned, call.args)))
        return lets, doubtful(call), call
