"""Compiling the sweep's kernels for one platform, and running them all in one program."""

import multiprocessing
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

import tensorir
from support.sweep import values
from tensorir.codegen.llvm import jit
from tensorir.codegen.llvm.functions import write_module
from tensorir.codegen.llvm.writer import Module

_X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64"
_ARM = "llvm -mtriple=aarch64-linux-gnu"
_RISCV = "llvm -mtriple=riscv64-linux-gnu -mabi=lp64d -mattr=+m,+a,+f,+d,+c"

# A name -> the target, and the CPU that qemu emulates if the host cannot run it.
PLATFORMS = {
    "host": ("llvm", None),
    "x86-64": (_X86, "qemu64"),
    "x86-64-v2": (f"{_X86}-v2", "Nehalem"),
    "x86-64-v3": (f"{_X86}-v3", "max"),
    "x86-64-v4": (f"{_X86}-v4", None),
    "aarch64": (_ARM, "cortex-a72"),
    "aarch64-sve": (f"{_ARM} -mattr=+sve", "max,sve256=on"),
    "riscv64": (_RISCV, "rv64"),
    "riscv64-v": (f"{_RISCV},+v", "rv64,v=true,vext_spec=v1.0,vlen=128"),
}

_QEMU_CRASHED = "emulator crashed"


class Unavailable(Exception):
    """This machine cannot run a platform; the message says why."""


@dataclass
class Report:
    """A case is a pair of types, a kernel and a row length. It runs once at each guard page."""

    cases: int = 0
    kernels: int = 0  # that were compiled; pairs with the same LLVM IR share them
    failures: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)  # because qemu itself crashed


class Sweep:
    """`add` compiles the kernels of a pair of types, and `run` runs all that were added."""

    def __init__(self, platform):
        spec, cpu = PLATFORMS[platform]
        self.target = tensorir.Target(spec)
        arch, mismatch = self.target.arch, self.target.host_mismatch
        if mismatch and cpu is None:
            raise Unavailable(f"{mismatch}, and qemu cannot emulate it")
        self.emulator = [f"qemu-{arch}", "-cpu", cpu] if mismatch else []
        self._compiler = "cc" if arch == tensorir.Target().arch else f"{arch}-linux-gnu-gcc"
        if missing := [x for x in (self._compiler, *self.emulator[:1]) if not shutil.which(x)]:
            raise Unavailable(f"it needs {' and '.join(missing)}")
        self._objects, self._symbols, self._compiled, self._pairs = [], [], {}, []

    def add(self, source, destination, kernels):
        # LLVM's integers have no sign, so int32 to int8 is the same code as uint32 to uint8.
        key = self._llvm_ir(source, destination, kernels[:1]), tuple(kernels)
        if key not in self._compiled:
            self._compiled[key] = self._compile(source, destination, kernels)
        self._pairs.append((source, destination, zip(kernels, self._compiled[key], strict=True)))

    def _llvm_ir(self, source, destination, kernels):
        functions = (kernel.lowered(source, destination, self.target) for kernel in kernels)
        module = tensorir.IRModule({f"cast{i}": func for i, func in enumerate(functions)})
        return write_module(module, Module(self.target), module)[0].output.text()

    def _compile(self, source, destination, kernels):
        """Each kernel's position in the driver's table, or None if it makes LLVM crash."""
        positions = range(len(self._symbols), len(self._symbols) + len(kernels))
        exports = {f"kernel_cast{i}": f"cast_{position}" for i, position in enumerate(positions)}
        text = self._llvm_ir(source, destination, kernels)
        try:
            code = _worker().submit(jit.joined_object_code, [text], self.target, exports).result()
        except BrokenProcessPool:
            _worker.cache_clear()
            if len(kernels) == 1:
                return [None]
            halves = kernels[: len(kernels) // 2], kernels[len(kernels) // 2 :]
            return [x for half in halves for x in self._compile(source, destination, half)]
        self._objects.append(code)
        self._symbols += exports.values()
        return list(positions)

    def run(self):
        report, plan, names = Report(kernels=len(self._symbols)), [], []
        for source, destination, kernels in self._pairs:
            cases = []
            for kernel, position in kernels:
                for n in kernel.lengths:
                    name = f"{source} to {destination}, {kernel.form}, width {kernel.width}, n={n}"
                    report.cases += 1
                    if position is None:
                        report.failures.append(f"{name}: LLVM crashed")
                        continue
                    names.append(name)
                    cases.append(
                        (position, kernel.rows, n, *(kernel.transposed == x for x in "AB"))
                    )
            inputs, (results, defined) = values.inputs(source), values.expected(source, destination)
            header = np.int64([values.COUNT, inputs.itemsize, results.itemsize, len(cases)])
            plan += [x.tobytes() for x in (header, inputs, results, defined, np.int64(cases))]
        for name, verdict in zip(names, self._execute(b"".join(plan)), strict=True):
            if verdict == _QEMU_CRASHED:
                report.not_run.append(name)
            elif verdict:
                report.failures.append(f"{name}: {verdict}")
        return report

    def _execute(self, plan):
        """The driver's line for each case, which is empty if the case passed."""
        with tempfile.TemporaryDirectory() as folder:
            files = {f"{i}.o": code for i, code in enumerate(self._objects)}
            declared = "".join(f"int {symbol}(void);\n" for symbol in self._symbols)
            table = f"{declared}int (*const kernels[])(void) = {{{', '.join(self._symbols)}}};\n"
            files["table.c"] = table.encode()
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            driver = Path(__file__).with_name("driver.c")
            link = [self._compiler, "-O1", "-static", "-o", "sweep", driver, *files]
            subprocess.run(link, cwd=folder, check=True)
            command = [*self.emulator, Path(folder, "sweep")]
            output = subprocess.check_output(command, input=plan, stderr=subprocess.STDOUT).decode()
        # qemu 7.2 fails an assertion of its own on RISC-V's vector float-to-integer conversions.
        output = re.sub(r"(?m)^qemu.*Assertion.*\n(qemu.*\n)*.*", _QEMU_CRASHED, output)
        return [line for line in output.splitlines() if not line.startswith("qemu")]


@cache
def _worker():
    """LLVM aborts when it cannot select an instruction, so it runs in another process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
