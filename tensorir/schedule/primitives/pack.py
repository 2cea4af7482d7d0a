"""`pack_read` and `pack_write`: caches that are indexed by loops, in the order of their use.

No index is inverted, so one step does the work of a reindex, a change of layout and a move.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.reductions import reduction_of
from tensorir.ir import (
    Binary,
    Bind,
    Block,
    Body,
    Buffer,
    Cast,
    DType,
    Expr,
    FloatImm,
    For,
    IntImm,
    Let,
    Load,
    Select,
    Store,
    Var,
    build,
    structural_equal,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy, is_index_comparison, rebuilt, substitute
from tensorir.ir.traverse import body_exprs, fold_expr, subexprs, variables
from tensorir.schedule import nests, operands, preconditions
from tensorir.schedule.arguments import BufferKey
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Change, Edit, Program, name_of
from tensorir.schedule.rebinding import LoopView
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.verify.recomputed import Hoisted, Speculated
from tensorir.schedule.verify.redirected import Packed


def pack_read(
    program: Program,
    block: Block,
    buffers: list[BufferKey],
    loop: For,
    axes: list[list[For]],
    storage_scope: str,
    dtype: str | None,
) -> Edit:
    """Compute the largest subexpression of some inputs before a loop, once for each of `axes`."""
    tile = _Tile(program, block, loop, axes)
    sources = [operands.find(block, key) for key in buffers]
    if not sources:
        program.refuse("there are no buffers to pack", block)
    value = _largest_part(tile, set(sources))
    stored = value if dtype is None else _narrowed(tile, value, _scalar_type(program, dtype))
    cell = tile.cache(sources[0], "pack", storage_scope, stored.dtype)
    nest, copy = tile.copy(cell.buffer.name, Store(cell.buffer, cell.indices, stored))
    new = _Replace(value, build.cast(value.dtype, cell)).parts(tile.view.block)
    result = tile.rebuilt(new, nest, (), cell.buffer)
    changes: list[Change] = [Hoisted(result, copy, loop)]
    changes += [] if tile.always_starts else [Speculated(result, [copy])]
    return Edit(result, copy, changes)


def pack_write(
    program: Program,
    block: Block,
    loop: For,
    axes: list[list[For]],
    storage_scope: str,
    padded: list[For],
) -> Edit:
    """Keep a block's output in a cache while a loop runs. Returns the copies, in order."""
    tile = _Tile(program, block, loop, axes)
    element, draft = _require_one_output(tile), tile.view.block
    cell = tile.cache(element.buffer, "tile", storage_scope, element.dtype)
    name, is_started = cell.buffer.name, _starts_inside(tile, element)
    dropped = _conditions_on(tile, padded)
    before: Body = ()
    copies = []
    if not is_started:
        kept = build.all_of(tile.conditions)
        old = _or_zero(kept, element) if dropped else element
        load = Store(cell.buffer, cell.indices, old)
        before, copy_in = tile.copy(f"{name}_in", load, is_guarded=not dropped)
        copies.append(copy_in)
    elif not tile.always_starts:  # Then no value is left over from another run of the loop.
        zero = Store(cell.buffer, cell.indices, build.const(0, cell.dtype))
        before, clearing = tile.copy(f"{name}_clear", zero, is_guarded=False)
        copies.append(clearing)
    # An empty reduction writes nothing. For a temporary, nothing may read what is copied instead.
    steps = [x.extent > 0 for x in tile.others if is_started and not _is_only_writer(tile, element)]
    after, copy_out = tile.copy(name, Store(element.buffer, element.indices, cell), further=steps)
    copies.append(copy_out)

    new = _Replace(element, cell).parts(draft)
    for condition in dropped:
        new = _without_condition(tile, new, condition, cell.buffer)
    result = tile.rebuilt(new, before, after, cell.buffer)
    changes: list[Change] = [Packed(tile.program, block, loop, element.buffer, tile.indexing)]
    changes += [] if tile.always_starts else [Speculated(result, copies)]
    changes += [Speculated(result, [result.now(block)])] if dropped else []
    return Edit(result, copies, changes)


