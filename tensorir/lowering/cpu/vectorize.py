"""Turn vectorized loops into vector statements.

All lanes run in lockstep. A condition that differs between lanes becomes a mask on the loads and
stores under it. A loop that contains something with no vector form stays serial.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site
from tensorir.arith import Poly
from tensorir.ir import (
    BOOL,
    FALSE,
    INT32,
    INT64,
    TRUE,
    Allocate,
    Assert,
    Binary,
    Bind,
    Body,
    Broadcast,
    Buffer,
    Call,
    Cast,
    Evaluate,
    Expr,
    For,
    If,
    IntImm,
    Let,
    Load,
    Not,
    PrimFunc,
    Ramp,
    Select,
    Shuffle,
    Stmt,
    Store,
    Var,
    While,
    build,
    calls,
)
from tensorir.ir.integers import OPERATORS
from tensorir.ir.rewrite import is_index_comparison, rebuilt, substitute
from tensorir.ir.traverse import fold_expr, subexprs, substmts, variables
from tensorir.lowering.common.remarks import remark
from tensorir.lowering.cpu.dead_lanes import stores_with_dead_lanes
from tensorir.lowering.cpu.lane_values import MAX_INDEX_NODES, checked_lanes, known_lanes
from tensorir.lowering.cpu.lanes import (
    any_lane,
    both,
    constant_lanes,
    constants,
    inverted,
    zero_unless,
)
from tensorir.lowering.cpu.vector_costs import access_notes, has_too_many_branches
from tensorir.target import Target

SHORT_GATHER = 4  # lanes, up to which each loads its own index and element
_MAX_MASK_DEPTH = 40
_OBSTACLES = {
    For: "the bounds of an inner loop differ between lanes",
    While: "it contains a while loop",
    Assert: "it contains an assert",
    Evaluate: "it contains a call with effects",
}


def vectorize(func: PrimFunc, target: Target) -> PrimFunc:
    return _Finder(target, stores_with_dead_lanes(func)).function(func)


class _Finder(SiteRewriter):
    def __init__(self, target: Target, unmasked: Set[Stmt]) -> None:
        super().__init__()
        self.target, self.unmasked = target, unmasked

    def stmt(self, stmt: Stmt) -> Body:
        if not isinstance(stmt, For) or stmt.kind != "vectorized":
            bodies = [self.nested(stmt, slot) for slot in range(len(stmt.bodies))]
            return (stmt.with_bodies(bodies),)
        try:
            lanes = _Lanes(stmt, self.unmasked, self.target)
            body = lanes.body(stmt.body, self.site.inside(stmt), None)
            if has_too_many_branches(body, self.site.path, self.target):
                raise _NoVectorForm("its masked accesses would need too many branches")
        except _NoVectorForm as obstacle:
            remark(stmt, f"stays a loop, as {obstacle}")
            return (replace(stmt, kind="serial"),)
        remark(stmt, f"vectors of {lanes.lanes}{access_notes(body)}")
        return body


class _NoVectorForm(Exception):
    """A loop cannot be vectorized. The message gives the reason."""


class _Lanes:
    """Vectorizes one loop body. A uniform expression stays a scalar. A `site` does not assume the
    conditions that became masks, so what it proves holds in every lane."""

    def __init__(self, loop: For, unmasked: Set[Stmt], target: Target) -> None:
        if not isinstance(loop.extent, IntImm) or not loop.min.is_index:
            raise _NoVectorForm("its bounds are not constants")
        self.var, self.start, self.lanes = loop.loop_var, loop.min, loop.extent.value
        self.loop = loop
        self.unmasked = unmasked  # the stores whose inactive lanes may write anything
        self.lets: dict[Var, Var] = {}
        self.private: dict[Buffer, Buffer] = {}
        self.nonempty: set[Expr] = set()  # the masks that are known to have an active lane
        self.depth = 0
        self.has_slow_masks = target.arch == "x86_64" and target.vector_bits < 512

    def wide(self, value: Expr) -> Expr:
        return value if value.dtype.lanes > 1 else Broadcast(value, self.lanes)

    def is_reached(self, mask: Expr | None) -> Expr:
        """Whether any lane is active."""
        return TRUE if mask is None or mask in self.nonempty else any_lane(mask)

    def body(self, body: Body, start: Site, mask: Expr | None) -> Body:
        placed = start.statements(body)
        return tuple(new for stmt, site in placed for new in self.stmt(stmt, site, mask))

    def stmt(self, stmt: Stmt, site: Site, mask: Expr | None) -> Body:
        match stmt:
            case Store(predicate=None):
                return (self.store(stmt, site, mask),)
            case Bind():
                value = self.expr(stmt.value, site, mask)
                return (Bind(self.let(stmt.var, value), value),)
            case If():
                return self.branch(stmt, site, mask)
            case For():
                start, extent = (self.expr(bound, site, mask) for bound in (stmt.min, stmt.extent))
                if start.dtype.lanes == extent.dtype.lanes == 1:
                    body = self.body(stmt.body, site.inside(stmt), mask)
                    return (replace(stmt, min=start, extent=extent, body=body),)
            case Allocate(buffer=Buffer(shape=(IntImm() as size,))) if stmt.buffer.dtype.lanes == 1:
                # Each lane gets a private copy of the buffer, interleaved with the others.
                self.private[stmt.buffer] = replace(stmt.buffer, shape=(size * self.lanes,))
                return (Allocate(self.private[stmt.buffer]),)
        raise _NoVectorForm(_OBSTACLES.get(type(stmt), "a statement in it has no vector form"))

    def let(self, var: Var, value: Expr) -> Var:
        self.lets[var] = var if value.dtype is var.dtype else replace(var, dtype=value.dtype)
        return self.lets[var]

    def branch(self, branch: If, site: Site, mask: Expr | None) -> Body:
        parts = build.conjuncts(branch.condition)
        uniform = [p for p in parts if is_index_comparison(p) and self.var not in variables(p)]
        if uniform and len(uniform) < len(parts) and not branch.else_case:
            rest = build.all_of(part for part in parts if part not in uniform)
            branch = If(build.all_of(uniform), (If(rest, branch.then_case),))
        condition = self.expr(branch.condition, site, mask)
        if condition.dtype.lanes == 1:
            arms = enumerate(branch.bodies)
            bodies = [self.body(arm, site.inside(branch, i), mask) for i, arm in arms]
            return (If(condition, *bodies),)
        lets = []
        if constant_lanes(condition) is None:
            lets.append(Bind(Var("mask", condition.dtype, is_data=True), condition))
            condition = lets[0].var
        if mask is None and self.holds_in_first_lane(branch.condition, site):
            self.nonempty.add(condition)
        # AVX2's masked stores are slow, and an update on a condition of its data is often rare.
        is_rare = self.has_slow_masks and not branch.else_case and _updates_tested(branch)
        yes = self.masked(branch.then_case, site, both(mask, condition), is_rare)
        no = self.masked(branch.else_case, site, both(mask, inverted(condition)))
        return *lets, *yes, *no

    def holds_in_first_lane(self, condition: Expr, site: Site) -> bool:
        guard = arith.read_guard(substitute(condition, {self.var: self.start}), site.facts)
        return arith.decide(guard, site.facts) is True

    def masked(self, body: Body, site: Site, mask: Expr, is_rare: bool = False) -> Body:
        """A body that is rare, or contains a loop, is skipped when no lane is active."""
        if (is_reached := self.is_reached(mask)) is FALSE:
            return ()
        if is_reached is TRUE or not (is_rare or any(isinstance(x, For) for x in substmts(body))):
            return self.body(body, site, mask)
        self.nonempty.add(mask)
        return (If(is_reached, self.body(body, site, mask)),)

    def store(self, store: Store, site: Site, mask: Expr | None) -> Store:
        buffer, index = self.element(store.buffer, store.indices[0], site, mask)
        value = self.wide(self.expr(store.value, site, mask))
        index = self.wide(index)
        is_dense = isinstance(index, Ramp) and index.stride == IntImm(1, INT64)
        if mask is not None and is_dense and _is_own(store, site):
            if store in self.unmasked:
                return Store(buffer, (index,), value)
            # A masked store would keep an accumulator out of the registers.
            return Store(buffer, (index,), Select(mask, value, Load(buffer, (index,))))
        return Store(buffer, (index,), value, mask)

    def element(
        self, buffer: Buffer, index: Expr, site: Site, mask: Expr | None
    ) -> tuple[Buffer, Expr]:
        if buffer in self.private:
            buffer, index = self.private[buffer], index * self.lanes + (self.var - self.start)
        if buffer.dtype.lanes > 1:
            raise _NoVectorForm(f"{buffer.name} already has vector elements")
        return buffer, self.expr(index, site, mask)

    def expr(self, root: Expr, site: Site, mask: Expr | None) -> Expr:
        def whole(node: Expr) -> Expr | None:
            if node.dtype.lanes > 1:
                raise _NoVectorForm("it already contains vector operations")
            if node.is_index and (line := self.ramp(node)) is not None:
                return line
            if (known := known_lanes(node, self.loop, self.lets, site.facts)) is not None:
                return known
            if isinstance(node, Load):
                return self.load(node, site, mask)
            if isinstance(node, Let):
                value = self.expr(node.value, site, mask)
                return Let(self.let(node.var, value), value, self.expr(node.body, site, mask))
            if isinstance(node, Select) or (isinstance(node, Binary) and node.op in ("and", "or")):
                return self.lazy(node, site, mask)
            return self.tail_mask(node) if is_index_comparison(node) else None

        def combine(node: Expr, operands: Sequence[Expr]) -> Expr:
            if isinstance(node, Var):
                return self.lets.get(node, node)
            if isinstance(node, Call) and node.op == calls.CHECK_BOUNDS:
                return self.check(node, operands, mask)
            if isinstance(node, Call) and node.op not in calls.LANEWISE | {"reinterpret"}:
                raise _NoVectorForm(f"T.{node.op} has no vector form")
            if all(operand.dtype.lanes == 1 for operand in operands):
                return rebuilt(node, operands)
            if not isinstance(node, Binary | Cast | Not | Call):
                raise _NoVectorForm("an expression in it has no vector form")
            if isinstance(node, Binary) and (line := _moved_ramp(node.op, *operands)) is not None:
                return line
            if isinstance(node, Call):
                node = replace(node, dtype=node.dtype.with_lanes(self.lanes))
            return node.with_children([*map(self.wide, operands)])

        self.depth += 1
        if self.depth > _MAX_MASK_DEPTH:
            raise _NoVectorForm("its conditions or loads are nested too deeply")
        result = fold_expr(root, combine, whole)
        self.depth -= 1
        return result

    def linear(self, index: Expr) -> tuple[Poly, Poly] | None:
        """The first lane's value and the stride, if `index` is linear in the loop variable."""
        facts = arith.Facts()
        atom = arith.variable(self.var).atom
        assert atom is not None
        step, rest = arith.index_poly(index, facts).factor(atom)
        if step.varies({self.var}) or rest.varies({self.var}):
            return None
        return rest + step * arith.index_poly(self.start, facts), step

    def ramp(self, index: Expr) -> Expr | None:
        if self.var not in variables(index):
            return index
        if (line := self.linear(index)) is None:
            if sum(1 for _ in subexprs(index)) > MAX_INDEX_NODES:
                raise _NoVectorForm("an index expression is too large")
            return None
        first, step = (arith.to_expr(part, INT64) for part in line)
        return first if line[1] == 0 else Ramp(first, step, self.lanes)

    def check(self, node: Call, operands: Sequence[Expr], mask: Expr | None) -> Expr:
        """A bounds check, which fails only if a lane that makes it is active."""
        index, extent, message = operands
        if extent.dtype.lanes > 1:
            raise _NoVectorForm("the size of a buffer differs between lanes")
        if index.dtype.lanes > 1:
            return checked_lanes(index, extent, message, mask)
        return zero_unless(self.is_reached(mask), rebuilt(node, operands))

    def tail_mask(self, comparison: Expr) -> Expr | None:
        """Compute `lane + offset < size` in 32-bit lanes, which need half as many registers."""
        assert isinstance(comparison, Binary)
        line = self.linear(comparison.b - comparison.a)
        if line is None or not line[1].value or abs(line[1].const) > 2**16:
            return None
        reach = abs(line[1].const) * self.lanes
        gap = build.binary("max", build.binary("min", arith.to_expr(line[0], INT64), reach), -reach)
        steps = Ramp(IntImm(0), IntImm(-line[1].const), self.lanes)
        return Binary(comparison.op, steps, self.wide(build.cast(INT32, gap)))

    def load(self, load: Load, site: Site, mask: Expr | None) -> Expr:
        if load.predicate is not None:
            raise _NoVectorForm("it already contains a masked load")
        if mask is None and self.is_short_gather(load):
            lanes = (substitute(load, {self.var: self.start + n}) for n in range(self.lanes))
            return Shuffle(tuple(lanes), tuple(range(self.lanes)))
        buffer, index = self.element(load.buffer, load.indices[0], site, mask)
        if mask is None or _is_inside(load, site):
            return Load(buffer, (index,))
        if index.dtype.lanes > 1:
            return Load(buffer, (index,), mask)
        return zero_unless(self.is_reached(mask), Load(buffer, (index,)))

    def is_short_gather(self, load: Load) -> bool:
        nodes = list(subexprs(load)) if self.lanes <= SHORT_GATHER else []
        loads = [x for x in nodes if isinstance(x, Load)]
        is_scalar = not any(
            x in self.lets or isinstance(x, Let) or x.dtype.lanes > 1 for x in nodes
        )
        is_gather = any(x is not load and self.var in variables(x) for x in loads)
        is_shared = all(x.buffer not in self.private for x in loads)
        return is_gather and is_scalar and is_shared and not calls.has_effects(load)

    def lazy(self, node: Select | Binary, site: Site, mask: Expr | None) -> Expr:
        source, *arms = node.children
        condition = self.expr(source, site, mask)
        is_uniform = condition.dtype.lanes == 1
        values = []
        for arm, holds in zip(arms, (getattr(node, "op", "") != "or", False), strict=False):
            if is_uniform:
                values.append(self.expr(arm, site.given(source, holds), mask))
            else:
                active = both(mask, condition if holds else inverted(condition))
                values.append(self.expr(arm, site, active))
        if is_uniform and all(value.dtype.lanes == 1 for value in values):
            return rebuilt(node, [condition, *values])
        if is_uniform and isinstance(node, Binary):
            other = self.wide(IntImm(int(node.op == "or"), BOOL))
            yes, no = (other, values[0]) if node.op == "or" else (values[0], other)
            return Select(condition, yes, no)
        result = node.with_children([condition, *map(self.wide, values)])
        if isinstance(result, Binary):
            a, b = constant_lanes(result.a), constant_lanes(result.b)
            if a is not None and b is not None:
                return constants([*map(OPERATORS[result.op], a, b)], BOOL)
        return result


