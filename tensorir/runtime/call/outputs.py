"""`kernel.apply`: calling a kernel with its inputs only, and allocating its outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorir.errors import ArgumentError
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import HANDLE, VOID, Binary, Buffer, Cast, Expr, Var
from tensorir.ir.arrays import Layout, declared_layout, layout_of, zeros
from tensorir.ir.integers import evaluate
from tensorir.ir.traverse import fold_expr, variables
from tensorir.runtime.call import torch_tensors
from tensorir.runtime.call.signature import Signature, as_array, as_scalar, mismatch, show_sizes

Describe = Callable[[Buffer, object], Layout]

_MAX_PLANS = 1024


def host_layout(param: Buffer, arg: object) -> Layout:
    return layout_of(as_array(param, arg))


class OutputAllocator:
    """Wraps a function that takes its outputs as arguments, and that does most of the checking."""

    def __init__(
        self,
        signature: Signature,
        function: Callable[..., object],
        describe: Describe = host_layout,
        options: Sequence[str] = (),
    ) -> None:
        """`options` are the keywords that `function` takes besides its parameters."""
        self.signature = signature
        self._function, self._describe, self._options = function, describe, options
        self._outputs = {
            position: param
            for position, param in enumerate(signature.params)
            if position in signature.written and isinstance(param, Buffer)
        }
        self._inputs = [i for i in range(len(signature.params)) if i not in self._outputs]
        self._plans: dict[tuple[object, ...], dict[int, Layout]] = {}

    def __call__(self, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
        given, options = self._arrange(args, keywords)
        tensor: Any = next(filter(torch_tensors.is_tensor, given.values()), None)
        for position, described in self._layouts(given).items():
            buffer = self._outputs[position]
            align = max(buffer.align, 1)
            try:
                given[position] = (
                    zeros(described, align)
                    if tensor is None or described.span[0]  # PyTorch has no negative strides.
                    else torch_tensors.zeros(described, align, tensor.device)
                )
            except (MemoryError, ValueError, OverflowError) as error:
                cause = f'the output "{buffer.name}" of shape {described.shape} cannot be allocated'
                raise ArgumentError(cause, hint=str(error)) from None
        result = self._function(*(given[i] for i in range(len(given))), **options)
        results = [given[position] for position in self._outputs]
        results += [result] * (self.signature.returns is not VOID)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _arrange(
        self, args: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[dict[int, object], dict[str, object]]:
        params = self.signature.params
        given, options = dict(zip(self._inputs, args, strict=False)), {}
        for name, value in keywords.items():
            rest = {param.name: i for i, param in enumerate(params) if i not in given}
            if name in rest:
                given[rest[name]] = value
            elif name in self._options:
                options[name] = value
            else:
                raise self.signature.unknown_keyword(name, rest)
        if len(args) > len(self._inputs) or not all(i in given for i in self._inputs):
            inputs = ", ".join(params[i].name for i in self._inputs)
            outputs = [buffer.name for buffer in self._outputs.values()]
            count = len(args) + sum(i in given for i in self._inputs[len(args) :])
            raise ArgumentError(
                f"apply takes the inputs of {self.signature.name}, ({inputs}), "
                f"but got {count} argument{'s' * (count != 1)}",
                hint=f"It allocates {', '.join(outputs)}. To pass one, name it: {outputs[0]}=x."
                if outputs
                else "",
            )
        return given, options

    def _layouts(self, given: Mapping[int, object]) -> dict[int, Layout]:
        """The layouts of the outputs that the caller did not pass."""
        known: dict[int, Layout | int | float] = {}
        for position, param in enumerate(self.signature.params):
            if isinstance(param, Buffer):
                if position in given:
                    known[position] = self._describe(param, given[position])
            elif param.dtype is not HANDLE and param in self.signature.layout_variables:
                known[position] = as_scalar(param, given[position])
        if (plan := self._plans.get(key := tuple(known.items()))) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            sizes = self.signature.check_layouts(known)
            arrays = ((self.signature.params[position], x) for position, x in known.items())
            _solve_sizes([(x, y) for x, y in arrays if isinstance(x, Buffer)], sizes)
            missing = {i: buffer for i, buffer in self._outputs.items() if i not in given}
            plan = self._plans[key] = {i: _layout(x, sizes) for i, x in missing.items()}
        return plan


def _solve_sizes(arrays: Sequence[tuple[Buffer, Any]], sizes: dict[Var, int]) -> None:
    """Add each size that is the only unknown of an axis that is affine in it, as in `m + 1`."""
    axes = [
        (buffer, array, size, actual)
        for buffer, array in arrays
        for size, actual in zip(buffer.shape, array.shape, strict=False)
    ]
    count = -1
    while count < (count := len(sizes)):
        for buffer, array, size, actual in axes:
            unknowns = [var for var in variables(size) if var not in sizes]
            if len(unknowns) != 1 or _degree(size, var := unknowns[0]) != 1:
                continue
            first, second = (evaluate(size, {**sizes, var: value}) for value in (0, 1))
            if first == second:
                continue
            value, remainder = divmod(actual - first, second - first)
            if remainder or value < 0:
                shape = f"shape {show_sizes(buffer.shape)} for some size {var.name}"
                raise mismatch(buffer, shape, array.shape)
            sizes[var] = value


def _degree(size: Expr, var: Var) -> int:
    """The degree of a polynomial in `var`. It is at least 2 for anything else that uses `var`."""

    def combine(node: Expr, degrees: Sequence[int]) -> int:
        op = node.op if isinstance(node, Binary) else "+" if isinstance(node, Cast) else ""
        if op in ("+", "-", "*"):
            return sum(degrees) if op == "*" else max(degrees)
        return 1 if node is var else 2 * any(degrees)

    return fold_expr(size, combine)


def _layout(buffer: Buffer, sizes: dict[Var, int]) -> Layout:
    """The layout of an output that is to be allocated."""
    for size in variables(*buffer.shape):
        if size not in sizes:
            raise ArgumentError(
                f'no input gives {size.name}, a size of the output "{buffer.name}"',
                hint=f"Allocate this output yourself, and pass it as {buffer.name}=x.",
            )
    shape = [evaluate(size, sizes) for size in buffer.shape]
    if min(shape, default=0) < 0:
        raise ArgumentError(f'the output "{buffer.name}" would have the shape {tuple(shape)}')
    return declared_layout(buffer, numpy_type(buffer.dtype), sizes)
