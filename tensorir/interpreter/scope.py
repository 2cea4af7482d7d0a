"""Variable slots of a running function, and source locations for its errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tensorir.errors import KernelError
from tensorir.interpreter.scalars import Value
from tensorir.ir import Buffer, Expr, PrimFunc, Stmt, Var, printer

Frame: TypeAlias = list[Value]  # one call's variables and views, by slot
Closure: TypeAlias = Callable[[Frame], Value]
Callee: TypeAlias = Callable[[list[list[Value]]], list[Value]]  # lanes of each argument -> lanes


@dataclass(frozen=True, slots=True)
class Site:
    """A node, with its enclosing function and block."""

    func: PrimFunc
    block: str | None
    node: Expr | Stmt | None

    @property
    def actor(self) -> str:
        return f'function "{self.func.name}"' if self.block is None else f'block "{self.block}"'

    def error(self, cause: str, hint: str = "") -> KernelError:
        if self.node is None:
            return KernelError(cause, hint=hint)
        return KernelError(cause, place=lambda: printer.excerpt(self.func, [self.node]), hint=hint)


class Scope:
    """The names visible at the point of a function that is being translated, and their slots."""

    def __init__(self, func: PrimFunc, callee: Callable[[str], Callee]) -> None:
        self.func = func
        self.callee = callee
        self.block: str | None = None
        self.frame_size = 0
        self._slots: dict[Var | Buffer, int] = {}
        self._hidden: list[tuple[Var | Buffer, int | None]] = []

    def site(self, node: Expr | Stmt | None) -> Site:
        return Site(self.func, self.block, node)

    def reserve(self, count: int = 1) -> int:
        self.frame_size += count
        return self.frame_size - count

    def define(self, name: Var | Buffer) -> int:
        """Allocate a slot for a name. The lanes of a vector variable take consecutive slots."""
        self._hidden.append((name, self._slots.get(name)))
        self._slots[name] = self.reserve(name.dtype.lanes if isinstance(name, Var) else 1)
        return self._slots[name]

    def __contains__(self, name: Var | Buffer) -> bool:
        return name in self._slots

    def slot(self, name: Var | Buffer) -> int:
        if name not in self._slots:
            site = self.site(None)
            raise site.error(f"{site.actor} uses {name.name}, which is not defined there")
        return self._slots[name]

    @contextmanager
    def nested(self) -> Iterator[None]:
        """A nested scope. On exit, its definitions and the current block are reverted."""
        depth, block = len(self._hidden), self.block
        yield
        self.block = block
        while len(self._hidden) > depth:
            name, outer = self._hidden.pop()
            if outer is None:
                del self._slots[name]
            else:
                self._slots[name] = outer
