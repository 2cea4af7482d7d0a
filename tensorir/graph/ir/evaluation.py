"""Evaluate values from their operators' definitions, without compiling. It folds constants, and is
the reference for a built model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tensorir import te
from tensorir.arith import Poly
from tensorir.driver.build import build
from tensorir.errors import KernelError, ModelError
from tensorir.graph.ir import arrays, sizes, views
from tensorir.graph.ir.lazy import Lazy, Scope
from tensorir.graph.ir.operators import Constant, FuncCall, State, View
from tensorir.graph.ir.values import Value, in_order
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import Var
from tensorir.ir.arrays import Array


def evaluate(
    results: Sequence[Value],
    given: Mapping[Value, Array] | None = None,
    symbols: Mapping[Var, int] | None = None,
) -> list[Array]:
    """`given` has the inputs, and any other value that is known. A result may be read-only."""
    known, symbols = dict(given or {}), symbols or {}
    values = [value for value in in_order(results, known.__contains__) if value not in known]
    uses = Counter([*results, *(x for value in values for x in value.operands)])
    for value in values:
        try:
            known[value] = _evaluated(value, [known[x] for x in value.operands], symbols)
        except KernelError as error:
            if not value.is_constant:
                raise
            place = f"  at {sizes.printable(value.origin)}" if value.origin else ""
            raise ModelError(f"a constant cannot be computed: {error.cause}", place=place) from None
        uses.subtract(value.operands)
        for done in {x for x in value.operands if not uses[x]}:
            del known[done]
    return [known[value] for value in results]


def as_array(value: Value) -> Array:
    """The elements of a value for which `is_constant` is true."""
    return evaluate([value])[0]


def _evaluated(value: Value, operands: Sequence[Array], symbols: Mapping[Var, int]) -> Array:
    op, shape = value.op, [sizes.evaluate(size, symbols) for size in value.shape]
    if isinstance(op, Constant | State):
        return op.array
    if 0 in shape:
        return np.zeros(shape, numpy_type(value.dtype))
    if isinstance(op, FuncCall):
        return _run(op, operands, symbols)
    if isinstance(op, View):
        if op.is_contiguous and operands[0].size == np.prod(shape):
            return operands[0].reshape(shape)
        if operands[0].flags.c_contiguous and views.is_affine(op.offset, len(shape)):
            return _strided(op, operands[0], shape, symbols)
    scope, inputs, tensors = Scope(lambda x: Poly.of(symbols[x])), [], {}
    for operand, array in zip(value.operands, operands, strict=True):
        tensor = te.placeholder(array.shape, operand.dtype)
        inputs.append(Lazy(operand.shape, operand.dtype, lambda at, x=tensor: scope.load(x, at)))  # type: ignore[misc]
        tensors[tensor] = array
    result = scope.store("result", op.define(scope, *inputs))
    assert result.tensor
    return arrays.compute(result.tensor(), tensors).reshape(shape)


def _strided(op: View, source: Array, shape: Sequence[int], symbols: Mapping[Var, int]) -> Array:
    steps = (
        sizes.evaluate(x, symbols) for x in views.strides(op.offset, len(shape)) if x is not None
    )
    start = source.reshape(-1)[op.offset.evaluate(symbols) :]
    return arrays.restrided(start, shape, [step * source.itemsize for step in steps])


def _run(op: FuncCall, operands: Sequence[Array], symbols: Mapping[Var, int]) -> Array:
    kernel = build(op.func)
    args = {n: np.array(x, order="C") for n, x in zip(op.given, operands, strict=True)}
    for position, shape in op.written:
        dtype = numpy_type(op.func.buffers[position].dtype)
        args.setdefault(position, np.zeros([sizes.evaluate(x, symbols) for x in shape], dtype))
    kernel(*(args[position] for position in sorted(args)))
    return args[op.result]
