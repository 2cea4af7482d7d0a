"""Divergence analysis: what may differ between iterations, such as the threads of a GPU block."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorir.analysis.accesses import Access
from tensorir.analysis.memory import Memory
from tensorir.ir import (
    Address,
    Bind,
    Block,
    Body,
    DeclBuffer,
    Jump,
    Load,
    Stmt,
    Store,
    Var,
)
from tensorir.ir.traverse import own_exprs, subexprs, substmts


class Variation:
    """For a body after `open_blocks`. A statement that is not in `statements` is uniform across
    iterations; one that is not in `heads` is uniform whenever it is reached.

    `is_copied` says whether each iteration sees only its own writes to a memory.
    """

    def __init__(
        self,
        body: Body,
        loops: Iterable[Var],
        accesses: Iterable[Access],
        is_copied: Callable[[Memory], bool] = lambda memory: True,
    ) -> None:
        self.variables = set(loops)
        self.memories: set[Memory] = set()
        self.statements: set[Stmt] = set()
        self.heads: set[Stmt] = set()
        self._made: dict[Stmt, list[Access]] = {}
        for access in accesses:
            if is_copied(access.memory):
                self._made.setdefault(access.stmt, []).append(access)
        self._mentions = {stmt: _mentions(stmt) for stmt in substmts(body)}
        known = -1
        while known < len(self.statements) + len(self.heads):
            known = len(self.statements) + len(self.heads)
            jumps = any(isinstance(stmt, Jump) for stmt in self.statements)
            self._spread(body, is_conditional=jumps)

    def within(self, stmt: Stmt) -> bool:
        return not self.statements.isdisjoint(substmts((stmt,)))

    def _spread(self, body: Body, is_conditional: bool) -> None:
        for stmt in body:
            made = self._made.get(stmt, ())
            if not self.variables.isdisjoint(self._mentions[stmt]) or any(
                access.memory in self.memories for access in made
            ):
                self.heads.add(stmt)
                self.variables.update(_defined(stmt))
            if is_conditional or stmt in self.heads:
                self.statements.add(stmt)
                self.memories.update(access.memory for access in made if access.is_write)
            decides = stmt in self.heads and not isinstance(stmt, Block)
            for inner in stmt.bodies:
                self._spread(inner, is_conditional or decides)


def _mentions(stmt: Stmt) -> set[Var]:
    nodes = [stmt, *subexprs(*own_exprs(stmt))]
    found = {node.buffer.data for node in nodes if isinstance(node, Load | Store | Address)}
    return found | {node for node in nodes if isinstance(node, Var)}


def _defined(stmt: Stmt) -> list[Var]:
    if isinstance(stmt, Block):
        return [view.buffer.data for view in stmt.match_buffers]
    if isinstance(stmt, DeclBuffer):
        return [stmt.buffer.data]
    return [stmt.var] if isinstance(stmt, Bind) else []
