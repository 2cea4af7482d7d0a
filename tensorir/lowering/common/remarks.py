"""Optimization remarks: what the passes decide about loops, for `Kernel.explain`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorir.ir import For

LANE_SUFFIX = "_lane"  # of the loop over one vector of a long vectorized loop

_listener: ContextVar[dict[tuple[str, str], None]] = ContextVar("remarks")


@contextmanager
def collected() -> Iterator[dict[tuple[str, str], None]]:
    """Collect each loop's name and outcome, in order and without duplicates."""
    token = _listener.set({})
    try:
        yield _listener.get()
    finally:
        _listener.reset(token)


def remark(loop: For, outcome: str) -> None:
    if (remarks := _listener.get(None)) is not None:
        remarks[loop.loop_var.name.removesuffix(LANE_SUFFIX), outcome] = None