class _Tile:
    """The loops of a block from `loop` inwards. Some are `indexing` a cache; the `others` reuse it."""

    def __init__(self, program: Program, block: Block, loop: For, axes: list[list[For]]) -> None:
        self.program = program = program.within(program.scope(block))
        self.block, self.loop, self.axes = block, loop, axes
        preconditions.require_pure(program, block)
        preconditions.require_no_jumps(program, loop)
        is_flat = all(isinstance(stmt, Store | Bind) for stmt in (*block.init, *block.body))
        if not is_flat or block.alloc_buffers or block.match_buffers:
            program.refuse(f"{name_of(block)} has more than stores and lets", block)
        self.view = LoopView(program, block)
        if loop not in self.view.loops:
            program.refuse(f"{name_of(loop)} is not one of the loops of {name_of(block)}", loop)
        position = self.view.loops.index(loop)
        self.outside, inside = self.view.loops[:position], self.view.loops[position:]
        self.indexing = [x for group in axes for x in group]
        self.others = [x for x in inside if x not in self.indexing]
        self._require_box(inside)
        self.reusing = {x.loop_var for x in self.others}
        self.predicate = build.conjuncts(block.predicate)
        if not all(map(is_index_comparison, self.predicate)):
            program.refuse(f"the predicate of {name_of(block)} does not compare indices", block)
        self.conditions = [x for x in self.predicate if self.reusing.isdisjoint(variables(x))]

    def _require_box(self, inside: Sequence[For]) -> None:
        sizes = set(queries.sizes(self.program))
        for loop in self.indexing:
            if loop not in inside or self.indexing.count(loop) > 1:
                cause = f"{name_of(loop)} must be listed once, and be {name_of(self.loop)}"
                self.program.refuse(f"{cause} or a loop inside it", loop)
        for loop in inside:
            bounds = loop.min, loop.extent
            if not (all(x.is_index for x in bounds) and sizes.issuperset(variables(*bounds))):
                self.program.refuse(f"the bounds of {name_of(loop)} are not fixed", loop)

    @property
    def passes_first_step(self) -> bool:
        """Whether `conditions` imply the whole predicate where the other loops start."""
        site = self.program.site(self.block).given(build.all_of(self.conditions))
        starts = {x.loop_var: x.min for x in self.others}
        first = substitute(self.block.predicate, starts)
        return arith.proves(site.facts, arith.read_guard(first, site.facts))

    @property
    def always_starts(self) -> bool:
        """Whether the block runs at least once for each element that a copy makes."""
        path = self.program.ancestors(self.block)
        site = self.program.site(self.loop)
        return (
            all(isinstance(stmt, For) for stmt in path[path.index(self.loop) :])
            and all(site.facts.nonnegative(site.poly(x.extent) - 1) for x in self.others)
            and self.passes_first_step
        )

    def cache(self, source: Buffer, suffix: str, scope: str, dtype: DType) -> Load:
        """The element of a new buffer that each instance uses."""
        operands.scoped_name(source, scope)
        shape, indices = [], []
        for group in self.axes or [[]]:
            index: Expr = IntImm(0)
            for position, loop in enumerate(group):
                index = index * loop.extent if position else index
                index = index + (loop.loop_var - loop.min)
            size = math.prod((build.binary("max", x.extent, 0) for x in group), start=IntImm(1))
            shape.append(
                arith.simplify(size, self.program.site(self.program.scope(self.loop)).facts)
            )
            indices.append(index)
        buffer = build.new_buffer(f"{source.name}_{suffix}", dtype, shape, scope)
        return Load(buffer, tuple(indices))

    def copy(
        self, name: str, store: Store, is_guarded: bool = True, further: Sequence[Expr] = ()
    ) -> tuple[Body, Block]:
        """A block that runs a store in copies of the indexing loops."""
        guard = build.all_of([*self.conditions, *further] if is_guarded else [])
        used = set(variables(store.value, *store.indices))
        loops = [x for x in (*self.outside, *self.indexing) if x.loop_var in used]
        block = self.view.bound(Block(name, (), (store,), predicate=guard), loops, is_spatial=True)
        serial = [For(x.loop_var, x.min, x.extent, ()) for x in self.indexing]
        nest = fresh_copy(nests.nest(serial, (block,)))
        return nest, nests.first_block(nest)

    def rebuilt(self, block: Block, before: Body, after: Body, cache: Buffer) -> Program:
        used = {*self.view.kinds, *(x for x in body_exprs(block.body) if isinstance(x, Var))}
        used.update(x for x in body_exprs(block.init) if isinstance(x, Var))
        new = self.view.bound(block, [x for x in self.view.loops if x.loop_var in used])
        program = self.program.replace(self.block, new)
        for wrapper in reversed(program.ancestors(new)[len(program.ancestors(self.loop)) :]):
            if isinstance(wrapper, Block):
                program = program.replace(wrapper, with_signature(program.now(wrapper)))
        program = program.replace(self.loop, *before, program.now(self.loop), *after)
        return program.allocate(program.scope(self.loop), cache)


