"""Queries that LLVM answers only by printing or by aborting, and that so run in a child process."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from tensorir.errors import BuildError
from tensorir.target import system

_SCRIPT = Path(__file__).with_name("_llvm_probe_main.py")
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class LlvmMachine:
    """A target in LLVM's terms."""

    triple: str
    cpu: str
    attributes: str = ""  # such as "+avx2,-fma"
    abi: str = ""


@cache
def known_names(triple: str) -> tuple[frozenset[str], frozenset[str]]:
    """The CPUs and the features that LLVM has for an architecture."""
    _, listing = _ask("help", LlvmMachine(triple, "help"), ())
    cpus, found, features = listing.partition("Available features")
    if not found:
        raise BuildError(f'LLVM cannot build for "{triple}": {_reason(listing)}')
    name = re.compile(r"^  (\S+) +- ", re.MULTILINE)
    return frozenset(name.findall(cpus)), frozenset(name.findall(features))


@cache
def enabled_features(machine: LlvmMachine, candidates: frozenset[str]) -> frozenset[str]:
    """The candidates that the machine's CPU and attributes imply."""
    answers, errors = _ask("features", machine, sorted(candidates))
    if not answers:
        raise BuildError(f'LLVM cannot build for "{machine.cpu}" as described: {_reason(errors)}')
    return candidates & frozenset(answers[0].split())


def first_failure(machine: LlvmMachine, modules: Sequence[str]) -> tuple[int, str] | None:
    """The position of the first module that LLVM cannot compile, and LLVM's reason."""
    answers, errors = _ask("compile", machine, modules)
    return None if len(answers) == len(modules) else (len(answers), _reason(errors))


def _ask(question: str, machine: LlvmMachine, items: Sequence[str]) -> tuple[list[str], str]:
    """The answers that the child printed before it exited, and its standard error."""
    system.require_posix()
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(_SCRIPT)],
            input=json.dumps({"question": question, "items": items, **asdict(machine)}),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"could not run LLVM in a child process: {error}") from None
    answers = re.findall(r"^answer:(.*)$", child.stdout, re.MULTILINE)
    return answers, child.stderr


def _reason(errors: str) -> str:
    reason = re.search(r"(?:error|LLVM ERROR): (.*)", errors) or re.search(r"(\S.*)", errors)
    return reason[1][:200] if reason else "LLVM crashed"
