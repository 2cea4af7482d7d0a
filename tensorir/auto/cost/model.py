"""How long a contraction takes, for each way of mapping it to a micro-kernel and tiling it.

The loops are, from the outside in:

    the other axes, blocks of columns, blocks of rows      shared among the threads
      blocks of depth                                      a block of B is packed here
        tiles of rows                                      a tile of A is packed here
          panels of columns
            the micro-kernel

Time is in cycles: the micro-kernel's, the copies', and the part of each cache's traffic that they
do not hide. The constants are rounded from a least-squares fit to the times of 256 random plans, of
16 products and convolutions, on a Xeon with AVX-512. They need only be roughly right.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tensorir.auto.cost.machine import Machine
from tensorir.auto.stages.matching import ROLES, A, B, C, Contraction, MicroKernel, Role
from tensorir.auto.stages.nest import Axis, Nest, volume

_FROM_L2, _FROM_MEMORY = 1 / 45, 1 / 16  # stall cycles per byte
_STREAMED = 0.25  # the share of that which the micro-kernel fails to hide
_SCALAR_COPY, _TRANSPOSED_COPY, _INDEXED_COPY = 2.6, 0.8, 6.0  # for an element
_VECTOR_COPY, _START_OF_RUN = 2, 6
_SPREAD_MASK = 6  # for a vector of every other element, whose mask is spread over two loads
_CALL, _LAUNCH = 250, 4000  # for starting a micro-kernel, and a parallel loop
_SET_CONFLICT = 0.015  # the slowdown for each row of A past five that falls in one set of L1
_ONE_STREAM, _SEVERAL_STREAMS = 0.6, 1.5  # how well the hardware prefetches A
_PASS_OVER_SUMS, _STRAGGLING = 1.4, 0.14
_UNRATED = 0.45  # the fraction of peak speed assumed for an intrinsic of unknown speed

Packing = Literal["in place", "in loop", "whole"]


class Tiling(NamedTuple):
    a: Packing
    b: Packing
    depth_blocks: int
    panels: int  # in a block of columns
    tiles: int  # in a block of rows; 0 for all of them

    def packing(self, operand: int) -> Packing:
        return (("in loop", self.a, self.b))[operand]


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, eq=False)
class Problem:
    """A contraction, viewed as a batch of matrix products for one micro-kernel."""

    block: Contraction
    kernel: MicroKernel
    fused: Mapping[Role, Sequence[Axis]]  # the axes that become the kernel's; none if it lacks one
    feeders: Mapping[int, Nest]  # by operand, the map that its packing computes
    machine: Machine

    @cached_property
    def others(self) -> list[Axis]:
        """The unfused axes. Those that index B come first, so that the rest reuse B."""
        inside = set(itertools.chain(*self.fused.values()))
        groups = (self.block.groups[role] for role in (Role.BATCH, Role.COLUMN, Role.ROW))
        return [axis for axis in itertools.chain(*groups) if axis not in inside]

    @cached_property
    def sizes(self) -> list[int]:
        return [volume(self.fused[role]) for role in ROLES]

    def is_symbolic(self, role: Role) -> bool:
        return any(axis.is_symbolic for axis in self.fused[role])

    def units(self, tiling: Tiling) -> dict[Role, int]:
        """What each size is padded to a multiple of."""
        counts = tiling.tiles or 1, tiling.panels, tiling.depth_blocks
        return {role: self.kernel.tile(role) * n for role, n in zip(ROLES, counts, strict=True)}

    def is_in_order(self, operand: int) -> bool:
        """Whether the kernel can read an operand's tiles in place, without packing."""
        found, roles = self.block.operands[operand], self.kernel.layout(operand)
        positions = [found.position(self.fused[role][-1]) for role in roles]
        return (
            self.kernel.takes_any_strides
            and not self.kernel.is_interleaved(operand)
            and self.kernel.scopes[operand] == found.buffer.scope
            and not self.block.needs_reindex(operand, self.fused)
            and positions == sorted({position or 0 for position in positions})
            and (not roles or positions[-1] == len(found.indices) - 1)
        )

    def run(self, operand: int, role: Role) -> tuple[int | None, int]:
        """An operand's stride along a fused axis, and for how many steps in a tile it holds."""
        found, axes = self.block.operands[operand], self.fused[role]
        if not axes:
            return None, 1
        stride, length = found.stride(axes[-1]), axes[-1].size
        for axis in reversed(axes[:-1]):
            if operand in self.feeders or stride is None or found.stride(axis) != stride * length:
                break
            length *= axis.size
        if role is Role.DEPTH:
            return stride, length
        tile = self.kernel.tile(role)
        return stride, tile if length == volume(axes) else math.gcd(length, tile)

    @cached_property
    def copy_costs(self) -> list[float]:
        return [self._copy_cost(operand) for operand in (C, A, B)]

    def _copy_cost(self, operand: int) -> float:
        """For one element, between an operand and the kernel's layout."""
        roles = [role for role, _ in itertools.groupby(self.kernel.layout(operand))]
        lanes = self.machine.lanes(self.block.nest.dtype)
        extra = self.feeders[operand].arithmetic / lanes if operand in self.feeders else 0
        if len(roles) != 2:
            return _SCALAR_COPY / 2 + extra
        (across, height), (stride, length) = (self.run(operand, role) for role in roles)
        feeder = self.feeders.get(operand)
        is_masked = feeder is not None and any(x.conditions for x in feeder.inputs)
        if stride in (1, 2) and length >= 3:
            each = stride * _VECTOR_COPY + _SPREAD_MASK * (is_masked and stride == 2)
            return (ceildiv(length, lanes) * each + _START_OF_RUN) / length + extra
        if is_masked:
            return _INDEXED_COPY + extra  # Lanes that are masked are gathered.
        if across == 1 and min(height, length) >= 4:
            return _TRANSPOSED_COPY + extra
        return (_SCALAR_COPY if max(height, length) >= 4 else _INDEXED_COPY) + extra

    @cached_property
    def speed(self) -> float:
        return self.kernel.speed or 2 * self.machine.lanes(self.block.nest.dtype) * _UNRATED

    @cached_property
    def times(self) -> int:
        """How many products there are."""
        return volume(self.others)

    @cached_property
    def counts(self) -> list[int]:
        """How many different matrices each operand is."""
        return [volume(filter(operand.uses, self.others)) for operand in self.block.operands]

    @cached_property
    def least_cost(self) -> float:
        """A lower bound for every tiling, which prunes most problems cheaply."""
        m, n, k = (_rounded(x, self.kernel.tile(r)) for x, r in zip(self.sizes, ROLES, strict=True))
        copies = (
            self.counts[operand] * size * self.copy_costs[operand]
            for operand, size in enumerate((m * n, m * k, k * n))
            if operand == C or not self.is_in_order(operand)
        )
        return self.times * m * n * k / self.speed + sum(copies)

    def tilings(self, shared_rows: int = 0) -> Iterator[Tiling]:
        """`shared_rows` is the height of a block of rows that other stages have fixed."""
        kernel, cores, (m, n, k) = self.kernel, self.machine.cores, self.sizes
        row_tiles = ceildiv(m, kernel.tile(Role.ROW))
        column_tiles = ceildiv(n, kernel.tile(Role.COLUMN))
        if shared_rows:
            tiles = [shared_rows // kernel.tile(Role.ROW)]
        elif self.is_symbolic(Role.ROW):
            tiles = [0, 1]
        else:
            tiles = [0, *_parts(row_tiles, (2, cores, cores * 2, cores * 8, row_tiles))]
        panels = [1]
        if not self.is_symbolic(Role.COLUMN):
            wanted = (ceildiv(column_tiles, size) for size in (1, 2, 3, 4, 6, 8, 16))
            panels = _parts(column_tiles, (1, cores, *wanted))
        blocks = [1]
        if kernel.takes_any_depth and not (kernel.has_init or self.is_symbolic(Role.DEPTH)):
            counts: Iterable[int] = (2, 3, 4, 8, 16, 32, 64)
            if len(self.fused[Role.DEPTH]) > 1:  # A block must not cut the innermost axis.
                pieces = volume(self.fused[Role.DEPTH][:-1])
                counts = (count for count in range(2, 33) if pieces % count == 0)
            blocks += [count for count in counts if k >= 128 * count]
        packings: list[list[Packing]] = [["in loop", "whole"] for _ in (A, B)]
        if shared_rows:  # The rows of A may come from the other stages.
            packings[0].remove("whole")
        for operand, options in zip((A, B), packings, strict=True):
            if self.is_in_order(operand) and operand not in self.feeders:
                options.insert(0, "in place")
        for fields in itertools.product(packings[0], packings[1], blocks, panels, tiles):
            tiling = Tiling(*fields)
            if "in place" not in (tiling.a, tiling.b) or self._needs_no_padding(tiling):
                yield tiling

    def _needs_no_padding(self, tiling: Tiling) -> bool:
        units = self.units(tiling)
        roles = [Role.DEPTH]
        roles += [Role.ROW] * (tiling.a == "in place") + [Role.COLUMN] * (tiling.b == "in place")
        return not any(self.is_padded(role, units[role]) for role in roles)

    def is_padded(self, role: Role, unit: int) -> bool:
        axes = self.fused[role]
        return volume(axis for axis in axes if not axis.is_symbolic) % unit != 0

    @cached_property
    def _constants(self) -> tuple[int, ...]:
        rows, columns = self.kernel.tile(Role.ROW), self.kernel.tile(Role.COLUMN)
        widths = (operand.buffer.dtype.bytes for operand in self.block.operands)
        strides = (self.run(A, Role.ROW)[0], self.run(B, Role.DEPTH)[0])
        return rows, columns, self.kernel.tile(Role.DEPTH), *widths, *(s or 0 for s in strides)

    @cached_property
    def _a_source(self) -> int:
        """The bytes of the array behind A, which a convolution's windows share."""
        return self.block.nest.footprint(self.block.a, self.block.nest.axes) // self.counts[A]

    def cost(self, tiling: Tiling, is_shared: bool = False) -> float:
        """`is_shared`: a block of rows, with all the columns, is fused with other stages."""
        rows, columns, step, c_bytes, a_bytes, b_bytes, a_stride, b_stride = self._constants
        times, wait, cores = self.times, self._wait, self.machine.cores
        m = _rounded(self.sizes[0], rows * (tiling.tiles or 1))
        n = _rounded(self.sizes[1], columns * tiling.panels)
        k = _rounded(self.sizes[2], step * tiling.depth_blocks)
        height, width = rows * tiling.tiles or m, columns * tiling.panels
        depth = k // tiling.depth_blocks

        # The micro-kernel, on a block of B and a tile of A that stay in the cache.
        resident: float = depth * (width * b_bytes + rows * a_bytes)
        if tiling.b == "in place":  # Distant rows fall in few sets of the cache, and in many pages.
            resident += depth * width * b_bytes * (min(max(b_stride / width, 1), 16) - 1)
        calls = times * (m // rows) * (n // columns) * tiling.depth_blocks
        streamed = depth * (columns * b_bytes + rows * a_bytes) * wait(resident) * _STREAMED
        busy = times * m * n * k / self.speed + calls * (_CALL + streamed)
        pitch = (a_stride if tiling.a == "in place" else depth) * a_bytes
        if self.kernel.layout(A)[:1] == (Role.ROW,):  # Rows of A may fall in one set of L1.
            busy *= 1 + _SET_CONFLICT * max(rows * math.gcd(pitch, 4096) // 4096 - 5, 0)

        # Results are copied out once, and are read and written again for each block of depth.
        busy += times * m * n * self.copy_costs[C]
        if tiling.depth_blocks > 1:
            passes = _PASS_OVER_SUMS * (tiling.depth_blocks + 1)
            busy += times * m * n * c_bytes * passes * wait(resident + height * width * c_bytes)

        # Each block of columns goes through all of A, and each block of rows through its part of B.
        a_reads, b_reads = times * (n // width), times * (m // height)
        a_size, b_size = m * k * a_bytes, k * n * b_bytes
        a_size = min(a_size, self._a_source) if tiling.a == "in loop" else a_size
        is_one_stream = tiling.a == "whole" and self.kernel.layout(A)[:1] == (Role.DEPTH,)
        exposed = _ONE_STREAM if is_one_stream else _SEVERAL_STREAMS
        busy += a_reads * a_size * wait(a_size + resident) * exposed
        busy += b_reads * b_size * wait(b_size if is_shared or tiling.b == "in loop" else resident)

        ahead = 0.0
        packings = (A, tiling.a, a_reads, m * k), (B, tiling.b, b_reads, k * n)
        for operand, packing, reads, size in packings:
            if packing == "in loop":
                reads = self.counts[B] if is_shared and operand == B else reads
                busy += reads * size * self.copy_costs[operand]
            elif packing == "whole":
                total = self.counts[operand] * size
                stored = total * self.block.operands[operand].buffer.dtype.bytes
                ahead += total * self.copy_costs[operand] + 4 * stored * wait(2 * stored) + _LAUNCH

        tasks = times * (m // height) * (1 if is_shared else n // width)
        tasks = self.counts[B] if is_shared and tiling.b == "in loop" else tasks
        rounds = ceildiv(tasks, cores)
        stragglers = 1 + _STRAGGLING / rounds if cores > 1 else 1
        return busy * rounds / tasks * stragglers + ahead / cores

    def _wait(self, working_set: float) -> float:
        """Stall cycles per byte. A cache is not fully associative, and misses before it is full."""
        if working_set <= self.machine.l1 * 0.75:
            return 0
        misses = min(max(working_set / self.machine.l2 - 0.25, 0), 1)
        return _FROM_L2 + (_FROM_MEMORY - _FROM_L2) * misses


def step_cycles(rows: int, vectors: int) -> float:
    """For one step of a register tile: two multiply-adds per cycle, slowed by the loads."""
    return max(rows * vectors, rows + vectors, 8) / 2 + (rows + vectors) * 0.4


def _rounded(size: int, unit: int) -> int:
    return ceildiv(size, unit) * unit


def _parts(total: int, counts: Sequence[int]) -> list[int]:
    """For each count, the size of that many parts of `total`, and the next lower divisor of it."""
    sizes = {ceildiv(total, count) for count in counts}
    divisors = [n for n in range(1, min(total, 1024) + 1) if total % n == 0]
    return sorted(sizes | {max(d for d in divisors if d <= size) for size in sizes})
