"""Layout propagation: choose the order of each value's axes in memory.

A convolution stores its channels last, and every other operator keeps the order of its operand. So
a network is transposed once at its input, and at most once at each output.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from tensorir.arith import Poly
from tensorir.graph.backend.fusion import Group
from tensorir.graph.ir import sizes, views
from tensorir.graph.ir.operators import Gather, View
from tensorir.graph.ir.products import Attend, Conv, channels_last
from tensorir.graph.ir.sizes import Shape
from tensorir.graph.ir.values import Value, in_order
from tensorir.graph.ir.views import Order
from tensorir.ir import Var


def row_major(value: Value) -> Order:
    return tuple(range(value.rank))


def choose_orders(groups: Sequence[Group], dense: set[Value]) -> dict[Value, Order]:
    """The values in `dense`, and any that the result leaves out, are row-major."""
    viewed: dict[Value, list[Value]] = defaultdict(list)
    for operand in (x for group in groups for value in group.members for x in value.operands):
        viewed[operand.source].append(operand)
    orders: dict[Value, Order] = {}
    for group in groups:
        anchor, root = group.anchor, group.root
        for value in in_order([root], lambda x: x.source not in group.members):  # noqa: B023
            if value not in group.members or value.op.kind == "program":
                continue
            if anchor is None:
                orders[value] = _followed(value, orders)
            elif isinstance(anchor.op, Conv) and value.rank == anchor.rank:
                orders[value] = channels_last(value.rank)
        if root in dense:
            orders[root] = row_major(root)
        elif anchor and isinstance(anchor.op, Attend):
            orders[root] = _for_readers(root, viewed[root])
    return orders


def _followed(value: Value, orders: Mapping[Value, Order]) -> Order:
    """The order of the largest operand that is computed and not broadcast."""
    operands = value.operands[:1] if isinstance(value.op, Gather) else value.operands
    for x in sorted(operands, key=lambda x: -sizes.estimate(x.size)):
        if x.rank != value.rank or x.source.is_constant:
            continue
        found: Order | None = (own := orders.get(x.source) or row_major(x.source))
        if isinstance(x.op, View):
            found = _order_of_view(x.offset, x.shape, x.source.shape, own)
        if found and not views.is_row_major(x.shape, found):
            return found
    return row_major(value)


@lru_cache(1024)
def _order_of_view(offset: Poly, shape: Shape, source: Shape, order: Order) -> Order | None:
    """Its axes by their mean stride, or None if it is broadcast."""
    moved = views.offset_in_memory(offset, shape, source, order)
    long = [axis for axis, size in enumerate(shape) if size != 1]
    if views.used_axes(moved, len(shape)) != long:
        return None
    typical: dict[Var, int] = dict.fromkeys(sizes.symbols_in(moved), sizes.TYPICAL_SIZE)

    def stride(axis: int) -> float:
        steps = max(sizes.estimate(shape[axis]) - 1, 1)
        ends = [moved.evaluate({**typical, views.AXES[axis]: n}) for n in (0, steps)]
        return abs(ends[1] - ends[0]) / steps

    ranked = iter(sorted(long, key=stride, reverse=True))
    return tuple(next(ranked) if axis in long else axis for axis in range(len(shape)))


def _for_readers(value: Value, readers: Sequence[Value]) -> Order:
    """Attention's heads go inside its queries if that makes merging the heads a plain reshape."""
    last = value.rank - 1
    for outer in itertools.islice(itertools.permutations(range(last)), 24):
        moved = (
            (views.offset_in_memory(x.offset, x.shape, value.shape, (*outer, last)), x.rank)
            for x in readers
        )
        if all(itertools.starmap(views.is_affine, moved)):
            return *outer, last
    return row_major(value)
