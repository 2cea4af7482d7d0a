"""Find sets of tensor-core intrinsics (fill, load, multiply, store) that compute a contraction.
They are matched by their descriptions, so intrinsics that a user registers work too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensorir.analysis.threads import FRAGMENT_SCOPES
from tensorir.auto.stages.matching import ROLES, A, B, C, Contraction, Intrinsics, MicroKernel, Role
from tensorir.intrin import TensorIntrin
from tensorir.ir import Block, Buffer, Load, PrimFunc, Store
from tensorir.ir.traverse import substmts
from tensorir.lowering.gpu.fragments import ORDERS
from tensorir.lowering.gpu.swizzle import PERMUTED


class Family(NamedTuple):
    product: MicroKernel
    fill: str
    loads: dict[int, str]  # of A and B, from shared memory
    stores: dict[str, str]  # by scope
    is_swizzled: bool  # whether its loads need no padding to avoid bank conflicts


def families(block: Contraction, intrinsics: Intrinsics) -> Iterator[Family]:
    """The sets of intrinsics that match the block, with its inputs in their given order."""
    for kernel, ours in block.kernels(intrinsics):
        is_tile = Counter(digit.role for digit in kernel.digits) == Counter(ROLES)
        if ours.a is not block.a or not is_tile or not set(kernel.scopes) <= set(FRAGMENT_SCOPES):
            continue
        assert kernel.description is not None
        fragments = [operand.buffer for operand in kernel.description.operands]
        orders = _orders(intrinsics[kernel.name])
        loads: dict[int, str] = {}
        fill, stores = "", {}
        for name, intrin in intrinsics.items():
            match _moved(intrin.desc):
                case (None, to) if _is_like(to, fragments[C]):
                    fill = name
                case (Buffer() as source, to) if _is_like(source, fragments[C]):
                    stores[to.scope] = name
                case (Buffer(scope="shared"), to):
                    fits = (x for x in (A, B) if _is_like(to, fragments[x]))
                    loads |= {x: name for x in fits if _orders(intrin)[to] == orders[fragments[x]]}
        if fill and len(loads) == 2 and "shared" in stores and kernel.layout(C)[0] is Role.ROW:
            is_swizzled = bool(_annotation(intrinsics[loads[A]], PERMUTED))
            yield Family(kernel, fill, loads, stores, is_swizzled)


def _annotation(intrin: TensorIntrin, key: str) -> object:
    root = intrin.impl.body[0]
    return root.annotations.get(key) if isinstance(root, Block) else None


def _orders(intrin: TensorIntrin) -> dict[Buffer, object]:
    given, buffers = _annotation(intrin, ORDERS), intrin.desc.buffers
    if isinstance(given, tuple) and len(given) == len(buffers):
        return dict(zip(buffers, given, strict=True))
    return dict.fromkeys(buffers, "")


def _moved(desc: PrimFunc) -> tuple[Buffer | None, Buffer] | None:
    """The source and the destination of an intrinsic that copies; no source, if it fills."""
    match [stmt for stmt in substmts(desc.body) if isinstance(stmt, Store)], len(desc.buffers):
        case [Store(to, _, Load(source))], 2:
            return source, to
        case [Store(to)], 1:
            return None, to
    return None


def _is_like(a: Buffer, b: Buffer) -> bool:
    return (a.dtype, a.scope, a.shape) == (b.dtype, b.scope, b.shape)
