"""Choose a contraction's micro-kernel, the axes to fuse for it, and the tiling around it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tensorir.auto.choices import log, near_best
from tensorir.auto.cost.machine import Machine
from tensorir.auto.cost.model import Problem, Tiling, ceildiv, step_cycles
from tensorir.auto.sketch import Shared, Sketch
from tensorir.auto.stages.matching import ROLES, A, B, C, Contraction, Digit, MicroKernel, Role
from tensorir.auto.stages.nest import Axis, Nest, covering, volume
from tensorir.intrin import TensorIntrin
from tensorir.ir import For

_SHORTLIST = 10  # the assignments whose tilings are costed
_OWN_PASS = 0.7  # cycles for an element of a feeder that is not computed in the packing
_UNPACKED = 1.4  # how much slower a tile runs on operands as they are
_PLAIN_CODE = 0.5  # of its estimated speed, so that it wins only where intrinsics fit badly
_RIVAL = 0.8  # The discount applies only if an intrinsic has this much of plain code's speed.


class _Assignment(NamedTuple):
    kernel: str
    swaps: bool
    fused: tuple[int, ...]
    inlines: bool


@dataclass(frozen=True)
class _Query:
    """The cache key for the costs. A search asks for the same one for each of its candidates."""

    nests: tuple[For, ...]  # the outermost loops of the block and of its feeders
    shared: Shared | None
    machine: Machine
    intrinsics: tuple[tuple[str, TensorIntrin], ...]
    is_restricted: bool
    block: Contraction = field(compare=False)
    feeders: Sequence[Nest] = field(compare=False)

    def insists_on(self, kernel: MicroKernel) -> bool:
        """Whether an intrinsic excludes plain code: the user named it, or it has no speed."""
        return bool(kernel.name) and (self.is_restricted or kernel.speed is None)


def choose(
    sketch: Sketch, name: str, block: Contraction, feeders: Sequence[Nest], shared: Shared | None
) -> tuple[Problem, Tiling] | None:
    """The chosen micro-kernel and tiling, or None if a plain reduction is better."""
    machine, intrinsics = sketch.machine, tuple(sketch.allowed_intrinsics().items())
    nests = tuple(loop for nest in (block.nest, *feeders) for loop in nest.around[:1])
    query = _Query(nests, shared, machine, intrinsics, bool(sketch.intrinsics), block, feeders)
    answers = _costed(query)
    if not answers:
        log.info("no micro-kernel fits %s", name)
        return None
    costs = {key: min(tilings.values()) for key, (_, tilings) in answers.items()}
    is_free = shared is None and not any(query.insists_on(p.kernel) for p, _ in answers.values())
    if is_free and (direct := _direct_cost(block, machine)):
        packs = near_best({True: min(costs.values()), False: direct})
        if not sketch.choices.choose(f"{name}.packs", packs):
            return None
    problem, tilings = answers[sketch.choices.choose_plan(name, near_best(costs))]
    return problem, sketch.choices.choose_plan(name, tilings)


@lru_cache(maxsize=32)
def _costed(query: _Query) -> dict[_Assignment, tuple[Problem, dict[Tiling, float]]]:
    """The promising assignments of axes to a kernel, with the costs of their promising tilings."""
    problems, shared = dict(_problems(query)), query.shared
    own_passes = sum(volume(nest.axes) for nest in query.feeders) * _OWN_PASS
    extra = {key: 0 if key.inlines else own_passes for key in problems}
    answers = {}
    for key in sorted(problems, key=lambda key: problems[key].least_cost + extra[key])[:_SHORTLIST]:
        problem, ahead = problems[key], extra[key] / query.machine.cores
        tilings = problem.tilings(shared.tile if shared else 0)
        costs = {tiling: problem.cost(tiling, bool(shared)) + ahead for tiling in tilings}
        answers[key] = problem, near_best(costs)
    return answers


def _direct_cost(block: Contraction, machine: Machine) -> float | None:
    """The time without packing. That can win only if one input is already in L1, and the other's
    elements are reused too seldom to pay for a copy."""
    lanes = machine.lanes(block.nest.dtype)
    slowness = _UNPACKED * (1 if block.nest.dtype.is_float else 3)  # Integers have no fused step.
    for oriented in (block, block.swapped()) if block.is_product else ():
        row, columns = oriented.groups[Role.ROW][-1], oriented.groups[Role.COLUMN]
        is_contiguous = oriented.c.stride(columns[-1]) == oriented.b.stride(columns[-1]) == 1
        held = block.nest.footprint(oriented.b, [*columns, *block.nest.reducing])
        if is_contiguous and held <= machine.l1 // 2:
            vectors = min(ceildiv(columns[-1].size, lanes), 4)
            rows = min(row.size, 14, (machine.registers - 2) // vectors - 1)
            steps = volume(block.nest.axes) / min(columns[-1].size, vectors * lanes) / rows
            return steps * step_cycles(rows, vectors) * slowness / machine.cores
    return None


def _problems(query: _Query) -> Iterator[tuple[_Assignment, Problem]]:
    block, machine = query.block, query.machine
    kernels = list(block.kernels(dict(query.intrinsics)))
    if block.is_product and not any(query.insists_on(kernel) for kernel, _ in kernels):
        plain = max(kernel.speed or 0 for kernel, _ in _plain_kernels(block, machine, 1))
        has_rival = any((kernel.speed or 0) >= plain * _RIVAL for kernel, _ in kernels)
        kernels += _plain_kernels(block, machine, _PLAIN_CODE if has_rival else 1)
    for kernel, oriented in kernels:
        fed = {
            operand: nest
            for operand in (A, B)
            for nest in query.feeders
            if nest.outputs[0].buffer is oriented.operands[operand].buffer
        }
        for fused in _fusions(oriented, kernel, query.shared):
            label = kernel.name or "x".join(str(kernel.tile(role)) for role in ROLES[:2])
            counts = tuple(map(len, fused.values()))
            for inlined in (fed, {}) if fed else ({},):
                key = _Assignment(label, oriented.a is not block.a, counts, bool(inlined))
                problem = Problem(oriented, kernel, fused, inlined, machine)
                # An output that the block only adds to cannot be moved to a fresh buffer.
                if block.nest.block.init or not block.needs_reindex(C, problem.fused):
                    yield key, problem


def _fusions(
    block: Contraction, kernel: MicroKernel, shared: Shared | None
) -> Iterator[dict[Role, list[Axis]]]:
    """All of the depth is fused, and of the rows and the columns any number of inner axes."""
    options = []
    for role in ROLES:
        axes = block.groups[role]
        if all(digit.role is not role for digit in kernel.digits):
            options.append([axes[:0]])
            continue
        starts = [0] if role is Role.DEPTH else range(len(axes))
        options.append([axes[n:] for n in starts if not any(x.is_symbolic for x in axes[n + 1 :])])
    for rows, columns, depth in itertools.product(*options):
        if shared is not None:
            *outer, tiled = (block.nest.axes[position] for position in shared.axes)
            if rows != [tiled] or shared.tile % kernel.tile(Role.ROW) or set(outer) & {*columns}:
                continue
        is_all_depth = kernel.takes_any_depth or volume(depth) <= kernel.tile(Role.DEPTH)
        if is_all_depth or not kernel.has_init:
            yield dict(zip(ROLES, (rows, columns, depth), strict=True))


def _plain_kernels(
    block: Contraction, machine: Machine, discount: float
) -> Iterator[tuple[MicroKernel, Contraction]]:
    """Register tiles that leave room for a row of B, an element of A and a product."""
    for oriented in block, block.swapped():
        lanes = covering(volume(oriented.groups[Role.COLUMN]), machine.lanes(block.nest.dtype))
        for vectors in range(1, machine.registers // 8 + 1):
            rows = min((machine.registers - vectors - 2) // vectors, 12)
            height = volume(oriented.groups[Role.ROW])
            rows = ceildiv(height, ceildiv(height, rows)) if height < 4 * rows else rows
            cycles = step_cycles(rows, vectors)
            tile = Digit(Role.ROW, rows), Digit(Role.COLUMN, vectors * lanes)
            digits = Digit(Role.DEPTH, None), *tile
            yield MicroKernel("", digits, rows * vectors * lanes / cycles * discount), oriented
