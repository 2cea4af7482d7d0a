"""What an ATen operator's schema says about its arguments, its effects and its aliases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tensorir.graph.frontends.torch import tensors

# Whether these return their operand's memory depends on its strides or on their other arguments.
_SOMETIMES_VIEWS = {
    f"aten::{name}"
    for name in ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "type_as")
}
_UNDECLARED_VIEWS = {
    f"aten::{name}"
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
}
_UNDECLARED_WRITES = "aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm"
_NUMBERS = "aten::item", "aten::_local_scalar_dense"


def arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order."""
    return {
        x.name: args[n] if n < len(args) else kwargs.get(x.name, x.default_value)
        for n, x in enumerate(_parameters(op))
    }


def split(op: Any, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional arguments and those that are keywords only."""
    keywords = _keywords(op)
    positional = [x for name, x in given.items() if name not in keywords]
    return positional, {name: x for name, x in given.items() if name in keywords}


def is_enum_default(name: str, value: Any) -> bool:
    """A schema gives the default of such an argument as a number, which Python code rejects."""
    return name in ("dtype", "layout", "memory_format") and isinstance(value, int)


@cache
def _parameters(op: Any) -> list[Any]:
    return list(op._schema.arguments)


@cache
def _keywords(op: Any) -> set[str]:
    return {x.name for x in _parameters(op) if x.kwarg_only}


@cache
def written(op: Any) -> list[str]:
    return [x.name for x in _parameters(op) if x.alias_info and x.alias_info.is_write]


@cache
def outputs(op: Any) -> list[str]:
    """The arguments such as `out`."""
    return [x.name for x in _parameters(op) if x.is_out]


@cache
def functional(op: Any) -> Any:
    """The overload that returns what an in-place or `out` overload writes, or None."""
    namespace, name = op._schema.name.split("::")
    if name.startswith("__i") and name.endswith("__"):
        name = f"__{name[3:]}"
    elif not outputs(op):
        name = name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not written(op) or packet is None:
        return None
    types = [str(x.type) for x in _parameters(op) if not x.is_out]
    for overload in (getattr(packet, x) for x in packet.overloads()):
        own = [str(x.type) for x in _parameters(overload)]
        if own == types and not written(overload):
            return overload
    return None


def reads_a_number(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op._schema.name in _NUMBERS


def is_random(op: Any) -> bool:
    """Composite operators, such as `lstm`, have the tag even if their dropout is off."""
    return torch.Tag.nondeterministic_seeded in op.tags and not op._can_decompose()


def has_effects(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload):
        return isinstance(op, torch._ops.HigherOrderOperator)
    schema = op._schema
    return bool(written(op)) or not schema.returns or schema.name in _UNDECLARED_WRITES


def is_view(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.is_view


def returns_a_view(op: Any, node: Node) -> bool:
    """Whether the node's results share the memory of its first argument."""
    name = op._schema.name
    if name not in _SOMETIMES_VIEWS:
        return op.is_view or name in _UNDECLARED_VIEWS
    operand, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    if operand.dtype != result.dtype or torch._C._is_alias_of(operand, result):
        return bool(operand.dtype == result.dtype)
    if name in ("aten::to", "aten::type_as", "aten::contiguous"):
        copies = arguments(op, node.args, node.kwargs).get("copy")
        return not copies and _strides(operand) == _strides(result)
    # The tensors of a program that was loaded from a file do not share their storage.
    with torch.utils._python_dispatch._disable_current_modes():
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: _concrete(x.meta["val"]))
        return bool(torch._C._is_alias_of(args[0], op(*args, **kwargs)))


def _strides(tensor: Any) -> list[Any]:
    sizes = map(tensors.example, tensor.shape)
    return [tensors.example(x) for x, size in zip(tensor.stride(), sizes, strict=True) if size != 1]


def _concrete(traced: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return tensors.example(traced) or 0
    shape, strides = ([*map(_concrete, x)] for x in (traced.shape, traced.stride()))
    return torch.empty_strided(shape, strides, dtype=traced.dtype, device="meta")
