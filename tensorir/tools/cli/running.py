"""The `run`, `bench` and `tune` commands."""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from collections.abc import Collection, Mapping

import numpy as np

from tensorir.artifact.files import save
from tensorir.auto.tuning import tune as tuning
from tensorir.auto.tuning.history import TuningHistory
from tensorir.driver.build import build
from tensorir.errors import ArgumentError, KernelError, suggest
from tensorir.graph.ir.sizes import printable
from tensorir.ir import VOID, PrimFunc
from tensorir.ir.arrays import Array
from tensorir.runtime import Timing
from tensorir.runtime.gpu_kernel import device_name
from tensorir.target import Target
from tensorir.target.system import killed_by_ctrl_c
from tensorir.testing.arguments import Integers, unknowns, with_defaults
from tensorir.tools.cli.compiling import check_output, deliver, scheduled
from tensorir.tools.cli.output import Output
from tensorir.tools.cli.scripts import Script
from tensorir.tools.cli.values import as_npy, read_numbers, read_values
from tensorir.tools.measure import arguments_with, measure


def run(options: Namespace, output: Output) -> None:
    target, script = Target(options.target), Script(options.file)
    func = script.function(options.function)
    sizes, arrays = read_values(options.values, func)
    paths = _output_paths(options.output, func, script)
    check_device(target, options.emulate)
    with script.locating(func.name):
        kernel = build(scheduled(script, target, options), target)[func.name]
        written = {func.params[i].name for i in kernel._entry_function().signature.written}
        _require_inputs(func, sizes, {*arrays, *written})
        values = arguments_with(func, sizes, arrays, Integers())
        arguments = {param.name: value for param, value in zip(func.params, values, strict=True)}
        for name in written - arrays.keys():
            arguments[name][...] = 0
        if options.emulate:
            kernel.emulate(*arguments.values())
        else:
            with killed_by_ctrl_c():
                result = kernel(*arguments.values())

    shown = {name: x for name, x in arguments.items() if name in paths or name in written}
    deliver_arrays(shown, paths, options, output)
    if func.ret_type is not VOID and not options.emulate:
        output.data["result"] = _as_json(result)
        output.lines.append(f"returned {result}")


def deliver_arrays(
    arrays: Mapping[str, Array], paths: Mapping[str, str], options: Namespace, output: Output
) -> None:
    """Save the arrays that have a path, and print the others."""
    outputs = output.data["outputs"] = {}
    for name, array in arrays.items():
        if name in paths:
            save(paths[name], as_npy(array))
            shown: dict[str, object] = {"file": paths[name]}
        else:
            shown = {"values": _as_json(array.tolist())} if options.json else {}
            prefix = f"{printable(name)} = "
            output.lines.append(prefix + np.array2string(array, separator=", ", prefix=prefix))
        outputs[name] = {"dtype": array.dtype.name, "shape": array.shape, **shown}


def _output_paths(pairs: list[tuple[str, str]], func: PrimFunc, script: Script) -> dict[str, str]:
    buffers = [buffer.name for buffer in func.buffers]
    for name, path in pairs:
        if name not in buffers:
            hint = suggest(name, buffers)
            raise ArgumentError(f'{func.name} has no buffer "{name}"', hint=hint)
        check_output(script, path)
    paths = dict(pairs)
    if len(set(paths.values())) < len(pairs):
        raise ArgumentError("--output names a buffer or a file twice")
    return paths


def check_device(target: Target, emulates: bool) -> None:
    if emulates and target.kind != "cuda":
        raise ArgumentError("only CUDA can be emulated", hint="Add --target cuda.")
    if target.kind == "cuda" and not emulates:
        try:
            device_name(target)
        except KernelError as error:
            hint = "With --emulate, `run` runs the CUDA source on the CPU."
            raise KernelError(error.cause, hint=hint) from None


def _require_inputs(func: PrimFunc, sizes: Mapping[str, float], buffers: Collection[str]) -> None:
    """Missing arrays are reported first, because they may supply the missing sizes."""
    missing = {x.name: f"{x.name}.npy" for x in func.buffers if x.name not in buffers}
    missing = missing or {name: "NUMBER" for name in unknowns(func) if name not in sizes}
    if missing:
        hint = f"Add {' '.join(f'{name}={value}' for name, value in missing.items())}."
        raise ArgumentError(f"{func.name} needs a value for {', '.join(missing)}", hint=hint)


def _as_json(value: object) -> object:
    """JSON has no infinities or NaN, so they become the strings "inf", "-inf" and "nan"."""
    if isinstance(value, list):
        return [*map(_as_json, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def bench(options: Namespace, output: Output) -> None:
    target, script = Target(options.target), Script(options.file)
    func = script.function(options.function)
    sizes, arrays = read_values(options.values, func)
    sizes = with_defaults(func, sizes)
    check_device(target, emulates=False)
    with script.locating(func.name):
        kernel = build(scheduled(script, target, options), target)[func.name]
        with killed_by_ctrl_c():
            timing = measure(kernel, func, sizes, arrays, options.repeat)
    output.data["function"] = func.name
    deliver_timing(func.name, sizes, timing, output)


def deliver_timing(title: str, sizes: Mapping[str, float], timing: Timing, output: Output) -> None:
    seconds = {name: getattr(timing, name) for name in ("median", "min", "mean", "max", "std")}
    calls = timing.number * len(timing.results)
    output.data |= {"values": sizes, "seconds": seconds, "calls": calls}
    at = ", ".join(f"{printable(name)}={value}" for name, value in sizes.items())
    output.lines.append(f"{title}{f' at {at}' if at else ''}: {timing}")


def tune(options: Namespace, output: Output) -> None:
    target, script = Target(options.target), Script(options.file)
    sizes, history = read_numbers(options.values, script.mod), TuningHistory()
    check_output(script, options.output)
    shows_progress = sys.stderr.isatty()
    with script.locating():
        sch = tuning.tune(
            *(script.mod, target, options.trials, options.database, options.seed),
            sizes=sizes,
            progress=shows_progress,
            history=history,
        )
    deliver(sch.mod, options, output)
    output.data["trace"] = sch.trace.as_json()
    output.data["functions"] = {
        name: {key: getattr(found, key) for key in ("trials", "seconds", "model_seconds")}
        for name, found in history.outcomes.items()
    }
    if not shows_progress:  # The bar shows the same. As comments, these keep the script valid.
        output.lines += (f"# {name}: {found}" for name, found in history.outcomes.items())
