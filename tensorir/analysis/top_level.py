"""What is known about one top-level statement of a function, whatever surrounds it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache

from tensorir.analysis.accesses import Access
from tensorir.analysis.escapes import Escape, Escapes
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


class TopLevel:
    """It is computed once, and shared by all the versions of a function that have the statement."""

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
        self._find_uses()
        leaks = self.has_pointers and Escape.LEAKED in self.escapes.values()
        defines = isinstance(stmt, Bind | Allocate | DeclBuffer)
        self.affects_others = self.has_jumps or leaks or defines
        # A usual one only loads and stores buffers by name.
        self.is_unusual = self.affects_others or self.has_pointers or bool(self.effectful_calls)
        self.accesses: dict[object, list[Access]] = {}  # by what else they depend on

    def _find_uses(self) -> None:
        self.nodes: set[Stmt | Expr] = set(self.stmts)  # with the loads and the calls
        used, pointers = set[Var](), set[Var]()
        for block in (stmt for stmt in self.stmts if isinstance(stmt, Block)):
            used.update(claim.buffer.data for claim in (*block.reads, *block.writes))
            used.update(buffer.data for buffer in block.alloc_buffers)
            pointers.update(view.source.buffer.data for view in block.match_buffers)
        roots = [x for stmt in self.stmts for x in own_exprs(stmt) if not x.is_index]
        has_effects = False
        for node in data_nodes(*roots):
            if type(node) is Load:
                self.nodes.add(node)
                used.add(node.buffer.data)
            elif type(node) is Call:
                self.nodes.add(node)
                has_effects = has_effects or calls.is_effectful(node)
            elif type(node) is Address:
                pointers.add(node.buffer.data)
            elif type(node) is Var and node.dtype is HANDLE:
                pointers.add(node)
        self.has_pointers = bool(pointers)  # or views
        self.effectful_calls = effectful_calls(roots) if has_effects else []
        # The `data` of each buffer that it may write, and of each that it mentions in any way.
        self.written = pointers | {x.buffer.data for x in self.stmts if isinstance(x, Store)}
        self.used = used | self.written

    @cached_property
    def free_names(self) -> frozenset[Var | Buffer]:
        return frozenset(stray_names((self.stmt,), set()))

    @cached_property
    def escapes(self) -> Escapes:
        return Escapes((self.stmt,))


top_level = lru_cache(maxsize=64)(TopLevel)


def effectful_calls(roots: Sequence[Expr]) -> list[Call]:
    """A node that is shared is evaluated at each use, and so is listed once for each."""

    def gather(node: Expr, below: Sequence[list[Call]]) -> list[Call]:
        found = [*itertools.chain(*below)]
        return [*found, node] if isinstance(node, Call) and calls.is_effectful(node) else found

    return [call for root in roots if not root.is_index for call in fold_expr(root, gather)]
