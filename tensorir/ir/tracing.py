"""Tells a user's Python code, which builds expressions, from the compiler, which compares nodes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_tracing = ContextVar("is_tracing", default=False)
is_tracing = _is_tracing.get


@contextmanager
def tracing(enabled: bool = True) -> Iterator[None]:
    """Wraps a call of a user's function that defines part of a program. Inside it, `if i == j` is
    an error, since it would look like a test of run-time values."""
    token = _is_tracing.set(enabled)
    try:
        yield
    finally:
        _is_tracing.reset(token)


def is_called_by_user() -> bool:
    """Whether the caller of the calling method is outside the compiler.

    A flag would not do: a user's function may call any part of the compiler while it is traced.
    """
    module = sys._getframe(2).f_globals.get("__name__") or ""
    return not module.startswith("tensorir.") or module.startswith("tensorir.intrinsics")
