"""Schedule and compile a model's kernels: from the cache, or else in several processes at once."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

from tqdm import tqdm

from tensorir.artifact import cache
from tensorir.artifact.package import Package
from tensorir.auto.cost.machine import Machine
from tensorir.auto.tuning.worker_process import Process
from tensorir.driver import build as driver
from tensorir.driver.captured_warnings import captured_warnings
from tensorir.ir import IRModule, PrimFunc
from tensorir.ir.traverse import substmts
from tensorir.schedule import Schedule, Trace
from tensorir.script import parse
from tensorir.target import Target, system

_MOST_WORKERS = 7
_KERNELS_PER_WORKER = 4  # Starting a process takes as long as compiling two or three kernels.
_TIMEOUT = 3600


@dataclass(frozen=True)
class Compiled:
    """A kernel as the cache stores it."""

    func: PrimFunc  # before scheduling
    target: Target
    package: Package

    @cached_property
    def program(self) -> driver.Program:
        return driver.from_package(self.package, self.target)

    @cached_property
    def scheduled(self) -> PrimFunc:
        return parse(self.package.blobs["script"].decode())[self.func.name]

    @property
    def notes(self) -> list[str]:
        """What the planner warned of."""
        return list(self.package.contents.get("notes", ()))

    @cached_property
    def trace(self) -> Trace:
        return Trace.from_json(self.package.blobs["trace"].decode())


def compile_schedule(sch: Schedule, name: str, target: Target) -> Package:
    (func,) = sch.mod.functions.values()
    module, messages = IRModule({name: func}), list[str]()
    contents, blobs = driver.to_package(driver.compiled_program(module, target, True, messages))
    texts = {"script": module.script(), "trace": json.dumps(sch.trace.as_json())}
    return Package(
        {**contents, "warnings": messages}, {**blobs, **{k: x.encode() for k, x in texts.items()}}
    )


class Worker:
    """What a process does, this one included."""

    def compile(self, func: PrimFunc, spec: str, database: str | None) -> bytes:
        target, messages = Target(spec), list[str]()
        with captured_warnings(messages):  # A hit in the cache does not import the planner.
            sch = import_module("tensorir").auto_schedule(func, target, database=database)
        contents, blobs = compile_schedule(sch, func.name, target)
        return Package({**contents, "notes": messages}, blobs).to_bytes()


def compile_all(
    functions: Mapping[str, PrimFunc], target: Target, database: str | None, progress: bool
) -> dict[str, Compiled]:
    records = os.stat(database) if database else None
    key = (
        driver.machine_key(target),
        Machine.of(target),
        records and (database, records.st_mtime_ns, records.st_size),
    )
    entries = {name: cache.Entry("model kernel", func, key) for name, func in functions.items()}
    packages = {name: found for name, entry in entries.items() if (found := entry.read())}
    missing = [name for name in functions if name not in packages]
    # The longest come first, so that the processes finish together.
    pending = iter(sorted(missing, key=lambda name: -len([*substmts(functions[name].body)])))
    spec = str(target)

    def work(run: Callable[[PrimFunc, str, str | None], bytes | None]) -> None:
        while (name := next(pending, None)) is not None:
            if (data := run(functions[name], spec, database)) is None:
                return
            packages[name] = Package.from_bytes(data)
            entries[name].write(packages[name])
            bar.update()

    count = min(system.usable_cores() - 1, len(missing) // _KERNELS_PER_WORKER, _MOST_WORKERS)
    processes = [Process(f"{__name__}.Worker") for _ in range(count)]
    shown = None if progress and missing else True  # None shows it only in a terminal.
    with ExitStack() as stack:
        bar = stack.enter_context(
            tqdm(total=len(missing), desc="compiling", unit="kernel", disable=shown, leave=False)
        )
        for process in processes:
            stack.callback(process.close)
        threads = stack.enter_context(ThreadPoolExecutor(max(count, 1)))
        for process in processes:  # This runs before the threads are joined.
            stack.callback(process.interrupt)
        running = [threads.submit(work, _remotely(process)) for process in processes]
        work(Worker().compile)
        for future in running:
            future.result()
        # Where a process failed, compiling here raises the error with its own type.
        pending = iter([name for name in missing if name not in packages])
        work(Worker().compile)
    for name, package in packages.items():
        for message in package.contents["warnings"]:
            warnings.warn(f"in the kernel {name}: {message}", stacklevel=3)
    return {name: Compiled(func, target, packages[name]) for name, func in functions.items()}


def _remotely(process: Process) -> Callable[..., bytes | None]:
    return lambda *args: process.ask("compile", args, _TIMEOUT).value
