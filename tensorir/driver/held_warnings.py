"""Holding a build's warnings back, so that they can be stored with it and given again."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorir.target import system

# Python's warning filters are the whole process's, and two threads would restore them wrongly.
_lock = system.fork_safe_lock()


@contextmanager
def held_warnings(messages: list[str]) -> Iterator[None]:
    """This thread's `UserWarning`s go into the list, whatever the filters say."""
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
