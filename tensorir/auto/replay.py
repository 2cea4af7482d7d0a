"""Replay a trace on a structurally equal function, whose names may all differ."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from tensorir.auto.database import Source
from tensorir.errors import ScheduleError
from tensorir.ir import Block, IRModule, PrimFunc, structural_equal, structural_hash
from tensorir.ir.traverse import callees, defined_buffers, substmts
from tensorir.schedule import Schedule, Trace


def reachable(mod: IRModule, name: str) -> list[str]:
    """A function, and then those that it calls at any depth."""
    names = [name]
    for caller in names:
        called = callees(mod[caller].body, "call_func")
        names += [callee for callee in called if callee in mod.functions and callee not in names]
    return names


def digest(mod: IRModule, name: str) -> str:
    """The database key of a function: a structural hash of it and its callees."""
    func, *others = (mod[part] for part in reachable(mod, name))
    return f"{structural_hash((func, *others) if others else func):016x}"


def extract(mod: IRModule, name: str) -> Source:
    """A function with its callees, made public so that it can be built and timed."""
    functions = {part: mod[part] for part in reachable(mod, name)}
    functions[name] = replace(mod[name], private=False)
    return Source(name, IRModule(functions, mod.attrs).script())


def open_schedule(source: Source) -> Schedule:
    from tensorir.script import parse  # Scheduling without a database needs no parser.

    sch = Schedule(parse(source.script), seed=0)
    turn_to(sch, source.function)
    return sch


def turn_to(sch: Schedule, name: str | None) -> None:
    """Call `work_on`, unless that is already the current function."""
    if name is not None and name != sch.func_working_on:
        sch.work_on(name)


def replay(trace: Trace, source: Source, sch: Schedule, *, is_trusted: bool = False) -> Schedule:
    """A copy of `sch`, with a trace recorded on `source` applied to its current function.

    A step may name a block or a buffer that an earlier step created. So if the names differ, both
    functions take each step, and a name is translated by its position.

    Steps that were recorded under `unchecked` are checked, unless the trace `is_trusted`: the
    caller's own rules have just produced it.
    """
    sch, twin = sch.copy(), open_schedule(source)
    if not structural_equal(_current(twin), _current(sch)):
        raise ScheduleError("the record is for a different program")
    is_renamed = names_in(_current(twin)) != names_in(_current(sch))
    ours: dict[str, object] = {}
    theirs: dict[str, object] = {}
    for inst in trace.insts:
        if inst.name == "work_on":
            continue
        arguments = dict(inst.arguments)
        if arguments.get("func_name"):
            arguments["func_name"] = sch.func_working_on
        with ExitStack() as stack:
            if is_trusted and not inst.is_checked:
                stack.enter_context(twin.unchecked())
                stack.enter_context(sch.unchecked())
            if is_renamed:
                arguments = _translated(arguments, _current(twin), _current(sch))
                inst.apply(twin, theirs)
            replace(inst, arguments=arguments).apply(sch, ours)
    return sch


def _current(sch: Schedule) -> PrimFunc:
    return sch.mod[sch.func_working_on or ""]


def names_in(func: PrimFunc) -> tuple[list[str], list[str]]:
    stmts = list(substmts(func.body))
    buffers = [*func.buffers, *(buffer for stmt in stmts for buffer in defined_buffers(stmt))]
    return [s.name_hint for s in stmts if isinstance(s, Block)], [b.name for b in buffers]


def _translated(arguments: Mapping[str, object], old: PrimFunc, new: PrimFunc) -> dict[str, object]:
    blocks, buffers = (
        dict(zip(before, after, strict=False))
        for before, after in zip(names_in(old), names_in(new), strict=True)
    )

    def translated(key: str, value: object) -> object:
        names = blocks if key == "name" or "block" in key else buffers if "buffer" in key else {}
        if isinstance(value, list):
            return [translated(key, item) for item in value]
        return names.get(value, value) if isinstance(value, str) else value

    return {key: translated(key, value) for key, value in arguments.items()}