class _Replace(Rewriter):
    """Replaces an expression. If it is a load, stores to that buffer are redirected too."""

    def __init__(self, old: Expr, new: Expr) -> None:
        super().__init__()
        self.old, self.new = old, new

    def expr(self, root: Expr) -> Expr:
        def found(node: Expr) -> Expr | None:
            is_alike = type(node) is type(self.old) and node.dtype is self.old.dtype
            return self.new if is_alike and _is_same(node, self.old) else None

        return fold_expr(root, self._combine, found)

    def stmt(self, stmt: object) -> Body:
        assert isinstance(stmt, Store | Bind)
        new = self.parts(stmt)
        if isinstance(new, Store) and isinstance(self.old, Load) and isinstance(self.new, Load):
            is_target = new.buffer is self.old.buffer
            new = Store(self.new.buffer, self.new.indices, new.value) if is_target else new
        return (new,)


def _is_same(a: Expr, b: Expr) -> bool:
    return a is b or structural_equal(a, b)


# Reading


def _largest_part(tile: _Tile, sources: Set[Buffer]) -> Expr:
    """The first largest subexpression that loads all of `sources` and nothing else, that the other
    loops do not change, and that every instance evaluates."""
    body = tile.view.block.body
    varying = tile.reusing | {stmt.var for stmt in body if isinstance(stmt, Bind)}
    written = {stmt.buffer for stmt in (*body, *tile.block.init) if isinstance(stmt, Store)}
    pending = [stmt.value for stmt in reversed(body) if isinstance(stmt, Store | Bind)]
    while pending and written.isdisjoint(sources):
        node = pending.pop()
        loaded = {part.buffer for part in subexprs(node) if isinstance(part, Load)}
        if loaded == sources and varying.isdisjoint(variables(node)) and node.dtype.lanes == 1:
            return node
        if loaded >= sources:
            is_lazy = isinstance(node, Select | Let) or getattr(node, "op", "") in ("and", "or")
            pending += reversed(node.children[:1] if is_lazy else node.children)
    names = " and ".join(sorted(source.name for source in sources))
    loops = ", ".join(x.loop_var.name for x in tile.others)
    cause = f"{name_of(tile.block)} has no expression of {names} alone that is always evaluated"
    cause += f" and is the same for all {loops}" if loops else ""
    cause = cause if written.isdisjoint(sources) else f"{name_of(tile.block)} writes {names}"
    tile.program.refuse(cause, tile.block, hint="List in axes each loop that its indices use.")


def _scalar_type(program: Program, name: str) -> DType:
    dtype = DType(name)
    if dtype.lanes > 1 or not (dtype.is_float or dtype.is_integer):
        program.refuse(f"dtype must be a scalar number type, but is {name}")
    return dtype


def _narrowed(tile: _Tile, value: Expr, dtype: DType) -> Expr:
    """A value in another type, from which a cast gives it back."""
    if (found := narrowed(value, dtype, tile.view.facts)) is None:
        tile.program.refuse(f"{dtype} might not hold every value of `{value}`", tile.block)
    return found


def narrowed(value: Expr, dtype: DType, facts: arith.Facts) -> Expr | None:
    if value.dtype is dtype:
        return value
    if isinstance(value, Cast) and value.value.dtype is dtype:
        return value.value
    if not (value.dtype.is_integer and dtype.is_integer):
        return None
    low, high = facts.interval(arith.data_poly(value, facts))
    return Cast(dtype, value) if dtype.limits[0] <= low and high <= dtype.limits[1] else None


# Writing


def _require_one_output(tile: _Tile) -> Load:
    block, program = tile.view.block, tile.program
    stmts = (*block.init, *block.body)
    stores = [stmt for stmt in stmts if isinstance(stmt, Store)]
    if len({store.buffer for store in stores}) != 1 or not isinstance(block.body[-1], Store):
        program.refuse(f"{name_of(block)} must store to exactly one buffer", tile.block)
    element = Load(stores[0].buffer, stores[0].indices)
    loads = [x for x in body_exprs(stmts) if isinstance(x, Load) and x.buffer is element.buffer]
    for node in (*stores, *loads):
        is_plain = node.predicate is None and all(index.is_index for index in node.indices)
        if not is_plain or not all(map(_is_same, node.indices, element.indices)):
            cause = f"{name_of(block)} does not use just one element of {element.buffer.name}"
            program.refuse(cause, tile.block)
    for loop in (x for x in tile.others if x.loop_var in variables(*element.indices)):
        program.refuse(f"{name_of(loop)} indexes {element.buffer.name}, but is not in axes", loop)
    return element


