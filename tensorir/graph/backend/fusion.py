"""Divide a graph into groups, each of which becomes one kernel with one stored result.

First each product takes the elementwise operators after it, and attention takes those that compute
its scores. Then, from the results backward, any other value joins the group that has all its
readers. Views and a little arithmetic on indices belong to no group: each reader repeats them.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorir.graph.ir.operators import (
    Cast,
    Concat,
    Elementwise,
    FuncCall,
    Gather,
    Pad,
    Source,
    View,
)
from tensorir.graph.ir.products import Attend, MatMul
from tensorir.graph.ir.queries import function_of, is_exact, is_free
from tensorir.graph.ir.values import Value, in_order

_MOST_VALUES = 48
_MOST_REDUCTIONS = 4


@dataclass(eq=False)
class Group:
    root: Value
    members: set[Value] = field(default_factory=set)
    anchor: Value | None = None


def is_inlined(value: Value) -> bool:
    """Whether every kernel that reads it computes it."""
    return isinstance(value.op, View) or is_free(value)


def fuse(results: Sequence[Value], stored: set[Value]) -> list[Group]:
    """The groups, in an order in which they can run. The values in `stored` end a group."""
    groups = (fusion := _Fusion(results, stored)).groups()
    if early := fusion.late_reads():
        return _Fusion([*early, *results], stored | {*early}).groups()
    return groups


class _Fusion:
    def __init__(self, results: Sequence[Value], stored: set[Value]) -> None:
        values = in_order(results, lambda x: x.is_constant or is_free(x))
        self.computed = [
            x for x in values if not (x.is_constant or isinstance(x.op, Source) or is_inlined(x))
        ]
        self.position = {value: n for n, value in enumerate(self.computed)}
        self.stored = stored
        # Each reader, with the operand through which it reads: the value, or a view of it.
        self.readers: dict[Value, list[tuple[Value, Value]]] = defaultdict(list)
        for value in self.computed:
            for operand in value.operands:
                self.readers[operand.source].append((value, operand))
        self.group: dict[Value, Group] = {}
        self.weights: set[Value] = set()
        for value in filter(self._is_weight, self.computed):
            self.weights.add(value)

    def groups(self) -> list[Group]:
        anchors = [x for x in reversed(self.computed) if x.op.kind == "anchor"]
        for anchor in sorted(anchors, key=lambda x: not isinstance(x.op, Attend)):
            if anchor not in self.group:
                members = self._epilogue(anchor)
                group = Group(members[-1], anchor=anchor)
                self._add(group, *members)
                if isinstance(anchor.op, Attend):
                    self._add_scores(group, anchor.operands[0])
        for value in reversed(self.computed):
            if value not in self.group:
                only = self._only_group(value)
                self._add(only if only and self._may_join(value, only) else Group(value), value)
        return [self.group[x] for x in self.computed if self.group[x].root is x]

    def late_reads(self) -> list[Value]:
        """The values that read a buffer after it could be updated in place, but need not. Computing
        them first saves a copy of the buffer."""
        latest: dict[Value, int] = {}  # the position of the last update that a value depends on
        overwritten: list[tuple[Value, int]] = []
        for now, value in enumerate(self.computed):
            latest[value] = max((latest.get(x.source, -1) for x in value.operands), default=-1)
            if isinstance(op := value.op, FuncCall):
                pairs = zip(op.given, value.operands, strict=True)
                for old in (x.source for n, x in pairs if n in dict(op.written)):
                    overwritten.append((old, now))
                    latest[value] = now
        found = []
        for old, now in overwritten:
            for reader, _ in self.readers[old]:
                root = self.group[reader].root
                moved = root if reader.op.kind == "anchor" else reader
                found += [moved] * (self.position[root] > now > latest[moved])
        return found

    def _add(self, group: Group, *values: Value) -> None:
        group.members.update(values)
        self.group |= dict.fromkeys(values, group)

    def _only_group(self, value: Value) -> Group | None:
        found = {self.group.get(reader) for reader, _ in self.readers[value]}
        return found.pop() if len(found) == 1 and value not in self.stored else None

    def _epilogue(self, anchor: Value) -> list[Value]:
        """The most elementwise operators after a product of which only the last is read
        elsewhere."""
        members, length = [anchor], 1
        pending: list[tuple[int, bool]] = []  # the reads by values that are not members yet
        while len(members) < _MOST_VALUES:
            last, is_alone = members[-1], not pending
            length = len(members) if is_alone else length
            for reader, operand in self.readers[last]:
                heapq.heappush(pending, (self.position[reader], operand is last))
            if last in self.stored or not pending:
                break
            position, is_direct = heapq.heappop(pending)  # A read through a view sorts first.
            while pending and pending[0][0] == position:
                heapq.heappop(pending)
            reader = self.computed[position]
            if (
                not is_direct
                or reader in self.group
                or not isinstance(reader.op, Elementwise | Cast)
            ):
                break
            members.append(reader)
        return members[:length]

    def _add_scores(self, group: Group, scores: Value) -> None:
        """Take the elementwise operators before a softmax, and the product that they start from."""
        pending, has_product = [scores], False
        while pending and len(group.members) < _MOST_VALUES:
            pending.sort(key=lambda x: self.position.get(x, -1))
            value = pending.pop()
            if (
                value not in self.position
                or value in self.group
                or self._only_group(value) is not group
            ):
                continue
            if any(operand is not value for _, operand in self.readers[value]):
                continue
            if isinstance(value.op, Elementwise | Cast):
                self._add(group, value)
                pending += value.operands
            elif isinstance(value.op, MatMul) and not has_product:
                self._add(group, value)
                has_product = True

    def _may_join(self, value: Value, group: Group) -> bool:
        kind, members = value.op.kind, group.members
        if kind == "program" or isinstance(group.root.op, FuncCall) or len(members) >= _MOST_VALUES:
            return False
        if value in self.weights:
            return True
        for reader, operand in self.readers[value]:
            if isinstance(reader.op, Gather) and reader.operands[0] is operand:
                return False
            if self._feeds_product(reader, operand):
                return operand.dtype.is_integer and widens_integers(value)
        if group.anchor:
            return kind == "map" and not isinstance(value.op, Concat | Pad)
        return kind == "map" or sum(x.op.kind == "reduction" for x in members) < _MOST_REDUCTIONS

    def _feeds_product(self, reader: Value, operand: Value) -> bool:
        """Whether a product would compute the operand again for each use."""
        if reader.op.kind == "anchor":
            return not (isinstance(reader.op, Attend) and reader.operands[0] is operand)
        later = self.readers[reader] if widens_integers(reader) else []
        return any(
            self.group.get(x) is self.group[reader] and self._feeds_product(x, y) for x, y in later
        )

    def _is_weight(self, value: Value) -> bool:
        """Whether it is part of a constant that its product is to decompress."""
        is_map = isinstance(value.op, Elementwise | Cast) and function_of(value) != "copy"
        sources = (x.source for x in value.operands)
        return is_map and all(x.is_constant or is_free(x) or x in self.weights for x in sources)


def widens_integers(value: Value) -> bool:
    """Whether it is a step in `int32(x) - zero`, from which the planner learns the range of `x`."""
    if isinstance(value.op, Cast):
        return value.dtype.is_integer and is_exact(value.operands[0].dtype, value.dtype)
    is_shift = function_of(value) == "subtract" and isinstance(value.operands[0].source.op, Cast)
    return is_shift and widens_integers(value.operands[0].source)
