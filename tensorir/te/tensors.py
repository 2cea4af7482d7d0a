"""Tensors, and the operations that define their elements."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from tensorir.errors import TensorIRError
from tensorir.ir import HANDLE, Address, Buffer, DType, Expr, IntImm, Load, Var, build
from tensorir.ir.attributes import as_attribute, as_key
from tensorir.ir.expr import ARITHMETIC, Wrapper
from tensorir.ir.stmt import Attributes
from tensorir.ir.tracing import is_called_by_user, is_tracing, tracing
from tensorir.ir.traverse import fold_expr
from tensorir.te.values import (
    Value,
    Variable,
    applied,
    as_bound,
    as_shape,
    as_value,
    data_type,
    index_type,
    require_name,
    shown,
)


class Axis(Variable):
    """An iterator that takes `extent` values from `start`."""

    def __init__(self, name: str, start: Expr, extent: Expr, reduces: bool = False) -> None:
        super().__init__(name, index_type(start, extent))
        self._start, self._extent = (build.cast(self.dtype, bound) for bound in (start, extent))
        self._reduces = reduces
        self._may_be_empty = True  # False if its creator checks the extent.


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction. `combine` takes the accumulators and the terms, and returns the new values."""

    axes: tuple[Axis, ...]
    terms: tuple[Value, ...]
    identities: tuple[Value, ...]
    starts: tuple[Value, ...]
    combine: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The arguments of `te.scan`."""

    inits: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]
    states: tuple[Tensor, ...]

    @property
    def start(self) -> Expr:
        return self.inits[0]._buffer.shape[0]

    @property
    def length(self) -> Expr:
        return self.states[0]._buffer.shape[0]


@dataclass(frozen=True, eq=False)
class Reduced(Wrapper):
    """One result of a reduction."""

    fold: Fold
    position: int
    _misuse = "A reduction must be the whole body of a te.compute. Put the rest in a second one."

    def _refuse(self, *_: object) -> NoReturn:
        raise TensorIRError("a reduction cannot be part of a larger expression", hint=self._misuse)

    __eq__ = __ne__ = __bool__ = astype = as_expr = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "a reduction"


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """A placeholder and a scan have no `body`. For a reduction, `body` holds the terms."""

    name: str
    axis: tuple[Axis, ...]
    body: tuple[Value, ...]
    _dtypes: tuple[DType, ...]
    _fold: Fold | None = None
    _annotations: Attributes = field(default_factory=dict)
    _recurrence: Recurrence | None = None

    @property
    def is_placeholder(self) -> bool:
        return not self.body and self._recurrence is None

    @cached_property
    def _exprs(self) -> tuple[Expr, ...]:
        """Everything that it evaluates."""
        if (fold := self._fold) is None:
            return tuple(value._expr for value in self.body)
        values = *self.body, *fold.starts, *fold.combine(fold.identities, fold.identities)
        bounds = (bound for axis in fold.axes for bound in (axis._start, axis._extent))
        return *(value._expr for value in (*values, *fold.identities)), *bounds

    @cached_property
    def _inputs(self) -> tuple[Tensor, ...]:
        if self._recurrence is not None:
            return tuple(dict.fromkeys((*self._recurrence.inits, *self._recurrence.updates)))
        return tensors_in(*self._exprs)

    @property
    def reduce_axis(self) -> tuple[Axis, ...]:
        return self._fold.axes if self._fold else ()

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._dtypes)

    def output(self, index: int) -> Tensor:
        return self._outputs[index]

    @cached_property
    def _outputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, position) for position in range(self.num_outputs))

    def __repr__(self) -> str:
        kind = "compute" if self.body else "placeholder" if self.is_placeholder else "scan"
        return f'<{kind} "{self.name}">'


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _TensorBuffer(Buffer):
    """The buffer in a definition's loads. A function is built with plain buffers instead."""

    tensor: Tensor = field(kw_only=True)


def tensors_in(*exprs: Expr) -> tuple[Tensor, ...]:
    """The tensors that these expressions read, in the order of evaluation."""
    found: dict[Tensor, None] = {}

    def visit(node: Expr, _: object) -> None:
        if isinstance(node, Load | Address) and isinstance(node.buffer, _TensorBuffer):
            found[node.buffer.tensor] = None

    for expr in exprs:
        fold_expr(expr, visit)
    return tuple(found)


