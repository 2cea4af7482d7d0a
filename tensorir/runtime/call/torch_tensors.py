"""Support for PyTorch tensors beyond DLPack. It never imports PyTorch: the caller already has."""

from __future__ import annotations

import sys
from typing import Any

from tensorir.ir.arrays import Layout

_TORCH_ALIGNMENT = 64  # of what PyTorch allocates


def is_tensor(arg: object) -> bool:
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(arg, kind)


def plain(arg: Any) -> Any:
    """A tensor in a form that DLPack can export without a copy. Other values are unchanged."""
    if not is_tensor(arg):
        return arg
    if arg.is_neg():  # DLPack would give the values without their sign.
        raise BufferError("It is a lazily negated view. Pass x.resolve_neg().")
    if not arg.requires_grad:
        return arg
    if sys.modules["torch"].is_grad_enabled():
        raise BufferError(
            "It requires a gradient, which a kernel does not record. Pass x.detach(), call under "
            "torch.no_grad(), or make the kernel a custom operator."
        )
    return arg.detach()


def zeros(layout: Layout, align: int, device: object) -> Any:
    torch, size = sys.modules["torch"], layout.dtype.itemsize
    dtype = getattr(torch, layout.dtype.name)
    if layout.is_contiguous and _TORCH_ALIGNMENT % align == 0:
        return torch.zeros(layout.shape, dtype=dtype, device=device)
    memory = torch.zeros((layout.span[1] + align) // size + 1, dtype=dtype, device=device)
    strides = [stride // size for stride in layout.strides]
    return memory.as_strided(layout.shape, strides, -memory.data_ptr() % align // size)
