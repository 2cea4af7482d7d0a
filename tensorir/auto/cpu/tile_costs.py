"""The cycles that a register tile and the packing of its inputs take, if no cache misses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Set
from functools import cached_property
from typing import NamedTuple

from tensorir.analysis.reductions import reduction_of
from tensorir.auto.cost.machine import LINE, Machine
from tensorir.auto.cpu.plans import UNBLOCKED, FusedAxes, Level, TiledNest, is_even
from tensorir.auto.stages.matching import ROLES, A, B, Role
from tensorir.auto.stages.nest import Axis, Operand, ceildiv, volume
from tensorir.auto.stages.terms import Input
from tensorir.ir import Buffer

_CONTENTION = 0.15  # the cycles that a load takes from the arithmetic, if there is one for each
_UNRATED = 0.45  # the share of the peak that an intrinsic without a speed is assumed to reach
_SCALAR_COPY, _INDEXED_COPY = 1.5, 3  # cycles for an element, with a stride and with a division
_PARTIAL_LINE = 0.5  # cycles for a result, if a transposed tile writes parts of uncached lines
_SHORT_SIZE = 64  # A symbolic size may be this short, and its partial tile then matters more.
_CODE = 0.0004  # the share of the time that one more vector of code must save


def access_cost(operand: Operand, vector: FusedAxes, width: int, lanes: int) -> float:
    """The loads and shuffles for one vector of a tile along some fused axes."""
    if not any(map(operand.uses, vector)):
        return 1
    if not vector[-1].is_symbolic and vector[-1].size % width == 0:
        vector = vector[-1:]
    stride, run = operand.stride(vector[-1]), vector[-1].size
    if stride == 0 and len(vector) == 2 and operand.stride(vector[0]) in (0, 1):
        return 2 if lanes % run == 0 or run % lanes == 0 else 2 * lanes  # repeated elements
    if stride is None or abs(stride) > 4 or not is_even(operand, vector):
        return 2 * lanes
    if any(poly.varies({vector[-1].var}) for poly in operand.conditions):
        return abs(stride) + 3  # It needs a mask.
    if stride != 1:
        return abs(stride) + 1
    return 1 if width >= lanes or width.bit_count() == 1 else 3  # It is loaded in pieces.


def copy_cost(
    operand: Operand, vector: FusedAxes, width: int, axes: Sequence[Axis], lanes: int
) -> float:
    """The cycles to move an element between an operand and a dense buffer that ends in `vector`."""
    if not is_even(operand, vector):
        width, vector = math.gcd(width, vector[-1].size), vector[-1:]
        if width < 4 or vector[-1].is_symbolic:
            return _INDEXED_COPY
    used = min(width, lanes)
    along = (access_cost(operand, vector, width, lanes) + 1) / 2 / used + 0.5 / width
    across = any(operand.stride(axis) == 1 and axis not in vector for axis in axes)
    can_transpose = across and width >= 4 and operand.stride(vector[-1]) is not None
    return min(along, 0.25 + 2 / used if can_transpose else _SCALAR_COPY)


class Operands(NamedTuple):
    constant: Set[Buffer]  # These can be packed ahead of time, at no cost.
    in_panels: Set[Buffer]  # These have been, and are used where they are.


class TileCosts:
    """`packed` is always a set of the sides, A and B, whose inputs are packed."""

    def __init__(self, kernel: TiledNest, machine: Machine, operands: Operands) -> None:
        self.kernel, self.machine, self.operands = kernel, machine, operands
        self.lanes = machine.lanes(kernel.nest.dtype)
        self._arithmetic: dict[object, float] = {}
        self._copies: dict[tuple[Input, tuple[Level, ...]], float] = {}

    def is_free(self, found: Input) -> bool:
        """Whether an input can be packed before the kernel is called."""
        return found.buffers[0] in self.operands.constant and self.kernel.is_relaid(found)

    def allows(self, side: int, is_packed: bool) -> bool:
        """An input is packed only if an intrinsic needs that, or if several tiles read it."""
        kernel, inputs = self.kernel, self.kernel.inputs[side]
        if not is_packed:
            return not inputs or kernel.can_read_in_place(side)
        is_interleaved = kernel.micro is not None and kernel.micro.is_interleaved(side)
        if not is_interleaved and any(
            kernel.is_relaid(x) and x.buffers[0] in self.operands.in_panels for x in inputs
        ):
            return False
        tiled = (kernel.groups[role] for role in (Role.ROW, Role.COLUMN) if kernel.count(role) > 1)
        axes = [x for x in itertools.chain(kernel.nest.shared, kernel.others, *tiled) if x.size > 1]
        is_reused = any(self.is_free(x) or not x.axes.issuperset(axes) for x in inputs)
        return (
            bool(inputs)
            and (is_reused or bool(kernel.micro))
            and all(found.can_pack for found in inputs)
        )

    @cached_property
    def floor(self) -> float:
        """A quick lower bound: the arithmetic with all that can be packed, and no copies."""
        packed = frozenset(side for side in (A, B) if self.allows(side, True))
        return self.arithmetic(packed, ()) / self.machine.cores

    @cached_property
    def least(self) -> float:
        """The best that any blocking could do, apart from cache misses."""
        kernel, best = self.kernel, math.inf
        levels = kernel.levels(UNBLOCKED)
        options: dict[int, dict[bool, float]] = {}
        for side in A, B:
            options[side] = {False: 0} if self.allows(side, False) else {}
            if self.allows(side, True):
                paid = (found for found in kernel.inputs[side] if not self.is_free(found))
                options[side][True] = sum(self.packing(found, levels, 0) for found in paid)
        for a, b in itertools.product(options[A], options[B]):
            blocking = UNBLOCKED._replace(
                a="whole" if a else "in place", b="whole" if b else "in place"
            )
            if kernel.is_valid(blocking):
                packed = frozenset([A] * a + [B] * b)
                total = self.arithmetic(packed, kernel.padded(blocking))
                best = min(best, total + options[A][a] + options[B][b])
        return best / self.machine.cores

    def packing(self, found: Input, levels: Sequence[Level], position: int) -> float:
        """One run of the copy that is made before a level."""
        layout = self.kernel.layout(found, levels, position)
        key = found, tuple([levels[n] for n in (layout or [[-1]])[-1]])
        if key not in self._copies:
            self._copies[key] = self._copy(*key)
        return math.prod([levels[n].extent for axis in layout for n in axis]) * self._copies[key]

    def _copy(self, found: Input, last_axis: Sequence[Level]) -> float:
        """The cycles for one element of a copy."""
        kernel = self.kernel
        # LLVM does some of the work on narrow integers in narrow lanes.
        lanes = (self.machine.lanes(kernel.stored_type(found)) + 2 * self.lanes) // 3
        *before, (_, group, width) = last_axis
        if before and before[-1].group != group:  # Whole words are transposed.
            is_split = any(x.stride(group[-1]) == 0 for x in found.loads)  # It is within a byte.
            return (0.25 + 2 / self.lanes) / (0.5 if is_split else width) + found.work / lanes
        width *= math.prod(level.extent for level in before)
        moves = sum(copy_cost(x, group, width, kernel.nest.axes, lanes) for x in found.loads)
        moves *= 2 if any(axis.is_symbolic for axis in found.axes) else 1  # Its loops have tails.
        return moves + found.work / min(lanes, width) / self.machine.fma_ports

    def arithmetic(self, packed: frozenset[int], padded: tuple[Role, ...]) -> float:
        """All steps of all tiles, and the start and the end of each tile."""
        if (packed, padded) in self._arithmetic:
            return self._arithmetic[packed, padded]
        kernel, nest = self.kernel, self.kernel.nest

        def parts(role: Role) -> list[tuple[float, int]]:
            """How many tiles there are of each size."""
            unit = kernel.units[role]
            whole, rest = divmod(kernel.sizes[role], unit)
            if kernel.is_symbolic(role) and unit > 1:
                waste = 0.4 * max(kernel.sizes[role] / _SHORT_SIZE, 1)
                return [(whole + rest / unit + waste, unit)]
            last = [(1.0, unit if role in padded or kernel.micro else rest)] if rest else []
            return [(whole, unit), *last]

        steps = volume(nest.reducing) // kernel.sizes[Role.DEPTH] * kernel.count(Role.DEPTH)
        total = sum(
            m * n * (steps * self._step(packed, height, width) + self._ending)
            for (m, height), (n, width) in itertools.product(parts(Role.ROW), parts(Role.COLUMN))
        )
        # A partial tile is compiled too, with conditions if the size is symbolic.
        cut = (role for role in ROLES if kernel.is_ragged(role) and role not in padded)
        copies = math.prod(5 if kernel.is_symbolic(role) else 2 for role in cut)
        total *= 1 + _CODE * (0 if kernel.micro else kernel.vectors(self.lanes) * copies)
        self._arithmetic[packed, padded] = total * volume(kernel.others) * volume(nest.shared)
        return self._arithmetic[packed, padded]

    def _step(self, packed: frozenset[int], height: int, width: int) -> float:
        """One step of a tile, which may be a partial one."""
        kernel, machine, tile, lanes = self.kernel, self.machine, self.kernel.tile, self.lanes
        if kernel.micro:
            speed = kernel.micro.speed or machine.fma_ports * lanes * _UNRATED
            return height * width * tile.step / speed
        is_dot = tile.lanes == "depth"
        counts = (height, width, ceildiv(tile.step, lanes))
        counts = counts if is_dot else (height, ceildiv(width, lanes), 1)

        def copies(axes: Set[Axis]) -> int:
            pairs = zip(kernel.groups.values(), counts, strict=True)
            return math.prod(count for group, count in pairs if not axes.isdisjoint(group))

        results = math.prod(counts) * kernel.terms.work
        # What competes with the multiply-adds: shuffles, spills, and the indices of an argmax.
        fused = results + 7.0 * counts[-1] * (len(kernel.nest.outputs) > 1)
        loads, others, straddling = 0.0, 0.0, machine.vector_bytes / LINE
        for found in (found for found in kernel.terms.inputs if found.uses(kernel.nest.axes)):
            if kernel.side(found) in packed:
                loads += copies(found.axes)
                continue
            # The other loads are hoisted out of the steps.
            for load in (x for x in found.loads if any(map(x.uses, kernel.nest.reducing))):
                count = copies({*filter(load.uses, found.axes)})
                cost = access_cost(load, kernel.vector, tile.step if is_dot else tile.width, lanes)
                loads += count * (cost + straddling * (cost == 1 and self._is_unaligned(load)))
                fused += count * (cost - 1) + self._spills(load)
                rows = {axis.var for axis in kernel.groups[Role.ROW]}
                if len(rows) > 1 and any(poly.varies(rows) for poly in load.conditions):
                    fused += 2 * count  # Each row of fused axes is tested in each step.
            broadcasts = bool(found.work) and not found.uses(kernel.vector)
            others += copies(found.axes) * (found.work + broadcasts)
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
        """Whether its vectors may span two cache lines. A caller's array need not be aligned."""
        axes = (axis for axis in self.kernel.nest.axes if axis not in self.kernel.vector)
        is_vector = any(map(load.uses, self.kernel.vector))
        is_offset = any((load.stride(axis) or 0) % self.lanes for axis in axes)
        is_given = load.buffer not in self.kernel.nest.temporaries
        return is_vector and (is_offset or (is_given and self.kernel.tile.lanes == "columns"))

    def _spills(self, load: Operand) -> int:
        """If a step's window overlaps the last one's, LLVM keeps what they share in registers. With
        a large tile it then has too few."""
        kernel, rows = self.kernel, self.kernel.groups[Role.ROW]
        step, vectors = kernel.steps[-1][-1], kernel.vectors(self.lanes)
        slides = len(rows) == 1 and load.uses(step) and load.stride(rows[0]) == load.stride(step)
        is_full = vectors + kernel.tile.height + 2 > self.machine.registers
        return vectors // 2 if slides and is_full else 0

    @cached_property
    def _latency(self) -> int:
        """A sum waits only for its last addition, and a selection for all of a step's work."""
        block, work = self.kernel.nest.block, self.kernel.terms.work
        update = reduction_of(block.body[-1], block)
        return self.machine.fma_latency + (0 if update and update.op == "+" else 2 * work)

    @cached_property
    def _ending(self) -> float:
        """Clearing a tile, leaving its loops, and storing it."""
        kernel, tile, nest = self.kernel, self.kernel.tile, self.kernel.nest
        results, rows = tile.height * tile.width, kernel.groups[Role.ROW]
        if tile.lanes == "depth":  # Four results or more are transposed, and added as vectors.
            is_square = tile.width % 4 == 0 or tile.height % 4 == 0
            each = tile.step * (4 if kernel.spans_axes else 0.5 if is_square else 1.5)
        elif kernel.vector:
            each = copy_cost(nest.outputs[0], kernel.vector, tile.width, rows, self.lanes)
            is_large = (
                nest.footprint(nest.outputs[0], nest.spatial) > self.machine.l2 * self.machine.cores
            )
            if is_large and any(nest.outputs[0].stride(axis) == 1 for axis in rows):
                each += _PARTIAL_LINE
        else:
            each = 1
        total = results * each * len(nest.outputs) + 4
        total += self.machine.branch_miss * (volume(nest.reducing) / tile.step > 9)
        if kernel.micro:  # It loads and stores the tile in each call.
            total += volume(x for group in kernel.steps[:-1] for x in group) * results / self.lanes
        if kernel.micro and kernel.micro.layout(B)[-1] is Role.DEPTH and not rows:
            total += 3 * results  # It adds the lanes of each result.
        if not all(is_even(operand, rows) for operand in nest.operands):
            total += 3 * tile.height  # Each row's address takes a division.
        return total
