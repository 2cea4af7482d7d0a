"""Statements.

A body is a flat tuple. `Bind`, `Allocate` and `DeclBuffer` define a name for the rest of their
body. Loops and blocks have an `id` that rewrites preserve, and a schedule's handles are these ids.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Literal, TypeAlias

from tensorir import ir
from tensorir.ir.expr import TRUE, Buffer, Expr, IntImm, Var, next_serial

Body: TypeAlias = "tuple[Stmt, ...]"
Attribute: TypeAlias = (
    "bool | int | float | str | Expr | tuple[Attribute, ...] | Mapping[str, Attribute]"
)
Attributes: TypeAlias = "Mapping[str, Attribute]"
LoopKind: TypeAlias = Literal[
    "serial", "parallel", "vectorized", "unroll", "thread_binding", "launch_thread"
]
IterKind: TypeAlias = Literal["spatial", "reduce", "scan", "opaque"]

MAX_NESTING = 64  # of statements, whose walks are recursive
ONE_THREAD = "one_thread"  # the key of an Attr whose body a GPU runs as a kernel of one thread
REMARKS = "tir.remarks"  # the root block's annotation in which auto_schedule says what it did

_NO_ATTRIBUTES: Attributes = MappingProxyType({})


def no_attributes() -> Attributes:
    return _NO_ATTRIBUTES


class Stmt:
    __slots__ = ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        """The bodies directly inside, in the order that they run."""
        return ()

    def with_bodies(self, bodies: Sequence[Body]) -> Stmt:
        return self

    def __repr__(self) -> str:
        return ir.printer.to_script(self)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Store(Stmt):
    """The counterpart of `Load`. Lanes are written in order, after all have been computed."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    predicate: Expr | None = None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Bind(Stmt):
    """A let binding."""

    var: Var
    value: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Allocate(Stmt):
    """Allocates uninitialized memory. Defines the buffer and its `data`."""

    buffer: Buffer


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DeclBuffer(Stmt):
    """Declares a buffer that aliases existing memory: its `data` is already defined."""

    buffer: Buffer


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Evaluate(Stmt):
    value: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Assert(Stmt):
    condition: Expr
    message: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Jump(Stmt):
    kind: Literal["break", "continue", "return"]
    value: Expr | None = None


class _OneBody(Stmt):
    __slots__ = ()
    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Body]) -> Stmt:
        return replace(self, body=bodies[0])  # type: ignore[type-var]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class For(_OneBody):
    """`extent` iterations from `min`; both have the variable's type and are evaluated once."""

    loop_var: Var
    min: Expr
    extent: Expr
    body: Body
    kind: LoopKind = "serial"
    thread: str = ""  # such as "threadIdx.x", for the two thread kinds
    annotations: Attributes = field(default_factory=no_attributes)
    id: int = field(default_factory=next_serial)

    @property
    def is_unit(self) -> bool:
        return isinstance(self.extent, IntImm) and self.extent.value == 1

    @property
    def is_ragged(self) -> bool:
        """Whether its bounds depend on data, as those of a sparse matrix's row do."""
        return not (self.min.is_index and self.extent.is_index)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class While(_OneBody):
    condition: Expr
    body: Body


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Attr(_OneBody):
    """A hint about `node` that holds inside the body (`T.attr`). It has no effect of its own."""

    node: Attribute
    key: str
    value: Attribute
    body: Body


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class If(Stmt):
    condition: Expr
    then_case: Body
    else_case: Body = ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.then_case, self.else_case

    def with_bodies(self, bodies: Sequence[Body]) -> Stmt:
        return If(self.condition, bodies[0], bodies[1])


@dataclass(frozen=True, slots=True, eq=False)
class Range:
    min: Expr
    extent: Expr


@dataclass(frozen=True, slots=True, eq=False)
class BufferRegion:
    buffer: Buffer
    region: tuple[Range, ...]


@dataclass(frozen=True, slots=True, eq=False)
class MatchBuffer:
    """`buffer` is a view of `source`, whose extra leading axes have extent 1.

    Defines the buffer and its `data`. If the view's `elem_offset` is a variable, `data` is the
    source's. Otherwise `data` points `elem_offset` elements before the view's first element.
    """

    buffer: Buffer
    source: BufferRegion


@dataclass(frozen=True, slots=True, eq=False)
class IterVar:
    """A block iterator: `var` takes the value of `binding`, which has the same type."""

    var: Var
    dom: Range
    kind: IterKind
    binding: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Block(Stmt):
    """A unit of computation, with its signature and its bindings to the enclosing loops.

    If `predicate` holds, the iterators are bound, the buffers are allocated and matched, `init`
    runs if every reduce iterator is at the start of its domain, and `body` runs. The predicate and
    the bindings cannot use the block's own iterators. `reads` and `writes` are not trusted.
    """

    name_hint: str
    iter_vars: tuple[IterVar, ...]
    body: Body
    init: Body = ()
    predicate: Expr = TRUE
    reads: tuple[BufferRegion, ...] = ()
    writes: tuple[BufferRegion, ...] = ()
    alloc_buffers: tuple[Buffer, ...] = ()
    match_buffers: tuple[MatchBuffer, ...] = ()
    annotations: Attributes = field(default_factory=no_attributes)
    id: int = field(default_factory=next_serial)
    intrinsic: str = ""  # set by tensorize; informational, and neither printed nor compared

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.init, self.body

    def with_bodies(self, bodies: Sequence[Body]) -> Stmt:
        return replace(self, init=bodies[0], body=bodies[1])
