"""Mutation and views. A write through any view becomes a new value of the tensor that owns the
memory, so no separate functionalization pass has to trace the model again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tensorir import arith
from tensorir.arith import Poly
from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.torch import symbolic, tensors
from tensorir.graph.ir import sizes, views
from tensorir.graph.ir.operators import Elementwise, Formula, Input, State, View
from tensorir.graph.ir.sizes import Shape, Size
from tensorir.graph.ir.values import Value
from tensorir.ir import INT64, Var

ViewFunction: TypeAlias = Callable[[Value], Value]


class Tensor:
    """A tensor of the traced program: a value that changes, or a view of another tensor."""

    def __init__(self, value: Value, parent: Tensor | None = None, view: Any = None) -> None:
        self._value, self._parent, self._view = value, parent, view
        self.base: Tensor = parent.base if parent else self
        self.version: int = self.base.version if parent else 0
        self.has_complex_view = False

    def read(self) -> Value:
        stale, tensor = [], self
        while tensor._parent and tensor.version != self.base.version:
            stale.append(tensor)
            tensor = tensor._parent
        value = tensor._value
        for tensor in reversed(stale):
            value = tensor._value = tensor._view(value)
            tensor.version = self.base.version
        return value

    def write(self, new: Value) -> None:
        if self.base.has_complex_view:
            raise ModelError("it writes memory that a complex tensor shares")
        steps, tensor = [], self
        while tensor._parent:
            steps.append(tensor._view)
            tensor = tensor._parent

        def view(x: Value) -> Value:
            return functools.reduce(lambda value, step: step(value), reversed(steps), x)

        tensor._value = with_view_replaced(tensor._value, view, new) if steps else new
        tensor.version += 1
        if new not in _scatters:  # Reading that would repeat the scatter, on a copy of the view.
            self._value, self.version = new, tensor.version


class _Scatter(NamedTuple):
    target: Value
    indices: Sequence[Value | int]
    updates: Value
    combiner: str


_scatters: WeakKeyDictionary[Value, _Scatter] = WeakKeyDictionary()


def scatter(x: Value, indices: Sequence[Value | int], updates: Value, combiner: str) -> Value:
    """`ops.scatter`, recorded so that a scatter into a view can be redirected to its base."""
    result = ops.scatter(x, indices, updates, combiner)
    if result is not x:
        _scatters[result] = _Scatter(x, indices, updates, combiner)
    return result


def with_view_replaced(base: Value, view: ViewFunction, new: Value) -> Value:
    """`base` after `view(base)[...] = new`, with at most one scatter."""
    old = view(base)
    new = ops.broadcast_to(ops.cast(new, old.dtype), old.shape)
    if old is base:
        return new
    if 0 in old.shape or _is_same(old, new):
        return base
    if old.dtype is not base.dtype:
        raise ModelError("cannot write through a view that has another type")
    places = [_formula(view(ops.iota(base.shape, axis))) for axis in range(base.rank)]
    if (inner := _scatters.get(new)) and _is_same(inner.target, old):
        return _redirected(base, places, inner)
    if old.size == base.size:
        offset = views.flattened(places, base.shape)
        offset = arith.recombine(offset, views.facts_within(old.shape, offset))
        if (whole := _inverted(offset, new)) is not None:
            return ops.reshape(whole, base.shape)
    indices = [_index(place, old.shape) for place in places]
    return scatter(base, indices, new, "replace")


def reshaped(x: Value, shape: Shape) -> Value:
    """`ops.reshape`. A functionalized program writes through a reshaped view in three steps: it
    reshapes, scatters, and reshapes back. That becomes one scatter."""
    if (inner := _scatters.get(x)) and shape != x.shape:
        base = inner.target.source
        if base.shape == shape and _is_same(inner.target, ops.reshape(base, x.shape)):
            return with_view_replaced(base, lambda y: ops.reshape(y, x.shape), x)
    return ops.reshape(x, shape)


def selected(condition: Value, new: Value, base: Value) -> Value:
    """`ops.where`. `run_decompositions` turns `buffer[i] = row` into a choice for every element,
    which becomes a scatter again."""
    result = ops.where(condition, new, base)
    is_buffer = isinstance(base.source.op, Input | State) or base in _scatters
    fits = result.shape == base.shape and condition.rank == base.rank
    if not is_buffer or not fits or condition.op != Elementwise("equal"):
        return result
    counter, chosen = condition.operands
    axis = next((n for n in range(base.rank) if ops.iota(counter.shape, n).op == counter.op), None)
    index = int(-1 if chosen.scalar is None else chosen.scalar)
    if axis is None or index < 0 or not sizes.at_most(index + 1, counter.shape[axis]):
        return result

    def row(x: Value) -> Value:
        return ops.squeeze(ops.slice_axis(x, axis, index, 1), axis)

    return with_view_replaced(base, row, row(ops.broadcast_to(new, base.shape)))


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (isinstance(a.op, View) and a.op == b.op and a.source is b.source)


def _formula(indices: Value) -> Poly:
    if isinstance(indices.op, Formula):
        return indices.op.value
    if indices.scalar is None:
        raise ModelError("cannot write through a view whose position depends on data")
    return Poly.of(int(indices.scalar))


def _inverted(offset: Poly, new: Value) -> Value | None:
    """`new` in the order of its base, if the view only permutes and reshapes that."""
    strides = [x for x in views.strides(offset, new.rank) if x is not None]
    if len(strides) < new.rank:
        return None
    order = tensors.memory_order([sizes.estimate(x) for x in strides])
    at = [sizes.as_poly(x) for x in views.indices(new.shape)]
    dense = views.flattened([at[n] for n in order], tuple(new.shape[n] for n in order))
    return ops.permute(new, order) if dense == offset else None


def _index(place: Poly, shape: Shape) -> Value | int:
    used = views.used_axes(place, len(shape))
    if len(used) == 1 and place == arith.variable(views.AXES[used[0]]):
        return used[0]
    own = [size if axis in used else 1 for axis, size in enumerate(shape)]
    return ops.formula(own, lambda *at: sizes.as_size(place))


def _redirected(base: Value, places: Sequence[Poly], inner: _Scatter) -> Value:
    """A scatter into a view of `base`, whose elements are at `places`, as one into `base`."""
    shape = inner.updates.shape
    given = dict(zip(views.AXES, inner.indices, strict=False))
    shared = {
        var: sizes.as_poly(views.indices(shape)[x])
        for var, x in given.items()
        if isinstance(x, int)
    }

    def variable(var: Var) -> Value:
        if var in shared or var not in given:
            poly = shared.get(var, arith.variable(var))
            return _as_tensor(_index(poly, shape), shape)
        return ops.cast(_as_tensor(given[var], shape), INT64)

    functions = {
        "min": functools.partial(ops.elementwise, "minimum"),
        "max": functools.partial(ops.elementwise, "maximum"),
    }
    indices: list[Value | int] = []
    for place in places:
        if (place.variables & given.keys()) <= shared.keys():
            moved = arith.substitute(place, shared, views.facts_within(shape, place))
            indices.append(_index(moved, shape))
        else:
            indices.append(symbolic.evaluated(place, variable, functions))
    # An index outside the view may be inside its base, and must still fail the call.
    direct = dict(zip(places, base.shape, strict=True))
    for (var, index), size in zip(given.items(), inner.target.shape, strict=True):
        if isinstance(index, Value) and direct.get(arith.variable(var)) != size and indices:
            axis = next((n for n, x in enumerate(places) if var in x.variables), 0)
            index = ops.cast(index, INT64)
            is_inside = (index >= 0) & (index < size)
            indices[axis] = ops.where(is_inside, _as_tensor(indices[axis], shape), -1)
    return scatter(base, indices, inner.updates, inner.combiner)


def _as_tensor(index: Value | int, shape: Sequence[Size]) -> Value:
    if isinstance(index, Value):
        return index
    return ops.iota([size if axis == index else 1 for axis, size in enumerate(shape)], index)
