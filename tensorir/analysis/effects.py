"""What a call may read and write: from the table in `ir.calls`, or from the callee's summary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorir.ir import Buffer, Call, DType, Expr, PrimFunc, StringImm, Var, build, calls
from tensorir.ir.pointers import pointer_arguments
from tensorir.ir.rewrite import Substitution, as_data
from tensorir.ir.traverse import variables


class Reach(NamedTuple):
    """What a call does through one pointer.

    `mask` has READ and WRITE bits. The call stays within `extent`, a buffer that starts at the
    pointer, and writes all of it if `fills`. With no extent it may access the whole allocation.
    """

    mask: int
    extent: Buffer | None = None
    fills: bool = False


class Summary(NamedTuple):
    """What a function does through each parameter, and whether it accesses external state."""

    func: PrimFunc
    reaches: tuple[Reach, ...]
    touches_world: bool
    leaks: bool  # whether it stores or returns a pointer


@dataclass(frozen=True, eq=False)
class Context:
    """What the analysis of one function needs to know about the rest of its module.

    The keys of `aliases` are the pairs of parameter positions that a caller may alias. The value
    says whether the two then always get the same pointer.
    """

    callees: Mapping[str, Summary] = field(default_factory=dict)
    aliases: Mapping[tuple[int, int], bool] = field(default_factory=dict)
    is_called: bool = False


ALONE = Context()


def callee_of(call: Call) -> str | None:
    """The name of the function that a call runs, which may be in the module."""
    match call:
        case Call("call_func" | "call_extern", (StringImm(name), *_)):
            return name
    return None


def effects_of(call: Call, context: Context) -> tuple[dict[int, Reach], bool]:
    """Each pointer argument's reach, by position, and whether the call uses external state."""
    summary = context.callees.get(callee_of(call) or "")
    if summary is not None and len(summary.reaches) == len(call.args) - 1:
        pairs = zip(summary.func.params, call.args[1:], strict=True)
        values = {param: as_data(arg) for param, arg in pairs if isinstance(param, Var)}
        reaches = {n: _for_call(summary.reaches[n - 1], values) for n, _ in pointer_arguments(call)}
        return reaches, summary.touches_world
    entry = calls.effects(call)
    extent = None
    if entry.size is not None and entry.size < len(call.args):
        extent = build.new_buffer("bytes", DType("uint8"), [as_data(call.args[entry.size])])
    reaches = {}
    for count, (position, _) in enumerate(pointer_arguments(call) if entry.masks else ()):
        mask = entry.mask(count)
        reaches[position] = Reach(mask, extent, extent is not None and mask == calls.WRITE)
    return reaches, entry.touches_world


def _for_call(reach: Reach, values: Mapping[Var, Expr]) -> Reach:
    """Express the callee's sizes in the caller's terms. An omitted `elem_offset` is 0."""
    if reach.extent is None:
        return reach
    offset = reach.extent.elem_offset
    known = {offset: build.const(0, offset.dtype), **values} if isinstance(offset, Var) else values
    if not known.keys() >= {*variables(*reach.extent.layout)}:
        return Reach(reach.mask)
    return reach._replace(extent=Substitution(known).declared(reach.extent))
