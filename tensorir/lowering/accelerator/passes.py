"""The passes for an accelerator, in order."""

from __future__ import annotations

from typing import NamedTuple

from tensorir.analysis.effects import ALONE
from tensorir.analysis.summaries import model_of
from tensorir.ir import IRModule, PrimFunc, Var
from tensorir.lowering.accelerator.instructions import assign_units, mark_intrinsics
from tensorir.lowering.accelerator.scratchpads import Allocation, assign_addresses, double_buffered
from tensorir.lowering.common.allocations import Private, place_allocations, requested_alignments
from tensorir.lowering.common.bounds_checks import insert_bounds_checks, verify_bounds
from tensorir.lowering.common.concurrency import verify_concurrency
from tensorir.lowering.common.flatten import flatten
from tensorir.lowering.common.open_blocks import open_blocks
from tensorir.lowering.common.simplify import simplify
from tensorir.lowering.common.storage_checks import verify_storage
from tensorir.target.accelerator import Accelerator


class Lowered(NamedTuple):
    """Serial loops around instructions, each marked with its unit, on flat buffers with scratchpad
    addresses. It computes the same results as the source, and a CPU can run it."""

    func: PrimFunc
    placements: dict[Var, Allocation]  # by a buffer's data


def lower_for_accelerator(
    source: PrimFunc, module: IRModule, machine: Accelerator, check_bounds: bool
) -> Lowered:
    model = model_of(module)
    accesses, context = model.accesses(source.name), model.contexts[source.name]
    is_in_bounds = verify_bounds(source, accesses, context)
    verify_storage(source, accesses)
    func, private, _ = verify_concurrency(source, accesses)
    func = open_blocks(mark_intrinsics(func))
    if check_bounds and not is_in_bounds:
        func = insert_bounds_checks(func, context)
    func = simplify(_as_instructions(func, source, machine, private))
    return Lowered(*assign_addresses(func, machine, double_buffered(source)))


def require_runnable(source: PrimFunc, machine: Accelerator) -> None:
    """Run only the passes that check that every buffer fits and every statement has a unit."""
    func = _as_instructions(open_blocks(mark_intrinsics(source)), source, machine, {})
    assign_addresses(func, machine, double_buffered(source))


def _as_instructions(
    func: PrimFunc, source: PrimFunc, machine: Accelerator, private: Private
) -> PrimFunc:
    return flatten(
        assign_units(place_allocations(func, ALONE, requested_alignments(source), private), machine)
    )
