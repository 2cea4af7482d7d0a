"""The memory model: which storage each buffer and pointer may refer to, and where in it.

Two accesses may alias only if they have the same `Memory`. Each is expressed as indices into a
*base*: a buffer whose elements are distinct and have fixed addresses for the memory's lifetime. A
buffer whose strides overlap, or whose address varies in a loop, is expressed in a flat base.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.effects import Context
from tensorir.analysis.escapes import Escape, Escapes, escapes_in
from tensorir.analysis.layouts import byte_range, flat_index, is_injective, strides_of
from tensorir.arith import Facts, Guard, Poly
from tensorir.ir import (
    HANDLE,
    INT64,
    Address,
    Block,
    Buffer,
    Call,
    DType,
    Expr,
    IntImm,
    MatchBuffer,
    PrimFunc,
    Store,
    Var,
    calls,
)
from tensorir.ir.pointers import pointer_targets
from tensorir.ir.traverse import substmts, variables

ROOT_DEPTH = 2  # the `born` of a buffer that the root block allocates
_MAX_TARGETS = 32  # of one pointer
_ZERO = Poly.of(0)
_MAYBE: Guard = (None,)
_UNKNOWN = Call("undef", (), INT64)


class Memory(NamedTuple):
    """One allocation or parameter. It lives while the first `born` time entries are fixed."""

    owner: Buffer
    born: int
    is_temporary: bool

    @property
    def has_size(self) -> bool:
        """False for the target of a raw pointer, whose owner is only a placeholder."""
        return self.owner.scope != "unknown"


def _unsized(pointer: Var) -> Memory:
    return Memory(Buffer(pointer.name, HANDLE, (), pointer, "unknown"), 0, is_temporary=False)


WORLD = _unsized(Var("external state", HANDLE))
"""All state outside the program's buffers, such as files and a C library's variables."""


class Placement(NamedTuple):
    """One place where a buffer may be: at `origin` in `base`, whenever `guard` holds.

    If `strides` is given, `base` is flat, and these are the buffer's strides in it. If that is only
    because a loop moves an alias, `relative` is the placement in the alias itself. It is valid
    while the first `fixed_depth` entries of the time are fixed.
    """

    memory: Memory
    base: Buffer
    origin: tuple[Poly, ...]
    guard: Guard = ()
    strides: tuple[Poly, ...] | None = None
    relative: Placement | None = None
    fixed_depth: int = 0

    def at(self, start: Sequence[Poly]) -> Placement:
        """The placement of a view that starts at an element."""
        relative = self.relative and self.relative.at(start)
        return self._replace(origin=self.locate(start), relative=relative)

    def locate(self, indices: Sequence[Poly]) -> tuple[Poly, ...]:
        """Convert the buffer's indices to those of its base, which may have more leading axes."""
        if self.strides is not None:
            axes = zip(indices[::-1], self.strides[::-1], strict=False)
            steps = (index * stride for index, stride in axes)
            return (sum(steps, self.origin[0]),)
        extra = len(self.origin) - len(indices)
        inner = zip(self.origin[extra:], indices, strict=True)
        return *self.origin[:extra], *(start + index for start, index in inner)


class Pointer(NamedTuple):
    """One value that a pointer may have: `start` bytes past the `data` of a memory's owner.

    `view` is the matched view that it was taken from, if any, with the block that matched it.
    """

    memory: Memory
    start: Poly
    guard: Guard = ()
    mask: int = calls.READ | calls.WRITE
    view: tuple[Buffer, Block] | None = None


