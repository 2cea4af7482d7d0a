"""Capturing a build's warnings, so that they can be cached with it and issued again."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorir.target import system

# Warning filters are process-wide, and two threads would restore them in the wrong order.
_lock = system.fork_safe_lock()


@contextmanager
def captured_warnings(messages: list[str]) -> Iterator[None]:
    """Append this thread's `UserWarning`s to the list, regardless of the filters."""
    thread = threading.get_ident()

    def show(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is UserWarning and threading.get_ident() == thread:
            messages.append(str(message))
        else:
            usual(message, category, *place, **more)

    with _lock, warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show
        warnings.simplefilter("always", UserWarning)
        yield
