"""What an array argument must satisfy, in a form that Python and exported C functions both use.

An array has the declared dtype, shape (`array_shape`) and strides (`strides_differ`), and it gives
the symbolic sizes their values (`size_candidates`). An output is writable, and does not overlap
itself (`overlaps_itself`). overlap.py has the rules that depend on addresses.

The functions do not branch on their operands. `Signature` calls them with integers to get answers,
and codegen/export/argument_checks.py with LLVM values to emit the same checks as machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from tensorir.ir import Buffer, Expr, IntImm, Var

Number: TypeAlias = Any  # an int or a bool, or an LLVM value


def array_shape(buffer: Buffer) -> tuple[Expr, ...]:
    """The lanes of a vector type are the array's last axis."""
    lanes = buffer.dtype.lanes
    return buffer.shape if lanes == 1 else (*buffer.shape, IntImm(lanes))


def size_candidates(
    arrays: Iterable[tuple[Buffer, Sequence[Number], Sequence[Number], Number]],
) -> list[tuple[Var, Buffer, Number, Number]]:
    """(variable, buffer, whether this applies, value): a variable takes the first that applies.

    Each array is (buffer, shape, strides in the buffer's elements, whether it has any element).
    """
    given: list[tuple[Expr, Buffer, Number, Number]] = []
    defaults: list[tuple[Expr, Buffer, Number, Number]] = []  # No address depends on these.
    for buffer, shape, strides, is_filled in arrays:
        given += [(var, buffer, True, n) for var, n in zip(buffer.shape, shape, strict=False)]
        for var, stride, n in zip(buffer.strides, strides, shape, strict=False):
            given.append((var, buffer, is_filled & (n > 1), stride))
            defaults.append((var, buffer, True, 1))
        defaults.append((buffer.elem_offset, buffer, True, 0))
    return [(var, x, when, n) for var, x, when, n in given + defaults if isinstance(var, Var)]


def strides_differ(
    shape: Sequence[Number], declared: Sequence[Number], actual: Sequence[Number]
) -> Iterator[Number]:
    """For each axis of a non-empty array. The stride of an axis of length 1 does not matter."""
    return ((n > 1) & ((a < b) | (a > b)) for n, a, b in zip(shape, declared, actual, strict=True))


def overlaps_itself(
    shape: Sequence[Number], strides: Sequence[Number], item: int, select: Callable[..., Number]
) -> Iterator[Number]:
    """For each axis of a non-empty array: is its stride less than the span of the inner axes?"""
    steps = [select(stride < 0, -stride, stride) for stride in strides]
    for i, step in enumerate(steps):
        span = item
        for j, inner in enumerate(steps):
            span += select(step >= inner if j < i else step > inner, inner * (shape[j] - 1), 0)
        yield (shape[i] > 1) & (step < span)
