"""Match a block against the intrinsics, and map its iterators to theirs.

An iterator's characteristic vector says which of the three operands it indexes. A block's iterators
that have the vector of an intrinsic's iterator can be fused to match it, whatever the layout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.escapes import Escape, Escapes
from tensorir.analysis.reductions import reduction_of
from tensorir.arith import Facts, Poly
from tensorir.auto.stages.nest import Axis, Nest, Operand
from tensorir.intrin import TensorIntrin
from tensorir.ir import (
    TRUE,
    Binary,
    Block,
    Buffer,
    Call,
    Cast,
    Expr,
    For,
    Load,
    Store,
    structural_equal,
)
from tensorir.ir.function import with_root
from tensorir.ir.rewrite import substitute
from tensorir.ir.traverse import subexprs, substmts
from tensorir.schedule.matching import COMMUTATIVE
from tensorir.schedule.primitives.pack import narrowed
from tensorir.schedule.program import Program

Intrinsics = Mapping[str, TensorIntrin]  # by name

_MOST_NODES = 64  # No intrinsic has a larger expression.


class Role(Enum):
    """By characteristic vector, for `C[i, j] += A[i, k] * B[k, j]`: whether C, A and B have it."""

    ROW = True, True, False
    COLUMN = True, False, True
    DEPTH = False, True, True
    BATCH = True, True, True

    __hash__ = object.__hash__  # Enum's own is written in Python, and the planner calls it often.


ROLES = Role.ROW, Role.COLUMN, Role.DEPTH
C, A, B = range(3)  # the operands


@dataclass(frozen=True, eq=False)
class Contraction:
    """A block that reduces a function of two inputs into its output."""

    nest: Nest
    store: Store
    a: Operand
    b: Operand

    @staticmethod
    def of(nest: Nest) -> Contraction | None:
        """Each index of the output is an iterator, and each reduce iterator is in both inputs."""
        store = nest.block.body[0] if len(nest.block.body) == 1 else None
        if not (isinstance(store, Store) and reduction_of(store)):
            return None
        if not nest.is_scalar or len(nest.outputs) != 1 or len(nest.inputs) != 2:
            return None
        if any(x.conditions or x.offset.is_data for x in nest.operands):
            return None
        nodes = [*subexprs(store.value)]
        if len(nodes) > _MOST_NODES or nest.block.predicate != TRUE:
            return None
        fits = all(x.node in nodes and x.uses(axis) for axis in nest.reducing for x in nest.inputs)
        return Contraction(nest, store, *nest.inputs) if fits and nest.reducing else None

    @property
    def c(self) -> Operand:
        return self.nest.outputs[0]

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.c, self.a, self.b

    def swapped(self) -> Contraction:
        return Contraction(self.nest, self.store, self.b, self.a)

    def row_major(self) -> Contraction:
        """With the inputs in the order for which the output is not contiguous down its columns."""
        return self.swapped() if any(self.c.stride(x) == 1 for x in self.groups[Role.ROW]) else self

    def unfused(self, fused: Mapping[Role, Sequence[Axis]]) -> list[Axis]:
        return [x for x in self.nest.axes if not any(x in axes for axes in fused.values())]

    def role(self, axis: Axis) -> Role:
        vector = tuple(operand.uses(axis) for operand in self.operands)
        return next((role for role in ROLES if role.value == vector), Role.BATCH)

    @functools.cached_property
    def groups(self) -> dict[Role, list[Axis]]:
        """The axes of each role, from the outside in: as the output has them, or for the depth, as
        does the input that takes more work to copy."""
        guide = max(self.operands[1:], key=lambda x: not self.is_plain(x))

        def spacing(axis: Axis) -> float:
            stride = (guide if axis.reduces else self.c).stride(axis)
            return math.inf if stride is None else abs(stride)

        ordered = sorted(self.nest.axes, key=spacing, reverse=True)
        return {role: [axis for axis in ordered if self.role(axis) is role] for role in Role}

    def is_plain(self, operand: Operand) -> bool:
        """Whether each index is a distinct iterator."""
        iterators = {it.var for it in self.nest.block.iter_vars}
        return len(iterators.intersection(operand.node.indices)) == len(operand.node.indices)

    def needs_reindex(self, operand: int, fused: Mapping[Role, Sequence[Axis]]) -> bool:
        """Whether a copy is needed to index an operand by one plain iterator for each role."""
        found = self.operands[operand]
        is_fused = any(len(axes) > 1 and found.uses(axes[0]) for axes in fused.values())
        # Fusing drops the iterators that have one value, and leaves their indices constants.
        has_unit = not all(index.terms for index in found.indices)
        is_fusing = any(len(axes) > 1 for axes in fused.values())
        is_both = operand != C and self.a.buffer is self.b.buffer
        return is_fused or is_both or (has_unit and is_fusing) or not self.is_plain(found)

    @property
    def is_product(self) -> bool:
        """Whether it has both rows and columns, so that a register tile gives reuse."""
        return bool(self.groups[Role.ROW] and self.groups[Role.COLUMN])

    def kernels(self, intrinsics: Intrinsics) -> Iterator[tuple[MicroKernel, Contraction]]:
        """Each intrinsic that matches, with this block's inputs put in the intrinsic's order."""
        for name, intrin in intrinsics.items():
            kernel = micro_kernel(name, intrin)
            if kernel is None:
                continue
            for ours in self, self.swapped():
                has_roles = all(ours.groups[digit.role] for digit in kernel.digits)
                if has_roles and kernel.matches(ours.store, [x.node for x in ours.operands[1:]]):
                    yield kernel, ours


def is_product(nest: Nest) -> bool:
    found = Contraction.of(nest)
    return found is not None and found.is_product


class Digit(NamedTuple):
    """A loop of a micro-kernel. Several loops of one role are mixed-radix digits of its index."""

    role: Role
    size: int | None  # None for any


@dataclass(frozen=True, eq=False)
class MicroKernel:
    """One tile of a contraction: an intrinsic or, if it has no name, unrolled vector code."""

    name: str
    digits: tuple[Digit, ...]
    speed: float | None  # multiply-adds in a cycle
    description: Contraction | None = None
    scopes: tuple[str, ...] = ("global",) * 3  # of C, A and B
    intrin: TensorIntrin | None = None

    @property
    def has_init(self) -> bool:
        return self.intrin is not None and self.intrin.has_init

    @functools.cached_property
    def takes_any_strides(self) -> bool:
        if self.intrin is None:
            return True
        impl = self.intrin.impl
        is_passed = max(Escapes(impl.body).values(), default=0) >= Escape.PASSED
        return not is_passed and not any(buffer.strides for buffer in impl.buffers)

    def tile(self, role: Role) -> int:
        """The tile's size along a role; extents are padded to a multiple of it."""
        return math.prod(d.size or 1 for d in self.digits if d.role is role)

    @property
    def takes_any_depth(self) -> bool:
        return any(digit.size is None for digit in self.digits)

    def matches(self, store: Store, inputs: Sequence[object], facts: Facts | None = None) -> bool:
        """Whether a store computes the description, with these parts of it as A and B. With
        `facts`, a part may be any expression whose values the operand's type can hold."""
        assert self.description is not None
        c, a, b = (operand.buffer for operand in self.description.operands)
        parts = {c: Load(store.buffer, store.indices), a: inputs[0], b: inputs[1]}
        return _is_same(self.description.store.value, store.value, parts, facts)

    @functools.cache  # noqa: B019 (There are few of them.)
    def digits_by_axis(self, operand: int) -> list[list[int]] | None:
        """For each axis of an operand, the positions of the digits that index it, the slowest
        first. None if they do not number its elements densely."""
        assert self.description is not None
        axes, found = self.description.nest.axes, []
        for index in self.description.operands[operand].indices:
            used = [n for n, axis in enumerate(axes) if axis.var in index.variables]
            used.sort(key=lambda n: -index.weight(axes[n].var))
            dense = Poly.of(0)
            for axis in (axes[n] for n in used):
                dense = dense * axis.extent + arith.variable(axis.var)
            if dense != index:
                return None
            found += [used] if used else []
        return found

    def indices(self, operand: int, offsets: Mapping[Role, Expr]) -> list[Expr]:
        """The kernel's indices into C (0), A (1) or B (2), for the given offsets in a tile."""
        if self.description is None:
            return [offsets[role] for role in _PLAIN_LAYOUTS[operand]]
        values = {}
        axes = self.description.nest.axes
        for position, (digit, axis) in enumerate(zip(self.digits, axes, strict=True)):
            if digit.role not in offsets:
                continue
            inner = [d.size or 1 for d in self.digits[position + 1 :] if d.role is digit.role]
            value = offsets[digit.role] // math.prod(inner) if inner else offsets[digit.role]
            is_first = all(other.role is not digit.role for other in self.digits[:position])
            values[axis.var] = value if is_first or digit.size is None else value % digit.size
        moving = [index for index in self.description.operands[operand].indices if index.terms]
        return [substitute(arith.to_expr(index), values) for index in moving]

    @functools.cache  # noqa: B019
    def layout(self, operand: int) -> tuple[Role, ...]:
        """The role along each axis of an operand."""
        if (description := self.description) is None:
            return _PLAIN_LAYOUTS[operand]
        roles = {axis.var: description.role(axis) for axis in description.nest.axes}
        moving = [index for index in description.operands[operand].indices if index.terms]
        return tuple(roles[min(index.variables, key=lambda v: v.serial)] for index in moving)

    @functools.cache  # noqa: B019
    def is_interleaved(self, operand: int) -> bool:
        """Whether a role shares an axis or is spread over several, as in `B[k, j * 4 + p]`."""
        if (description := self.description) is None:
            return False
        roles = {axis.var: description.role(axis) for axis in description.nest.axes}
        indices = description.operands[operand].indices
        places = [role for index in indices for role in {roles[var] for var in index.variables}]
        return not len(places) == len(set(places)) == len(self.layout(operand))


