"""What is known about one top-level statement of a function, whatever surrounds it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from tensorir.analysis.accesses import Access
from tensorir.analysis.escapes import Escapes
from tensorir.analysis.scoping import stray_names
from tensorir.ir import (
    HANDLE,
    Address,
    Allocate,
    Bind,
    Block,
    Buffer,
    Call,
    DeclBuffer,
    Expr,
    For,
    Jump,
    Load,
    Stmt,
    Store,
    Var,
    calls,
)
from tensorir.ir.traverse import data_nodes, fold_expr, own_exprs

Path = tuple[Stmt, ...]


class Uses(NamedTuple):
    """Buffers are given by their `data`."""

    nodes: frozenset[Stmt | Expr]  # the statements, loads and calls
    used: frozenset[Var]  # the buffers that it mentions, in signatures too
    written: frozenset[Var]  # those that it stores to, views, or has a pointer into
    has_pointers: bool  # or views
    effectful_calls: list[Call]


class TopLevel:
    """Each property is computed once, and is shared by all the versions that have the statement."""

    def __init__(self, stmt: Stmt) -> None:
        self.stmt = stmt
        self.stmts: list[Stmt] = []
        self.paths: dict[int, Path] = {}  # from it to each loop and block, by id, in program order
        pending: list[Path] = [(stmt,)]
        while pending:
            path = pending.pop()
            self.stmts.append(last := path[-1])
            if isinstance(last, For | Block):
                self.paths[last.id] = path
            for body in reversed(last.bodies):
                pending += [(*path, inner) for inner in reversed(body)]
        self.depth = max(map(len, self.paths.values()), default=0)
        self.block_names = {x.name_hint for x in self.stmts if isinstance(x, Block)}
        self.has_jumps = any(isinstance(x, Jump) for x in self.stmts)
        self.affects_others = self.has_jumps or isinstance(stmt, Bind | Allocate | DeclBuffer)
        self.accesses: dict[object, list[Access]] = {}  # by what else they depend on

    @cached_property
    def free_names(self) -> frozenset[Var | Buffer]:
        return frozenset(stray_names((self.stmt,), set()))

    @cached_property
    def escapes(self) -> Escapes:
        return Escapes((self.stmt,))

    @cached_property
    def uses(self) -> Uses:
        nodes: set[Stmt | Expr] = set(self.stmts)
        used, pointers = set[Var](), set[Var]()
        stored = {stmt.buffer.data for stmt in self.stmts if isinstance(stmt, Store)}
        for block in (stmt for stmt in self.stmts if isinstance(stmt, Block)):
            used.update(claim.buffer.data for claim in (*block.reads, *block.writes))
            used.update(buffer.data for buffer in block.alloc_buffers)
            pointers.update(view.source.buffer.data for view in block.match_buffers)
        roots = [x for stmt in self.stmts for x in own_exprs(stmt) if not x.is_index]
        has_effects = False
        for node in data_nodes(*roots):
            if type(node) is Load:
                nodes.add(node)
                used.add(node.buffer.data)
            elif type(node) is Call:
                nodes.add(node)
                has_effects = has_effects or calls.is_effectful(node)
            elif type(node) is Address:
                pointers.add(node.buffer.data)
            elif type(node) is Var and node.dtype is HANDLE:
                pointers.add(node)
        written = frozenset(stored | pointers)
        effectful = effectful_calls(roots) if has_effects else []
        return Uses(frozenset(nodes), written | used, written, bool(pointers), effectful)


top_level = lru_cache(maxsize=512)(TopLevel)


def effectful_calls(roots: Sequence[Expr]) -> list[Call]:
    """A node that is shared is evaluated at each use, and so is listed once for each."""

    def gather(node: Expr, below: Sequence[list[Call]]) -> list[Call]:
        found = [*itertools.chain(*below)]
        return [*found, node] if isinstance(node, Call) and calls.is_effectful(node) else found

    return [call for root in roots if not root.is_index for call in fold_expr(root, gather)]
