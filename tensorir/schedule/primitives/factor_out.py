"""`factor_out`: moving what does not change out of a sum of products, where that is exact."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.dependences import conflicting_pairs, may_meet
from tensorir.analysis.reductions import reduction_of
from tensorir.ir import (
    Binary,
    Block,
    Body,
    Call,
    Expr,
    FloatImm,
    For,
    If,
    IntImm,
    IterVar,
    Load,
    Not,
    Store,
    Var,
    build,
    structural_equal,
)
from tensorir.ir.dtype import BOOL
from tensorir.ir.rewrite import Substitution, fresh_copy
from tensorir.ir.traverse import body_exprs, variables
from tensorir.schedule import nests
from tensorir.schedule.instances import Instances
from tensorir.schedule.primitives.padding import require_whole_loops
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.verify.reassociated import Reassociated
from tensorir.schedule.verify.recomputed import Speculated


class Factored(NamedTuple):
    """A term as `(a + a_offset) * (b + b_offset) * scale`. Only `a` and `b` change within a sum."""

    a: Expr
    b: Expr
    a_offset: Expr | None
    b_offset: Expr | None
    scale: Expr | None


def factored(term: Expr, steps: Set[Var], shifts: Sequence[int] = (0, 0)) -> Factored | None:
    """Integers wrap, so they obey every law. A float can be scaled exactly by a power of two."""

    def is_fixed(node: Expr) -> bool:
        return steps.isdisjoint(variables(node))

    def is_scale(node: Expr) -> bool:
        if term.dtype.is_integer:
            return is_fixed(node)
        value = node.dtype.float_format.rounded(node.value) if isinstance(node, FloatImm) else 0
        return abs(math.frexp(value)[0]) == 0.5

    def parts(node: Expr, shift: int) -> tuple[Expr, Expr | None]:
        offset = None
        if isinstance(node, Binary) and node.op in ("+", "-") and node.dtype.is_integer:
            if is_fixed(node.b):
                offset = node.b if node.op == "+" else build.negate(node.b)
                node = node.a
            elif is_fixed(node.a) and node.op == "+":
                offset = node.a
                node = node.b
        if shift:
            amount = IntImm(node.dtype.wrap(shift), node.dtype)
            node += amount
            offset = build.negate(amount) if offset is None else offset - amount
        return node, offset

    scale = None
    if isinstance(term, Binary) and term.op == "*" and any(map(is_scale, term.children)):
        scale, term = term.children if is_scale(term.a) else term.children[::-1]
    if not (isinstance(term, Binary) and term.op == "*"):
        return None
    (a, a_offset), (b, b_offset) = map(parts, term.children, shifts)
    return Factored(a, b, a_offset, b_offset, scale)


def factor_out(program: Program, block: Block, shifts: list[int]) -> Edit:
    """Returns the new blocks in order. The original handle is the sum of the bare products."""
    scope = program.scope(block)
    program = program.within(scope)
    loops = require_whole_loops(program, block)
    top, site = nests.outermost(loops.values(), block), program.site(block)
    update = reduction_of(block.body[0])
    if update is None or update.op != "+" or not update.terms or update.cells[0].dtype.lanes > 1:
        program.refuse(f"{name_of(block)} is not a sum of scalars", block)
    (cell,), (term,) = update.cells, update.terms
    reducing = [it for it in block.iter_vars if it.kind == "reduce"]
    spatial = [it for it in block.iter_vars if it.kind != "reduce"]
    is_float, steps = cell.dtype.is_float, {it.var for it in reducing}
    if len(shifts) != 2 or (is_float and any(shifts)):
        program.refuse("shifts must be two integers, which are 0 for a sum of floats", block)
    found = factored(term, steps, shifts)
    if found is None or all(part is None for part in found[2:]) or cell.dtype.bits < 32:
        hint = "It takes offsets and factors of 32- or 64-bit integers, and powers of two."
        program.refuse(f"nothing can be moved out of `{term}` exactly", block, hint=hint)
    if not steps.isdisjoint(variables(*cell.indices)) or not reducing:
        program.refuse(f"{name_of(block)} does not sum over its reduce iterators", block)
    _require_one_sum_per_element(program, block, loops, steps)
    start = _require_start(program, block, cell, steps)
    extents = [loops[it.var].extent for it in reducing]
    if not all(program.site(top).facts.nonnegative(site.poly(x) - 1) for x in extents):
        program.refuse(f"the sum of {name_of(block)} may be empty", block)

    nest: list[Body] = []
    sums: list[Load] = []
    facts = program.inside(scope).facts

    def in_loops(name: str, iterators: Sequence[IterVar], body: Body, init: Body = ()) -> Body:
        used = {it.var for it in iterators}
        new = with_signature(Block(name, tuple(iterators), body, init))
        return fresh_copy(nests.nest([x for var, x in loops.items() if var in used], (new,)))

    def summed(suffix: str, value: Expr) -> Load:
        own = [it for it in spatial if it.var in variables(value) or suffix == "products"]
        sizes = (build.binary("max", loops[it.var].extent, 0) for it in own)
        shape = [arith.simplify(size, facts) for size in sizes] or [IntImm(1)]
        buffer = build.new_buffer(f"{cell.buffer.name}_{suffix}", cell.dtype, shape)
        total = Load(buffer, tuple(it.var for it in own) or (IntImm(0),))
        init = Store(buffer, total.indices, build.const(0, cell.dtype))
        step = Store(buffer, total.indices, Binary("+", total, value))
        iterators = [it for it in block.iter_vars if it in own or it in reducing]
        nest.append(in_loops(f"{block.name_hint}_{suffix}", iterators, (step,), (init,)))
        sums.append(total)
        return total

    a, b, a_offset, b_offset, scale = found
    extra = [] if b_offset is None else [b_offset * summed("a_sum", a)]
    if a_offset is not None:
        extra.append(a_offset * summed("b_sum", b if b_offset is None else b + b_offset))
    value: Expr = sum(extra, start=summed("products", Binary("*", a, b)))
    value = value if scale is None else value * scale
    is_zero = isinstance(start, IntImm) and start.value == 0
    value = value if is_zero else Binary("+", start, value)
    nest.append(
        in_loops(f"{block.name_hint}_total", spatial, (Store(cell.buffer, cell.indices, value),))
    )
    if is_float:  # The sum may overflow before it is scaled, so such a result is computed again.
        again = Substitution({it.var: it.binding for it in reducing}).body(block.body)
        serial = [For(x.loop_var, x.min, x.extent, ()) for var, x in loops.items() if var in steps]
        again = nests.nest(serial, again)
        is_suspect = Not(Call("isfinite", (cell,), BOOL))
        rerun = If(is_suspect, (Store(cell.buffer, cell.indices, start), *again))
        nest.append(in_loops(f"{block.name_hint}_overflow", spatial, (rerun,)))

    products = nests.first_block(nest[len(sums) - 1])
    result = program.replace(top, *(stmt for body in nest for stmt in body))
    result = result.replace(products, replace(products, id=block.id))
    result = result.allocate(scope, *(total.buffer for total in sums))
    blocks = [nests.first_block(body) for body in nest]
    blocks = [result.now(block if new is products else new) for new in blocks]
    changes = [Reassociated(program, block, result), Speculated(result, blocks[: len(sums) - 1])]
    return Edit(result, blocks, changes)


def _require_one_sum_per_element(
    program: Program, block: Block, loops: Mapping[Var, For], steps: Set[Var]
) -> None:
    """Require that the reduce iterators alone tell the terms of an element apart."""
    counters = {loop.loop_var for loop in loops.values()}
    for node in body_exprs((*block.init, *block.body)):
        if isinstance(node, Var) and node in counters:
            cause = f"{name_of(block)} uses the loop variable {node.name} instead of an iterator"
            program.refuse(cause, block)
    outer = {loop.loop_var for loop in program.loops(block)}
    for loop in (x for x in loops.values() if not outer.isdisjoint(variables(x.extent))):
        program.refuse(f"the extent of {name_of(loop)} depends on an outer loop", loop)
    for var in (x for x in Instances(program, block).carried if x not in steps):
        cause = f"different values of {var.name} may use one element of the output"
        program.refuse(cause, block, hint="Declare it as a reduce iterator, if it is one.")


def _require_start(program: Program, block: Block, cell: Load, steps: Set[Var]) -> Expr:
    """The value to which the terms are added. A sum of floats may need it twice."""
    if not block.init and not cell.dtype.is_float:
        return cell
    init = block.init[0] if len(block.init) == 1 else None
    if (
        not isinstance(init, Store)
        or init.predicate is not None
        or not structural_equal(Load(init.buffer, init.indices), cell)
        or not steps.isdisjoint(variables(init.value))
    ):
        program.refuse(f"{name_of(block)} needs an init that only sets its result", block)
    accesses = program.accesses_in(block)
    reads = [access for access in accesses if access.stmt is init and not access.is_write]
    for read, write in conflicting_pairs(reads, [a for a in accesses if a.is_write]):
        if may_meet(read, write, 0):
            program.refuse(f"the init of {name_of(block)} reads the block's output", read.node)
    return init.value
