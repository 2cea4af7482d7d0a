"""What a primitive declares that it did, for `verify` to check. There are four kinds of change.

Some forms hold `both`: the program with the code in its old and its new place at once, so that
their accesses can be compared in time.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorir.analysis.accesses import Access
from tensorir.arith import Poly
from tensorir.ir import Block, Buffer, Call, Expr, For, Load, Stmt, Store, Var
from tensorir.ir.traverse import own_exprs, subexprs
from tensorir.schedule.instances import Instances
from tensorir.schedule.program import Change, Program


class Reordered(Change):
    """The same instances run in another order. Every dependence must be kept."""


class Recomputed(Change):
    """Code runs more or fewer times. It must have no effects, and give the same values."""


class Redirected(Change):
    """Accesses go to other storage. Every read must still see the same write."""


@dataclass(frozen=True)
class Reassociated(Change):
    """A block's reductions are regrouped: their terms go into `partials`, buffers of `result`, in
    nests that run before the block's init. The terms must be independent of all that it writes."""

    program: Program
    block: Block
    result: Program
    partials: Sequence[Buffer] = ()


@dataclass(frozen=True)
class Concurrent(Reordered):
    """The iterations of a loop may run at the same time."""

    loop: For


@dataclass(frozen=True)
class Permuted(Reordered):
    """The iterations of perfectly nested loops around `inner` run in the order of `keys`."""

    program: Program
    inner: For | Block
    loops: Sequence[Var]
    keys: Sequence[Poly]
    places: Sequence[Stmt]  # for a refusal to show
    hint: str = ""


@dataclass(frozen=True)
class Moved(Reordered):
    """Some accesses of `both` are made at another place."""

    both: Program
    old: Sequence[Access]
    new: Sequence[Access]


@dataclass(frozen=True)
class Interleaved(Reordered):
    """Statements of `parent` share loops. `positions` has where each statement was in its body."""

    parent: For | Block
    positions: Mapping[Stmt, int]


@dataclass(frozen=True)
class Unordered(Reordered):
    """A block's accesses may be made in any order, except those to one operand of an intrinsic."""

    program: Program
    block: Block
    operands: Sequence[tuple[Load | Store, Buffer]]


@dataclass(frozen=True)
class Reevaluated(Recomputed):
    """The bounds of loops, or the predicates of blocks, are evaluated at other times
    while the first of them runs."""

    program: Program
    heads: Sequence[For | Block]


def reevaluated(program: Program, *heads: For | Block) -> list[Change]:
    """For nested loops and blocks, outermost first. Arithmetic on indices needs no proof."""
    nodes = subexprs(*(expr for head in heads for expr in own_exprs(head)))
    is_data = any(isinstance(node, Load | Call) for node in nodes)
    return [Reevaluated(program, heads)] if is_data else []


@dataclass(frozen=True)
class OnDemand(Recomputed):
    """A producer runs for the elements that its consumers read, just before they do. `new` is a
    copy of the block, which had `instances`, or else the loads of its inlined expression."""

    program: Program
    both: Program
    producer: Block
    new: Collection[Block | Expr]
    instances: Instances | None = None


@dataclass(frozen=True)
class Regenerated(Recomputed):
    """A block runs in new loops, which must give it the same instances, though maybe repeatedly."""

    both: Program
    original: Block
    instances: Instances
    outer: For | Block  # around both places


@dataclass(frozen=True)
class Folded(Recomputed):
    """A consumer runs after each of `writes`, and not once for each element that `read` reads."""

    instances: Instances
    read: Access
    writes: Sequence[Access]


@dataclass(frozen=True)
class Prefilled(Recomputed):
    """A block's stores are also made beforehand, with another value."""

    instances: Instances


@dataclass(frozen=True)
class Skipped(Recomputed):
    """In `result`, a block skips the elements of `buffer` that earlier iterations made."""

    instances: Instances
    result: Program
    buffer: Buffer
    loop: For


@dataclass(frozen=True)
class Speculated(Recomputed):
    """New blocks run even when the loops of the block that they replace are empty."""

    program: Program
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Cached(Redirected):
    """Some accesses go to `cache`, with copies in and out in the body of `parent`.

    `both` has the copies and the accesses as they were. If `result` is given, the cache starts
    uninitialized, and `copy_out` must copy exactly what is written to it there.
    """

    both: Program
    accesses: Sequence[Access]
    cache: Buffer
    parent: For | Block
    copy_in: Block | None = None
    copy_out: Block | None = None
    result: Program | None = None


@dataclass(frozen=True)
class Reindexed(Redirected):
    """A block writes `buffer` at new indices, which must differ wherever the iterators do."""

    program: Program
    block: Block
    buffer: Buffer
    iterators: Sequence[Var]


@dataclass(frozen=True)
class Redeclared(Redirected):
    """A buffer gets another layout or type. Nothing may count on the old one."""

    buffer: Buffer
