"""Describe what a group computes without naming its values, so that equal groups share a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorir.graph import ops
from tensorir.graph.backend.fusion import Group, is_inlined
from tensorir.graph.backend.layouts import row_major
from tensorir.graph.ir.operators import Fill, Operator, View
from tensorir.graph.ir.sizes import Shape
from tensorir.graph.ir.values import Value, in_order
from tensorir.graph.ir.views import Order
from tensorir.ir import DType

_MOST_VARIANTS = 2  # of one kernel that differ only in their scalars


@dataclass(frozen=True)
class Argument(Operator):
    """A tensor that is in memory before the kernel runs."""

    kind = "source"
    shape: Shape
    dtype: DType


class Node(NamedTuple):
    op: Operator
    operands: tuple[int, ...]  # positions in the recipe
    order: Order = ()
    shape: Shape = ()


Recipe: TypeAlias = tuple[Node, ...]  # The last node is the result.


class Instance(NamedTuple):
    recipe: Recipe
    arguments: dict[int, Value]  # by the position of the node


def describe(group: Group, orders: Mapping[Value, Order]) -> Instance:
    def is_outside(value: Value) -> bool:
        return value.scalar is not None or not (value in group.members or is_inlined(value))

    nodes: list[Node] = []
    positions: dict[Value, int] = {}

    def position_of(value: Value) -> int:
        if value.scalar is None:
            return positions[value]
        nodes.append(Node(value.source.op, ()))  # Each use of a scalar has a node of its own.
        if isinstance(value.op, View):
            nodes.append(Node(value.op, (len(nodes) - 1,), (), value.shape))
        return len(nodes) - 1

    arguments: dict[int, Value] = {}
    for value in in_order([group.root], is_outside):
        order = orders.get(value) or row_major(value)
        if not is_outside(value):
            nodes.append(
                Node(value.op, tuple(map(position_of, value.operands)), order, value.shape)
            )
        elif value.scalar is None:
            arguments[len(nodes)] = value
            nodes.append(Node(Argument(value.shape, value.dtype), (), order, value.shape))
        positions[value] = len(nodes) - 1
    return Instance(tuple(nodes), arguments)


def with_shared_scalars(instances: Sequence[Instance]) -> list[Instance]:
    """Where many kernels differ only in scalars, such as the scales of a quantised model, make
    those arguments of one kernel."""
    alike: dict[Hashable, set[Recipe]] = defaultdict(set)
    for recipe in {x.recipe for x in instances}:
        alike[tuple(x.op.dtype if isinstance(x.op, Fill) else x for x in recipe)].add(recipe)
    varying: dict[Recipe, list[int]] = {}
    for recipes in (found for found in alike.values() if len(found) > _MOST_VARIANTS):
        positions = [n for n, nodes in enumerate(zip(*recipes, strict=True)) if len({*nodes}) > 1]
        varying |= dict.fromkeys(recipes, positions)
    return [_generalized(x, varying.get(x.recipe, [])) for x in instances]


def _generalized(instance: Instance, positions: Sequence[int]) -> Instance:
    nodes, arguments = list(instance.recipe), dict(instance.arguments)
    for position in positions:
        op = nodes[position].op
        assert isinstance(op, Fill)
        nodes[position] = Node(Argument((), op.dtype), ())
        arguments[position] = ops.full((), op.value, op.dtype)
    return Instance(tuple(nodes), arguments)
