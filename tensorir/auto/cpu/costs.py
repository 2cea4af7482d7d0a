"""The cycles that a reduction's plan takes: its tiles and copies, the misses of each cache, and the
division of the work among the threads."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorir.auto.cost.footprints import Footprint, Layout, spread
from tensorir.auto.cost.machine import LINE, PAGE
from tensorir.auto.cpu.plans import Blocking, FusedAxes, Level, Tier, first
from tensorir.auto.cpu.tile_costs import TileCosts
from tensorir.auto.stages.matching import A, Role
from tensorir.auto.stages.nest import Axis, Operand, ceildiv, volume
from tensorir.auto.stages.terms import Input

_USABLE = 0.4, 0.9  # A cache starts to miss when it is this full, and then always does.
# The share of a transfer that the arithmetic does not hide: from L2, and from beyond it.
_EXPOSED_NEAR, _EXPOSED_FAR = 0.15, 0.45
_STORE_WAITS = 0.4  # A store that misses waits in a buffer, and stalls the core less than a load.
_BURST = 0.04  # Fewer misses overlap if each stream is read several lines at a time.
_COPY = 0.02  # the share of the time that one more copy must save; more among other stages,
# whose data it evicts


class _Stream(NamedTuple):
    """Something that a plan reads or writes."""

    footprints: Sequence[Footprint]  # inside each level, down to the steps
    start: int = 0  # It is made before this level, so it stays in the cache across earlier ones.
    waits: float = 1


class Costs:
    def __init__(self, tile: TileCosts, layouts: Mapping[Operand, Layout]) -> None:
        self.tile, self.kernel, self.machine = tile, tile.kernel, tile.machine
        self.layouts = layouts
        self.bandwidth = self.machine.far_bandwidth(sum(x.size for x in layouts.values()))
        is_in_memory = self.bandwidth == self.machine.memory_bandwidth
        self.stream_start = self.machine.memory_start if is_in_memory else self.machine.stream_start
        self.local_best: list[Blocking] = []  # what the planner's search has found
        self._known: dict[Blocking, float] = {}

    def program(self, blocking: Blocking) -> Hashable:
        """A key that two blockings share if they give the same loops and copies."""
        kernel, levels = self.kernel, self.kernel.levels(blocking)
        # A tier decides only which loops get threads, and inside shared loops none does.
        loops = [(x.group, x.extent) if kernel.nest.shared else x for x in levels]
        return *loops, *(kernel.pack_position(x, blocking, levels) for x in kernel.terms.inputs)

    def total(self, blocking: Blocking) -> float:
        if blocking not in self._known:
            is_valid = self.kernel.is_valid(blocking)
            self._known[blocking] = _Run(self, blocking).cycles() if is_valid else math.inf
        return self._known[blocking]


class _Run:
    """One call of the kernel with one blocking."""

    def __init__(self, costs: Costs, blocking: Blocking) -> None:
        self.costs, self.kernel, self.machine = costs, costs.kernel, costs.machine
        self.blocking, self.levels = blocking, self.kernel.levels(blocking)
        counts = (level.extent for level in self.levels)
        self.starts = [*itertools.accumulate(counts, operator.mul, initial=1)]  # of each level
        self.extents = _extents(self.levels)
        self.step = spread(self.kernel.groups[Role.ROW], self.kernel.tile.height)
        self.step |= spread(self.kernel.groups[Role.COLUMN], self.kernel.tile.width)
        self.at = [first(self.levels, tier) for tier in Tier]
        self.is_deep = self.at[Tier.DEPTH] < self.at[Tier.ROWS]
        inputs = self.kernel.terms.inputs
        positions = {x: self.kernel.pack_position(x, blocking, self.levels) for x in inputs}
        self.packs = {x: position for x, position in positions.items() if position is not None}
        self.copies = {x: self._packed(x, position) for x, position in self.packs.items()}
        self.in_place = [load for x in inputs if x not in self.packs for load in x.loads]

    def cycles(self) -> float:
        machine, streams, compute = self.machine, self._streams(), self._compute()
        inside = zip(*(x.footprints[: self.at[Tier.STEP] + 1] for x in streams), strict=True)
        held = [sum([x.occupied for x in footprints]) for footprints in inside]
        near, far = (
            statistics.fmean([self._misses(streams, held, size * x, start) for x in _USABLE]) / rate
            for size, rate, start in (
                (machine.l1, machine.l2_bandwidth, machine.stream_start),
                (machine.l2, self.costs.bandwidth, self.costs.stream_start),
            )
        )
        far *= 1 + _BURST * self._burst()
        busy = max(compute + near * _EXPOSED_NEAR + far * _EXPOSED_FAR, near, far + compute * 0.2)

        # The threads share the loops outside every copy. Copies before all loops get their own.
        ahead, shared = 0.0, self.at[Tier.OUTER if self.kernel.nest.shared else Tier.DEPTH]
        for found, position in self.packs.items():
            cost = self._packing(found, position)
            if position:
                busy, shared = busy + cost * self.starts[position], min(shared, position)
            elif not self.costs.tile.is_free(found):
                ahead += min(cost, cost / machine.cores + machine.launch)
        # The last round may leave cores idle, and one core may fall behind by part of a task.
        tasks = self.starts[shared]
        divided = busy * (ceildiv(tasks, machine.cores) + 0.075) / tasks
        divided += 0 if self.kernel.nest.shared else machine.launch
        copies = (len(self.packs) + self.is_deep) * (3 if self.kernel.nest.shared else 1)
        return (ahead + min(busy, divided)) * (1 + _COPY * copies)

    def _burst(self) -> float:
        """How many cache lines beyond the first a step reads from one row of a large input."""
        if not self.is_deep:
            return 0
        layouts = (self.costs.layouts[load] for load in self.in_place)
        runs = (x.footprint(self.step).run for x in layouts if x.size > self.machine.l2)
        return max(max(runs, default=0) / LINE - 1, 0)

    def _compute(self) -> float:
        kernel, costs = self.kernel, self.costs
        packed = frozenset(kernel.side(found) or A for found in self.packs)
        cycles = costs.tile.arithmetic(packed, kernel.padded(self.blocking))
        # The tiles past the end of a block that is cut short take time too.
        around = self.levels[self.at[Tier.OUTER] : self.at[Tier.TILE]]
        tiles = math.prod(level.extent for level in around if not level.group[0].reduces)
        cycles *= tiles / volume(kernel.others) / kernel.count(Role.ROW) / kernel.count(Role.COLUMN)
        for role, size in (Role.ROW, self.blocking.tiles), (Role.COLUMN, self.blocking.panels):
            if size and kernel.is_symbolic(role) and role in kernel.padded(self.blocking):
                cycles *= 1 + (size - 1) / 2 / kernel.count(role)  # half a block, on average
        # The rows that a step reads in place may fall in one set of L1.
        rows = (costs.layouts[load].footprint(self.step) for load in self.in_place)
        crowded = sum(x.pieces * math.gcd(x.pitch or 1, PAGE) // PAGE for x in rows)
        cycles *= 1 + 0.03 * max(crowded - self.machine.l1_ways + 2, 0)
        if self.is_deep:  # Each block of depth loads and stores the tile.
            blocks = self.starts[self.at[Tier.ROWS]] // self.starts[self.at[Tier.DEPTH]]
            passes = (blocks + 1) * volume(kernel.nest.shared)
            cycles += tiles * passes * (kernel.vectors(costs.tile.lanes) + 4)
        return cycles

    def _packing(self, found: Input, position: int) -> float:
        """One run of a copy, with the wait for its source, and for a target beyond L1."""
        costs, machine = self.costs, self.machine
        cycles, waiting = costs.tile.packing(found, self.levels, position), 0.0
        for layout in (costs.layouts[load] for load in found.loads):
            part = layout.footprint(self.extents[position])
            wait = (1 + machine.stream_start / max(part.run, LINE)) / costs.bandwidth
            wait = wait if layout.size > machine.l2 // 4 else 1 / machine.l2_bandwidth
            waiting += part.moved * wait
        cycles = max(cycles + waiting * _EXPOSED_FAR, waiting)
        size = self.copies[found].footprints[0].moved
        if size > machine.l2 * _USABLE[1]:
            return cycles + 1.5 * size / costs.bandwidth
        return cycles + size / machine.l2_bandwidth * (size > machine.l1 * _USABLE[1])

    def _streams(self) -> list[_Stream]:
        extents = self.extents[: self.at[Tier.STEP] + 1]

        def footprints(operand: Operand) -> list[Footprint]:
            return [*map(self.costs.layouts[operand].footprint, extents)]

        streams = [_Stream(footprints(load)) for load in self.in_place]
        streams += self.copies.values()
        for output in self.kernel.nest.outputs:
            # Results are written once, so it does not matter if they evict each other.
            written = [Footprint(x.pieces, x.run) for x in footprints(output)]
            streams.append(_Stream(written, waits=_STORE_WAITS))
            if self.is_deep:
                spatial = [not level.group[0].reduces for level in self.levels]
                streams.append(self._dense(spatial, output.buffer.dtype.bytes, self.at[Tier.DEPTH]))
        return streams

    def _packed(self, found: Input, position: int) -> _Stream:
        used = [found.uses(level.group) for level in self.levels]
        return self._dense(used, self.kernel.stored_type(found).bytes, position)

    def _dense(self, is_used: Sequence[bool], size: int, start: int) -> _Stream:
        """A buffer that is made before a level, and indexed by some of those from there on."""
        found = [Footprint(1, size)]
        for n in reversed(range(len(self.levels))):
            grows = is_used[n] and n >= start
            found.append(
                Footprint(1, found[-1].run * self.levels[n].extent) if grows else found[-1]
            )
        return _Stream(found[::-1][: self.at[Tier.STEP] + 1], start)

    def _misses(
        self, streams: Sequence[_Stream], held: Sequence[int], size: float, start: int
    ) -> float:
        """The bytes that come into a cache. It holds one iteration of some level and no more, so
        each run of that level fetches its footprint once. `held` has the bytes inside each level.

        Short runs of bytes count for more, unless they are so few or so close that the
        prefetcher follows them from one tile to the next.
        """
        level = call = self.at[Tier.STEP]
        if self.starts[call] == self.starts[self.at[Tier.ROWS]]:  # One tile runs through the depth.
            call = self.at[Tier.DEPTH]
        while level and held[level] <= size:
            level -= 1
        total = 0.0
        for stream in (stream for stream in streams if stream.start <= level):
            part, own = stream.footprints[level], stream.footprints[call]
            is_followed = own.pieces <= self.machine.streams or 0 < own.pitch <= PAGE // 16
            run = max(part.run if is_followed else own.run, LINE)
            waits = stream.waits if stream.footprints[0].moved > size / 2 else 0
            total += part.moved * self.starts[level] * (1 + waits * start / run)
        return total


def _extents(levels: Sequence[Level]) -> list[dict[Axis, int]]:
    """For each level, the iterations of each axis inside it; and last, none."""
    counts: dict[FusedAxes, int] = {}
    found: list[dict[Axis, int]] = [{}]
    for level in reversed(levels):
        counts[level.group] = counts.get(level.group, 1) * level.extent
        found.append(found[-1] | spread(level.group, counts[level.group]))
    return found[::-1]
