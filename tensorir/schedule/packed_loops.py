"""The loops of a block that index a packed cache: the cache's shape, and the nests that copy it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from tensorir import arith
from tensorir.ir import (
    Address,
    Allocate,
    Bind,
    Block,
    Body,
    Buffer,
    DeclBuffer,
    DType,
    Expr,
    For,
    IntImm,
    Load,
    Stmt,
    Store,
    Var,
    build,
    structural_equal,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy, is_index_comparison, substitute
from tensorir.ir.traverse import body_exprs, fold_expr, subexprs, variables
from tensorir.schedule import nests, operands, preconditions
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Change, Program, name_of
from tensorir.schedule.rebinding import LoopView
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.verify.recomputed import Speculated

_MOST_ELEMENTS = 2**31 - 1


class PackedLoops:
    """A block's loops from `loop` inwards. Some are `indexing` a cache; the `others` reuse it.

    `conditions` are the parts of the block's `predicate` that the other loops do not change.
    """

    def __init__(self, program: Program, block: Block, loop: For, axes: list[list[For]]) -> None:
        self.program = program = program.within(program.scope(block))
        self.block, self.loop, self.axes = block, loop, axes
        preconditions.require_pure(program, block)
        is_flat = all(isinstance(stmt, Store | Bind) for stmt in (*block.init, *block.body))
        if not is_flat or block.alloc_buffers or block.match_buffers:
            program.refuse(f"{name_of(block)} has more than stores and lets", block)
        self.view = LoopView(program, block)
        if loop not in self.view.loops:
            program.refuse(f"{name_of(loop)} is not one of the loops of {name_of(block)}", loop)
        position = self.view.loops.index(loop)
        self.outside, self.inside = self.view.loops[:position], self.view.loops[position:]
        preconditions.require_no_jumps(program, *self.inside)
        self.path = program.ancestors(block)[len(program.ancestors(loop)) :]
        self.indexing = [x for group in axes for x in group]
        self.others = [x for x in self.inside if x not in self.indexing]
        self._require_box()
        self.reusing = {x.loop_var for x in self.others}
        self.predicate = build.conjuncts(block.predicate)
        if not all(map(is_index_comparison, self.predicate)):
            program.refuse(f"the predicate of {name_of(block)} does not compare indices", block)
        self.conditions = [x for x in self.predicate if self.reusing.isdisjoint(variables(x))]

    def _require_box(self) -> None:
        around = self.program.all_loops(self.program.scope(self.loop))
        sizes = {*queries.sizes(self.program), *(x.loop_var for x in around)}
        for loop in self.indexing:
            if loop not in self.inside or self.indexing.count(loop) > 1:
                cause = f"{name_of(loop)} must be listed once, and be {name_of(self.loop)}"
                self.program.refuse(f"{cause} or a loop inside it", loop)
        for loop in self.inside:
            bounds = loop.min, loop.extent
            if loop.is_ragged and loop in self.others and not self.block.init:
                continue  # It only repeats the uses of the cache.
            if not (all(x.is_index for x in bounds) and sizes.issuperset(variables(*bounds))):
                self.program.refuse(f"the bounds of {name_of(loop)} are not fixed", loop)

    @cached_property
    def _local(self) -> set[Var | Buffer]:
        """The lets and buffers that are visible in the block, but not before the loop."""
        found: set[Var | Buffer] = set()
        for parent in (*self.path, self.block):
            if isinstance(parent, Block):
                views = [view.buffer for view in parent.match_buffers]
                found.update(parent.alloc_buffers, views)
            for stmt in (stmt for body in parent.bodies for stmt in body):
                if isinstance(stmt, Bind):
                    found.add(stmt.var)
                elif isinstance(stmt, Allocate | DeclBuffer):
                    found.add(stmt.buffer)
        return found

    def is_visible_outside(self, value: Expr) -> bool:
        buffers = (x.buffer for x in subexprs(value) if isinstance(x, Load | Address))
        return self._local.isdisjoint([*variables(value), *buffers])

    def holds_at_start(self, condition: Expr, loops: Iterable[For]) -> bool:
        """Whether `conditions` imply a condition in the first iteration of some loops."""
        facts = self.program.site(self.block).given(build.all_of(self.conditions)).facts
        first = substitute(condition, {x.loop_var: x.min for x in loops})
        return arith.proves(facts, arith.read_guard(first, facts))

    @cached_property
    def runs_first_step(self) -> bool:
        """Whether the block runs in the first iteration of the other loops, given `conditions`."""
        is_direct = all(isinstance(stmt, For) for stmt in self.path)
        is_implied = len(self.conditions) == len(self.predicate)
        return is_direct and (is_implied or self.holds_at_start(self.block.predicate, self.others))

    @cached_property
    def always_runs(self) -> bool:
        """Whether the block runs at least once for each element that a copy makes."""
        site = self.program.site(self.loop)
        has_steps = all(site.facts.nonnegative(site.poly(x.extent) - 1) for x in self.others)
        return has_steps and self.runs_first_step

    def speculated(self, result: Program, copies: Sequence[Block]) -> list[Change]:
        """The check that copies need if they may access elements that the block does not."""
        when = f"when {name_of(self.block)} does not run"
        hint = "Choose an inner loop, or specialize the sizes first."
        return [] if self.always_runs else [Speculated(result, copies, when, hint)]

    def cache(self, source: Buffer, suffix: str, scope: str, dtype: DType) -> Load:
        """The element of a new buffer that each instance uses."""
        operands.scoped_name(source, scope)  # It refuses an unknown scope.
        extents = (x.extent for x in self.indexing)
        if math.prod(max(x.value, 1) for x in extents if isinstance(x, IntImm)) > _MOST_ELEMENTS:
            cause = f"the cache would have more than {_MOST_ELEMENTS} elements"
            self.program.refuse(cause, self.loop, hint="Choose an inner loop.")
        facts = self.program.site(self.program.scope(self.loop)).facts
        shape, indices = [], []
        for group in self.axes or [[]]:
            index: Expr = IntImm(0)
            size: Expr = IntImm(1)
            for position, loop in enumerate(group):
                index = index * loop.extent if position else index
                index += loop.loop_var - loop.min
                size *= build.binary("max", loop.extent, 0)
            shape.append(arith.simplify(size, facts))
            indices.append(index)
        buffer = build.new_buffer(f"{source.name}_{suffix}", dtype, shape, scope)
        return Load(buffer, tuple(indices))

    def copy(self, name: str, store: Store, conditions: Sequence[Expr]) -> tuple[Body, Block]:
        """A nest that runs a store in copies of the indexing loops, and its block."""
        used = set(variables(store.value, *store.indices))
        loops = [x for x in (*self.outside, *self.indexing) if x.loop_var in used]
        draft = Block(name, (), (store,), predicate=build.all_of(conditions))
        block = self.view.bound(draft, loops, is_spatial=True)
        serial = [For(x.loop_var, x.min, x.extent, ()) for x in self.indexing]
        nest = fresh_copy(nests.nest(serial, (block,)))
        return nest, nests.first_block(nest)

    def rebuilt(self, block: Block, before: Body, after: Body, cache: Buffer) -> Program:
        """The program with a new block, which uses loop variables, and copies around the loop."""
        mentioned = body_exprs((*block.init, *block.body))
        used = {*self.view.kinds, *(x for x in mentioned if isinstance(x, Var))}
        new = self.view.bound(block, [x for x in self.view.loops if x.loop_var in used])
        program = self.program.replace(self.block, new)
        for wrapper in reversed(self.path):
            if isinstance(wrapper, Block):
                program = program.replace(wrapper, with_signature(program.now(wrapper)))
        program = program.replace(self.loop, *before, program.now(self.loop), *after)
        return program.allocate(program.scope(self.loop), cache)


class Replacement(Rewriter):
    """Replaces an expression. If it is a load, stores to that buffer are redirected too."""

    def __init__(self, old: Expr, new: Expr) -> None:
        super().__init__()
        self.old, self.new = old, new

    def expr(self, root: Expr) -> Expr:
        def found(node: Expr) -> Expr | None:
            is_alike = type(node) is type(self.old) and node.dtype is self.old.dtype
            return self.new if is_alike and structural_equal(node, self.old) else None

        return fold_expr(root, self._combine, found)

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        if isinstance(new, Store) and isinstance(self.old, Load) and isinstance(self.new, Load):
            is_target = new.buffer is self.old.buffer
            new = Store(self.new.buffer, self.new.indices, new.value) if is_target else new
        return (new,)