def _starts_inside(tile: _Tile, element: Load) -> bool:
    """Whether each element is stored inside the loop before it is read, so nothing is copied in."""
    block, path = tile.view.block, tile.program.ancestors(tile.block)
    first = block.init or block.body
    reads = any(isinstance(x, Load) and x.buffer is element.buffer for x in body_exprs(first))
    steps = {var for var, kind in tile.view.kinds.items() if kind == "reduce" and block.init}
    fixed = [x for x in (*tile.outside, *tile.indexing) if not x.is_unit]
    return (
        not reads
        and any(isinstance(stmt, Store) for stmt in first)
        and steps.isdisjoint(x.loop_var for x in fixed)
        and all(isinstance(stmt, For) for stmt in path[path.index(tile.loop) :])
        and tile.passes_first_step
    )


def _is_only_writer(tile: _Tile, element: Load) -> bool:
    accesses = tile.program.accesses_to(element.buffer)
    writes = [access for access in accesses if access.is_write]
    return bool(writes) and all(a.memory.is_temporary and a.under(tile.block) for a in writes)


def _conditions_on(tile: _Tile, padded: Sequence[For]) -> list[Expr]:
    counters = {loop.loop_var for loop in padded}
    return [x for x in tile.predicate if not counters.isdisjoint(variables(x))]


def _without_condition(tile: _Tile, block: Block, condition: Expr, cache: Buffer) -> Block:
    """Run the instances that a condition excludes, on zeros. Either they update elements of the
    cache that are not copied back, or they add zero to a sum."""
    involved, is_step = set(variables(condition)), condition not in tile.conditions

    def guarded(node: Expr) -> Expr:
        if isinstance(node, Cast):
            return rebuilt(node, [guarded(node.value)])
        loads = [x for x in subexprs(node) if isinstance(x, Load) and x.buffer is not cache]
        is_constant = isinstance(node, IntImm | FloatImm)
        is_needed = not is_constant if is_step else not involved.isdisjoint(variables(*loads))
        return _or_zero(condition, node) if is_needed else node

    def each(root: Expr, is_operand: Callable[[Expr], bool]) -> Expr:
        return fold_expr(root, rebuilt, lambda x: guarded(x) if is_operand(x) else None)

    def loads_guarded(body: Body) -> Body:
        values = [(x, each(x.value, lambda node: isinstance(node, Load))) for x in body]  # type: ignore[attr-defined]
        return tuple(replace(stmt, value=value) for stmt, value in values)  # type: ignore[type-var]

    update = reduction_of(block.body[0]) if len(block.body) == 1 else None
    factors = [*_factors(update.terms[0])] if update and update.op == "+" and update.terms else []
    if is_step and not _can_be_zeroed(factors):
        cause = f"extra steps of {name_of(block)} could change the result"
        tile.program.refuse(cause, tile.block, hint="Only a sum can be padded along its terms.")
    body = loads_guarded(block.body)
    if factors and isinstance(store := block.body[0], Store):
        body = (
            replace(store, value=each(store.value, lambda node: any(node is x for x in factors))),
        )
    predicate = build.all_of(x for x in build.conjuncts(block.predicate) if x is not condition)
    init = block.init if is_step else loads_guarded(block.init)
    return replace(block, init=init, body=body, predicate=predicate)


def _factors(term: Expr) -> Iterator[Expr]:
    pending = [term]
    while pending:
        node = pending.pop()
        if isinstance(node, Binary) and node.op == "*":
            pending += node.children
        else:
            yield node


def _can_be_zeroed(factors: Sequence[Expr]) -> bool:
    """Whether a product is zero once all of its factors but the constants are."""
    constants = [x for x in factors if isinstance(x, IntImm | FloatImm)]
    floats = [x for x in constants if isinstance(x, FloatImm)]
    is_finite = all(abs(x.value) <= x.dtype.float_format.greatest for x in floats)
    return len(constants) < len(factors) and is_finite and len(floats) <= 1


def _or_zero(condition: Expr, value: Expr) -> Expr:
    return Select(condition, value, build.const(0, value.dtype), "if_then_else")
