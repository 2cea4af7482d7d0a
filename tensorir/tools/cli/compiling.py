"""The `check`, `lower`, `explain`, `source` and `build` commands."""

from __future__ import annotations

import os
from argparse import Namespace

from tensorir.artifact.files import destination, save
from tensorir.auto.auto_schedule import auto_schedule
from tensorir.driver import build as driver
from tensorir.errors import TensorIRError, did_you_mean
from tensorir.ir import IRModule, PrimFunc
from tensorir.lowering.cpu.passes import stages
from tensorir.runtime import Kernel
from tensorir.target import Target
from tensorir.tools.check import check as check_program
from tensorir.tools.cli.output import Output
from tensorir.tools.cli.scripts import Script


def check(options: Namespace, output: Output) -> None:
    target = None if options.target is None else Target(options.target)
    for path in options.files:
        with output.collecting_errors():
            script = Script(path)
            with script.locating():
                problems = check_program(script.mod)
                if target is not None and not problems:
                    driver.lower(script.mod, target)
            faults = (TensorIRError(problem.message, place=problem.place) for problem in problems)
            output.errors += map(script.located, faults)


def lower(options: Namespace, output: Output) -> None:
    target, script = Target(options.target), Script(options.file)
    check_output(script, options.output)
    if options.to is not None and target.kind != "llvm":
        hint = "Leave out --to for the final form."
        raise TensorIRError("--to is supported only for CPU targets", hint=hint)
    with script.locating():
        mod = scheduled(script, target, options)
        if options.to is None:
            mod = driver.lower(mod, target)
        else:
            functions = {name: _after(options.to, mod[name], mod, target) for name in mod}
            mod = IRModule(functions, mod.attrs)
    deliver(mod, options, output)


def _after(wanted: str, func: PrimFunc, mod: IRModule, target: Target) -> PrimFunc:
    names = []
    for name, lowered in stages(func, mod, target, check_bounds=True):
        if name == wanted:
            return lowered
        names.append(name)
    hint = f"{did_you_mean(wanted, names)} They are, in order: {', '.join(names)}."
    raise TensorIRError(f'there is no pass "{wanted}"', hint=hint.strip())


def explain(options: Namespace, output: Output) -> None:
    script = Script(options.file)
    names = [name for name, func in script.mod.functions.items() if not func.private]
    if options.function is not None:
        names = [script.function(options.function).name]
    kernel = _built(script, options)
    texts = output.data["explanations"] = {name: kernel[name].explain() for name in names}
    output.lines.append("\n\n".join(texts.values()))


def source(options: Namespace, output: Output) -> None:
    script = Script(options.file)
    check_output(script, options.output)
    text = _built(script, options).get_source(options.format).rstrip("\n")
    output.data["source"] = f"{text}\n"
    if options.output is None:
        output.lines.append(text)
    else:
        save(options.output, f"{text}\n".encode())


def build(options: Namespace, output: Output) -> None:
    script, library = Script(options.file), destination(options.output)
    _built(script, options).export_library(library)
    output.data |= {"library": str(library), "header": str(library.with_suffix(".h"))}


def _built(script: Script, options: Namespace) -> Kernel:
    target = Target(options.target)
    with script.locating():
        return driver.build(scheduled(script, target, options), target)


def scheduled(script: Script, target: Target, options: Namespace) -> IRModule:
    if options.auto or options.database is not None:
        return auto_schedule(script.mod, target, database=options.database).mod
    return script.mod


def deliver(mod: IRModule, options: Namespace, output: Output) -> None:
    """Write the resulting program to --output, or print it."""
    output.data["script"] = text = mod.script() + "\n"
    if options.output is None:
        output.script = text
    else:
        save(options.output, text.encode())


def check_output(script: Script, path: str | None) -> None:
    """Check the path early. It must not be the script itself, whose comments would be lost."""
    if path is None:
        return
    target = destination(path)
    if target.is_file() and os.path.exists(script.name) and target.samefile(script.name):
        raise TensorIRError(f"the output would replace the script itself, {script.name}")
