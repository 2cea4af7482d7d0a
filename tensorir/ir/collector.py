"""Pauses Python's cyclic garbage collector while many nodes are created."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nodes form no cycles, but each full collection visits them all, which makes the time for a
    large program superlinear in its size."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
