"""The compiler's output for a GPU: source text, and the host code of each function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorir.ir import Expr, PrimFunc, Var
from tensorir.target import Target

STATUS_WORDS = 3  # int64 words: the failed check's number plus one, an index and its extent


@dataclass(frozen=True)
class Launch:
    """A call of one kernel of the source.

    Each of `args` is a scalar of its type (a bool as a byte, a 16-bit float as its bits), or the
    `data` of a parameter or a temporary. If it `reports`, a pointer to the status follows them. In
    OpenCL, dynamic shared memory is one more argument after that, unless it is the constant 0.
    """

    kernel: str
    grid: tuple[Expr, Expr, Expr]  # With an extent of 0 or less, nothing is launched.
    block: tuple[int, int, int]
    dynamic_shared_bytes: Expr
    static_shared_bytes: int
    args: tuple[Var, ...]
    reports: bool


@dataclass(frozen=True)
class HostFunction:
    """A lowered function. Each outermost `launch_thread` loop is a launch, keyed by its id.

    The rest is host code: `Allocate` (a flat temporary on the device), `DeclBuffer`, `Bind`, `For`,
    `If`, `Assert` and `Attr`, whose expressions are scalar and access no memory.
    """

    func: PrimFunc
    launches: Mapping[int, Launch]
    written: frozenset[int]  # the positions of the parameters that it may store to
    alignments: Mapping[Var, int]  # in bytes, of each `data` that is accessed in vectors


class Check(str):
    """The message of an assertion in a kernel."""


class BoundsCheck(Check):
    """The message of a check that reports an index and an extent too."""


@dataclass(frozen=True)
class DeviceProgram:
    """The status buffer starts as zeros, and the first check that fails in a kernel writes it."""

    target: Target
    source: str
    functions: Mapping[str, HostFunction]
    entry: str | None
    checks: tuple[Check, ...]

    @property
    def launches(self) -> list[Launch]:
        return [launch for host in self.functions.values() for launch in host.launches.values()]
