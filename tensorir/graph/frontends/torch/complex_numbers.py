"""Complex tensors inside a model, as pairs of real ones. It is enough for rotary embeddings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx.node import map_aggregate

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.torch import lowerings, schemas
from tensorir.graph.frontends.torch.lowerings.table import Call
from tensorir.graph.ir.values import Value

_REARRANGEMENTS = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "slice", "narrow", "select", "index", "index_select", "repeat"),
    *("cat", "stack", "to", "_to_copy", "clone", "contiguous", "alias", "detach"),
}


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of_pairs(x: Value) -> Complex:
        return Complex(*(ops.squeeze(ops.slice_axis(x, -1, n, 1), -1) for n in (0, 1)))


def applied(op: Any, call: Call, given: Mapping[str, Any]) -> Complex | Value | None:
    """An operator that reads or returns a complex tensor."""
    name, args = op._schema.name.removeprefix("aten::"), [*given.values()]
    if name == "_assert_tensor_metadata":
        return None
    if name == "view_as_complex":
        return Complex.of_pairs(args[0])
    if name == "view_as_real":
        return ops.stack([args[0].real, args[0].imag], -1)
    if name == "polar":
        return Complex(*(args[0] * ops.elementwise(x, args[1]) for x in ("cos", "sin")))
    if name == "complex":
        return _each(lambda x: ops.broadcast_to(x, call.shape), Complex(*args))
    if name in ("real", "imag"):
        return args[0].real if name == "real" else args[0].imag  # type: ignore[no-any-return]
    if name == "mul":
        a, b = (_parts(call, x) for x in args)
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    if name in ("add", "sub") and given["alpha"] == 1:
        return _each(getattr(operator, name), *(_parts(call, x) for x in args[:2]))
    moved = args[0] if isinstance(args[0], list) else args[:1]
    is_moved = name in _REARRANGEMENTS and op.name() != "aten::view.dtype"
    lowering = lowerings.find(op)
    if lowering and is_moved and all(isinstance(x, Complex) for x in moved):
        if not call.results[0].is_complex():
            raise ModelError("it discards the imaginary part")

        def part(which: str) -> Value:
            own = map_aggregate(given, lambda x: getattr(x, which) if isinstance(x, Complex) else x)
            result = ops.cast(lowering(call, *schemas.split(op, own)), call.dtype)
            return ops.with_shape(result, call.shape)

        return Complex(part("real"), part("imag"))
    raise ModelError("not supported for complex numbers")


def _parts(call: Call, x: Any) -> Complex:
    real, imag = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
    return Complex(*(ops.broadcast_to(call.wide(y), call.shape) for y in (real, imag)))


def _each(function: Callable[..., Value], *operands: Complex) -> Complex:
    return Complex(function(*(x.real for x in operands)), function(*(x.imag for x in operands)))
