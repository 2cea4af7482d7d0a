"""Split a reduction's update into the inputs that a register tile reuses, and the work on them."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accumulations import fusable
from tensorir.auto.stages.nest import Axis, Nest, Operand, work_of
from tensorir.ir import Binary, Bind, Buffer, Cast, Expr, Let, Load, Select, Store, Var
from tensorir.ir.traverse import fold_expr, subexprs


@dataclass(frozen=True, eq=False)
class Input:
    """A subexpression that loads, and that does not read the accumulators."""

    expr: Expr
    loads: tuple[Operand, ...]
    axes: frozenset[Axis]  # those that change it, shared ones included
    work: int  # the operations that compute it from its loads
    can_pack: bool  # whether it may be computed ahead, even for instances that do not run

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    def uses(self, axes: Sequence[Axis]) -> bool:
        return not self.axes.isdisjoint(axes)


class Terms(NamedTuple):
    inputs: tuple[Input, ...]
    work: int  # the operations for each result and step; a fused multiply-add is one
    can_cache: bool  # whether `pack_write` applies to the output


class _Node(NamedTuple):
    counters: frozenset[Var]
    loads: tuple[Operand, ...]
    is_running: bool  # It depends on an accumulator or on a let.


class Update:
    """The expressions of a block's body, with the loops and loads on which each node depends."""

    def __init__(self, nest: Nest, may_copy: bool = True) -> None:
        self.nest, self.may_copy = nest, may_copy and not nest.block.match_buffers
        self.roots = [stmt.value for stmt in nest.block.body if isinstance(stmt, Store | Bind)]
        self.store = nest.block.body[0] if len(nest.block.body) == 1 else None
        self._lets = {stmt.var for stmt in nest.block.body if isinstance(stmt, Bind)}
        self._operands = {(x.buffer, x.indices): x for x in nest.operands}
        self._written = {x.buffer for x in nest.outputs}
        self._nodes: dict[int, _Node] = {}
        self._inputs: dict[int, Input] = {}
        for root in self.roots:
            fold_expr(root, self._combine, self._index)

    def _index(self, node: Expr) -> _Node | None:
        if not node.is_index:
            return None
        self._nodes[id(node)] = _Node(arith.index_poly(node, self.nest.facts).variables, (), False)
        return self._nodes[id(node)]

    def _combine(self, node: Expr, below: Sequence[_Node]) -> _Node:
        loads = [load for child in below for load in child.loads]
        is_running = any(child.is_running for child in below)
        is_running |= isinstance(node, Var) and node in self._lets
        if isinstance(node, Load) and self._is_accumulator(node):
            is_running = True
        elif isinstance(node, Load):
            indices = tuple(arith.index_poly(index, self.nest.facts) for index in node.indices)
            alike = (x for x in self.nest.inputs if x.buffer is node.buffer)
            loads += filter(None, [self._operands.get((node.buffer, indices)) or next(alike, None)])
        counters = frozenset().union(*(child.counters for child in below))
        self._nodes[id(node)] = _Node(counters, tuple(dict.fromkeys(loads)), is_running)
        return self._nodes[id(node)]

    def _is_accumulator(self, load: Load) -> bool:
        """In a full tile of an update in place, the other elements of the output are inputs."""
        if load.buffer not in self._written or not self.nest.is_full_tile:
            return load.buffer in self._written
        indices = tuple(arith.index_poly(index, self.nest.facts) for index in load.indices)
        return self._operands.get((load.buffer, indices)) not in self.nest.inputs

    def split(self, rows: Sequence[Axis], columns: Sequence[Axis]) -> Terms:
        """The inputs are the largest subexpressions that do not use both rows and columns, and the
        loads that do. If a group is empty, what uses the other is kept apart from the rest."""
        down, across = ({axis.var for axis in axes} for axes in (rows, columns))
        inputs: list[Input] = []
        work = -len(fusable(self.store)) if isinstance(self.store, Store) else 0
        pending, seen = [(root, True) for root in reversed(self.roots)], set()
        while pending:
            node, is_evaluated = pending.pop()
            found = self._nodes[id(node)]
            if id(node) in seen or not (found.loads or found.is_running):
                continue
            seen.add(id(node))
            if not found.is_running and (
                isinstance(node, Load) or _is_one_side(found, down, across)
            ):
                inputs.append(self._input(node, is_evaluated))
            elif not isinstance(node, Load):
                work += _operations(node)
                is_lazy = isinstance(node, Select | Let) or getattr(node, "op", "") in ("and", "or")
                for position, child in reversed([*enumerate(node.children)]):
                    pending.append((child, is_evaluated and not (is_lazy and position)))
        outputs = self.nest.outputs
        can_cache = self.may_copy and len(outputs) == 1 and not outputs[0].offset.is_data
        return Terms(tuple(inputs), max(work, 1), can_cache)

    def _input(self, node: Expr, is_evaluated: bool) -> Input:
        if id(node) not in self._inputs:
            found, nest = self._nodes[id(node)], self.nest
            axes = frozenset(x for x in (*nest.shared, *nest.axes) if x.var in found.counters)
            work = sum(_operations(part) for part in subexprs(node) if not part.is_index)
            is_gathered = any(load.offset.is_data for load in found.loads)
            # A gather may be out of bounds for an instance that does not run.
            is_sure = not (nest.guards or any(axis.is_symbolic for axis in nest.axes))
            can_pack = self.may_copy and is_evaluated and (is_sure or not is_gathered)
            self._inputs[id(node)] = Input(node, found.loads, axes, work, can_pack)
        return self._inputs[id(node)]


def _is_one_side(node: _Node, down: Set[Var], across: Set[Var]) -> bool:
    if down and across:
        return down.isdisjoint(node.counters) or across.isdisjoint(node.counters)
    return len({load.offset.varies(down | across) for load in node.loads}) == 1


def _operations(node: Expr) -> int:
    is_slow = isinstance(node, Binary) and node.op == "*" and node.dtype.is_integer
    return work_of(node) + (is_slow or isinstance(node, Cast | Select))


def has_reuse(nest: Nest) -> bool:
    """Whether, as in a matrix product, a tile of results shares loads along both axes."""
    deep = [x for x in nest.inputs if any(map(x.uses, nest.reducing))]
    users = {frozenset(x for x in deep if x.uses(axis)) for axis in nest.spatial}
    return any(a - b and b - a for a in users for b in users)
