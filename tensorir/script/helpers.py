"""Connects the functions of `T` to the kernel that is being parsed.

A Python helper calls them directly, so no statement of the script receives their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from tensorir.errors import ScriptError
from tensorir.ir import Expr, Load, Stmt, Var
from tensorir.ir.tracing import is_tracing, tracing
from tensorir.script.load_order import LoadOrder
from tensorir.script.values import Value

V = TypeVar("V")


class Builder(Protocol):
    aliased: set[Var]
    loads: LoadOrder

    def statements(self) -> list[Stmt]: ...
    def perform_for_helper(self, value: object) -> None: ...
    def branch(self, condition: Expr) -> AbstractContextManager[None]: ...
    def arm(self, word: str) -> AbstractContextManager[None]: ...
    def across_rows(self, access: Load) -> Load: ...


_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)
current_builder = _builder.get


@contextmanager
def building(builder: Builder) -> Iterator[None]:
    token = _builder.set(builder)
    try:
        with tracing(False):
            yield
    finally:
        _builder.reset(token)


def performed(value: V) -> V:
    """If a helper has made a statement, add it to the kernel. Any other value is ignored."""
    if is_tracing() and (builder := current_builder()) is not None:
        builder.perform_for_helper(value)
    return value


def read(load: Load) -> Load:
    """Note when a helper reads an element."""
    if (builder := current_builder()) is not None:
        builder.loads.read(load)
    return load


def called(helper: Callable[..., V], arguments: Sequence[object], keywords: dict[str, Any]) -> V:
    if (builder := current_builder()) is None:
        with tracing():
            return helper(*arguments, **keywords)
    with builder.loads.call([*arguments, *keywords.values()]):
        with tracing():
            result = helper(*arguments, **keywords)
        return result if isinstance(result, Stmt) else builder.loads.settled(result)


class Branching(Value):
    """T.If(condition), or the T.Then() or T.Else() inside it."""

    noun = 'a branch, which belongs after "with"'

    def __init__(self, what: Expr | str) -> None:
        self._what = what

    def __enter__(self) -> None:
        if (builder := current_builder()) is None:
            raise ScriptError("T.If can only be used in a kernel, or in a function that it calls")
        what = self._what
        self._body = builder.arm(what) if isinstance(what, str) else builder.branch(what)
        self._body.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._body.__exit__(*error)
