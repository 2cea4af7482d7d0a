"""The `explain`, `build`, `run`, `bench` and `tune` commands, for an ONNX model."""

from __future__ import annotations

import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import perf_counter

from tensorir import graph
from tensorir.artifact.files import destination
from tensorir.codegen.export.library import checked_file
from tensorir.errors import ArgumentError, BuildError, TensorIRError, suggest
from tensorir.graph.backend.built import BuiltModel
from tensorir.graph.ir.sizes import printable
from tensorir.graph.runtime import weights_file
from tensorir.ir.arrays import Array
from tensorir.runtime import Timing
from tensorir.runtime.call.timing import take_samples
from tensorir.target import Target
from tensorir.target.system import killed_by_ctrl_c
from tensorir.tools.cli.model_inputs import Inputs
from tensorir.tools.cli.output import Output
from tensorir.tools.cli.running import check_device, deliver_arrays, deliver_timing

_BENCH_SECONDS = 0.5
_LONGEST_STEM = 100


def explain(options: Namespace, output: Output) -> None:
    model = _built(_imported(options), options)
    if options.function not in (None, *model.kernels):
        hint = suggest(options.function, model.kernels)
        raise ArgumentError(f'the model has no kernel "{options.function}"', hint=hint)
    text = model.explain(options.function)
    output.data["explanations"] = {options.function or "model": text}
    output.lines.append(text)


def build(options: Namespace, output: Output) -> None:
    library = checked_file(options.output)
    weights = library.with_suffix(weights_file.SUFFIX)
    weights_file.require_ours(destination(weights))
    if Target(options.target).gpu:
        raise BuildError("only a model for a CPU can be exported")
    _built(_imported(options), options).export_library(library)
    files = {"library": library, "header": library.with_suffix(".h"), "weights": weights}
    output.data |= {key: str(path) for key, path in files.items()}


def run(options: Namespace, output: Output) -> None:
    check_device(Target(options.target), options.emulate)
    imported = _imported(options)
    inputs, names = Inputs(imported, options.values), [name for name, _ in imported.outputs]
    paths = _output_paths(names, options)
    model = _built(imported, options)
    call = model.emulate if options.emulate else model
    with killed_by_ctrl_c():
        results = inputs.passed_to(lambda arrays: call(*arrays))
    if inputs.random:
        listed = ", ".join(map(printable, inputs.random))
        hint = "Give an input as NAME=FILE.npy."
        output.warnings.append(TensorIRError(f"used random values for {listed}", hint=hint))
    deliver_arrays(dict(zip(names, results, strict=True)), paths, options, output)


def _output_paths(names: Sequence[str], options: Namespace) -> dict[str, str]:
    paths = dict[str, str](options.output)
    for name in paths.keys() - names:
        hint = suggest(name, [*map(printable, names)])
        raise ArgumentError(f'the model has no output "{name}"', hint=hint)
    if len({*map(os.path.abspath, paths.values())}) < len(options.output):
        raise ArgumentError("--output names an output or a file twice")
    if options.save is not None:
        try:
            Path(options.save).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TensorIRError(
                f"cannot make the folder {options.save}: {error.strerror}"
            ) from None
        # Some file systems ignore case.
        taken = {os.path.abspath(path).lower() for path in paths.values()}
        for name in (name for name in names if name not in paths):
            # A name comes from the model, so it must not choose a folder or hide a file.
            stem = re.sub(r"^[.-]|[^\w.-]|^$", "_", name[:_LONGEST_STEM], flags=re.ASCII)
            path, copies = os.path.join(options.save, f"{stem}.npy"), 1
            while os.path.abspath(path).lower() in taken:
                path = os.path.join(options.save, f"{stem}_{(copies := copies + 1)}.npy")
            taken.add(os.path.abspath(path).lower())
            paths[name] = path
    for path in paths.values():
        _check_output(path, options)
    return paths


def bench(options: Namespace, output: Output) -> None:
    check_device(Target(options.target), emulates=False)
    if options.page is not None:
        _check_output(options.page, options)
    imported = _imported(options)
    inputs = Inputs(imported, options.values)
    model = _built(imported, options)
    timing = _timed(model, inputs, options.repeat)
    deliver_timing(Path(options.file).name, inputs.sizes, timing, output)
    if options.profile or options.page is not None:
        profile = inputs.passed_to(lambda arrays: model.profile(*arrays))
        output.data["profile"] = [row._asdict() for row in profile]
        if options.profile:
            output.lines += "", str(profile)
        if options.page is not None:
            profile.save(options.page)


def tune(options: Namespace, output: Output) -> None:
    check_device(Target(options.target), emulates=False)
    _check_output(options.database, options)
    imported = _imported(options)
    inputs = Inputs(imported, options.values)
    planned = graph.build(imported, options.target)
    tuned = planned.tuned(
        options.trials, options.database, sizes=inputs.sizes, progress=sys.stderr.isatty()
    )
    before, after = _timed(planned, inputs), _timed(tuned, inputs)
    deliver_timing(Path(options.file).name, inputs.sizes, after, output)
    output.data["untuned_seconds"] = before.median
    output.lines.append(f"without tuning: {before}")


def _imported(options: Namespace) -> graph.Graph:
    if len(shapes := dict(options.shape)) < len(options.shape):
        raise ArgumentError("--shape gives a name twice")
    try:
        return graph.from_onnx(options.file, shapes=shapes)
    except TensorIRError as error:
        if "shapes=" in error.hint + error.cause:
            error.hint = "Give a size as --shape NAME=8, or an input's shape as --shape NAME=1,8."
        raise


def _built(imported: graph.Graph, options: Namespace) -> BuiltModel:
    if options.database is not None and not os.path.isfile(options.database):
        cause = f"there is no database at {options.database}, so the cost model decides"
        warnings.warn(cause, stacklevel=1)
    return graph.build(imported, options.target, database=options.database)


def _timed(model: BuiltModel, inputs: Inputs, repeat: int = 10) -> Timing:
    def sample(arrays: Sequence[Array], number: int) -> float:
        start = perf_counter()
        for _ in range(number):
            model(*arrays)
        return perf_counter() - start

    with killed_by_ctrl_c():
        return inputs.passed_to(lambda x: take_samples(partial(sample, x), repeat, _BENCH_SECONDS))


def _check_output(path: str, options: Namespace) -> None:
    target = destination(path)
    if target.is_file() and os.path.exists(options.file) and target.samefile(options.file):
        raise TensorIRError(f"the output would replace the model itself, {options.file}")
