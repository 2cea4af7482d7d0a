"""Merging a maximum and the sums that depend on it into one pass, by rescaling the sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorir.analysis.exponentials import Mask, constant_value, scaled
from tensorir.analysis.online_chains import Mismatch, OnlineChain, WeightedSum, find_online_chain
from tensorir.analysis.simple_nests import SimpleNest, unit_values
from tensorir.ir import (
    BOOL,
    TRUE,
    Binary,
    Block,
    Body,
    Buffer,
    DType,
    Expr,
    For,
    IntImm,
    IterVar,
    Let,
    Load,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import substitute
from tensorir.ir.traverse import variables
from tensorir.schedule import nests
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.tiled_blocks import Tiling, loop_name
from tensorir.schedule.verify.rescaled import Rescaled


def online_reduction(program: Program, block: Block, tiles: list[int]) -> Edit:
    """Compute a maximum and its sums tile by tile. The result is the loop over column tiles."""
    chain = find_online_chain(program.func, block)
    if isinstance(chain, Mismatch):
        program.refuse(chain.cause, chain.place)
    top = chain.maximum.top
    assert isinstance(top, For | Block)
    scope = program.scope(top)
    program = program.within(scope)
    outer = program.loops(top)
    extents = [it.dom.extent for nest in chain.results for it in nest.axes]
    if not {loop.loop_var for loop in outer}.isdisjoint(variables(*extents)):
        program.refuse(f"the extents of {name_of(block)} and its sums vary in an outer loop", block)

    units = unit_values(it for nest in chain.results for it in nest.spatial)
    tiling = Tiling(_tile_sizes(program, chain, tiles), program.site(top), outer, units)
    builder = _Builder(chain, tiling)
    merged, columns = builder.build()

    path = program.ancestors(top)
    body = (*chain.before, *merged, *chain.after)
    bodies = [body if old is chain.body else old for old in path[-1].bodies]
    program = program.splice(path, [path[-1].with_bodies(bodies)])
    unused = chain.private - {nest.buffer for nest in chain.producers}
    program = _with_temporaries(program, scope, unused, builder.temporaries)
    return Edit(program, columns, [Rescaled(chain)])


def _tile_sizes(program: Program, chain: OnlineChain, tiles: list[int]) -> dict[IterVar, int]:
    block = chain.maximum.block
    if len(tiles) != len(block.iter_vars):
        count = len(block.iter_vars)
        cause = f"{name_of(block)} has {count} iterators, but tiles has {len(tiles)} sizes"
        program.refuse(cause, block)
    sizes = dict(zip(block.iter_vars, tiles, strict=True))
    for it, size in sizes.items():
        if not 0 < size < 2**31:
            program.refuse(f"a tile size must be a positive int32, but one is {size}", block)
        if size > 1 and it not in chain.maximum.axes:
            program.refuse(f"{it.var.name} is bound to an outer loop, so its tile must be 1", block)
    return {it: size for it, size in sizes.items() if it in chain.maximum.axes}


def _with_temporaries(
    program: Program, scope: Block, unused: frozenset[Buffer], new: Sequence[Buffer]
) -> Program:
    """Update the allocations and the signatures of a scope and of the blocks around it."""
    for block in [x for x in program.paths[scope.id] if isinstance(x, Block)][::-1]:
        kept = [buffer for buffer in block.alloc_buffers if buffer not in unused]
        now = replace(program.now(block), alloc_buffers=(*kept, *new))
        program = program.replace(now, with_signature(now) if program.ancestors(now) else now)
        new = ()
    return program


def _assign(cell: Load, value: Expr) -> Store:
    return Store(cell.buffer, cell.indices, value)


class _Builder:
    def __init__(self, chain: OnlineChain, tiling: Tiling) -> None:
        self.chain, self.tiling = chain, tiling
        self.name, self.dtype = chain.maximum.block.name_hint, chain.maximum.buffer.dtype
        self.rows = [it for it in chain.maximum.block.iter_vars if it in chain.rows]
        self.temporaries: list[Buffer] = []
        self.running = {
            nest: self.temporary(f"{nest.buffer.name}_running", nest.spatial)
            for nest in chain.results
        }
        self.maximum = self.running[chain.maximum]
        assert chain.maximum.init is not None
        self.start = chain.maximum.init
        # Whether the value that is subtracted in the exponent can be -inf.
        self.is_unbounded = constant_value(self.start) == -math.inf or bool(chain.exponential.inner)
        self.headroom = self._headroom()

    def temporary(self, name: str, axes: Sequence[IterVar], dtype: DType | None = None) -> Load:
        """A new buffer's element at the current values of some axes."""
        buffer = build.new_buffer(name, dtype or self.dtype, [it.dom.extent for it in axes])
        self.temporaries.append(buffer)
        return Load(buffer, tuple(it.var for it in axes))

    def const(self, value: float) -> Expr:
        return build.const(value, self.dtype)

    def build(self) -> tuple[Body, For]:
        """The merged nest, and its loop over column tiles."""
        chain, tiling = self.chain, self.tiling
        body: Body = ()
        for nest, cell in self.running.items():
            start = self.start if nest is chain.maximum else self.const(0)
            body += tiling.block(_named(nest, "init"), _spatial(nest), _assign(cell, start))
        columns = replace(tiling.tiles[chain.column.var].loop, body=self._step())
        body += self._skipping(columns, chain.mask) if chain.mask else (columns,)
        body += self._results()
        for nest in chain.epilogue:
            body += tiling.block(nest.block, nest.axes, nest.store)
        return nests.nest([tiling.tiles[it.var].loop for it in self.rows], body), columns

    def _step(self) -> Body:
        """The work for one tile of columns."""
        chain, block, name, prefix = self.chain, self.tiling.block, self.name, self._prefix
        column = replace(chain.column, kind="spatial")
        layout, tile = [*chain.rows, column], [*self.rows, column]
        body: Body = ()
        for nest in chain.producers:
            body += block(nest.block, nest.axes, nest.store, nest.init)
        scores = chain.scores
        if not isinstance(scores, Load):
            scores = self.temporary(f"{prefix}_input", layout)
            body += block(f"{name}_input", tile, _assign(scores, chain.scores))

        old, new = self.temporary(f"{prefix}_old", chain.rows), self.maximum
        body += block(f"{name}_old", self.rows, _assign(old, new))
        update = _assign(new, Binary("max", new, scores))
        body += block(chain.maximum.block, chain.maximum.axes, update)
        factor = self.temporary(f"{prefix}_factor", chain.rows)
        shrink = chain.exponential.of(self._base(old), self._base(new))
        body += block(f"{name}_factor", self.rows, _assign(factor, shrink))
        power = self.temporary(f"{prefix}_exp", layout)
        value = chain.exponential.of(scaled(scores, chain.exponential.inner), self._base(new))
        body += block(f"{name}_exp", tile, _assign(power, self._with_headroom(value)))

        for nest, _, _ in chain.sums:
            cell = self.running[nest]
            body += block(_named(nest, "rescale"), _spatial(nest), _assign(cell, cell * factor))
        for nest, weight, _ in chain.sums:
            cell, term = self.running[nest], power if weight is None else power * weight
            body += block(nest.block, nest.axes, _assign(cell, cell + term))
        return body

    @property
    def _prefix(self) -> str:
        return self.chain.maximum.buffer.name

    def _base(self, maximum: Expr) -> Expr:
        """What to subtract in the exponent. It is never -inf, which would give NaN for -inf."""
        base = scaled(maximum, self.chain.exponential.inner)
        lowest = self.const(-self.dtype.float_format.greatest)
        return Binary("max", base, lowest) if self.is_unbounded else base

    def _headroom(self) -> Expr | None:
        """At least twice the length. Running sums are kept divided by it, so that finite weights
        cannot overflow them while the maximum is still low."""
        if all(total.weight is None for total in self.chain.sums):
            return None
        length = self.chain.column.dom.extent
        if isinstance(length, IntImm):
            return self.const(2 << max(length.value - 1, 0).bit_length())
        return build.cast(self.dtype, length) * self.const(2)

    def _with_headroom(self, power: Expr) -> Expr:
        """A positive exponential stays positive, because 0 times an infinite weight is NaN."""
        if self.headroom is None:
            return power
        known = constant_value(self.headroom)
        scale = self.const(1 / known) if known else self.const(1) / self.headroom
        e, zero = Var("e", self.dtype, is_data=True), self.const(0)
        vanishes = build.all_of([Binary("==", e * scale, zero), e > zero])
        least = self.const(self.dtype.float_format.spacing)
        return Let(e, power, build.select(vanishes, least, e * scale))

    def _skipping(self, columns: For, mask: Mask) -> Body:
        """The loop over column tiles, without the tiles that the mask excludes.

        A finite fill contributes to a row whose other scores are as low. A second round then runs
        the excluded tiles."""
        is_visible = self.tiling.may_hold(mask.condition)
        if is_visible == TRUE:
            return (columns,)

        def only_if(condition: Expr) -> For:
            tile = Block(f"{self.name}_tile", (), columns.body, predicate=condition)
            return replace(columns, body=(with_signature(tile),))

        if mask.is_infinite:
            return (only_if(is_visible),)
        turn = Var("round")
        test, is_low = self._low_rows(mask)
        first = [build.binary("==", turn, 0), is_visible]
        second = [build.binary("==", turn, 1), build.logical_not(is_visible), is_low]
        tiles = only_if(build.any_of(map(build.all_of, (first, second))))
        return (nests.loop(turn, build.index(2), (*test, tiles)),)

    def _low_rows(self, mask: Mask) -> tuple[Body, Load]:
        """A block that tests whether the fill would change any row of the tile, and its result."""
        tiles = [self.tiling.tiles[it.var] for it in self.rows]
        numbers = [nests.iterator_for(tile.loop) for tile in tiles]
        lanes, loops, inside, rows = [], [], [], {}
        for it, tile, number in zip(self.rows, tiles, numbers, strict=True):
            rows[it.var] = number.var * tile.size
            if tile.size > 1:
                var = Var(f"{loop_name(it)}_1", it.var.dtype)
                loops.append(nests.loop(var, build.index(tile.size, var.dtype)))
                lanes.append(nests.iterator_for(loops[-1], kind="reduce"))
                rows[it.var] += lanes[-1].var
                inside += [tile.start() + var < it.dom.extent] if tile.is_ragged else []
        form = self.chain.exponential
        power = form.of(scaled(mask.fill, form.inner), scaled(self.maximum, form.inner))
        is_low: Expr = Binary("!=", substitute(power, rows), self.const(0))
        cell = self.temporary(f"{self._prefix}_low", numbers, BOOL)
        store = _assign(cell, Binary("or", cell, is_low) if lanes else is_low)
        init = build.const(0, BOOL) if lanes else None
        name, where = f"{self.name}_low", build.all_of(inside)
        block = self.tiling.leaf(name, [*numbers, *lanes], store, init, where)
        result = Load(cell.buffer, tuple(tile.loop.loop_var for tile in tiles))
        return nests.nest(loops, (block,)), result

    def _results(self) -> Body:
        """Store the results that anything reads. As in the original, an empty row stores none."""
        chain, length = self.chain, self.chain.column.dom.extent
        values: dict[SimpleNest, Expr] = {chain.maximum: self.maximum}
        values |= {total.nest: self._final(total) for total in chain.sums}
        where = build.binary("<", 0, length)
        body: Body = ()
        for nest, value in values.items():
            if nest.buffer not in chain.private:
                store = replace(nest.store, value=value)
                body += self.tiling.block(_named(nest, "final"), _spatial(nest), store, where=where)
        return body

    def _final(self, total: WeightedSum) -> Expr:
        value: Expr = self.running[total.nest]
        if total.divisor is not None:
            return value / self.running[total.divisor]
        if self.headroom is not None:
            value = value * self.headroom
        if self.is_unbounded:  # A row of -inf has NaN sums in the original. Otherwise this adds 0.
            maximum = scaled(self.maximum, self.chain.exponential.inner)
            value = value + (maximum - maximum)
        return value


def _named(nest: SimpleNest, suffix: str) -> str:
    return f"{nest.block.name_hint}_{suffix}"


def _spatial(nest: SimpleNest) -> list[IterVar]:
    return [it for it in nest.axes if it.kind == "spatial"]
