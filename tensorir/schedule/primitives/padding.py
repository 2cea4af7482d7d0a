"""`pad_einsum` and `decompose_padding`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.accesses import Access
from tensorir.analysis.reductions import reduction_of
from tensorir.analysis.regions import Span
from tensorir.arith import Poly
from tensorir.ir import (
    TRUE,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    FloatImm,
    For,
    IntImm,
    Load,
    Range,
    Select,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import (
    IndexRewriter,
    Rewriter,
    fresh_copy,
    identical,
    is_index_comparison,
    map_expr,
    substitute,
)
from tensorir.ir.traverse import fold_expr, subexprs, substmts, variables
from tensorir.schedule import nests, preconditions
from tensorir.schedule.bindings import ascending
from tensorir.schedule.instances import Instances
from tensorir.schedule.program import Edit, Program, name_of
from tensorir.schedule.signatures import with_signature
from tensorir.schedule.verify.recomputed import Prefilled
from tensorir.schedule.verify.redirected import Cached
from tensorir.schedule.verify.reordered import Moved

Element = tuple[Buffer, tuple[Expr, ...]]


def pad_einsum(program: Program, block: Block, padding: list[int]) -> Edit:
    """Run a block over a larger domain, on padded copies of its operands.

    Extra outputs are discarded. Extra steps of a reduction must add its identity.
    """
    if len(padding) != len(block.iter_vars) or any(not 0 < unit <= 2**24 for unit in padding):
        program.refuse(
            f"padding needs a positive number for each of {len(block.iter_vars)} iterators", block
        )
    program = program.within(program.scope(block))
    extents = [it.dom.extent for it in block.iter_vars]
    if all(
        arith.simplify(n % unit) == IntImm(0, n.dtype)
        for n, unit in zip(extents, padding, strict=True)
    ):
        return Edit(program)
    program, block = with_unit_loops(program, block)
    loops = _require_einsum(program, block)
    site = program.site(nests.outermost(loops.values(), block))
    sizes = {var: loop.extent for var, loop in loops.items()}
    padded: dict[Var, Expr] = {}
    for it, unit in zip(block.iter_vars, padding, strict=True):
        size = arith.index_poly(sizes[it.var], site.facts)
        if arith.floormod(size, Poly.of(unit), site.facts) != 0:
            rounded = arith.ceildiv(size, Poly.of(unit), site.facts) * unit
            padded[it.var] = arith.to_expr(rounded, it.var.dtype)
    if not padded:
        return Edit(program)

    (store,) = (stmt for stmt in block.body if isinstance(stmt, Store))
    output: Element = store.buffer, store.indices
    reducing = padded.keys() - set(store.indices)
    for it in block.iter_vars if block.init else ():
        if it.var in reducing and it.kind != "reduce":
            program.refuse(f"the init would run again at each extra step of {it.var.name}", block)
    fills = _require_neutral_padding(program, block, store, reducing)
    stored = [stmt for stmt in (*block.init, store) if isinstance(stmt, Store)]
    nodes = subexprs(*(stmt.value for stmt in stored))
    elements = [
        (n.buffer, n.indices) for n in nodes if isinstance(n, Load) and n.buffer is not store.buffer
    ]
    copies: dict[Element, Buffer] = {}
    for buffer, indices in dict.fromkeys([*elements, output]):
        if not padded.keys().isdisjoint(indices):
            shape = [(sizes | padded)[index] for index in indices if isinstance(index, Var)]
            copies[buffer, indices] = build.new_buffer(
                f"{buffer.name}_pad", buffer.dtype, shape, buffer.scope
            )

    before: Body = ()
    after: Body = ()
    copiers: dict[Element, tuple[Block | None, Block | None]] = {}
    is_updated = Instances(program, block, program.scope(block)).leftover() is not None
    for element, copy in copies.items():
        real = [sizes[index] for index in element[1] if isinstance(index, Var)]
        filler = back = None
        if element != output or is_updated:
            filler = _padded_copy(element[0], copy, real, fills.get(element))
            before += nests.place_whole(filler, site, "i{}".format)
        if element == output:
            iterators = [nests.iterator(f"v{axis}", size) for axis, size in enumerate(real)]
            cell = tuple(it.var for it in iterators)
            back = nests.store_block(
                copy.name, iterators, Store(element[0], cell, Load(copy, cell))
            )
            # If the reduction is empty its init never runs, and there is nothing to copy back.
            runs = [
                arith.index_poly(sizes[var], site.facts) - 1
                for var in sizes
                if var not in element[1]
            ]
            spans = [Span.of_size(arith.index_poly(size, site.facts)) for size in real]
            after += nests.place(back, spans, site, tuple(runs), names="i{}".format)
        copiers[element] = filler, back

    iterators = [
        replace(it, dom=Range(it.dom.min, padded.get(it.var, it.dom.extent)))
        for it in block.iter_vars
    ]
    new = with_signature(_ToCopies(copies).parts(replace(block, iter_vars=tuple(iterators))))
    longer = [replace(loop, extent=padded.get(var, loop.extent)) for var, loop in loops.items()]
    top = nests.outermost(loops.values(), block)
    both, result = (
        program.replace(top, *before, *nest, *after).allocate(
            program.scope(block), *copies.values()
        )
        for nest in ((top,), nests.nest(longer, (new,)))
    )
    uses: dict[Element, list[Access]] = {}
    for access in program.accesses_in(block):
        assert isinstance(access.node, Load | Store)
        uses.setdefault((access.node.buffer, access.node.indices), []).append(access)
    parent = program.common_parent(top, top)
    return Edit(
        result, None, [Cached(both, uses[x], copies[x], parent, *copiers[x]) for x in copies]
    )


def with_unit_loops(program: Program, block: Block) -> tuple[Program, Block]:
    """Give a unit loop to each iterator that is bound to 0, which is how TVM prints them."""
    used = variables(block.predicate, *(it.binding for it in block.iter_vars))
    own = nests.own_loops(program.loops(block))
    spare = [
        x
        for x in own
        if x.loop_var not in used and build.equals(x.min, 0) and build.equals(x.extent, 1)
    ]
    iterators, added = [], []
    for it in block.iter_vars:
        if build.equals(it.binding, 0):
            if not spare or spare[0].loop_var.dtype is not it.var.dtype:
                added.append(nests.loop(Var("unit", it.var.dtype), IntImm(1)))
                spare.insert(0, added[-1])
            it = replace(it, binding=spare.pop(0).loop_var)
        iterators.append(it)
    if identical(iterators, block.iter_vars):
        return program, block
    new = replace(block, iter_vars=tuple(iterators))
    return program.replace(block, *nests.nest(added, (new,))), new


def require_whole_loops(program: Program, block: Block) -> dict[Var, For]:
    """Require a single-store block with one loop per iterator. Returns them outermost first."""
    preconditions.require_movable(program, block)
    preconditions.require_pure(program, block)
    own = nests.own_loops(program.loops(block))
    by_binding = {it.binding: it for it in block.iter_vars}
    own = own[len(own) - len(block.iter_vars) :] if block.iter_vars else []
    loops = {
        by_binding[x.loop_var].var: x
        for x in own
        if x.loop_var in by_binding and x.min == IntImm(0, x.min.dtype)
    }
    is_box = all(
        x.extent.is_index and not any(y.loop_var in variables(x.extent) for y in own) for x in own
    )
    starts = all(it.dom.min == IntImm(0, it.var.dtype) for it in block.iter_vars)
    if len(loops) != len(block.iter_vars) or block.predicate != TRUE or not is_box or not starts:
        cause = f"each iterator of {name_of(block)} must have its own unsplit loop, starting at 0"
        program.refuse(cause, block, hint="Apply this step before splitting, fusing or moving it.")
    stores = [stmt for stmt in (*block.init, *block.body) if isinstance(stmt, Store)]
    if (
        len(block.body) != 1
        or len(stores) != len(block.init) + 1
        or block.match_buffers
        or block.alloc_buffers
    ):
        program.refuse(f"the body of {name_of(block)} is not a single store", block)
    return loops


def _require_einsum(program: Program, block: Block) -> dict[Var, For]:
    loops = require_whole_loops(program, block)
    (output,) = (stmt for stmt in block.body if isinstance(stmt, Store))
    for access in program.accesses_in(block):
        if isinstance(node := access.node, Call):
            program.refuse(f"{access.buffer.name} is read through a pointer", node)
        is_plain = len(set(node.indices)) == len(node.indices) and all(
            i in loops for i in node.indices
        )
        if not is_plain or node.predicate is not None:
            hint = "Call sch.reindex on this buffer first."
            program.refuse(f"{node.buffer.name} is not indexed by plain iterators", node, hint=hint)
        is_output = access.is_write or node.buffer is output.buffer
        if is_output and (node.buffer, node.indices) != (output.buffer, output.indices):
            program.refuse(f"{name_of(block)} uses several elements of {output.buffer.name}", node)
        shape = [arith.index_poly(size, access.site.facts) for size in node.buffer.shape]
        extents = [
            arith.index_poly(loops[i].extent, access.site.facts)
            for i in node.indices
            if isinstance(i, Var)
        ]
        if not all(map(program.site(block).facts.at_most, extents, shape)):
            program.refuse(f"{node.buffer.name} is smaller than the block's domain", node)
    return loops


def _require_neutral_padding(
    program: Program, block: Block, store: Store, reducing: set[Var]
) -> dict[Element, Expr]:
    """The padding values of the inputs that are not padded with zero."""
    if not reducing:
        return {}
    if (update := reduction_of(store)) and update.terms:
        (term,) = update.terms
        if isinstance(term, Load) and reducing <= set(term.indices):
            return {(term.buffer, term.indices): update.identity}
        # Past the end of an axis, operands indexed by it are zero and the others are arbitrary.
        if update.op in ("+", "|", "^") and all(_is_zero(term, var) for var in reducing):
            return {}
    program.refuse(
        f"extra steps along {min(var.name for var in reducing)} could change the result",
        store,
        hint="Pad only the spatial iterators, or inline less into the reduction.",
    )


def _is_zero(term: Expr, var: Var) -> bool:
    def kind(node: Expr, operands: Sequence[str]) -> str:
        """Classify a node as "zero", "finite" or "any", since zero times infinity is not zero."""
        if isinstance(node, Load) and var in node.indices:
            return "zero"
        if isinstance(node, Cast) and operands[0] == "zero":
            return "zero"
        if (
            isinstance(node, Binary)
            and node.op == "*"
            and "zero" in operands
            and "any" not in operands
        ):
            return "zero"
        if isinstance(node, Binary) and node.op in ("+", "-") and set(operands) == {"zero"}:
            return "zero"
        is_small = isinstance(node, FloatImm) and abs(node.value) <= 65504
        return "finite" if is_small or not node.dtype.is_float else "any"

    return fold_expr(term, kind) == "zero"


def _padded_copy(source: Buffer, copy: Buffer, real: Sequence[Expr], fill: Expr | None) -> Block:
    iterators = [nests.iterator(f"v{axis}", size) for axis, size in enumerate(copy.shape)]
    cell = tuple(it.var for it in iterators)
    inside = [
        var < size
        for var, size, whole in zip(cell, real, copy.shape, strict=True)
        if size is not whole
    ]
    fill = build.const(0, source.dtype) if fill is None else fill
    value = build.select(build.all_of(inside), Load(source, cell), fill, "if_then_else")
    return nests.store_block(copy.name, iterators, Store(copy, cell, value))


class _ToCopies(Rewriter):
    def __init__(self, copies: Mapping[Element, Buffer]) -> None:
        super().__init__()
        self.copies = copies

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return Load(self.copies.get((node.buffer, node.indices), node.buffer), node.indices)
        return node

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        assert isinstance(new, Store)
        return (replace(new, buffer=self.copies.get((new.buffer, new.indices), new.buffer)),)


def decompose_padding(program: Program, block: Block, loop: For) -> Edit:
    """Store the pad value everywhere before a loop, and in the loop only the real values."""
    preconditions.require_movable(program, block)
    store = block.body[0] if len(block.body) == 1 and not block.init else None
    choice = store.value if isinstance(store, Store) else None
    if (
        not isinstance(store, Store)
        or not isinstance(choice, Select)
        or any(isinstance(node, Load) for node in subexprs(choice.false_value, choice.condition))
        or not all(map(is_index_comparison, build.conjuncts(choice.condition)))
    ):
        cause = (
            "the block must store T.if_then_else(a condition on its iterators, a value, a constant)"
        )
        program.refuse(cause, block)
    loops = program.loops(block)
    if loop not in loops:
        program.refuse(f"{name_of(loop)} is not one of the loops of {name_of(block)}", loop)
    program = program.within(program.scope(block))
    loops = loops[loops.index(loop) :]
    instances = Instances(program, block, program.scope(block))

    constant = replace(store, value=choice.false_value)
    draft = with_signature(
        replace(block, name_hint=f"{block.name_hint}_pad_const", body=(constant,))
    )
    filling = fresh_copy(nests.nest(loops, (draft,)))
    fill = next(stmt for stmt in substmts(filling) if isinstance(stmt, Block))
    both = program.replace(loop, *filling, loop)
    changes = [Prefilled(instances), Moved(both, both.accesses_in(block), both.accesses_in(fill))]
    result = _interior(
        both, block, replace(store, value=choice.true_value), choice.condition, loops
    )
    # As in TVM, the bindings omit outer unit loops.
    values = program.site(loop).facts.values
    zeros = {x.loop_var: x.min for x in program.all_loops(loop) if values.get(x.loop_var) == 0}
    for part in map(result.now, (fill, block)):
        iterators = [replace(it, binding=substitute(it.binding, zeros)) for it in part.iter_vars]
        result = result.replace(part, replace(part, iter_vars=tuple(iterators)))
    return Edit(result, fill, changes)


def _interior(
    program: Program, block: Block, store: Store, condition: Expr, loops: Sequence[For]
) -> Program:
    """Restrict the block to where the condition holds, and shift its iterators to start there."""
    framed = program.within(block).inside(block).given(condition).facts
    own = nests.own_loops(loops)
    iterators, shifts, bindings, shorter = [], {}, {}, {}
    for it in block.iter_vars:
        low, high = arith.bounds(arith.variable(it.var), {it.var}, framed)
        bindings[it.var] = it.binding
        if (
            low is None
            or high is None
            or low.terms
            or high.varies(set(framed.ranges) - _sizes(program))
        ):
            iterators.append(it)
            continue
        start, extent = (arith.to_expr(p, it.var.dtype) for p in (low, high - low + 1))
        shifts[it.var] = it.var + start
        binding = arith.simplify(it.binding - start)
        for each in own:
            users = [other.binding for other in block.iter_vars if other is not it]
            users += [block.predicate, *(x for other in own for x in (other.min, other.extent))]
            if it.binding is each.loop_var and each.loop_var not in variables(*users):
                shorter[each] = replace(each, min=IntImm(0, start.dtype), extent=extent)
                binding, bindings[it.var] = each.loop_var, each.loop_var + start
        iterators.append(replace(it, dom=Range(IntImm(0, start.dtype), extent), binding=binding))
    new_loops = [shorter.get(each, each) for each in own]
    top = nests.outermost(own, block)
    site = program.site(top)
    for each in new_loops:
        site = site.inside(each)
    predicate = build.all_of(
        [block.predicate, map_expr(substitute(condition, bindings), ascending)]
    )
    body = _Tidy(shifts).body((store,))
    new = replace(
        block,
        iter_vars=tuple(iterators),
        body=body,
        predicate=arith.simplify_condition(predicate, site.facts),
    )
    return program.replace(top, *nests.nest(new_loops, (with_signature(new),)))


def _sizes(program: Program) -> set[Var]:
    return set(variables(*(size for buffer in program.func.buffers for size in buffer.shape)))


class _Tidy(IndexRewriter):
    def __init__(self, values: Mapping[Var, Expr]) -> None:
        super().__init__()
        self.values = values

    def exact(self, index: Expr) -> Expr:
        return arith.simplify(substitute(index, self.values))

    def wrapping(self, index: Expr) -> Expr:
        return substitute(index, self.values)
