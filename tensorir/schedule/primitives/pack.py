"""`pack_read` and `pack_write`: caches that are indexed by loops, in the order of their use.

No index is inverted, so one step does the work of a reindex, a change of layout and a move.
"""

from __future__ import annotations

from collections.abc import Set

from tensorir import arith
from tensorir.ir import (
    TRUE,
    Address,
    Binary,
    Bind,
    Block,
    Body,
    Buffer,
    Cast,
    DType,
    Expr,
    For,
    Let,
    Load,
    Select,
    Store,
    build,
    structural_equal,
)
from tensorir.ir.traverse import body_exprs, subexprs, variables
from tensorir.schedule import operands, packed_padding
from tensorir.schedule.arguments import BufferKey
from tensorir.schedule.packed_loops import PackedLoops, Replacement
from tensorir.schedule.program import Change, Edit, Program, name_of
from tensorir.schedule.verify.recomputed import Hoisted, Speculated
from tensorir.schedule.verify.redirected import Packed


def pack_read(
    program: Program,
    block: Block,
    buffers: list[BufferKey],
    loop: For,
    axes: list[list[For]],
    storage_scope: str,
    dtype: str | None,
) -> Edit:
    """Compute the largest subexpression of some inputs before a loop, once for each of `axes`."""
    loops = PackedLoops(program, block, loop, axes)
    sources = [operands.find(block, key) for key in buffers]
    if not sources:
        program.refuse("there are no buffers to pack", block)
    value = _largest_part(loops, set(sources))
    if not loops.always_runs:
        _require_initialized_indices(loops, value)
    stored = value if dtype is None else _require_narrowed(loops, value, DType(dtype))
    cell = loops.cache(sources[0], "pack", storage_scope, stored.dtype)
    store = Store(cell.buffer, cell.indices, stored)
    nest, copy = loops.copy(cell.buffer.name, store, loops.conditions)
    new = Replacement(value, build.cast(value.dtype, cell)).parts(loops.view.block)
    result = loops.rebuilt(new, nest, (), cell.buffer)
    return Edit(result, copy, [Hoisted(result, copy, loop), *loops.speculated(result, [copy])])


def pack_write(
    program: Program,
    block: Block,
    loop: For,
    axes: list[list[For]],
    storage_scope: str,
    padded: list[For],
) -> Edit:
    """Keep a block's output in a cache while a loop runs. Returns the copies, in order."""
    loops = PackedLoops(program, block, loop, axes)
    element = _require_one_output(loops)
    cell = loops.cache(element.buffer, "tile", storage_scope, element.dtype)
    name, kept = cell.buffer.name, loops.conditions
    dropped = packed_padding.conditions_on(loops, padded)

    before: list[tuple[Body, Block]] = []
    if not _is_stored_first(loops, element):
        is_padded = any(x in kept for x in dropped)
        old = packed_padding.or_zero(build.all_of(kept), element) if is_padded else element
        load = Store(cell.buffer, cell.indices, old)
        before.append(loops.copy(f"{name}_in", load, [] if is_padded else kept))
    elif not loops.always_runs:  # Then no value is left over from another run of the loop.
        zero = Store(cell.buffer, cell.indices, build.const(0, cell.dtype))
        before.append(loops.copy(f"{name}_clear", zero, []))
        # An empty reduction writes nothing. Nothing may read a temporary that is left unwritten.
        if not _is_only_writer(loops, element):
            kept = [*kept, *(test for x in loops.others if (test := x.extent > 0) != TRUE)]
    after, copy_out = loops.copy(name, Store(element.buffer, element.indices, cell), kept)
    copies = [*(copy for _, copy in before), copy_out]

    new = Replacement(element, cell).parts(loops.view.block)
    for condition in dropped:
        new = packed_padding.without_condition(loops, new, condition, cell.buffer)
    result = loops.rebuilt(new, before[0][0] if before else (), after, cell.buffer)
    changes: list[Change] = [Packed(result, loop, copy_out), *loops.speculated(result, copies)]
    if dropped:
        changes.append(Speculated(result, [block], "in the padding", "Leave out padded."))
    return Edit(result, copies, changes)


def narrowed(value: Expr, dtype: DType, facts: arith.Facts) -> Expr | None:
    """A value in another type, if a cast provably gives it back."""
    if value.dtype is dtype:
        return value
    if isinstance(value, Cast) and value.value.dtype is dtype:
        return value.value
    if not (value.dtype.is_integer and dtype.is_integer):
        return None
    low, high = facts.interval(arith.data_poly(value, facts))
    return Cast(dtype, value) if dtype.limits[0] <= low and high <= dtype.limits[1] else None


# Reading


