"""Affine schedules: reading and writing their text, and finding a dependence that one reverses."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import islpy as isl

from tensorir.analysis.affine_nests import Statement, identifier
from tensorir.analysis.dependences import Conflict
from tensorir.analysis.polyhedra.model import Kinds, Model
from tensorir.analysis.polyhedra.notation import context, is_out_of_quota
from tensorir.arith import Guard, Poly
from tensorir.errors import ScheduleError
from tensorir.ir import Var

_MOST_DIMENSIONS = 48
_LARGEST = 2**31  # isl's quota counts operations, whatever the size of their numbers.
_FORM = re.compile(r"\s*(\[[^\]]*\]\s*->)?\s*\{([^{}]*)\}\s*")


class Part(NamedTuple):
    """Some instances of a statement, and when each runs. Times compare lexicographically."""

    statement: Statement
    times: isl.Map
    names: tuple[str, ...]  # of the loop for each dimension of the time, or ""


def write_schedule(
    model: Model, parts: Iterable[tuple[Statement, Guard, Sequence[tuple[str, Poly]]]]
) -> str:
    """The text for some parts, each with its condition and its named times."""
    notation, lines = model.notation, []
    for statement, guard, times in parts:
        taken = {*notation.values, *(name for name, _ in times)}
        names: dict[Var, str] = {}
        for var in statement.loops:
            names[var] = identifier(f"v{var.name}", {*taken, *names.values()})
        image = (f"{x} = " * bool(x) + notation.poly(value, names) for x, value in times)
        line = f"{model.names[statement]}[{', '.join(names.values())}] -> [{', '.join(image)}]"
        lines.append(f"{line} : {notation.guard(guard, names)}" if guard else line)
    return notation.enclosed("; ".join(lines))


def read_schedule(model: Model, text: str) -> list[Part]:
    """Raises `ScheduleError` unless the text gives every instance exactly one time."""
    usage = "; ".join(
        f"{name}[{', '.join(var.name for var in x.loops)}] -> [...]"
        for x, name in model.names.items()
    )
    hint = f"Write it as {model.notation.enclosed(usage)}."
    if (form := _FORM.fullmatch(text)) is None:
        raise ScheduleError("the schedule is not a map in isl's notation", hint=hint)
    if any(len(x) > 10 or int(x) >= _LARGEST for x in re.findall(r"\b[0-9]+", text)):
        raise ScheduleError(f"the schedule has a number that is not under {_LARGEST}")
    if unusual := re.search(r"['^#]", text):  # isl's primed names, powers and comments
        raise ScheduleError(f"a schedule cannot contain {unusual[0]}", hint=hint)
    lines = [line.strip() for line in form[2].split(";") if line.strip()]
    parts = [_part(model, form[1] or "", line, hint) for line in lines]
    for statement in model.statements:
        _require_partition(model, statement, [x for x in parts if x.statement is statement], hint)
    rank = max((len(part.names) for part in parts), default=0)
    return [_padded(part, rank) for part in parts if not part.times.is_empty()]


def _part(model: Model, parameters: str, line: str, hint: str) -> Part:
    try:
        times = isl.Map(f"{parameters} {{ {line} }}", context=context())
    except isl.Error:
        if is_out_of_quota():
            raise
        raise ScheduleError(f'isl cannot read "{line}"', hint=hint) from None
    name = times.get_tuple_name(Kinds.in_) if times.has_tuple_name(Kinds.in_) else None
    found = (x for x, own in model.names.items() if own == name)
    if (statement := next(found, None)) is None or times.dim(Kinds.in_) != len(statement.loops):
        raise ScheduleError(f'"{line}" does not name a block and all its loops', hint=hint)
    for position in range(times.dim(Kinds.param)):
        if (size := times.get_dim_name(Kinds.param, position)) not in model.notation.values:
            raise ScheduleError(f"the loops do not use a size named {size}", hint=hint)
    if (rank := times.dim(Kinds.out)) > _MOST_DIMENSIONS:
        raise ScheduleError(f"a time has more than {_MOST_DIMENSIONS} dimensions")
    names = tuple(times.get_dim_name(Kinds.out, n) or "" for n in range(rank))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ScheduleError(f'"{line}" has two dimensions named {repeated[0]}')
    times = times.flatten().reset_tuple_id(Kinds.in_).reset_tuple_id(Kinds.out)
    return Part(statement, times.intersect_domain(model.domains[statement]), names)


def _require_partition(model: Model, statement: Statement, parts: list[Part], hint: str) -> None:
    name, left = statement.block.name_hint, model.domains[statement]
    for part in parts:
        own = part.times.domain()
        if not part.times.is_single_valued() or not own.is_subset(left):
            raise ScheduleError(f'an instance of block "{name}" has several times')
        left = left.subtract(own).coalesce()
    if not left.is_empty():
        point, loops = left.sample_point(), enumerate(statement.loops)
        values = (f"{var.name}={point.get_coordinate_val(Kinds.set, n)}" for n, var in loops)
        raise ScheduleError(f'block "{name}" has no time at ({", ".join(values)})', hint=hint)


def _padded(part: Part, rank: int) -> Part:
    times = part.times.add_dims(Kinds.out, rank - len(part.names))
    for position in range(len(part.names), rank):
        times = times.fix_val(Kinds.out, position, isl.Val.zero(context()))
    return part._replace(times=times)


def race(model: Model, parts: Sequence[Part], loop: str) -> Conflict | None:
    """Two instances that conflict, in different iterations of one run of a loop."""
    inside = [(part, part.names.index(loop)) for part in parts if loop in part.names]
    for (a, depth), (b, other) in itertools.product(inside, repeat=2):
        dependence = model.dependences.get((a.statement, b.statement))
        if dependence is None or depth != other:
            continue
        outer, own = ([_until(part.times, stop) for part in (a, b)] for stop in (depth, depth + 1))
        together = outer[0].apply_range(outer[1].reverse())
        pairs = dependence.ordered.union(dependence.commuting).intersect(together)
        for apart in own[0].lex_lt_map(own[1]), own[0].lex_gt_map(own[1]):
            if not pairs.is_disjoint(apart):
                return model.example(a.statement, b.statement, pairs.intersect(apart))
    return None


def _until(times: isl.Map, depth: int) -> isl.Map:
    return times.project_out(Kinds.out, depth, times.dim(Kinds.out) - depth)


def reversed_dependence(model: Model, parts: Sequence[Part]) -> Conflict | None:
    """Two instances whose order matters, of which the later one does not get a later time."""
    for a, b in itertools.product(parts, repeat=2):
        if (dependence := model.dependences.get((a.statement, b.statement))) is not None:
            wrong = dependence.ordered.intersect(a.times.lex_ge_map(b.times))
            if not wrong.is_empty():
                return model.example(a.statement, b.statement, wrong)
    return None
