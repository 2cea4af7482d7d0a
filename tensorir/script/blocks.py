"""Collects a block's header (iterators, predicate, regions, buffers) while its body is parsed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorir.arith.block_regions import infer_regions
from tensorir.errors import ScriptError
from tensorir.ir import (
    INT64,
    Attribute,
    Block,
    Body,
    Buffer,
    Expr,
    IterVar,
    MatchBuffer,
    Range,
    Var,
    build,
)
from tensorir.ir.expr import within_limit
from tensorir.ir.rewrite import map_expr
from tensorir.ir.traverse import own_exprs, substmts
from tensorir.script import budget, forms, values
from tensorir.script.limits import MAX_RANK


class Header:
    def __init__(self, name: str) -> None:
        self.name = name
        self.iterators: list[IterVar] = []
        self.annotations: dict[str, Attribute] = {}
        self.buffers: list[Buffer] = []
        self.views: list[MatchBuffer] = []
        self.stated: dict[str, Any] = {}  # the fields of the Block that a script may set only once

    def add_iterator(self, name: str, axis: forms.Axis, loops: Mapping[Expr, Range]) -> IterVar:
        dom = axis.dom or loops.get(axis.binding)
        if dom is None:
            hint = "Give it a domain, as in T.axis.spatial(extent, value)."
            raise ScriptError(
                f"T.axis.remap binds {name} to something that is not a loop", hint=hint
            )
        if name != "_" and any(it.var.name == name for it in self.iterators):
            raise ScriptError(f'block "{self.name}" already has an iterator {name}')
        if len(self.iterators) >= MAX_RANK:
            raise ScriptError(f"a block has more iterators than the limit of {MAX_RANK}")
        binding = self._outside(axis.binding)
        if axis.is_wide:
            start, extent, binding = (build.cast(INT64, x) for x in (dom.min, dom.extent, binding))
            dom = Range(start, extent)
        self.iterators.append(IterVar(Var(name, dom.extent.dtype), dom, axis.kind, binding))
        return self.iterators[-1]

    def _outside(self, expr: Expr) -> Expr:
        """Replace iterators with their bindings: a binding or predicate is evaluated first."""
        bindings: dict[Expr, Expr] = {it.var: it.binding for it in self.iterators}
        return within_limit(map_expr(values.walked(expr), lambda node: bindings.get(node, node)))

    def state(self, word: str, value: Any) -> None:
        """Record a T.where, T.reads, T.writes or T.init."""
        field = "predicate" if word == "where" else word
        if field in self.stated:
            raise ScriptError(f'block "{self.name}" already has a T.{word}')
        self.stated[field] = self._outside(value) if word == "where" else value

    def as_written(self, body: Body) -> Block:
        return Block(
            self.name,
            tuple(self.iterators),
            body,
            alloc_buffers=tuple(self.buffers),
            match_buffers=tuple(self.views),
            annotations=self.annotations,
            **self.stated,
        )

    def completed(self, block: Block, outer: Sequence[Buffer]) -> Block:
        """Return `block` with its omitted read and write regions inferred."""
        if "reads" in self.stated and "writes" in self.stated:
            return block
        exprs = (x for stmt in substmts((*block.init, *block.body)) for x in own_exprs(stmt))
        budget.spend(budget.ANALYSIS * sum(x.tree_size for x in exprs) + len(outer) // 16)
        reads, writes = infer_regions(block, outer)
        for region in *reads, *writes:
            budget.spend_on_exprs(*(x for span in region.region for x in (span.min, span.extent)))
        return replace(replace(block, reads=reads, writes=writes), **self.stated)
