"""Prove accesses in bounds, refuse those proved outside, and check the rest when they run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tensorir import arith
from tensorir.analysis import bounds
from tensorir.analysis.accesses import Access, accesses_of
from tensorir.analysis.dependences import flat_index
from tensorir.analysis.sites import Site, walk
from tensorir.arith import Poly
from tensorir.arith.guards import nonnegative_expr
from tensorir.errors import BuildError
from tensorir.ir import (
    INT64,
    Address,
    Assert,
    Block,
    Body,
    Buffer,
    Call,
    DeclBuffer,
    Expr,
    IntImm,
    IRModule,
    Load,
    PrimFunc,
    Shuffle,
    Stmt,
    Store,
    StringImm,
    Var,
    build,
    calls,
    printer,
)
from tensorir.ir.rewrite import Rewriter, Substitution, rebuilt, updated
from tensorir.ir.traverse import own_exprs, subexprs, variables

Element = TypeVar("Element", Load, Store)


def verify_bounds(func: PrimFunc, accesses: Sequence[Access], module: IRModule) -> bool:
    """Whether everything is proved inside its buffer. What is proved outside is an error."""
    doubts = list(bounds.doubtful(accesses))
    for access in doubts:
        if cause := bounds.overrun(access):
            raise BuildError(cause, place=printer.excerpt(func, [access.node]))
    has_overlays = any(a.buffer is not a.memory.owner or a.indices is None for a in accesses)
    return not (has_overlays and _overlay_checks(func, module)) and not doubts


def _overlay_checks(func: PrimFunc, module: IRModule) -> dict[Stmt, list[Assert]]:
    """Tests for the buffers that are laid over memory which is not proved to be big enough."""
    found: dict[Stmt, list[Assert]] = {}
    for stmt, site in walk(func.body, Site.of(func)):
        for name, buffer, pointer in _overlays(stmt, module):
            if (target := _target(pointer, site)) is None:
                continue
            owner, start = target
            zeros = [Poly.of(0)] * len(buffer.shape)
            first = start + flat_index(buffer, zeros, site.facts) * buffer.dtype.bytes
            room = _end(owner, site) - start - _end(buffer, site)
            message = f"{name} does not fit in the memory of {owner.name}"
            if site.facts.nonnegative(-room - 1):
                raise BuildError(message, place=printer.excerpt(func, [stmt]))
            doubts = [poly for poly in (first, room) if not site.facts.nonnegative(poly)]
            if doubts and all(map(arith.is_expressible, doubts)):
                test = Assert(build.all_of(map(nonnegative_expr, doubts)), message)
                found.setdefault(stmt, []).append(test)
    return found


def _overlays(stmt: Stmt, module: IRModule) -> Iterator[tuple[str, Buffer, Expr]]:
    """A declared alias, or each buffer parameter of a function that is called, and its pointer."""
    if isinstance(stmt, DeclBuffer):
        yield stmt.buffer.name, stmt.buffer, stmt.buffer.data
    for node in subexprs(*own_exprs(stmt)):
        match node:
            case Call("call_func", (StringImm(name), *given)) if name in module.functions:
                params = module[name].params
                values = {
                    p: arg for p, arg in zip(params, given, strict=False) if isinstance(p, Var)
                }
                for param, arg in zip(params, given, strict=False):
                    if isinstance(param, Buffer) and set(variables(*param.layout)) <= set(values):
                        yield f"{param.name} of {name}", Substitution(values).declared(param), arg


def _target(pointer: Expr, site: Site) -> tuple[Buffer, Poly] | None:
    """The memory that a pointer leads into and how many bytes in, unless it goes through a view."""
    base: Buffer | Var
    match pointer:
        case Var():
            base, start = pointer, Poly.of(0)
        case Address(base, indices):
            cell = [arith.index_poly(index, site.facts) for index in indices]
            start = flat_index(base, cell, site.facts) * base.dtype.bytes
        case Call("tvm_access_ptr", (unit, Var() as base, offset, *_)):
            start = arith.data_poly(offset, site.facts) * unit.dtype.bytes
        case _:
            return None
    memory, _, origin, view = site.placement(base)
    is_known = origin is not None and view is None and memory.owner.dtype != "handle"
    return (memory.owner, start) if is_known else None


def _end(buffer: Buffer, site: Site) -> Poly:
    """How many bytes from `data` a buffer's last element ends."""
    last = [arith.index_poly(size, site.facts) - 1 for size in buffer.shape]
    return (flat_index(buffer, last, site.facts) + 1) * buffer.dtype.bytes


def insert_bounds_checks(func: PrimFunc, module: IRModule) -> PrimFunc:
    """Runs after `open_blocks`, so that indices are int64 and no load goes through a view."""
    checker = _Checker(_overlay_checks(func, module))
    for access in accesses_of(func):
        if isinstance(access.node, Load | Store):
            axes = bounds.doubtful_axes(bounds.as_written(access))
            checker.axes.setdefault(access.node, set()).update(axes)
        elif bounds.doubtful_axes(access):
            checker.has_doubtful_views = True
    return updated(func, body=checker.body(func.body))


class _Checker(Rewriter):
    def __init__(self, asserts: dict[Stmt, list[Assert]]) -> None:
        super().__init__()
        self.asserts = asserts
        self.axes: dict[object, set[int]] = {}
        self.has_doubtful_views = False

    def _combine(self, node: Expr, children: Sequence[Expr]) -> Expr:
        new = rebuilt(node, children)
        return _checked(new, self.axes.get(node, set())) if isinstance(new, Load) else new

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        if isinstance(new, Store):
            return (_checked(new, self.axes.get(stmt, set())),)
        if isinstance(new, Block) and self.has_doubtful_views:
            return (replace(new, body=(*_view_asserts(new), *new.body)),)
        return *self.asserts.get(stmt, ()), new


def _checked(node: Element, axes: set[int]) -> Element:
    indices = list(node.indices)
    for axis in sorted(axes):
        where = f" on axis {axis}" if len(indices) > 1 else ""
        message = StringImm(f"an index into {node.buffer.name} is out of bounds{where}")
        size = build.cast(INT64, node.buffer.shape[axis])
        count = indices[axis].dtype.lanes
        lanes: list[Expr] = []
        for lane in range(count):
            index = indices[axis] if count == 1 else Shuffle((indices[axis],), (lane,))
            check: Expr = Call(calls.CHECK_BOUNDS, (index, size, message), INT64)
            if node.predicate is not None:
                check = build.select(
                    _is_active(node.predicate, lane, count), check, IntImm(0, INT64)
                )
            lanes.append(check)
        indices[axis] = lanes[0] if count == 1 else Shuffle(tuple(lanes), tuple(range(count)))
    return updated(node, indices=tuple(indices))


def _is_active(mask: Expr, lane: int, count: int) -> Expr:
    """Whether one of an index's `count` lanes is used."""
    if mask.dtype.lanes == 1:
        return mask
    width = mask.dtype.lanes // count
    bits: list[Expr] = [Shuffle((mask,), (lane * width + i,)) for i in range(width)]
    return build.any_of(bits)


def _view_asserts(block: Block) -> Iterator[Assert]:
    """Foreign code may touch all of a view, so all of it must be there."""
    for view in block.match_buffers:
        source = view.source.buffer
        for span, size in zip(view.source.region, source.shape, strict=True):
            fits = build.all_of([span.min >= 0, span.min + span.extent <= size])
            yield Assert(fits, f"{view.buffer.name} reaches outside {source.name}")
