"""Describe what a group computes without naming its values, so that equal groups share a kernel."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorir import arith
from tensorir.graph import ops
from tensorir.graph.backend.fusion import Group, is_inlined
from tensorir.graph.backend.layouts import row_major
from tensorir.graph.ir import sizes
from tensorir.graph.ir.operators import Fill, Operator, View
from tensorir.graph.ir.sizes import Dim, Shape, Symbol
from tensorir.graph.ir.values import Value, in_order
from tensorir.graph.ir.views import Order
from tensorir.ir import DType

_MOST_VARIANTS = 3  # of one kernel that differ only in numbers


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
    counts: Mapping[Symbol, int] = {}  # the recipe's symbols that are not the graph's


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


def generalized(instances: Sequence[Instance]) -> list[Instance]:
    """Where many kernels differ only in numbers, make those arguments of one kernel. The numbers
    are scalars, such as a quantised model's scales, and where views start, as in an unrolled
    loop."""
    alike: dict[Hashable, dict[Recipe, None]] = defaultdict(dict)
    for recipe in dict.fromkeys(x.recipe for x in instances):
        alike[tuple(_without_numbers(node, recipe) for node in recipe)][recipe] = None
    families: dict[Recipe, _Family] = {}
    for recipes in (found for found in alike.values() if len(found) > _MOST_VARIANTS):
        families |= dict.fromkeys(recipes, _Family([*recipes]))
    return [families[x.recipe].instance(x) if x.recipe in families else x for x in instances]


def _without_numbers(node: Node, recipe: Recipe) -> Hashable:
    op = node.op
    if isinstance(op, View) and isinstance(recipe[node.operands[0]].op, Argument):
        return node._replace(op=View(op.shape, op.offset - op.offset.const))
    return op.dtype if isinstance(op, Fill) else node


class _Family:
    """The one recipe that stands for several."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        nodes, self._scalars = list(recipes[0]), list[int]()
        self._starts: dict[
            int, tuple[Symbol, int, int]
        ] = {}  # a count, of steps from a first start
        for position, variants in enumerate(zip(*recipes, strict=True)):
            if len({*variants}) == 1:
                continue
            if isinstance(op := nodes[position].op, Fill):
                nodes[position] = Node(Argument((), op.dtype), ())
                self._scalars.append(position)
            elif isinstance(op, View):
                first, *others = sorted(_start(node) for node in variants)
                step, count = math.gcd(*(x - first for x in others)), Symbol("start", low=-1)
                self._starts[position] = count, step, first
                # Clamping lets the kernel's build prove its accesses in bounds.
                clamped = sizes.minimum(
                    sizes.maximum(Dim(arith.variable(count)), 0), (others[-1] - first) // step
                )
                offset = op.offset - op.offset.const + sizes.as_poly(clamped * step + first)
                nodes[position] = nodes[position]._replace(op=View(op.shape, offset))
        self._recipe = tuple(nodes)

    def instance(self, own: Instance) -> Instance:
        fills = {n: op for n in self._scalars if isinstance(op := own.recipe[n].op, Fill)}
        scalars = {n: ops.full((), op.value, op.dtype) for n, op in fills.items()}
        counts = {
            x: (_start(own.recipe[n]) - first) // step
            for n, (x, step, first) in self._starts.items()
        }
        return Instance(self._recipe, own.arguments | scalars, counts)


def _start(node: Node) -> int:
    assert isinstance(node.op, View)
    return node.op.offset.const