_PLAIN_LAYOUTS = (Role.ROW, Role.COLUMN), (Role.ROW, Role.DEPTH), (Role.DEPTH, Role.COLUMN)


def _is_same(theirs: Expr, ours: Expr, parts: Mapping[Buffer, object], facts: Facts | None) -> bool:
    if theirs.dtype is not ours.dtype:
        return False
    load = theirs.value if isinstance(theirs, Cast) and facts is not None else theirs
    if isinstance(load, Load):
        fits = facts is None or narrowed(ours, load.dtype, facts) is not None
        return fits and structural_equal(parts[load.buffer], ours)
    if type(theirs) is not type(ours):
        return False
    if not isinstance(theirs, Binary | Call | Cast):
        return structural_equal(theirs, ours)
    op = getattr(theirs, "op", None)
    orders = [ours.children, ours.children[::-1]][: 1 + (op in COMMUTATIVE)]
    return op == getattr(ours, "op", None) and any(
        all(_is_same(x, y, parts, facts) for x, y in zip(theirs.children, order, strict=False))
        for order in orders
    )


@functools.lru_cache(maxsize=256)
def micro_kernel(name: str, intrin: TensorIntrin) -> MicroKernel | None:
    """An intrinsic as a contraction, if it is one. B is the input along C's contiguous axis."""
    desc = with_root(intrin.desc, intrin.desc.body)
    blocks = [stmt for stmt in substmts(desc.body) if isinstance(stmt, Block)]
    loops = [stmt for stmt in substmts(desc.body) if isinstance(stmt, For)]
    found = Contraction.of(Nest(Program(desc), blocks[-1])) if blocks else None
    if found is None or found.nest.loops != loops or len(desc.buffers) != 3:
        return None
    found = found.row_major()
    digits = [Digit(found.role(x), None if x.is_symbolic else x.size) for x in found.nest.axes]
    depth = next(digit for digit in digits if digit.role is Role.DEPTH)
    if any(d.role is Role.BATCH or (d.size is None and d is not depth) for d in digits):
        return None
    return MicroKernel(
        name,
        tuple(digits),
        intrin.speed,
        found,
        scopes=tuple(operand.buffer.scope for operand in found.operands),
        intrin=intrin,
    )
