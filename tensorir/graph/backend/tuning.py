"""Share a budget of trials among a model's kernels, by their time."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np

from tensorir.auto.tuning.tune import tune
from tensorir.errors import ArgumentError, BuildError, suggest
from tensorir.graph.backend.plan import Plan
from tensorir.graph.backend.reports import Profile
from tensorir.graph.runtime.interface import ModelInterface, Sizes
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import Var
from tensorir.ir.arrays import Array
from tensorir.schedule import Schedule
from tensorir.target import Target

_FEWEST_TRIALS = 4  # Fewer would only measure the planner's own schedule and its neighbours.


def sample_inputs(interface: ModelInterface, given: Mapping[str, int]) -> list[Array]:
    """Inputs with the given symbolic sizes. Integers are 0, which is a valid index."""
    names = [symbol.name for symbol in interface.symbols]
    for name in given.keys() - names:
        raise BuildError(f'the model has no symbolic size "{name}"', hint=suggest(name, names))
    if missing := [name for name in names if name not in given]:
        hint = f"Pass sizes={{{', '.join(f'{name!r}: ...' for name in names)}}}."
        raise BuildError(f"measuring the model needs a value for the size {missing[0]}", hint=hint)
    values: dict[Var, int] = {symbol: given[symbol.name] for symbol in interface.symbols}
    if not all(isinstance(value, int) and value >= 0 for value in values.values()):
        raise ArgumentError(f"sizes must be counts, but are {dict(given)}")
    known, random, inputs = Sizes(values), np.random.default_rng(0), []
    for spec in interface.inputs:
        shape = known.shape(spec.shape)
        array = random.uniform(-1, 1, shape) if spec.dtype.is_float else np.zeros(shape)
        inputs.append(np.array(array, numpy_type(spec.dtype)))
    for symbol, binding in interface.symbols.items():
        if binding.axis is None:
            inputs[binding.input][...] = values[symbol]
    return inputs


def share_trials(profile: Profile, trials: int) -> dict[str, int]:
    """In proportion to time, among as many of the heaviest kernels as get a useful number."""
    rows = list(profile.rows)
    while len(rows) > 1 and trials * rows[-1].share < _FEWEST_TRIALS * sum(x.share for x in rows):
        rows.pop()
    total = sum(row.share for row in rows)
    shares = {row.kernel: int(trials * row.share / total) for row in rows[1:]}
    return {rows[0].kernel: trials - sum(shares.values()), **shares} if rows else {}


def tune_kernels(
    plan: Plan,
    profile: Profile,
    target: Target,
    trials: int,
    database: str | os.PathLike[str] | None,
    progress: bool,
) -> dict[str, Schedule]:
    found, known = {}, Sizes(profile.symbols)
    for name, count in share_trials(profile, trials).items():
        function, step = plan.functions[name], next(x for x in plan.steps if x.kernel == name)
        sizes = {
            x.name: known[size] for x, size in zip(function.size_variables, step.sizes, strict=True)
        }
        found[name] = tune(function.func, target, count, database, sizes=sizes, progress=progress)
    return found
