"""The table of decompositions, which are PyTorch's own, and the tracing of one of them.

`ExportedProgram.run_decompositions` would trace the whole model a second time. Here only an
operator without a lowering is traced, once for each distinct signature.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch._refs.nn.functional
import torch._refs.special
from torch._decomp import decomposition_table
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from tensorir import arith
from tensorir.errors import ModelError
from tensorir.graph.frontends.torch import symbolic, tensors
from tensorir.graph.frontends.torch.symbolic import Symbols
from tensorir.graph.ir.sizes import Dim, Shape, Size
from tensorir.graph.ir.values import Condition
from tensorir.ir import DType, Var


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType


class Decomposed(NamedTuple):
    module: Any  # It takes the tensors among the arguments.
    symbols: Symbols
    conditions: list[Condition]


def decomposition(op: Any) -> Callable[..., Any] | None:
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    return decomposition_table.get(op)  # type: ignore[no-any-return]


def traced(
    function: Callable[..., Any], leaves: Sequence[Any], structure: Any, examples: dict[Var, int]
) -> Decomposed:
    """`leaves` are the flattened arguments, with a `TensorType` for each tensor. The trace has
    symbols of its own, so that what it assumes about them cannot change the user's program."""
    shapes, symbols = ShapeEnv(duck_shape=False), Symbols(examples)

    @functools.cache
    def variable(var: Var) -> Any:
        example, source = max(examples[var], 2), ConstantSource(f"size{var.serial}")
        symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        symbols.bind(symbol, Dim(arith.variable(var)))
        return shapes.create_symintnode(symbol, hint=example)

    def number(size: Size) -> Any:
        functions = {"min": torch.sym_min, "max": torch.sym_max}
        return symbolic.evaluated(size.poly, variable, functions) if isinstance(size, Dim) else size

    def fake(x: Any) -> Any:
        if isinstance(x, TensorType):
            return torch.empty([*map(number, x.shape)], dtype=tensors.torch_type(x.dtype))
        return number(x) if isinstance(x, Dim) else x

    def call(*given: Any) -> Any:
        rest = iter(given)
        flat = [next(rest) if isinstance(x, TensorType | Dim) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(flat, structure)
        args = [[*x] if isinstance(x, list) else x for x in args]  # FX's lists are immutable.
        if (result := function(*args, **kwargs)) is NotImplemented:
            raise ModelError("not supported with these arguments")
        return [*result] if isinstance(result, tuple) else result

    with isolated(), FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True):
        inputs = [fake(x) for x in leaves if isinstance(x, TensorType | Dim)]
        try:
            module = make_fx(call, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*inputs)
        except ModelError:
            raise
        except Exception as error:  # A decomposition may raise anything.
            if "Dependent" in type(error).__name__ or "DynamicOutput" in type(error).__name__:
                raise symbolic.DataDependentError from None
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise ModelError(f"PyTorch cannot decompose it: {cause}") from None
    return Decomposed(module, symbols, symbols.guards(shapes))


@contextmanager
def isolated() -> Iterator[None]:
    """Leave any trace that is under way, as one is inside `torch.compile`."""
    log = logging.getLogger("torch._subclasses.fake_tensor")  # It logs the errors that it raises.

    def reject(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(reject)
    try:
        with (
            torch.utils._python_dispatch._disable_current_modes(),
            torch._guards.tracing(None),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        log.removeFilter(reject)
