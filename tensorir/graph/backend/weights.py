"""Lay out a model's weights and state, and evaluate the constants into one array."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tensorir.graph.backend.plan import Plan, Stored
from tensorir.graph.ir import sizes
from tensorir.graph.ir.evaluation import evaluate
from tensorir.graph.ir.operators import State, View
from tensorir.graph.ir.values import Value, in_order
from tensorir.graph.ops.basic import is_bitcast
from tensorir.graph.runtime import weights_file
from tensorir.graph.runtime.interface import StateSpec
from tensorir.graph.runtime.model import ALIGNMENT, aligned_zeros, typed
from tensorir.ir import DType, structural_hash
from tensorir.ir.arrays import Array
from tensorir.target.system import usable_cores


class Storage(NamedTuple):
    values: Sequence[Value]  # the plan's constants, then the states that do not start as zeros
    layout: weights_file.Layout
    tag: str
    states: list[StateSpec]
    state_bytes: int


def lay_out(plan: Plan, stored: Stored) -> Storage:
    ops = {x: x.op for x in stored.states if isinstance(x.op, State)}
    filled = [x for x, op in ops.items() if op.array.view(f"u{op.array.itemsize}").any()]
    values = [*stored.constants, *filled]
    entries = [weights_file.Entry(f"weights.{n}", x.dtype, _shape(x)) for n, x in enumerate(values)]
    # Two builds with one tag differ only in the values of their weights.
    code = [structural_hash(function.func) for function in plan.functions.values()]
    described = entries, code, [step[:2] for step in plan.steps]
    tag = hashlib.sha256(repr(described).encode()).hexdigest()[: weights_file.TAG_LENGTH]
    layout = weights_file.lay_out(entries, tag)
    initial, states, end = dict(zip(values, layout.offsets, strict=True)), [], 0
    for x, op in ops.items():
        states.append(StateSpec(op.label, x.dtype, _shape(x), end, initial.get(x)))
        end += op.array.nbytes + -op.array.nbytes % ALIGNMENT
    return Storage(values, layout, tag, states, end)


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, {}) for size in value.shape)


def written(storage: Storage) -> Array:
    header, offsets, size = storage.layout
    image = aligned_zeros(size)
    image[: len(header)] = np.frombuffer(header, np.uint8)

    shared = _shared(storage.values)

    def write(value: Value, offset: int) -> None:
        bits = DType(f"uint{8 * value.dtype.bytes}")  # numpy moves its own types the fastest.
        value = value.operands[0] if is_bitcast(value) else value
        typed(image, offset, bits, _shape(value))[...] = evaluate([value], shared)[0].view(bits)

    with ThreadPoolExecutor(min(usable_cores(), 4)) as threads:  # numpy releases the GIL.
        list(threads.map(write, storage.values, offsets))
    image.flags.writeable = False
    return image


def _shared(weights: Sequence[Value]) -> dict[Value, Array]:
    """The computed constants that several others depend on, each evaluated once."""
    values = in_order(weights)
    readers = (x for x in values if not isinstance(x.op, View))
    uses = Counter(x.source for x in (*weights, *(y for x in readers for y in set(x.operands))))
    found = [x for x in values if x.operands and uses[x] > 1]
    return dict(zip(found, evaluate(found), strict=True))
