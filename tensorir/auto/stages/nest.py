"""A summary of a block and its own loops for the rules: sizes, strides and work."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorir import arith
from tensorir.analysis.accesses import Access, block_accesses
from tensorir.analysis.layouts import flat_index
from tensorir.arith import Facts, Poly
from tensorir.arith.guards import guard_polys
from tensorir.ir import Binary, Block, Buffer, Call, DType, Expr, For, Load, Store, Var
from tensorir.ir.traverse import body_exprs
from tensorir.schedule import nests
from tensorir.schedule.program import Program

SYMBOLIC_SIZE = 256  # the assumed value of a symbolic size
_CALL_WORK, _DIVISION_WORK = 16, 6  # in additions


def estimate(size: Poly | Expr) -> int:
    poly = size if isinstance(size, Poly) else arith.index_poly(size, Facts())
    values = dict.fromkeys(poly.variables, Poly.of(SYMBOLIC_SIZE))
    value = arith.substitute(poly, values, Facts()).value
    return SYMBOLIC_SIZE if value is None else value


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop of more than one iteration."""

    loop: For
    size: int
    is_symbolic: bool
    reduces: bool  # Its iterations write the same cells.

    @property
    def var(self) -> Var:
        return self.loop.loop_var


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def covering(size: int, most: int) -> int:
    """The least power of two that is at least `size`, capped at `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most)


def fusable(axes: Sequence[Axis], enough: float = math.inf) -> list[Axis]:
    """The inner axes, up to a symbolic one or until they have `enough` iterations."""
    first = max(len(axes) - 1, 0)
    while first and volume(axes[first:]) < enough and not axes[first].is_symbolic:
        first -= 1
    return list(axes[first:])


@dataclass(frozen=True, eq=False)
class Operand:
    """An element that a block loads or stores, in terms of its loops."""

    node: Load | Store
    indices: tuple[Poly, ...]
    offset: Poly
    conditions: tuple[Poly, ...]  # those within the block, such as a padding's

    @property
    def buffer(self) -> Buffer:
        return self.node.buffer

    def uses(self, axis: Axis) -> bool:
        return any(index.varies({axis.var}) for index in self.indices)

    def stride(self, axis: Axis) -> int | None:
        """In elements, between consecutive iterations; None if that is not constant."""
        step, rest = self.offset.factor(axis.var)
        is_gathered = any(index.is_data for index in self.indices[-1:])
        is_uneven = is_gathered or axis.var in step.variables | rest.variables
        return None if is_uneven else estimate(step)

    def position(self, axis: Axis) -> int | None:
        """The position of the index that equals this axis, if no other index uses the axis."""
        found = [n for n, index in enumerate(self.indices) if axis.var in index.variables]
        is_plain = len(found) == 1 and self.indices[found[0]] == arith.variable(axis.var)
        return found[0] if is_plain else None


class Nest:
    def __init__(self, program: Program, block: Block) -> None:
        self.block = block
        self.bindings = [it.binding for it in block.iter_vars]
        self.around = program.loops(block)
        self.loops = nests.own_loops(self.around)
        site = program.site(block)
        outer = len(site.inside(block).guard)
        accesses = block_accesses(block, site)
        self.is_scalar = all(_is_element(access) for access in accesses)
        self.has_narrow_sum = any(a.reduction and a.reduction.is_narrow for a in accesses)

        found: dict[object, Operand] = {}
        for access in sorted(filter(_is_element, accesses), key=lambda a: not a.is_write):
            assert isinstance(access.node, Load | Store) and access.indices is not None
            offset = flat_index(access.buffer, access.indices, site.facts)
            guard = () if access.stmt in block.init else access.site.guard[outer:]
            conditions = tuple(poly for poly in guard_polys(guard) if poly is not None)
            operand = Operand(access.node, access.indices, offset, conditions)
            found.setdefault((access.buffer, access.indices), operand)
        self.operands = list(found.values())
        self.outputs = [x for x in self.operands if isinstance(x.node, Store)]
        self.inputs = [x for x in self.operands if isinstance(x.node, Load)]

        self.axes = []
        for loop in self.loops:
            extent = arith.index_poly(loop.extent, site.facts)
            moves = any(i.varies({loop.loop_var}) for x in self.outputs for i in x.indices)
            if extent != 1:
                size = max(estimate(extent), 1)
                self.axes.append(Axis(loop, size, extent.value is None, reduces=not moves))
        self.spatial = [axis for axis in self.axes if not axis.reduces]
        self.reducing = [axis for axis in self.axes if axis.reduces]

    @property
    def is_whole(self) -> bool:
        """Whether it shares no loop with another block."""
        return self.loops == self.around

    @property
    def is_map(self) -> bool:
        """Whether it is elementwise: each iteration stores one value, so it can be inlined."""
        return self.is_scalar and len(self.outputs) == 1 and not (self.reducing or self.block.init)

    @property
    def dtype(self) -> DType:
        """Its widest type, which decides how many lanes fill a register."""
        return max((operand.buffer.dtype for operand in self.operands), key=lambda t: t.bytes)

    @cached_property
    def arithmetic(self) -> int:
        """The work of one iteration, apart from loads, stores and indices."""
        return sum(map(_work, body_exprs(self.block.body)))

    def footprint(self, operand: Operand, axes: Iterable[Axis]) -> int:
        """Roughly, the bytes of an operand that these axes cover."""
        whole = math.prod(map(estimate, operand.buffer.shape))
        return min(volume(filter(operand.uses, axes)), whole) * operand.buffer.dtype.bytes


def _is_element(access: Access) -> bool:
    return isinstance(access.node, Load | Store) and access.indices is not None and not access.lanes


def _work(node: Expr) -> int:
    if isinstance(node, Call):
        return _CALL_WORK
    if not isinstance(node, Binary) or node.a.is_index or node.a.dtype.kind == "bool":
        return 0
    return _DIVISION_WORK if node.op in ("/", "//", "%") else 1
