"""The plan of a reduction: a register tile, and the loops and copies around it.

The loops are, from the outside in:

    loops that it shares with other stages
      the other axes, blocks of columns, blocks of rows     divided among the threads
        blocks of depth
          tiles of rows                                     a block of B is packed before this
            panels of columns                               a tile of A is packed before this
              the steps of the reduction
                the register tile

A are the inputs that do not depend on the columns, and B those that depend on the columns but not
on the rows. A reduction that is not a product, such as pooling, only lacks one or both.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from tensorir.auto.stages.matching import ROLES, A, B, Digit, MicroKernel, Role
from tensorir.auto.stages.nest import Axis, Nest, Operand, ceildiv, volume
from tensorir.auto.stages.terms import Input, Terms
from tensorir.ir import Cast, DType, Load

FusedAxes = tuple[Axis, ...]  # axes that are fused into one loop, outermost first
Axes = tuple[int, ...]  # the same, by their positions in the nest

# "in loop" packs what the next few tiles need. "once" packs outside all loops that do not change
# the input, and "whole" packs all of it before the first loop.
Packing = Literal["in place", "in loop", "once", "whole"]


class Tile(NamedTuple):
    """The results that stay in registers."""

    lanes: Literal["columns", "depth"]  # what a vector holds: several results, or several terms
    columns: Axes
    rows: Axes
    depth: Axes
    intrinsic: str  # or "" for unrolled vector code
    width: int
    height: int
    step: int  # the terms that one step adds to each result


class Blocking(NamedTuple):
    b: Packing
    a: Packing
    order: Literal["columns", "output"]  # whether the loops that index B come first
    depth: int  # the steps in a block of depth; 0 for all of them, as for the next two
    panels: int  # in a block of columns
    tiles: int  # in a block of rows


UNBLOCKED = Blocking("whole", "whole", "columns", 0, 0, 0)


class Tier(IntEnum):
    SHARED, OUTER, DEPTH, ROWS, COLUMNS, STEP, TILE = range(7)


class Level(NamedTuple):
    """One loop of a plan. The levels of a group are the mixed-radix digits of its index."""

    tier: Tier
    group: FusedAxes
    extent: int


@dataclass(frozen=True, eq=False)
class TiledNest:
    """A nest, viewed as a batch of matrix products that are computed one tile at a time."""

    nest: Nest
    tile: Tile
    terms: Terms
    micro: MicroKernel | None = None

    @cached_property
    def groups(self) -> dict[Role, FusedAxes]:
        chosen = self.tile.rows, self.tile.columns, self.tile.depth
        return {r: tuple(self.nest.axes[n] for n in x) for r, x in zip(ROLES, chosen, strict=True)}

    @cached_property
    def units(self) -> dict[Role, int]:
        return dict(zip(ROLES, (self.tile.height, self.tile.width, self.tile.step), strict=True))

    @cached_property
    def sizes(self) -> dict[Role, int]:
        return {role: volume(group) for role, group in self.groups.items()}

    @cached_property
    def vector(self) -> FusedAxes:
        return self.groups[Role.COLUMN if self.tile.lanes == "columns" else Role.DEPTH]

    def side(self, found: Input) -> int | None:
        """A or B; None for an input that differs for each result."""
        if not found.uses(self.groups[Role.COLUMN]):
            return A
        return None if found.uses(self.groups[Role.ROW]) else B

    @cached_property
    def inputs(self) -> dict[int, list[Input]]:
        """Those of each side that change within the nest."""
        own = [found for found in self.terms.inputs if found.uses(self.nest.axes)]
        return {side: [found for found in own if self.side(found) == side] for side in (A, B)}

    def count(self, role: Role) -> int:
        """The number of tiles along a role."""
        return ceildiv(self.sizes[role], self.units[role])

    def is_symbolic(self, role: Role) -> bool:
        return any(axis.is_symbolic for axis in self.groups[role])

    def is_ragged(self, role: Role, block: int = 0) -> bool:
        """Whether a tile, or a block of this many, may be cut short."""
        known, is_guarded = self._known_sizes[role]
        return is_guarded or known % (self.units[role] * (block or 1)) != 0

    @property
    def divides_by_size(self) -> bool:
        return any(axis.is_symbolic for group in self.groups.values() for axis in group[1:])

    @property
    def spans_axes(self) -> bool:
        """Whether a tile's results may run past the end of one fused axis into the next."""
        sides = ((self.groups[role], self.units[role]) for role in (Role.ROW, Role.COLUMN))
        return any(
            len(group) > 1 and unit > 1 and (group[-1].is_symbolic or group[-1].size % unit != 0)
            for group, unit in sides
        )

    @cached_property
    def _known_sizes(self) -> dict[Role, tuple[int, bool]]:
        """Of each role: a factor of its size, or 0 if it has no axes; and whether it is guarded."""
        return {
            role: (
                volume(axis for axis in group if not axis.is_symbolic) * bool(group),
                any(axis.is_guarded for axis in group),
            )
            for role, group in self.groups.items()
        }

    @cached_property
    def steps(self) -> list[FusedAxes]:
        """The loops of the reduction. They follow the largest input that has several of them."""
        depth, reducing = self.groups[Role.DEPTH], self.nest.reducing
        ordered = reducing if self.nest.has_narrow_sum else memory_order(self.nest)
        others = [(axis,) for axis in ordered if axis not in depth]
        if self.micro or not depth:
            return [*others, *filter(None, [depth])]
        return [depth if x is depth[-1] else (x,) for x in ordered if x not in depth[:-1]]

    @cached_property
    def step_counts(self) -> dict[FusedAxes, int]:
        depth = self.groups[Role.DEPTH]
        return {x: self.count(Role.DEPTH) if x == depth else x[0].size for x in self.steps}

    def cut(self, steps: int) -> tuple[FusedAxes, int]:
        """The loop at which a block of about this many steps ends, and its iterations in one."""
        for group in reversed(self.steps[1:]):
            if steps < self.step_counts[group] or any(axis.is_symbolic for axis in group):
                return group, steps
            steps //= self.step_counts[group]
        return self.steps[0], steps

    @cached_property
    def digits(self) -> Sequence[Digit]:
        if self.micro:
            return self.micro.digits
        return [Digit(role, size) for role, size in self.units.items() if size > 1]

    def levels(self, blocking: Blocking) -> list[Level]:
        """The loops, outermost first. A loop that is known to run once is left out."""
        rows, columns, depth = (self.groups[role] for role in ROLES)
        found = [Level(Tier.SHARED, (axis,), axis.size) for axis in self.nest.shared]
        within: dict[FusedAxes, int] = {}

        def blocks(tier: Tier, group: FusedAxes, count: int, size: int) -> list[Level]:
            is_symbolic = any(axis.is_symbolic for axis in group)
            within[group] = size if size and (size < count or is_symbolic) else 0
            return [Level(tier, group, ceildiv(count, size))] if within[group] else []

        def inner(tier: Tier, group: FusedAxes, count: int) -> list[Level]:
            is_open = not within.get(group) and any(axis.is_symbolic for axis in group)
            count = within.get(group) or count
            return [Level(tier, group, count)] if count > 1 or is_open else []

        outer = [Level(Tier.OUTER, (x,), x.size) for x in self.others]
        outer += blocks(Tier.OUTER, columns, self.count(Role.COLUMN), blocking.panels)
        outer += blocks(Tier.OUTER, rows, self.count(Role.ROW), blocking.tiles)
        found += sorted(outer, key=lambda level: self._rank[blocking.order][level.group[-1]])
        counts = dict(self.step_counts)
        if blocking.depth:
            cut, size = self.cut(blocking.depth)
            outside = self.steps[: self.steps.index(cut)]
            found += [Level(Tier.DEPTH, group, counts.pop(group)) for group in outside]
            found += blocks(Tier.DEPTH, cut, counts[cut], size)
        found += inner(Tier.ROWS, rows, self.count(Role.ROW))
        found += inner(Tier.COLUMNS, columns, self.count(Role.COLUMN))
        for group, count in counts.items():
            if not (group == depth and self.micro and self.micro.takes_any_depth):
                found += inner(Tier.STEP, group, count)
        for role, digit in self.digits:
            count = digit or within.get(depth) or counts[depth]
            found.append(Level(Tier.TILE, self.groups[role], count))
        return found

    @cached_property
    def others(self) -> list[Axis]:
        tiled = {*self.groups[Role.ROW], *self.groups[Role.COLUMN]}
        return [axis for axis in self.nest.spatial if axis not in tiled]

    @cached_property
    def _rank(self) -> dict[str, dict[Axis, tuple[int, ...]]]:
        spatial, weights = self.nest.spatial, self.inputs[B]
        written = {x: n for n, x in enumerate(by_stride(self.nest.outputs[0], spatial))}
        reuses = {x: int(not any(found.uses([x]) for found in weights)) for x in spatial}
        return {
            "output": {x: (written[x],) for x in spatial},
            "columns": {x: (reuses[x], written[x]) for x in spatial},
        }

    def pack_position(
        self, found: Input, blocking: Blocking, levels: Sequence[Level]
    ) -> int | None:
        """The level before which an input is packed; None if it is used in place."""
        side = self.side(found)
        packing = "in place" if side is None else blocking.a if side == A else blocking.b
        if packing == "in place" or not found.uses(self.nest.axes):
            return None
        position = first(levels, Tier.COLUMNS if side == A else Tier.ROWS)
        if packing != "in loop":
            reusing = (n for n, level in enumerate(levels) if not found.uses(level.group))
            position = min(position, next(reusing, position)) if packing == "once" else 0
        return max(position, *(self.nest.made_inside.get(buffer, 0) for buffer in found.buffers))

    def layout(self, found: Input, levels: Sequence[Level], position: int) -> list[list[int]]:
        """The levels that index each axis of a packed input."""
        used = [n for n in range(position, len(levels)) if found.uses(levels[n].group)]
        tile = first(levels, Tier.TILE)
        if self.micro:
            own = self.micro.digits_by_axis(self.side(found) or A) or []
            return [*([n] for n in used if n < tile), *([tile + n for n in x] for x in own)]
        if self.side(found) == A and self.tile.lanes == "columns":
            # Rows are read one element at a time, so they may keep the order of the source.
            strides = [load.stride(self.steps[-1][-1]) for load in found.loads]
            if 1 in strides and used and used[-1] >= tile:
                used.insert(sum(levels[n].tier < Tier.STEP for n in used), used.pop())
        return [[n] for n in used]

    def stored_type(self, found: Input) -> DType:
        """That of an input once it is packed."""
        if self.micro and self.micro.description:
            return self.micro.description.operands[self.side(found) or A].buffer.dtype
        return found.expr.dtype

    def is_relaid(self, found: Input) -> bool:
        """Whether packing an input only moves its elements."""
        load = found.expr.value if isinstance(found.expr, Cast) else found.expr
        is_load = isinstance(load, Load) and len(found.loads) == 1
        return is_load and load.dtype is self.stored_type(found)

    def padded(self, blocking: Blocking) -> tuple[Role, ...]:
        """The roles whose partial tiles are computed whole, on packed inputs that end in zeros."""
        if self.micro:
            cut, depth = self.cut(blocking.depth)
            blocks = blocking.tiles, blocking.panels, depth * (cut == self.groups[Role.DEPTH])
            return tuple(
                r for r, size in zip(ROLES, blocks, strict=True) if self.is_ragged(r, size)
            )
        is_packed = blocking.b != "in place" and None not in map(self.side, self.terms.inputs)
        can_pad = is_packed and self.tile.lanes == "columns" and self.terms.can_cache
        can_pad = can_pad and not self.nest.has_gather
        return (Role.COLUMN,) if can_pad and self.is_ragged(Role.COLUMN, blocking.panels) else ()

    def is_valid(self, blocking: Blocking) -> bool:
        """An input that is read in place cannot be padded, and nor can a gather."""
        padded = set(self.padded(blocking))
        a_fits = blocking.a != "in place" or padded <= {Role.COLUMN}
        return (
            not (padded and self.nest.has_gather)
            and a_fits
            and (blocking.b != "in place" or padded <= {Role.ROW})
        )

    def cut_short(self, blocking: Blocking) -> list[Role]:
        """The roles whose partial tiles get code of their own."""
        return [r for r in ROLES if self.is_ragged(r) and r not in self.padded(blocking)]

    def vectors(self, lanes: int) -> int:
        """The accumulators of a tile."""
        if self.tile.lanes == "depth":
            return self.tile.height * self.tile.width * ceildiv(self.tile.step, lanes)
        return self.tile.height * ceildiv(self.tile.width, lanes)

    def can_read_in_place(self, side: int) -> bool:
        """Vector code reads anything. An intrinsic needs a plain array in its own layout."""
        if self.micro is None or self.micro.description is None:
            return True
        (found,), theirs = self.inputs[side], self.micro.description.operands[side]
        load = found.expr.value if isinstance(found.expr, Cast) else found.expr
        if not (isinstance(load, Load) and self.micro.takes_any_strides and len(found.loads) == 1):
            return False
        if (load.dtype, load.buffer.scope) != (theirs.buffer.dtype, theirs.buffer.scope):
            return False
        digits, last = self.micro.description.nest.axes, -1
        for index in (index for index in theirs.indices if index.terms):
            used = [n for n, digit in enumerate(digits) if digit.var in index.variables]
            places = [self._place(found.loads[0], n) for n in used]
            position = places[0][0]
            if position <= last or places != [
                (position, index.weight(digits[n].var)) for n in used
            ]:
                return False
            last = position
        return last == len(load.indices) - 1 and not load.buffer.strides

    def _place(self, operand: Operand, digit: int) -> tuple[int, int]:
        """The one index of an operand that a digit of the tile moves, and by how much; or -1."""
        role, size = self.digits[digit]
        low = math.prod(x.size or 1 for x in self.digits[digit + 1 :] if x.role is role)
        high = low * size if size else math.inf
        places, weight, group = set(), 1, self.groups[role]
        for axis in reversed(group):
            is_open = axis is group[0] or axis.is_symbolic
            end = math.inf if is_open else weight * axis.size
            if weight < high and low < end:  # The digit moves this axis.
                moved = [(n, x) for n, x in enumerate(operand.indices) if x.varies({axis.var})]
                if (
                    len(moved) != 1
                    or operand.step(axis) is None
                    or (is_open and axis is not group[0])
                ):
                    return -1, 0
                places.add((moved[0][0], moved[0][1].weight(axis.var) * low / weight))
            if size and weight < high <= end < math.inf and end % high:
                return -1, 0  # A tile would run past the end of this axis.
            weight *= axis.size
        (position, step), *others = places or [(-1, 0)]
        return (-1, 0) if others else (position, int(step))


def is_even(operand: Operand, group: FusedAxes) -> bool:
    """Whether an operand has one stride along fused axes, and no condition on their parts."""
    counters = {axis.var for axis in group}
    if len(group) > 1 and any(poly.varies(counters) for poly in operand.conditions):
        return False
    return all(map(operand.continues, group, group[1:]))


def first(levels: Sequence[Level], tier: Tier) -> int:
    """The position of the first level of a tier or a later one."""
    return bisect_left(levels, (tier,))


def by_stride(operand: Operand, axes: Sequence[Axis]) -> list[Axis]:
    """The axes from the largest stride to the smallest. Those without one come first."""
    return sorted(axes, key=lambda axis: -abs(operand.stride(axis) or math.inf))


@lru_cache(maxsize=16)
def memory_order(nest: Nest) -> list[Axis]:
    """The reduction's axes as the largest input that has them all orders them, or as written."""
    axes = nest.reducing
    whole = [x for x in nest.inputs if all(x.stride(axis) for axis in axes)]
    guide = max(whole, key=lambda x: nest.footprint(x, nest.axes), default=None)
    return list(axes) if guide is None else by_stride(guide, axes)
