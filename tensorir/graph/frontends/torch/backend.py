"""The backend of `torch.compile(module, backend="tensorir")`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils import _pytree as pytree

from tensorir.errors import ModelError, did_you_mean
from tensorir.graph.frontends.torch import decompositions
from tensorir.graph.frontends.torch.partition import partitioned

_OPTIONS = "target", "trials", "database", "progress", "operators", "freezing"


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` has the arguments of `graph.build`, `operators` as for `from_torch`, and
    `freezing`, a promise that no weight is written. The modes are Inductor's, and change
    nothing."""
    options = dict(options or {})
    for name in options:
        if name not in _OPTIONS:
            hint = did_you_mean(name, _OPTIONS) or f"The options are {', '.join(_OPTIONS)}."
            raise ModelError(f"the tensorir backend has no option {name!r}", hint=hint)
    if _needs_gradients(module):
        return _in_pytorch(module)
    compiler = aot_autograd(
        fw_compiler=lambda forward, inputs: make_boxed_func(_in_pytorch(forward)),
        bw_compiler=lambda backward, inputs: make_boxed_func(backward.forward),
        inference_compiler=functools.partial(_for_inference, options),
        keep_inference_input_mutations=True,
    )
    return compiler(module, example_inputs)


def _needs_gradients(module: Any) -> bool:
    results = [x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes]
    return torch.is_grad_enabled() and any(
        isinstance(x, torch.Tensor) and x.grad_fn is not None for x in pytree.tree_leaves(results)
    )


def _in_pytorch(module: Any) -> Any:
    warnings.warn(
        "tensorir: a call that needs gradients runs in PyTorch. For inference, call the model "
        "under torch.no_grad().",
        stacklevel=2,
    )
    return module.forward


def _for_inference(options: Mapping[str, Any], module: Any, inputs: Sequence[Any]) -> Any:
    context = torch._guards.TracingContext.try_get()
    weights = context.fw_metadata.static_input_indices if context and context.fw_metadata else ()
    with decompositions.isolated():
        result, unsupported = partitioned(module, weights, options)
    if unsupported:
        listed = (f"{name} ({why})" if why else name for name, why in unsupported.items())
        warnings.warn(
            f"tensorir: these operators run in PyTorch: {', '.join(listed)}", stacklevel=2
        )
    return make_boxed_func(result.forward)
