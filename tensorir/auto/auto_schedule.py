"""`auto_schedule`, and the arguments that it shares with `tune`."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterable

from tensorir.auto.choices import Choices, log
from tensorir.auto.cost.machine import Machine
from tensorir.auto.database import Database, Platform, Source, as_path
from tensorir.auto.decisions import apply_space, schedulable
from tensorir.auto.omissions import omissions
from tensorir.auto.replay import digest, replay, turn_to
from tensorir.auto.space import Rule, Space
from tensorir.errors import TensorIRError
from tensorir.intrin import TensorIntrin
from tensorir.ir import IRModule, PrimFunc
from tensorir.schedule import Schedule, Trace
from tensorir.target import Target, TargetSpec


def auto_schedule(
    mod_or_func: IRModule | PrimFunc,
    target: TargetSpec = "llvm",
    *,
    database: str | os.PathLike[str] | None = None,
    rules: Iterable[Rule] = (),
    intrinsics: Iterable[str] | None = None,
    space: Callable[[Schedule], object] | None = None,
) -> Schedule:
    """Schedule every function, without measuring anything; the same input gives the same trace.

    A function takes its best record in `database` that still replays, or else the decisions of the
    analytical model. Each of `rules` is called as `rule(sch, block, target)` before the built-in
    ones, and returns true if it has dealt with the block. `intrinsics` names those that may be
    used. `space(sch)` replaces all rules.
    """
    sch = Schedule(mod_or_func, seed=0)
    options = make_space(Target(target), rules, intrinsics, space)
    first, names = sch.func_working_on, schedulable(sch.mod)
    records = {} if database is None else _look_up(database, sch.mod, names, options)
    source, by_rules = sch.mod, []
    for name in names:
        turn_to(sch, name)
        recorded = _first_that_replays(records.get(name, []), sch, options)
        sch = recorded or apply_space(options, sch, Choices())
        by_rules += [name] if recorded is None and space is None else []
    turn_to(sch, first)
    for omission in omissions(source, sch, by_rules, options):
        warnings.warn(omission, stacklevel=2)
    return sch


def _look_up(
    database: object, mod: IRModule, names: list[str], space: Space
) -> dict[str, list[tuple[Source, str]]]:
    path = as_path(database)
    if not path.exists():
        warnings.warn(f"there is no database at {path}, so the cost model decides", stacklevel=3)
        return {}
    platform = Platform.here(space.machine.target)
    with Database(path, create=False) as records:
        return {name: records.best(digest(mod, name), platform) for name in names}


def _first_that_replays(
    records: list[tuple[Source, str]], sch: Schedule, space: Space
) -> Schedule | None:
    for source, text in records:
        # The record may need an intrinsic that is gone, or a step that is now refused.
        try:
            trace = Trace.from_json(text)
            used = [i.arguments.get("tensor_intrin") for i in trace.insts if i.name == "tensorize"]
            if space.intrinsics is None or all(name in space.intrinsics for name in used):
                return replay(trace, source, sch)
        except TensorIRError as error:
            log.info("a record no longer replays: %s", error)
    return None


def make_space(
    target: Target,
    rules: Iterable[Rule],
    intrinsics: Iterable[str] | None,
    function: Callable[[Schedule], object] | None,
) -> Space:
    _require_list("rules", rules, "functions")
    rules = tuple(rules)
    for rule in rules:
        _require_function("a rule", rule, "sch", "block", "target")
    if intrinsics is not None:
        _require_list("intrinsics", intrinsics, "names")
        intrinsics = tuple(intrinsics)
        for name in intrinsics:
            if not isinstance(name, str):
                raise TensorIRError(f"intrinsics must be names, but one is a {type(name).__name__}")
            TensorIntrin.get(name)
    if function is not None:
        _require_function("space", function, "sch")
        if rules or intrinsics is not None:
            raise TensorIRError(
                "space replaces all rules, so rules and intrinsics would have no effect",
                hint="Pass one or the other.",
            )
    return Space(Machine.of(target), rules, intrinsics, function)


def _require_list(name: str, value: object, items: str) -> None:
    if isinstance(value, str) or not isinstance(value, Iterable):
        hint = "Put a single one in a list." if isinstance(value, str) or callable(value) else ""
        cause = f"{name} must be a list of {items}, but is a {type(value).__name__}"
        raise TensorIRError(cause, hint=hint)


def _require_function(role: str, value: object, *parameters: str) -> None:
    wanted = f"{role} must be a function of ({', '.join(parameters)})"
    if not callable(value):
        raise TensorIRError(f"{wanted}, but is a {type(value).__name__}")
    try:
        inspect.signature(value).bind(*parameters)
    except TypeError as error:
        raise TensorIRError(f"{wanted}, but a call gives: {error}") from None
    except ValueError:  # A built-in function need not have a signature.
        pass
