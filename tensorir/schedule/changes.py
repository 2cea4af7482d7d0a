"""The changes that a primitive declares for `verify` to check. There are four kinds.

Some have a field `both`: a program that contains the code at both its old and its new position, so
that the execution order of their accesses can be compared.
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
    """The same instances run in a different order. Every dependence must be preserved."""


class Recomputed(Change):
    """Code runs more or fewer times. It must have no effects, and give the same values."""


class Redirected(Change):
    """Accesses go to other storage. Every read must still see the same write."""


@dataclass(frozen=True)
class Reassociated(Change):
    """A block's reductions are regrouped: their terms go into `partials`, buffers of `result`, in
    nests that run before the block's init. No term may depend on anything that the block writes."""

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
    places: Sequence[Stmt]  # underlined in the error message
    hint: str = ""


@dataclass(frozen=True)
class Moved(Reordered):
    """Some accesses of `both` move to a different position."""

    both: Program
    old: Sequence[Access]
    new: Sequence[Access]


@dataclass(frozen=True)
class Interleaved(Reordered):
    """Statements of `parent` now share loops. `positions` has each one's original position."""

    parent: For | Block
    positions: Mapping[Stmt, int]


@dataclass(frozen=True)
class Unordered(Reordered):
    """A block's accesses may run in any order, except those to the same intrinsic operand."""

    program: Program
    block: Block
    operands: Sequence[tuple[Load | Store, Buffer]]


@dataclass(frozen=True)
class Reevaluated(Recomputed):
    """The bounds of loops, or the predicates of blocks, are evaluated at different times during the
    execution of the first of `heads`."""

    program: Program
    heads: Sequence[For | Block]


def reevaluated(program: Program, *heads: For | Block) -> list[Change]:
    """The change for nested loops and blocks, outermost first. Index arithmetic needs no proof."""
    nodes = subexprs(*(expr for head in heads for expr in own_exprs(head)))
    is_data = any(isinstance(node, Load | Call) for node in nodes)
    return [Reevaluated(program, heads)] if is_data else []


@dataclass(frozen=True)
class OnDemand(Recomputed):
    """A producer computes elements just before its consumers read them. `new` is either a copy of
    the block, whose original instances are `instances`, or the loads of its inlined expression."""

    program: Program
    both: Program
    producer: Block
    new: Collection[Block | Expr]
    instances: Instances | None = None


@dataclass(frozen=True)
class Regenerated(Recomputed):
    """A block runs in new loops, which must produce the same instances, possibly repeated."""

    both: Program
    original: Block
    instances: Instances
    outer: For | Block  # encloses both positions


@dataclass(frozen=True)
class Folded(Recomputed):
    """A consumer runs after each of `writes`, and not once for each element that `read` reads."""

    instances: Instances
    read: Access
    writes: Sequence[Access]


@dataclass(frozen=True)
class Prefilled(Recomputed):
    """A block's stores also run beforehand, with a different value."""

    instances: Instances


@dataclass(frozen=True)
class Skipped(Recomputed):
    """In `result`, a block skips the elements of `buffer` that earlier iterations computed."""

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
    """Some accesses go to `cache`, which is copied in and out in the body of `parent`.

    `both` has the copies and the original accesses. If `result` is given, the cache starts
    uninitialized, and `copy_out` must copy exactly the elements that `result` writes to it.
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
    """A buffer gets a new layout or type. Nothing may depend on the old one."""

    buffer: Buffer
