"""One sweep over a graph, which applies rules to each value and merges equal values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from tensorir.graph.ir.operators import Constant, Source, View
from tensorir.graph.ir.values import Graph, Value, in_order, is_static, located
from tensorir.graph.ops import basic

_COMPARED_BYTES = 1 << 12  # Larger constants are equal only if they are the same memory.


def users_of(graph: Graph, values: Sequence[Value]) -> Mapping[Value, list[Value | None]]:
    """The values that read each value, once per operand. None stands for a result."""
    users: dict[Value, list[Value | None]] = defaultdict(list)
    for value in values:
        for operand in value.operands:
            users[operand].append(value)
    for result in graph.results:
        users[result].append(None)
    return users


class Uses:
    """How often values are read. A value that a rule has just made counts as read once."""

    def __init__(self) -> None:
        self.counts: dict[Value, int] = {}

    def is_once(self, value: Value) -> bool:
        """Whether it has one reader, and so has what it is a view of."""
        return self.counts.get(value, 1) == self.counts.get(value.source, 1) == 1


# Returns an equal value, or None. Its operands have been rewritten already.
Rule: TypeAlias = Callable[[Value, Uses], Value | None]


def rewritten(graph: Graph, *rules: Rule) -> Graph:
    values, uses = graph.values(), Uses()
    users = users_of(graph, values)
    new: dict[Value, Value] = {}
    merged = _Merger()
    for old in values:
        with located(old.origin):
            value = merged.one(with_operands(old, [new[x] for x in old.operands]))
            for rule in rules:
                if (found := rule(value, uses)) is not None:
                    assert (found.shape, found.dtype) == (old.shape, old.dtype), (rule, old, found)
                    value = merged.all(found)
        new[old] = value
        uses.counts[value] = uses.counts.get(value, 0) + len(users[old])
    return graph.with_results(new)


def replaced(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """A replacement may be made of the graph's values, which are replaced in it too."""
    new: dict[Value, Value] = {}
    pending = graph.results
    while pending:
        value = replacements.get(old := pending[-1], old)
        if missing := [x for x in value.operands if x not in new]:
            pending += missing
        elif pending.pop() not in new:
            new[old] = with_operands(value, [new[x] for x in value.operands])
    return graph.with_results(new)


def with_operands(value: Value, operands: Sequence[Value]) -> Value:
    if all(a is b for a, b in zip(value.operands, operands, strict=True)):
        return value
    if isinstance(value.op, View) and 0 not in value.shape:
        return basic.view(operands[0], value.shape, value.op.offset)
    # A value whose operands were constants, but which was not one, is to be computed in each call.
    is_constant = (
        all(x.is_constant for x in operands)
        and (value.is_constant or not all(x.is_constant for x in value.operands))
        and is_static(value.op, value.shape)
    )
    types = value.shape, value.dtype
    return Value(value.op, (*operands,), *types, frozenset(), is_constant, value.origin)


class _Merger:
    """Common subexpression elimination."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Value] = {}
        self._chosen: set[Value] = set()

    def one(self, value: Value) -> Value:
        if not self._chosen.issuperset(value.operands):
            return self.all(value)
        self._chosen.add(found := self._known.setdefault(_key(value), value))
        return found

    def all(self, root: Value) -> Value:
        new: dict[Value, Value] = {}
        for value in in_order([root], self._chosen.__contains__):
            if value not in self._chosen:
                made = with_operands(value, [new.get(x, x) for x in value.operands])
                new[value] = self._known.setdefault(_key(made), made)
                self._chosen.add(new[value])
        return new.get(root, root)


def _key(value: Value) -> Hashable:
    if isinstance(value.op, Constant):
        array = value.op.array
        is_small = array.nbytes <= _COMPARED_BYTES
        contents = array.tobytes() if is_small else (array.ctypes.data, array.strides)
        return value.shape, value.dtype, contents
    return value if isinstance(value.op, Source) else (value.op, value.operands, value.is_constant)
