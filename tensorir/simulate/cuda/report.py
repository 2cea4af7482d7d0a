"""What the memory accesses of an emulated run would cost on a GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields

from tensorir.simulate.cuda.c_text import closing, code_only, line_at, shortened

_SHOWN_LINES = 10


@dataclass(frozen=True)
class Counts:
    """A request is one load or store by the lanes of a warp that execute it together."""

    shared_requests: int = 0
    bank_conflicts: int = 0  # wavefronts beyond the minimum for their access width
    global_requests: int = 0
    uncoalesced_accesses: int = 0  # those that touch more 32-byte sectors than their bytes need

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(getattr(self, x.name) + getattr(other, x.name) for x in fields(Counts)))


@dataclass(frozen=True)
class Emulation(Counts):
    """The totals over all launches, and the counts for each source line (numbered from 1).

    Accesses in a `__device__` function are attributed to the line of the kernel that calls it.
    """

    launches: int = 0
    lines: Mapping[int, Counts] = field(default_factory=dict, repr=False)
    source: str = field(default="", repr=False)

    def containing(self, text: str) -> Counts:
        """The sum over the lines that contain this text."""
        return self._sum({line_at(self.source, start) for start in self._find(text)})

    def inside(self, text: str) -> Counts:
        """The sum over each loop, branch or kernel whose header contains this text."""
        code, lines = code_only(self.source), set[int]()
        for start in self._find(text):
            opening = code.find("{", start)
            end = closing(code, opening) if opening >= 0 else start
            lines.update(range(line_at(code, start), line_at(code, end) + 1))
        return self._sum(lines)

    def _find(self, text: str) -> list[int]:
        """Text that is not found is an error, because counts of 0 would look like a good result."""
        starts = [found.start() for found in re.finditer(re.escape(text), self.source)]
        if not starts:
            raise ValueError(f'there is no "{text}" in the source')
        return starts

    def _sum(self, lines: Set[int]) -> Counts:
        return sum((counts for line, counts in self.lines.items() if line in lines), Counts())

    def __str__(self) -> str:
        summary = [
            _counted(self.launches, "launch", "es"),
            f"shared memory: {_counted(self.shared_requests, 'request')}, "
            f"{_counted(self.bank_conflicts, 'bank conflict')}",
            f"global memory: {_counted(self.global_requests, 'request')}, "
            f"{self.uncoalesced_accesses:,} uncoalesced",
        ]
        wasteful = [line for line in self.lines if line and self._waste(line)]
        worst = sorted(wasteful, key=self._waste, reverse=True)[:_SHOWN_LINES]
        if worst:
            summary.append(f"{'conflicts':>11} {'uncoalesced':>11} {'line':>6}")
        texts = self.source.split("\n")
        for line in sorted(worst):
            counts = self.lines[line]
            numbers = f"{counts.bank_conflicts:11,} {counts.uncoalesced_accesses:11,} {line:6}"
            summary.append(f"{numbers} | {shortened(texts[line - 1])}")
        if len(wasteful) > len(worst):
            summary.append(f"and {_counted(len(wasteful) - len(worst), 'more line')}")
        return "\n".join(summary)

    def _waste(self, line: int) -> int:
        return self.lines[line].bank_conflicts + self.lines[line].uncoalesced_accesses


def _counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"