class MemoryMap:
    """The buffers and pointers seen so far in a walk of a function. Each is defined before it is
    used, and may be queried only while the walk is in its scope."""

    def __init__(self, func: PrimFunc, context: Context, facts: Facts) -> None:
        self.func, self.context, self._facts = func, context, facts
        self.in_root: Mapping[Var, Buffer] | None = None  # see `for_version`
        self._escapes: Callable[[], Escapes] | None = None
        self.depends_on_body = False  # whether the placement of a parameter does
        self.places: dict[Buffer, tuple[Placement, ...]] = {}
        self.pointers: dict[Var, tuple[Pointer, ...]] = {}
        self.views: dict[Var, tuple[Buffer, Block]] = {}
        self.conditions: dict[Expr, Expr] = {}  # the values of boolean lets
        self.unsettled: set[Var] = set()  # strides and offsets of views, which lowering chooses
        self.given = set(variables(*(part for x in func.buffers for part in x.layout)))
        data = [param.data if isinstance(param, Buffer) else param for param in func.params]
        for position, param in enumerate(func.params):
            if isinstance(param, Buffer):
                is_vetted = position not in context.overlapping and self._is_vetted(param, facts)
                self.allocate(Memory(param, 0, is_temporary=False), facts, is_vetted)
            elif param.dtype is HANDLE:
                self.pointers[param] = (Pointer(_unsized(param), _ZERO),)
        for mine, theirs, distance in context.aliases:
            start = _unknown() if distance is None else Poly.of(distance)
            other = Pointer(self.pointers[data[theirs]][0].memory, start, _MAYBE)
            self.pointers[data[mine]] += (other,)
            if isinstance(param := func.params[mine], Buffer):
                self.places[param] += (self.overlay(param, other, facts, ()),)

    def for_version(
        self, func: PrimFunc, in_root: Mapping[Var, Buffer], escapes: Callable[[], Escapes]
    ) -> MemoryMap:
        """A copy for another version of the function. `in_root` has the buffers that its root block
        allocates, by their `data`. Each is added when it is first used."""
        new = object.__new__(MemoryMap)
        vars(new).update(vars(self))
        new.func, new.in_root, new._escapes = func, in_root, escapes
        new.places, new.pointers = self.places.copy(), self.pointers.copy()
        new.views, new.conditions = self.views.copy(), self.conditions.copy()
        new.unsettled = self.unsettled.copy()
        return new

    @property
    def escapes(self) -> Escapes:
        if self._escapes is not None:
            return self._escapes()
        return escapes_in(self.func.body, self.context.has_leaks and bool(self.context.callees))

    def _add_from_root(self, data: Var) -> None:
        if self.in_root and data not in self.pointers and data in self.in_root:
            memory = Memory(self.in_root[data], ROOT_DEPTH, is_temporary=True)
            self.allocate(memory, self._facts)

    def allocate(self, memory: Memory, facts: Facts, is_vetted: bool = False) -> None:
        buffer = memory.owner
        pointer = Pointer(memory, _ZERO)
        self.pointers[buffer.data] = (pointer,)
        if not buffer.strides or is_vetted:
            self.places[buffer] = (Placement(memory, buffer, (_ZERO,) * len(buffer.shape)),)
        else:
            self.places[buffer] = (self.overlay(buffer, pointer, facts, ()),)

    def _is_vetted(self, buffer: Buffer, facts: Facts) -> bool:
        """Whether a parameter's strides can be trusted. A call from Python rejects an output whose
        elements overlap, and overlap in an input is harmless."""
        if any(isinstance(stride, Var) for stride in buffer.strides) or is_injective(buffer, facts):
            return True
        self.depends_on_body = True
        stmts = [*substmts(self.func.body)]
        written = [stmt.buffer for stmt in stmts if isinstance(stmt, Store)]
        written += [v.source.buffer for s in stmts if isinstance(s, Block) for v in s.match_buffers]
        return buffer not in written and not self.escapes[buffer.data]

    def declare(self, buffer: Buffer, facts: Facts, time: Sequence[int | Var]) -> None:
        """Declare an alias: a buffer over the memory that its `data` points to."""
        found = self.resolve(buffer.data, facts)
        self.places[buffer] = tuple(self.overlay(buffer, x, facts, time) for x in found)

    def match(self, view: MatchBuffer, block: Block, facts: Facts) -> None:
        buffer = view.buffer
        start = [arith.index_poly(span.min, facts) for span in view.source.region]
        outer = self.placements(view.source.buffer, facts)
        self.places[buffer] = tuple(x.at(start) for x in outer)
        self.views[buffer.data] = buffer, block
        layout = (*buffer.strides, buffer.elem_offset)
        self.unsettled |= {x for x in layout if isinstance(x, Var)} - self.given

    def bind(self, var: Var, value: Expr, facts: Facts) -> None:
        """Record a let of a pointer, or of a condition that may select one."""
        if var.dtype is HANDLE:
            self.pointers[var] = self.resolve(value, facts)
        else:
            self.conditions[var] = value

    def placements(self, buffer: Buffer, facts: Facts) -> tuple[Placement, ...]:
        """A buffer has several if its pointer is selected, or if callers may alias it."""
        self._add_from_root(buffer.data)
        if buffer not in self.places:
            self.declare(buffer, facts, ())
        return self.places[buffer]

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        """Whether two buffers may share a memory. `dependences` tests single elements."""
        mine, theirs = ({x.memory for x in self.placements(one, Facts())} for one in (a, b))
        return not mine.isdisjoint(theirs)

    def resolve(self, pointer: Expr, facts: Facts) -> tuple[Pointer, ...]:
        """Every value that a pointer expression may have."""
        found = []
        for base, offsets, mask, conditions in pointer_targets(pointer):
            guard: Guard = ()
            for condition, holds in conditions:
                guard += arith.read_guard(self.conditions.get(condition, condition), facts, holds)
            steps = (arith.index_poly(count, facts) * size for count, size in offsets or ())
            shift = _unknown() if offsets is None else sum(steps, _ZERO)
            for x in self._values(base, facts):
                start = x.start + shift
                found.append(Pointer(x.memory, start, x.guard + guard, x.mask & mask, x.view))
        if len(found) > _MAX_TARGETS:  # Each select may double them, so keep only their memories.
            mask = functools.reduce(operator.or_, (x.mask for x in found))
            memories = dict.fromkeys(x.memory for x in found)
            return tuple(Pointer(memory, _unknown(), _MAYBE, mask) for memory in memories)
        return tuple(dict.fromkeys(found))

    def unknown_pointers(self) -> Iterator[Pointer]:
        """The targets of a pointer of unknown origin: external state, and any leaked memory."""
        leaked = [data for data, level in self.escapes.items() if level == Escape.LEAKED]
        memories = [x.memory for data in leaked for x in self.pointers.get(data, ())]
        if self.context.is_called and self.context.has_leaks:  # A caller may have leaked any.
            targets = chain(*self.pointers.values())
            memories += [x.memory for x in targets if not x.memory.is_temporary]
        return (Pointer(memory, _unknown(), _MAYBE) for memory in dict.fromkeys([WORLD, *memories]))

    def _values(self, base: Address | Var | None, facts: Facts) -> Iterator[Pointer]:
        if isinstance(base, Address):
            cell = [arith.index_poly(index, facts) for index in base.indices]
            yield from self._addresses(base.buffer, cell, facts)
        elif base is None:
            yield from self.unknown_pointers()
        elif base in self.views:
            view = self.views[base][0]
            back = arith.index_poly(view.elem_offset, facts) * view.dtype.bytes
            first = self._addresses(view, [_ZERO] * len(view.shape), facts)
            yield from (pointer._replace(start=pointer.start - back) for pointer in first)
        else:
            self._add_from_root(base)
            yield from self.pointers.setdefault(base, (Pointer(_unsized(base), _ZERO),))

    def _addresses(self, buffer: Buffer, cell: Sequence[Poly], facts: Facts) -> Iterator[Pointer]:
        view = self.views.get(buffer.data)
        for place in self.placements(buffer, facts):
            start = flat_index(place.base, place.locate(cell), facts) * buffer.dtype.bytes
            yield Pointer(place.memory, start, place.guard, view=view)

    def overlay(
        self, buffer: Buffer, pointer: Pointer, facts: Facts, time: Sequence[int | Var]
    ) -> Placement:
        """The placement of a buffer that starts at a pointer and is declared at `time`."""
        memory, guard = pointer.memory, pointer.guard
        shift = pointer.start.exact_quotient(Poly.of(buffer.dtype.bytes))
        shift = _unknown() if shift is None else shift
        first = shift + arith.index_poly(buffer.elem_offset, facts)
        strides = strides_of(buffer, facts)
        loops = {entry for entry in time[memory.born :] if isinstance(entry, Var)}
        layout = first, *strides
        is_unsettled = any(not self.unsettled.isdisjoint(poly.variables) for poly in layout)
        own = Placement(memory, buffer, (_ZERO,) * len(buffer.shape), guard)
        moves = is_unsettled or (loops and any(poly.varies(loops) for poly in layout))
        if not (is_distinct := is_injective(buffer, facts)) or moves:
            flat = _flat_base(memory, buffer.dtype)
            origin = (_unknown() if is_unsettled else first,)
            relative = own if is_distinct else None
            return Placement(memory, flat, origin, guard, tuple(strides), relative, len(time))
        offset = arith.to_expr(first, INT64) if arith.is_expressible(first) else _UNKNOWN
        return own if shift == 0 else own._replace(base=replace(buffer, elem_offset=offset))


def _unknown() -> Poly:
    return arith.index_poly(_UNKNOWN, Facts())


@functools.lru_cache(maxsize=64)
def _flat_base(memory: Memory, dtype: DType) -> Buffer:
    owner, facts = memory.owner, Facts()
    count = arith.floordiv(byte_range(owner, facts)[1], Poly.of(dtype.bytes), facts)
    is_known = memory.has_size and not count.is_data
    size = arith.to_expr(count, INT64) if is_known else IntImm(2**48, INT64)
    name = owner.name if len(owner.shape) < 2 else f"{owner.name}.flat"
    return Buffer(name, dtype, (size,), owner.data, owner.scope)
