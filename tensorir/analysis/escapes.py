"""Escape analysis: which buffers are reached through pointers, and not only by name."""

from __future__ import annotations

import functools
from collections.abc import Container
from enum import IntEnum

from tensorir.ir import (
    HANDLE,
    Address,
    Binary,
    Bind,
    Block,
    Body,
    Call,
    DeclBuffer,
    Expr,
    Jump,
    Let,
    Store,
    Var,
)
from tensorir.ir.pointers import pointer_targets
from tensorir.ir.traverse import data_nodes, own_exprs, substmts


class Escape(IntEnum):
    """How far a buffer's address escapes. Each level includes the earlier ones."""

    NONE = 0
    ADDRESSED = 1  # It is computed, as for a prefetch, but nothing is accessed through it.
    PASSED = 2  # A call uses it, and does not keep it.
    BOUND = 3  # It is bound by a let or an alias, so later statements may use it.
    LEAKED = 4  # It is stored, returned or cast to an integer, so any pointer may alias it.


class Escapes(dict[Var, Escape]):
    """The escape level of each buffer's `data`. A view's affects its source only if it is LEAKED.

    A pointer that is prefetched, or an element's address that is passed directly to a `harmless`
    call, is only ADDRESSED. `viewers` has the ids of the blocks that match a view of each buffer.
    """

    def __init__(self, body: Body, calls_leak: bool = False, harmless: Container[str] = ()) -> None:
        self.viewers: dict[Var, set[int]] = {}
        sources: dict[Var, list[Expr]] = {}
        compared: set[Expr] = set()
        for stmt in substmts(body):
            for node in (stmt, *data_nodes(*own_exprs(stmt))):
                match node:
                    case Var(dtype=dtype) | Address(dtype=dtype) if dtype is HANDLE:
                        self._note(node, Escape.ADDRESSED)
                    case Binary("-", Call("reinterpret"), Call("reinterpret")):
                        compared.update(node.children)  # A distance leaks neither pointer.
                    case (
                        Call("reinterpret", (value,))
                        | Store(value=value)
                        | Jump(value=Expr() as value)
                    ):
                        self._note(value, Escape.NONE if node in compared else Escape.LEAKED)
                    case Call(op, args) if op not in ("tvm_access_ptr", "prefetch"):
                        for arg in args:
                            if op not in harmless or not isinstance(arg, Address):
                                self._note(arg, Escape.LEAKED if calls_leak else Escape.PASSED)
                    case Bind(var, value) | Let(var, value) if var.dtype is HANDLE:
                        self._note(value, Escape.BOUND)
                        sources.setdefault(var, []).append(value)
                    case DeclBuffer(buffer):
                        self._note(buffer.data, Escape.BOUND)
                    case Block(match_buffers=views):
                        for view in views:
                            sources[view.buffer.data] = [view.source.buffer.data]
                            self.viewers.setdefault(view.source.buffer.data, set()).add(node.id)
        for var, values in reversed(sources.items()):
            for value in values if self[var] == Escape.LEAKED else ():
                self._note(value, Escape.LEAKED)

    def include(self, other: Escapes) -> None:
        """Add the escapes of another body, which uses no pointer that this one defines."""
        for data, level in other.items():
            self[data] = max(self[data], level)
        for data, blocks in other.viewers.items():
            self.viewers.setdefault(data, set()).update(blocks)

    def __missing__(self, data: Var) -> Escape:
        return Escape.NONE

    def _note(self, pointer: Expr, level: Escape) -> None:
        for target in pointer_targets(pointer) if pointer.dtype is HANDLE else ():
            if target.data is not None:
                self[target.data] = max(self[target.data], level)


escapes_in = functools.lru_cache(maxsize=16)(Escapes)