def _updates_tested(branch: If) -> bool:
    tested = {x.buffer for x in subexprs(branch.condition) if isinstance(x, Load)}
    stores = (x for x in branch.then_case if isinstance(x, Store))
    return any(x.buffer in tested and x.buffer.scope != "local" for x in stores)


def _moved_ramp(op: str, a: Expr, b: Expr) -> Ramp | None:
    """Fold a scalar offset or factor into a ramp, so that a contiguous access stays contiguous."""
    if op in ("+", "*") and isinstance(b, Ramp):
        a, b = b, a
    if not isinstance(a, Ramp) or b.dtype.lanes > 1 or op not in ("+", "-", "*"):
        return None
    if op == "*":
        return Ramp(a.base * b, a.stride * b, a.lanes)
    return Ramp(a.base + b if op == "+" else a.base - b, a.stride, a.lanes)


def _is_inside(node: Load | Store, site: Site) -> bool:
    """Whether every lane, active or not, is within the buffer."""
    index, size = (arith.index_poly(x, site.facts) for x in (node.indices[0], node.buffer.shape[0]))
    return site.facts.within(index, size)


def _is_own(store: Store, site: Site) -> bool:
    """Whether inactive lanes can safely store their old values: in bounds and thread-private."""
    memory, *others = (place.memory for place in site.placements(store.buffer))
    shared = [s.loop_var for s in site.path if isinstance(s, For) and s.kind == "parallel"]
    is_private = memory.is_temporary and not any(var in site.time[memory.born :] for var in shared)
    return is_private and not others and _is_inside(store, site)
