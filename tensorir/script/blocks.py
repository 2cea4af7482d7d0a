"""Collects a block's header (iterators, predicate, regions, buffers) while its body is parsed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorir.arith.block_regions import infer_regions
from tensorir.errors import ScriptError
from tensorir.ir import (
    TRUE,
    Attribute,
    Block,
    Body,
    Buffer,
    BufferRegion,
    Expr,
    IterVar,
    MatchBuffer,
    Range,
    Var,
)
from tensorir.ir.rewrite import map_expr
from tensorir.script import forms
from tensorir.script.limits import MAX_RANK


class Header:
    def __init__(self, name: str) -> None:
        self.name = name
        self.iterators: list[IterVar] = []
        self.predicate: Expr | None = None
        self.claims: dict[str, tuple[BufferRegion, ...]] = {}
        self.annotations: dict[str, Attribute] = {}
        self.buffers: list[Buffer] = []
        self.views: list[MatchBuffer] = []
        self.init: Body | None = None

    def add_iterator(self, name: str, axis: forms.Axis, loops: Mapping[Expr, Range]) -> Var:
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
        var = Var(name, dom.extent.dtype)
        self.iterators.append(IterVar(var, dom, axis.kind, self._outside(axis.binding)))
        return var

    def _outside(self, expr: Expr) -> Expr:
        """Replace iterators with their bindings: a binding or predicate is evaluated first."""
        bindings: dict[Expr, Expr] = {it.var: it.binding for it in self.iterators}
        return map_expr(expr, lambda node: bindings.get(node, node))

    def add(self, form: forms.Claim | forms.Where) -> None:
        if isinstance(form, forms.Where):
            self._once("where", self.predicate)
            self.predicate = self._outside(form.predicate)
        else:
            self._once(form.field, self.claims.get(form.field))
            self.claims[form.field] = form.regions

    def set_init(self, body: Body) -> None:
        self._once("init", self.init)
        self.init = body

    def _once(self, part: str, earlier: object) -> None:
        if earlier is not None:
            raise ScriptError(f'block "{self.name}" already has a T.{part}')

    def as_written(self, body: Body) -> Block:
        return Block(
            self.name,
            tuple(self.iterators),
            body,
            self.init or (),
            TRUE if self.predicate is None else self.predicate,
            self.claims.get("reads", ()),
            self.claims.get("writes", ()),
            tuple(self.buffers),
            tuple(self.views),
            self.annotations,
        )

    def completed(self, block: Block, outer: Sequence[Buffer]) -> Block:
        """Return `block` with its omitted read and write regions inferred."""
        if len(self.claims) == 2:
            return block
        reads, writes = infer_regions(block, outer)
        return replace(
            block, reads=self.claims.get("reads", reads), writes=self.claims.get("writes", writes)
        )