class Tensor(Wrapper):
    """A tensor with no axes also stands for its element."""

    _misuse = "Index it, as in A[i, j]."
    __array_ufunc__ = None

    def __init__(self, op: Operation, value_index: int) -> None:
        self.op, self.value_index = op, value_index
        self.name = op.name if op.num_outputs == 1 else f"{op.name}_v{value_index}"
        self.dtype = op._dtypes[value_index]
        shape = [axis._extent for axis in op.axis]
        if op._recurrence is not None:
            shape = [*op._recurrence.states[value_index]._buffer.shape]
        data = Var(self.name, HANDLE)
        self._buffer: Buffer = _TensorBuffer(self.name, self.dtype, (*shape,), data, tensor=self)

    @property
    def shape(self) -> tuple[int | Value, ...]:
        return tuple(map(shown, self._buffer.shape))

    @property
    def ndim(self) -> int:
        return len(self._buffer.shape)

    def __getitem__(self, indices: object) -> Value:
        return self(*indices) if isinstance(indices, tuple) else self(indices)

    __iter__ = None  # Otherwise __getitem__ would make iteration endless.

    def __call__(self, *indices: object) -> Value:
        if len(indices) < self.ndim and indices:
            return _Row(self, indices)
        if len(indices) != self.ndim:
            raise _wrong_rank(self, len(indices))
        return applied(lambda *at: Load(self._buffer, at), *map(self._index, indices))

    def _index(self, index: object) -> Value:
        if isinstance(index, slice) or (value := as_value(index)).dtype.is_float:
            raise TensorIRError(f"an index into {self.name} must be an integer, not {index!r}")
        return value if value.dtype.is_integer else value.astype("int32")

    def as_expr(self) -> Expr:
        return as_value(self)._expr

    def wrap(self, expr: Expr) -> Value:
        return Value(expr)

    def astype(self, dtype: object) -> Value:
        return as_value(self).astype(dtype)

    def __eq__(self, other: object) -> Any:
        is_value = is_tracing() and is_called_by_user() and not self.ndim
        return as_value(self) == other if is_value else self is other

    def __ne__(self, other: object) -> Any:
        is_value = is_tracing() and is_called_by_user() and not self.ndim
        return as_value(self) != other if is_value else self is not other

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(as_value(self)) if is_tracing() and not self.ndim else True

    def __repr__(self) -> str:
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, name={self.name!r})"


def _on_element(method: str) -> Callable[..., object]:
    return lambda tensor, *others: getattr(as_value(tensor), method)(*others)


for _name in ARITHMETIC:
    setattr(Tensor, _name, _on_element(_name))
    setattr(Reduced, _name, Reduced._refuse)


class _Row(Value):
    """The first part of `A[i][j]`."""

    def __init__(self, tensor: Tensor, indices: tuple[object, ...]) -> None:
        self._tensor, self._indices = tensor, indices

    def __getitem__(self, indices: object) -> Value:
        more = indices if isinstance(indices, tuple) else (indices,)
        return self._tensor(*self._indices, *more)

    def __getattr__(self, name: str) -> NoReturn:
        raise _wrong_rank(self._tensor, len(self._indices))


def _wrong_rank(tensor: Tensor, count: int) -> TensorIRError:
    return TensorIRError(f"{tensor.name} has {tensor.ndim} axes, but is indexed by {count}")


def placeholder(shape: object, dtype: object = None, name: str = "placeholder") -> Tensor:
    """An input tensor."""
    sizes = as_shape(shape, require_name(name))
    kind = data_type("float32" if dtype is None else dtype)
    axes = axes_over(sizes, [f"ax{n}" for n in range(len(sizes))])
    return Operation(name, axes, (), (kind,)).output(0)


def reduce_axis(dom: Sequence[object], name: str = "rv") -> Axis:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise TensorIRError(f"the range of {name} must be a pair such as (0, n), but is {dom!r}")
    start, stop = (as_bound(bound, f"each bound of {name}") for bound in dom)
    return Axis(name, start, stop - start, reduces=True)


def compute(
    shape: object,
    fcompute: Callable[..., object],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, object] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose elements are `fcompute(*index)`, or several tensors if that gives a tuple.

    `attrs` become the annotations of its block. TVM's `tag` is ignored.
    """
    sizes = as_shape(shape, require_name(name))
    axes = axes_over(sizes, _axis_names(fcompute, len(sizes), name, varargs_names))
    with tracing():
        result = fcompute(*axes)
    results = list(result) if isinstance(result, tuple | list) else [result]
    fold = results[0].fold if results and isinstance(results[0], Reduced) else None
    if fold is None:
        body = tuple(map(as_value, results))
    elif [(x.fold, x.position) for x in results if isinstance(x, Reduced)] == [
        (fold, position) for position in range(max(len(fold.terms), len(results)))
    ]:
        body = fold.terms
    else:
        raise TensorIRError(f"{name} must return all the results of one reduction, in order")
    if not body:
        raise TensorIRError(f"{name} returns no value")
    dtypes = tuple(data_type(value.dtype) for value in body)
    annotations = {as_key(key): as_attribute(value) for key, value in (attrs or {}).items()}
    op = Operation(name, axes, body, dtypes, fold, annotations)
    return op.output(0) if len(body) == 1 else op._outputs


def axes_over(sizes: Sequence[Expr], names: Sequence[str]) -> tuple[Axis, ...]:
    return tuple(Axis(name, IntImm(0), size) for name, size in zip(names, sizes, strict=True))


def _axis_names(
    function: Callable[..., object], rank: int, name: str, spare: Sequence[str] | None
) -> list[str]:
    """The function's parameter names, if they are available."""
    if not callable(function):
        raise TensorIRError(f"{name} needs a function of the indices, but got {function!r}")
    signature = inspect.signature(function)
    try:
        given = signature.bind(*range(rank)).arguments
    except TypeError:
        cause = f"{name} has {rank} axes, but its function takes {signature}"
        raise TensorIRError(cause) from None
    names = [key for key, value in given.items() if isinstance(value, int)]
    names += list(spare or ())[: rank - len(names)]
    return names + [f"i{n}" for n in range(rank - len(names))]
