"""Intrinsics for NVIDIA's GPUs: wmma, `mma.sync` and `dp4a`."""

import re

from tensorir.intrinsics.cuda import dp4a as _dp4a  # noqa: F401
from tensorir.intrinsics.cuda.mma import mma_intrinsics
from tensorir.intrinsics.cuda.wmma import get_wmma_intrin_group

import tensorir

__all__ = ["get_wmma_intrin_group", "mma_intrinsics"]


def __getattr__(constant: str) -> str:
    """Resolve TVM's constants, such as WMMA_LOAD_16x16x16_F16_A_DYN_INTRIN, to intrinsic names."""
    if re.fullmatch(r"(WMMA|DP4A)_\w+_INTRIN", constant):
        name = constant.removesuffix("_INTRIN").lower()
        name = re.sub(r"^(wmma_load\w+?)(_dyn)?$", r"\1_shared\2", name)
        if tensorir.TensorIntrin.get(name, allow_missing=True):
            return name
    raise AttributeError(f"module {__name__!r} has no attribute {constant!r}")
