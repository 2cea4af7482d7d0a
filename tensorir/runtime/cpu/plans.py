"""The plans that native/entry.ll caches: what is left to check once a call's layouts have passed.

A key has each argument's dtype, shape and strides. A plan has a rule for each parameter, and then
the implicit sizes.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby

from tensorir.ir import Buffer, Var
from tensorir.ir.arrays import Layout
from tensorir.ir.traverse import variables
from tensorir.runtime.call.rules import array_shape
from tensorir.runtime.call.signature import Signature, data_offset

_MAX_PLANS = 1024
_RULE_BYTES = 40
_INTEGER, _FLOAT = -1, -2  # A parameter's kind is its rank, or one of these.


class Planner:
    """The arrays whose declared layouts are constant, such as a model's weights, are checked once
    for all the keys in which they are the same."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.kinds = [_kind(param) for param in signature.params]
        starts = [0, *accumulate(8 * (2 + 2 * max(kind, 0)) for kind in self.kinds)]
        self.key_words = starts[-1] // 8
        self.plans: dict[bytes, bytes] = {}
        is_fixed = [isinstance(x, Buffer) and not variables(*x.layout) for x in signature.params]
        positions = range(len(is_fixed))
        self._varying = [n for n in positions if not is_fixed[n]]
        runs = ([*run] for fixed, run in groupby(positions, is_fixed.__getitem__) if fixed)
        self._fixed_parts = [slice(starts[run[0]], starts[run[-1] + 1]) for run in runs]
        self._by_fixed_part: dict[bytes, bytes] = {}

    def plan(self, key: bytes, args: Sequence[object]) -> bytes:
        signature, fixed = self.signature, b"".join(key[part] for part in self._fixed_parts)
        known = self._by_fixed_part.get(fixed)
        positions = range(len(args)) if known is None else self._varying
        layouts, sizes = signature.bind_some({n: args[n] for n in positions})
        rules = bytearray(known or _RULE_BYTES * len(args))
        for n in positions:
            rules[n * _RULE_BYTES : (n + 1) * _RULE_BYTES] = words(self._rule(n, layouts, sizes))
        for table in self.plans, self._by_fixed_part:
            if len(table) >= _MAX_PLANS:
                table.clear()
        self._by_fixed_part[fixed] = known or bytes(rules)
        return bytes(rules) + words([sizes[size] for size in signature.implicit_sizes])

    def _rule(
        self, position: int, layouts: Mapping[int, Layout], sizes: Mapping[Var, int]
    ) -> list[int]:
        param = self.signature.params[position]
        if isinstance(param, Buffer):
            place = *layouts[position].span, data_offset(param, sizes), max(param.align, 1)
            return [*place, position in self.signature.written]
        if param.dtype.is_float:  # The bit patterns of non-negative floats are ordered.
            limit = min(param.dtype.float_format.overflow, sys.float_info.max)
            return [0, float_bits(limit) - 1, 2**63 - 1, 0, 0]
        if param in self.signature.layout_variables:
            return [sizes[param], sizes[param], -1, 0, 0]
        least, greatest = param.dtype.limits
        return [least, min(greatest, 2**63 - 1), -1, 0, 0]


def _kind(param: Buffer | Var) -> int:
    if isinstance(param, Buffer):
        return len(array_shape(param))
    return _FLOAT if param.dtype.is_float else _INTEGER


def words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}Q", *(value % 2**64 for value in values))


def float_bits(value: float) -> int:
    return int(struct.unpack("Q", struct.pack("d", value))[0])
