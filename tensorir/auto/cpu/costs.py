"""The cycles that a reduction's plan takes: its tiles, its copies, and the misses of each cache."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import NamedTuple

from tensorir.analysis.reductions import reduction_of
from tensorir.auto.cost.footprints import Footprint, Layout, spread
from tensorir.auto.cost.machine import LINE, PAGE, Machine
from tensorir.auto.cpu.plans import Blocking, Group, Kernel, Level, Tier, first
from tensorir.auto.stages.matching import ROLES, A, B, Role
from tensorir.auto.stages.nest import Axis, Operand, ceildiv, volume
from tensorir.auto.stages.terms import Input
from tensorir.ir import Buffer

_CONTENTION = 0.15  # the cycles that a load takes from the arithmetic
_UNRATED = 0.45  # the share of the peak that an intrinsic without a speed is assumed to reach
_SCALAR_COPY, _INDEXED_COPY = 1.5, 3  # cycles for an element, with a stride and with a division
_CODE, _COPY = 0.0004, 0.01  # the speed that a vector of code, and a copy, must gain to be compiled
_STORE_WAITS = 0.4  # Stores wait in a buffer.
_USABLE = 0.4, 0.9  # A cache starts to miss when it is this full, and then always does.
_EXPOSED_NEAR, _EXPOSED_FAR = 0.15, 0.45  # the share of the transfers from L2, and from beyond it,
# that the arithmetic does not hide


def access_cost(operand: Operand, vector: Group, width: int, lanes: int) -> float:
    """The loads, or their worth in shuffles, for one vector of a tile along some fused axes."""
    if not vector[-1].is_symbolic and vector[-1].size % width == 0:
        vector = vector[-1:]
    if not any(map(operand.uses, vector)):
        return 1
    stride, run = operand.stride(vector[-1]), vector[-1].size
    if stride == 0 and len(vector) == 2 and operand.stride(vector[0]) in (0, 1):
        return 2 if lanes % run == 0 or run % lanes == 0 else 2 * lanes  # repeated elements
    if stride is None or abs(stride) > 4 or not all(map(operand.continues, vector, vector[1:])):
        return 2 * lanes
    return 1 if stride == 1 else abs(stride) + 1


def copy_cost(
    operand: Operand, vector: Group, width: int, axes: Sequence[Axis], lanes: int
) -> float:
    """The cycles to move an element between an operand and a dense buffer that ends in `vector`."""
    if not all(map(operand.continues, vector, vector[1:])):
        width, vector = math.gcd(width, vector[-1].size), vector[-1:]
        if width < 4:
            return _INDEXED_COPY
    used = min(width, lanes)
    along = (access_cost(operand, vector, width, lanes) + 1) / 2 / used + 0.5 / width
    across = any(operand.stride(axis) == 1 and axis not in vector for axis in axes)
    can_transpose = across and width >= 4 and operand.stride(vector[-1]) is not None
    return min(along, 0.25 + 2 / used if can_transpose else _SCALAR_COPY)


class _Stream(NamedTuple):
    """What a plan reads or writes: its footprint inside each level, and inside none."""

    footprints: Sequence[Footprint]
    start: int = 0  # The levels before this one find it in the cache, since it is made there.
    waits: float = 1  # the share of a miss's latency that stalls the core


class Costs:
    def __init__(
        self,
        kernel: Kernel,
        machine: Machine,
        layouts: Mapping[Operand, Layout],
        constants: Set[Buffer],
    ) -> None:
        self.kernel, self.machine, self.layouts = kernel, machine, layouts
        nest = kernel.nest
        self.lanes = machine.lanes(nest.dtype)
        everything = {axis: axis.size for axis in (*nest.shared, *nest.axes)}
        self.sizes = {x: layout.footprint(everything).moved for x, layout in layouts.items()}
        self.bandwidth = machine.far_bandwidth(sum(self.sizes.values()))
        self.free = [
            x for x in kernel.terms.inputs if kernel.is_relaid(x) and x.buffers[0] in constants
        ]
        self._known: dict[Blocking, float] = {}
        self._computed: dict[object, float] = {}

    # The tile

    def _step(self, packed: frozenset[int], height: int, width: int) -> float:
        """One step of a tile, which may be a partial one. `packed` has the sides that are."""
        kernel, machine, tile, lanes = self.kernel, self.machine, self.kernel.tile, self.lanes
        if kernel.micro:
            speed = kernel.micro.speed or machine.fma_ports * lanes * _UNRATED
            return height * width * tile.step / speed
        is_dot = tile.lanes == "depth"
        counts = {Role.ROW: height, Role.COLUMN: width if is_dot else ceildiv(width, lanes)}
        counts[Role.DEPTH] = ceildiv(tile.step, lanes) if is_dot else 1
        results = math.prod(counts.values()) * kernel.terms.work
        loads = others = 0.0

        def copies(uses: Input | Operand) -> int:
            axes = uses.axes if isinstance(uses, Input) else {*filter(uses.uses, kernel.nest.axes)}
            return math.prod(n for r, n in counts.items() if not axes.isdisjoint(kernel.groups[r]))

        size, fused = tile.step if is_dot else tile.width, results
        fused += 3 * counts[Role.DEPTH] * (len(kernel.nest.outputs) > 1)  # an argmax's indices
        for found in kernel.terms.inputs:
            if kernel.side(found) in packed:
                loads += copies(found)
            elif found.uses(kernel.nest.axes):
                for load in found.loads:
                    cost = access_cost(load, kernel.vector, size, lanes)
                    loads += copies(load) * (cost + 0.5 * (cost == 1 and self._is_unaligned(load)))
                    fused += copies(load) * (cost - 1) + self._spills(load)  # Shuffles share ports.
                is_scalar = bool(found.work) and not found.uses(kernel.vector)
                others += copies(found) * (found.work + is_scalar)
        # Where two limits are close, each delays the other. So they are combined by a norm.
        limits = (
            max(fused / machine.fma_ports, (fused + others) / machine.vector_ports),
            loads / machine.load_ports,
            self._latency,
        )
        issued = (fused + others + loads + 2) / machine.issue_width
        busy = max(math.pow(sum(limit**6 for limit in limits), 1 / 6), issued)
        return busy + _CONTENTION * loads * min(loads / results, 1)

    def _is_unaligned(self, load: Operand) -> bool:
        """Whether some of its vectors span two cache lines."""
        axes = (axis for axis in self.kernel.nest.axes if axis not in self.kernel.vector)
        is_vector = any(map(load.uses, self.kernel.vector))
        return is_vector and any((load.stride(axis) or 0) % self.lanes for axis in axes)

    def _spills(self, load: Operand) -> int:
        """If a step's window overlaps the last one's, LLVM keeps what they share in registers. With
        a large tile it then has too few."""
        kernel = self.kernel
        rows, step, vectors = (
            kernel.groups[Role.ROW],
            kernel.steps[-1][-1],
            kernel.vectors(self.lanes),
        )
        slides = len(rows) == 1 and load.uses(step) and load.stride(rows[0]) == load.stride(step)
        return (
            vectors // 2
            if slides and vectors + kernel.tile.height + 2 > self.machine.registers
            else 0
        )

    @cached_property
    def _latency(self) -> int:
        """Of one step. A sum waits only for its last addition, and a selection for all of its work."""
        block, work = self.kernel.nest.block, self.kernel.terms.work
        update = reduction_of(block.body[-1], block)
        return self.machine.fma_latency + (0 if update and update.op == "+" else 2 * work)

    def arithmetic(self, packed: frozenset[int], padded: Sequence[Role] = ()) -> float:
        """All steps of all tiles, and the start and the end of each tile."""
        kernel, nest = self.kernel, self.kernel.nest

        def parts(role: Role) -> list[tuple[float, int]]:
            """How many tiles there are of each size."""
            unit = kernel.units[role]
            whole, rest = divmod(volume(kernel.groups[role]), unit)
            if kernel.is_symbolic(role) and unit > 1:
                return [(whole + rest / unit + 0.4, unit)]
            return [(whole, unit), (bool(rest), unit if role in padded or kernel.micro else rest)]

        steps = (
            volume(nest.reducing) // volume(kernel.groups[Role.DEPTH]) * kernel.count(Role.DEPTH)
        )
        total = sum(
            m * n * (steps * self._step(packed, height, width) + self._ending)
            for m, height in parts(Role.ROW)
            for n, width in parts(Role.COLUMN)
            if m and n
        )
        cut = [role for role in ROLES if kernel.is_ragged(role) and role not in padded]
        code = 0 if kernel.micro else kernel.vectors(self.lanes) * 3 ** len(cut)
        return total * volume(kernel.others) * volume(nest.shared) * (1 + _CODE * code)

    @cached_property
    def _ending(self) -> float:
        """Clearing a tile, leaving its loops, and storing it."""
        kernel, tile, nest = self.kernel, self.kernel.tile, self.kernel.nest
        results, loops = tile.height * tile.width, volume(nest.reducing) / tile.step > 9
        if tile.lanes == "depth":  # Four results or more are transposed, and added as vectors.
            each = tile.step * (
                0.5 if (tile.width if tile.columns else tile.height) % 4 == 0 else 1.5
            )
        else:
            rows = kernel.groups[Role.ROW]
            each = copy_cost(nest.outputs[0], kernel.vector, tile.width, rows, self.lanes)
        calls = volume(x for group in kernel.steps[:-1] for x in group) if kernel.micro else 0
        spills = calls * results / self.lanes
        rows = kernel.groups[Role.ROW]
        if not all(all(map(x.continues, rows, rows[1:])) for x in nest.operands):
            spills += 3 * tile.height  # Each row's address takes a division.
        return results * each * len(nest.outputs) + spills + 4 + loops * self.machine.branch_miss

    def _copy(self, found: Input, last: Level) -> float:
        """For one element of a packed input whose layout ends in this level."""
        lanes, axes = self.lanes, self.kernel.nest.axes
        group, width = last.group, last.count
        if self.kernel.micro and self.kernel.micro.is_interleaved(self.kernel.side(found) or A):
            micro, side = self.kernel.micro, self.kernel.side(found) or A
            roles = [micro.digits[n].role for n in (micro.digits_by_axis(side) or [[]])[-1]]
            if len(set(roles)) > 1:  # Whole groups of elements are moved.
                return (0.25 + 2 / lanes) / last.count + found.work / lanes
            width = volume(group)
        moves = sum(copy_cost(load, group, width, axes, lanes) for load in found.loads)
        return moves + found.work / min(lanes, width) / self.machine.fma_ports

    @cached_property
    def least(self) -> float:
        """The best that any blocking could do, apart from cache misses."""
        kernel, options = self.kernel, []
        for a, b in ((False, False), (False, True), (True, False), (True, True)):
            sides = {A: a, B: b}
            if not all(self.allows(side, is_packed) for side, is_packed in sides.items()):
                continue
            blocking = Blocking(
                "whole" if b else "in place", "whole" if a else "in place", "output", 0, 0, 0
            )
            if not self.is_valid(blocking):
                continue
            levels, total = kernel.levels(blocking), 0.0
            for found in (
                x
                for side in sides
                if sides[side]
                for x in kernel.inputs(side)
                if x not in self.free
            ):
                used = [n for group in kernel.layout(found, levels, 0) for n in group]
                total += math.prod(levels[n].count for n in used) * self._copy(
                    found, levels[used[-1] if used else -1]
                )
            packed = frozenset(side for side in sides if sides[side])
            options.append(total + self.arithmetic(packed, kernel.padded(blocking)))
        return min(options, default=math.inf) / self.machine.cores

    def allows(self, side: int, is_packed: bool) -> bool:
        """An input is packed only if an intrinsic needs that, or if it is read more than once."""
        kernel, inputs = self.kernel, self.kernel.inputs(side)
        if not is_packed:
            return not inputs or kernel.can_read_in_place(side)
        axes = [axis for axis in (*kernel.nest.shared, *kernel.nest.axes) if axis.size > 1]
        is_reused = bool(kernel.micro) or any(
            x in self.free or not x.axes.issuperset(axes) for x in inputs
        )
        return bool(inputs) and is_reused and all(found.can_pack for found in inputs)

    def is_valid(self, blocking: Blocking) -> bool:
        kernel = self.kernel
        if kernel.micro is None:
            return True
        padded = set(kernel.padded(blocking))
        return not (blocking.a == "in place" and padded - {Role.COLUMN}) and not (
            blocking.b == "in place" and padded - {Role.ROW}
        )

    # The loops around it

    def total(self, blocking: Blocking) -> float:
        if blocking not in self._known:
            self._known[blocking] = self._total(blocking) if self.is_valid(blocking) else math.inf
        return self._known[blocking]

    def _total(self, blocking: Blocking) -> float:
        kernel, machine = self.kernel, self.machine
        levels = kernel.levels(blocking)
        runs = [1]  # how often each level starts
        for level in levels:
            runs.append(runs[-1] * level.count)
        extents = _extents(levels)

        def in_place(operand: Operand) -> _Stream:
            return _Stream([self.layouts[operand].footprint(inside) for inside in extents])

        def dense(used: Sequence[int], size: int, start: int) -> _Stream:
            sizes = [size]
            for n in reversed(range(len(levels))):
                sizes.append(sizes[-1] * (levels[n].count if n in used else 1))
            return _Stream([Footprint(1, size) for size in reversed(sizes)], start)

        # Results are written once, so it does not matter if they evict each other.
        written = ([x._replace(pitch=0) for x in in_place(y).footprints] for y in kernel.nest.outputs)
        streams = [_Stream(footprints, waits=_STORE_WAITS) for footprints in written]
        busy = ahead = 0.0
        packed, tasks_end, crowded = set(), first(levels, Tier.DEPTH), 0
        tasks_end = first(levels, Tier.OUTER) if kernel.nest.shared else tasks_end
        tile = first(levels, Tier.TILE)
        for found in kernel.terms.inputs:
            if (position := kernel.pack_position(found, blocking, levels)) is None:
                streams += (own := [*map(in_place, found.loads)])
                step = own[0].footprints[tile + bool(kernel.micro)] if own else Footprint(1, 1)
                crowded += step.pieces * math.gcd(step.pitch or 1, PAGE) // PAGE
                continue
            packed.add(kernel.side(found) or A)
            used = [n for group in kernel.layout(found, levels, position) for n in group]
            size = self._stored_bytes(found)
            streams.append(dense(used, size, position))
            elements = math.prod(levels[n].count for n in used)
            cost = elements * self._copy(found, levels[used[-1] if used else -1])
            cost += sum(
                self._fetch(x, self.layouts[x].footprint(extents[position])) for x in found.loads
            )
            cost += (
                1.5 * elements * size / self.bandwidth * (elements * size > machine.l2 * _USABLE[1])
            )
            if position:
                busy, tasks_end = busy + cost * runs[position], min(tasks_end, position)
            elif found not in self.free:
                ahead += min(cost, cost / machine.cores + machine.launch)

        # The tiles past the end of a block that is cut short take time too.
        exact = volume(kernel.others) * volume(kernel.nest.shared)
        exact *= kernel.count(Role.ROW) * kernel.count(Role.COLUMN)
        tiles = math.prod(
            x.count for x in levels[:tile] if not x.group[0].reduces or x.tier == Tier.SHARED
        )
        compute = (
            self._arithmetic(frozenset(packed), tuple(kernel.padded(blocking))) * tiles / exact
        )
        compute *= 1 + 0.03 * max(crowded - machine.l1_ways + 2, 0)
        if (blocks := first(levels, Tier.DEPTH)) < first(levels, Tier.ROWS):
            spatial = [n for n in range(blocks, len(levels)) if not levels[n].group[0].reduces]
            streams.append(dense(spatial, kernel.nest.outputs[0].buffer.dtype.bytes, blocks))
            vectors = kernel.tile.height * ceildiv(kernel.tile.width, self.lanes)
            compute += tiles * (levels[blocks].count + 1) * (vectors + 4)

        call = first(levels, Tier.STEP)
        near, far = (
            sum(self._misses(streams, runs, size * share, call) for share in _USABLE) / 2 / rate
            for size, rate in ((machine.l1, machine.l2_bandwidth), (machine.l2, self.bandwidth))
        )
        busy += max(compute + near * _EXPOSED_NEAR + far * _EXPOSED_FAR, near, far + compute * 0.2)
        copies = len(packed) + (first(levels, Tier.DEPTH) < first(levels, Tier.ROWS))
        return (ahead + min(busy, self._in_parallel(busy, runs[tasks_end]))) * (1 + _COPY * copies)

    def _arithmetic(self, packed: frozenset[int], padded: tuple[Role, ...]) -> float:
        if (packed, padded) not in self._computed:
            self._computed[packed, padded] = self.arithmetic(packed, padded)
        return self._computed[packed, padded]

    def _stored_bytes(self, found: Input) -> int:
        micro = self.kernel.micro
        if micro and micro.description:
            return micro.description.operands[self.kernel.side(found) or A].buffer.dtype.bytes
        return found.expr.dtype.bytes

    def _fetch(self, operand: Operand, part: Footprint) -> float:
        """The wait for the source of a copy."""
        if self.sizes[operand] <= self.machine.l2 // 4:
            return part.moved / self.machine.l2_bandwidth * _EXPOSED_FAR
        return (
            part.moved
            * (1 + self.machine.stream_start / max(part.run, LINE))
            / self.bandwidth
            * _EXPOSED_FAR
        )

    def _misses(
        self, streams: Sequence[_Stream], runs: Sequence[int], size: float, call: int
    ) -> float:
        """The bytes that come into a cache. It holds one iteration of some level and no more, so each
        run of that level fetches its footprint once.

        Short runs of bytes count for more. The prefetcher follows a few of them from one tile to the
        next; `call` is the level at which a tile's loops start.
        """
        fits = len(runs) - 1
        while fits and sum(x.footprints[fits - 1].occupied for x in streams) <= size:
            fits -= 1
        level, total = min(max(fits - 1, 0), call), 0.0
        for stream in (stream for stream in streams if stream.start <= level):
            part, own = stream.footprints[level], stream.footprints[call]
            run = part.run if own.pieces <= self.machine.streams else own.run
            waits = stream.waits * (stream.footprints[0].moved > size / 2)
            total += (
                part.moved
                * runs[level]
                * (1 + waits * self.machine.stream_start / max(run, LINE))
            )
        return total

    def _in_parallel(self, cycles: float, tasks: int) -> float:
        """The last round may leave cores idle, and one core may fall behind by part of a task."""
        rounds = ceildiv(tasks, self.machine.cores)
        return cycles * (rounds + 0.1) / tasks + self.machine.launch * (not self.kernel.nest.shared)


def _extents(levels: Sequence[Level]) -> list[dict[Axis, int]]:
    """For each level, the iterations of each axis inside it; and last, none."""
    counts: dict[Group, int] = {}
    found: list[dict[Axis, int]] = [{}]
    for level in reversed(levels):
        counts[level.group] = counts.get(level.group, 1) * level.count
        found.append(found[-1] | spread(level.group, counts[level.group]))
    return found[::-1]
