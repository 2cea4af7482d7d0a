"""Give a block one iterator for each of its loops, so that its body can index by loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.sites import INIT, holds
from tensorir.arith import Facts
from tensorir.arith.guards import all_zero
from tensorir.ir import Binary, Block, Cast, Expr, For, IterKind, Var, build
from tensorir.ir.dtype import INT64
from tensorir.ir.rewrite import IndexRewriter, substitute
from tensorir.ir.traverse import subexprs, variables
from tensorir.schedule import nests
from tensorir.schedule.primitives.decompose_reduction import first_iteration
from tensorir.schedule.program import Program, name_of
from tensorir.schedule.signatures import with_signature


def visible_loops(program: Program, block: Block) -> list[For]:
    """The loops around a block, up to the nearest block that has iterators."""
    found: list[For] = []
    for stmt in program.ancestors(block):
        if isinstance(stmt, Block) and stmt.iter_vars:
            found.clear()
        elif isinstance(stmt, For):
            found.append(stmt)
    return found


class LoopView:
    """A block's init and body in terms of its loop variables instead of its iterators."""

    def __init__(self, program: Program, block: Block) -> None:
        if not all(it.binding.is_index for it in block.iter_vars):
            program.refuse(f"an iterator of {name_of(block)} is bound to data", block)
        self.loops = visible_loops(program, block)
        for loop in (x for x in self.loops if block.init and not x.min.is_index):
            program.refuse(f"the start of {name_of(loop)} depends on data", loop)
        self.kinds: dict[Var, IterKind] = {}
        for it in sorted(block.iter_vars, key=lambda it: it.kind != "spatial"):
            self.kinds |= dict.fromkeys(variables(it.binding), it.kind)
        self.facts = program.site(block).facts
        if block.init:
            self._require_init_at_start(program, block)
        rewriter = _InLoops({it.var: it.binding for it in block.iter_vars}, self.facts)
        self.block = replace(block, init=rewriter.body(block.init), body=rewriter.body(block.body))

    def _require_init_at_start(self, program: Program, block: Block) -> None:
        """The init must run exactly when each loop of the reduction is at its start."""
        starts = {x.loop_var: x.min for x in self.loops if self.kinds.get(x.loop_var) == "reduce"}
        pinned = first_iteration(program, block)
        site = program.site(block).inside(block, INIT)
        gaps = [site.poly(pinned.get(var, var) - start) for var, start in starts.items()]
        reducing = [it for it in block.iter_vars if it.kind == "reduce"]
        firsts = (substitute(it.binding, starts) - it.dom.min for it in reducing)
        is_first = all(arith.index_poly(first, self.facts) == 0 for first in firsts)
        if not (is_first and holds(all_zero(gap for gap in gaps if gap != 0), site)):
            cause = f"the init of {name_of(block)} does not run at the start of its loops"
            program.refuse(cause, block, hint="Apply decompose_reduction first.")

    def bound(self, block: Block, loops: Sequence[For], is_spatial: bool = False) -> Block:
        """A block whose bodies use loop variables, with an iterator for each of `loops`."""
        kinds = {} if is_spatial else self.kinds
        iterators = [nests.iterator_for(x, kind=kinds.get(x.loop_var, "spatial")) for x in loops]
        for position in (n for n, loop in enumerate(loops) if not loop.min.is_index):
            iterators[position] = replace(iterators[position], dom=nests.any_index(loops[position]))
        init, body = (nests.in_iterators(part, iterators) for part in block.bodies)
        return with_signature(replace(block, iter_vars=tuple(iterators), init=init, body=body))


class _InLoops(IndexRewriter):
    """Substitutes the bindings, and simplifies. A loop that cancels out of an index disappears."""

    def __init__(self, bindings: Mapping[Var, Expr], facts: Facts) -> None:
        super().__init__()
        self.bindings, self.facts = bindings, facts

    def exact(self, index: Expr) -> Expr:
        return arith.simplify(substitute(index, self.bindings), self.facts)

    def wrapping(self, index: Expr) -> Expr:
        index = substitute(index, {var: self._as_data(var) for var in variables(index)})
        may_wrap = not index.is_index or arith.data_poly(index, self.facts).is_data
        return index if may_wrap else arith.simplify(index, self.facts)

    def _as_data(self, var: Var) -> Expr:
        """A binding is exact. As data, it would differ if an operand of a division wrapped."""
        binding = self.bindings.get(var, var)
        nodes = (x for x in subexprs(binding) if isinstance(x, Binary))
        operands = (x for node in nodes if node.op not in ("+", "-", "*") for x in node.children)
        if var.dtype is not INT64:
            may_wrap = any(arith.data_poly(x, self.facts).is_data for x in operands)
        else:  # Its binding may widen the result of 32-bit arithmetic.
            casts = (x.value for x in subexprs(binding) if isinstance(x, Cast))
            may_wrap = any(arith.data_poly(x, self.facts).is_data for x in casts)
        if not may_wrap:
            return binding
        return build.cast(var.dtype, arith.to_expr(arith.index_poly(binding, self.facts), INT64))