def _largest_part(loops: PackedLoops, sources: Set[Buffer]) -> Expr:
    """The first largest subexpression that loads all of `sources` and nothing else, that the other
    loops do not change, and that every instance evaluates."""
    block, names = loops.view.block, " and ".join(sorted(source.name for source in sources))
    for stmt in (*block.init, *block.body):
        if isinstance(stmt, Store) and stmt.buffer in sources:
            loops.program.refuse(f"{name_of(block)} writes {stmt.buffer.name}", loops.block)
    pending = [stmt.value for stmt in reversed(block.body) if isinstance(stmt, Store | Bind)]
    while pending:
        node = pending.pop()
        loaded = {part.buffer for part in subexprs(node) if isinstance(part, Load)}
        if loaded == sources and _can_be_hoisted(loops, node):
            return node
        if loaded >= sources:
            is_logical = isinstance(node, Binary) and node.op in ("and", "or")
            is_lazy = is_logical or isinstance(node, Select | Let)
            pending += reversed(node.children[:1] if is_lazy else node.children)
    others = ", ".join(x.loop_var.name for x in loops.others)
    cause = f"{name_of(block)} has no expression of {names} alone that is always evaluated"
    cause += f" and is the same for all {others}" if others else ""
    loops.program.refuse(cause, loops.block, hint="List in axes each loop that its indices use.")


def _can_be_hoisted(loops: PackedLoops, value: Expr) -> bool:
    is_number = value.dtype.lanes == 1 and value.dtype.kind not in ("handle", "void")
    is_invariant = loops.reusing.isdisjoint(variables(value))
    return is_number and is_invariant and loops.is_visible_outside(value)


def _require_initialized_indices(loops: PackedLoops, value: Expr) -> None:
    """Where the block does not run, a temporary may hold no value, and so cannot give an index."""
    indices = (i for x in subexprs(value) if isinstance(x, Load | Address) for i in x.indices)
    for node in subexprs(*indices):
        if isinstance(node, Load) and node.buffer not in loops.program.func.buffers:
            cause = f"{node.buffer.name} is used in an index, and might be uninitialized"
            loops.program.refuse(f"{cause} when {name_of(loops.block)} does not run", loops.block)


def _require_narrowed(loops: PackedLoops, value: Expr, dtype: DType) -> Expr:
    if dtype.lanes > 1 or not (dtype.is_float or dtype.is_integer):
        loops.program.refuse(f"dtype must be a scalar number type, but is {dtype}")
    if (found := narrowed(value, dtype, loops.view.facts)) is None:
        loops.program.refuse(f"{dtype} might not hold every value of `{value}`", loops.block)
    return found


# Writing


def _require_one_output(loops: PackedLoops) -> Load:
    block, program = loops.view.block, loops.program
    stmts = (*block.init, *block.body)
    stores = [stmt for stmt in stmts if isinstance(stmt, Store)]
    if len({store.buffer for store in stores}) != 1 or stores[-1] not in block.body[-1:]:
        program.refuse(f"{name_of(block)} must store to exactly one buffer", loops.block)
    element = Load(stores[0].buffer, stores[0].indices)
    name = element.buffer.name
    for use in stores:  # The gate proves that a load at other indices is of another element.
        is_plain = use.predicate is None and all(index.is_index for index in use.indices)
        if not is_plain or not structural_equal(use.indices, element.indices):
            cause = f"{name_of(block)} does not store to just one element of {name}"
            program.refuse(cause, loops.block)
    if not loops.is_visible_outside(element):
        program.refuse(f"{name} is declared inside {name_of(loops.loop)}", loops.loop)
    for loop in (x for x in loops.others if x.loop_var in variables(*element.indices)):
        program.refuse(f"{name_of(loop)} indexes {name}, but is not in axes", loop)
    return element


def _is_stored_first(loops: PackedLoops, element: Load) -> bool:
    """Whether each element is stored inside the loop before it is read, so nothing is copied in."""
    block = loops.view.block
    first = block.init or block.body
    reads = any(isinstance(x, Load) and x.buffer is element.buffer for x in body_exprs(first))
    steps = {var for var, kind in loops.view.kinds.items() if kind == "reduce" and block.init}
    fixed = [x for x in (*loops.outside, *loops.indexing) if not x.is_unit]
    return (
        not (reads or any(loop.is_ragged for loop in loops.others))
        and any(isinstance(stmt, Store) for stmt in first)
        and steps.isdisjoint(x.loop_var for x in fixed)
        and loops.runs_first_step
    )


def _is_only_writer(loops: PackedLoops, element: Load) -> bool:
    """Whether the output is a temporary that nothing else writes."""
    writes = [access for access in loops.program.accesses_to(element.buffer) if access.is_write]
    return bool(writes) and all(a.memory.is_temporary and a.under(loops.block) for a in writes)
