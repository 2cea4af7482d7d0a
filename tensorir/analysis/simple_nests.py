"""Unscheduled blocks: one store, in loops that run over the block's whole domain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorir import arith
from tensorir.analysis.accumulations import fusable, with_rounded_products
from tensorir.arith import Facts, Poly
from tensorir.ir import (
    HANDLE,
    INT64,
    TRUE,
    Bind,
    Block,
    Body,
    Buffer,
    Expr,
    For,
    IntImm,
    IterVar,
    Let,
    Load,
    Stmt,
    Store,
    Var,
    build,
    calls,
    structural_equal,
)
from tensorir.ir.rewrite import Substitution, map_expr, substitute
from tensorir.ir.traverse import (
    defined_buffers,
    own_exprs,
    subexprs,
    substmts,
    used_buffers,
    variables,
)

_MAX_INLINED_SIZE = 10_000


@dataclass(frozen=True, eq=False)
class SimpleNest:
    """A block in its own serial loops, one for each of `axes`, which are in the loops' order.

    `store` is the block's body. Its lets, and the iterators that are bound to outer loops, are
    replaced by their values. Each spatial axis is one of its indices, and the other indices are
    constant in the nest. A reduction stores `init` to the same element first.
    """

    top: Stmt
    block: Block
    axes: tuple[IterVar, ...]
    store: Store
    init: Expr | None

    @property
    def buffer(self) -> Buffer:
        return self.store.buffer

    @property
    def spatial(self) -> list[IterVar]:
        """In the order of the buffer's axes."""
        return [it for index in self.store.indices for it in self.axes if it.var is index]

    @property
    def reducing(self) -> list[IterVar]:
        return [it for it in self.axes if it.kind == "reduce"]

    @property
    def is_elementwise(self) -> bool:
        is_update = any(x.buffer.data is self.buffer.data for x in loads_in(self.store.value))
        return not (self.reducing or is_update)

    def instance_for(self, load: Load) -> dict[Var, Expr] | None:
        """The values that the spatial axes have when the nest stores the loaded element."""
        if load.buffer is not self.buffer or load.predicate is not None:
            return None
        own, values = {it.var for it in self.axes}, {}
        for mine, theirs in zip(self.store.indices, load.indices, strict=True):
            if isinstance(mine, Var) and mine in own:
                values[mine] = theirs
            elif not same_index(mine, theirs):
                return None
        return values

    def renamed(self, names: Mapping[Var, IterVar]) -> SimpleNest | None:
        """With another nest's iterators for some axes, if they are distinct and as long."""
        pairs = [(it, names[it.var]) for it in self.axes if it.var in names]
        if len({new.var for _, new in pairs}) != len(names):
            return None
        for old, new in pairs:
            if old.var.dtype is not new.var.dtype or not same_index(old.dom.extent, new.dom.extent):
                return None
        rename = Substitution({var: it.var for var, it in names.items()})
        axes = tuple(replace(names.get(it.var, it), kind=it.kind) for it in self.axes)
        init = None if self.init is None else rename.expr(self.init)
        return replace(self, axes=axes, store=rename.parts(self.store), init=init)


def unit_values(axes: Iterable[IterVar]) -> dict[Var, Expr]:
    """The value of each axis that has only one, such as an axis that a reduction keeps."""
    return {it.var: it.dom.min for it in axes if build.equals(it.dom.extent, 1)}


def loads_in(*roots: Expr) -> list[Load]:
    return [node for node in subexprs(*roots) if isinstance(node, Load)]


def same_index(a: Expr, b: Expr) -> bool:
    facts = Facts()
    return a.is_index and b.is_index and arith.index_poly(a, facts) == arith.index_poly(b, facts)


def simple_nest(top: Stmt) -> SimpleNest | str:
    """The nest that a statement is, or the reason why it is not one."""
    loops: list[For] = []
    block = top
    while isinstance(block, For) and len(block.body) == 1:
        loops.append(block)
        block = block.body[0]
    if not isinstance(block, Block):
        return "is not one block in its own loops"
    if block.predicate != TRUE:
        return "has a predicate"
    if block.alloc_buffers or block.match_buffers:
        return "has buffers or views of its own"
    axes = _own_axes(block, loops)
    if axes is None:
        return "is already scheduled, or its loops do not run over its whole domain"
    roots = [root for stmt in substmts((*block.init, *block.body)) for root in own_exprs(stmt)]
    if calls.has_effects(*roots):
        return "makes a call with effects"
    if any(x.dtype is HANDLE or x.dtype.lanes > 1 or type(x) is Let for x in subexprs(*roots)):
        return "uses a pointer, a vector or T.Let"
    if not {loop.loop_var for loop in loops}.isdisjoint(variables(*roots)):
        return "uses a loop variable directly"
    outer = {it.var: it.binding for it in block.iter_vars if it not in axes}
    store, init = _single_store(block.body, outer), _single_store(block.init, outer)
    is_reduction = any(it.kind == "reduce" for it in axes)
    if store is None or (block.init and init is None):
        return "is not a single store"
    if is_reduction != bool(init) or (init and not _same_element(init, store)):
        return "does not have both a reduction iterator and an init of its output"
    own = {it.var for it in axes}
    varying = [x for x in store.indices if not (x.is_index and own.isdisjoint(variables(x)))]
    spatial = {it.var for it in axes if it.kind == "spatial"}
    if len(varying) != len(spatial) or set(varying) != spatial:
        return "does not index its output by its spatial iterators"
    return SimpleNest(top, block, axes, store, init.value if init else None)


def _same_element(a: Store, b: Store) -> bool:
    return a.buffer is b.buffer and structural_equal(a.indices, b.indices)


def _own_axes(block: Block, loops: Sequence[For]) -> tuple[IterVar, ...] | None:
    own = {loop.loop_var for loop in loops}
    bound: dict[Expr, IterVar] = {it.binding: it for it in block.iter_vars if it.binding in own}
    axes = []
    for it in (it for it in block.iter_vars if bound.get(it.binding) is not it):
        if build.equals(it.binding, 0) and build.equals(it.dom.extent, 1):
            axes.append(it)
        elif it.kind != "spatial" or not it.binding.is_index or own & {*variables(it.binding)}:
            return None
    for loop in loops:
        axis = bound.get(loop.loop_var)
        if axis is None or loop.kind != "serial" or loop.annotations:
            return None
        is_whole = build.equals(loop.min, 0) and same_index(loop.extent, axis.dom.extent)
        if not is_whole or own & {*variables(loop.extent)}:
            return None
        axes.append(axis)
    is_simple = all(it.kind in ("spatial", "reduce") and build.equals(it.dom.min, 0) for it in axes)
    return tuple(axes) if is_simple else None


def _single_store(body: Body, outer: Mapping[Var, Expr]) -> Store | None:
    if not body or not isinstance(store := body[-1], Store) or store.predicate is not None:
        return None
    values = dict(outer)
    for let in body[:-1]:
        if not isinstance(let, Bind) or let.var.dtype.is_integer:
            return None
        values[let.var] = substitute(let.value, values)
    if not values:
        return store
    return with_rounded_products(Substitution(values).parts(store), fusable(store))


class Siblings:
    """The statements of one body, and the data flow between them.

    Buffers are compared by their data variables, so a view counts as another buffer. A caller that
    transforms the program must still check for aliases.
    """

    def __init__(self, body: Body) -> None:
        self.body = body
        self.uses = [names_used(stmt) for stmt in body]
        self.writes = [_names_written(stmt) for stmt in body]
        self.position = {stmt: at for at, stmt in enumerate(body)}
        self._nests: dict[int, SimpleNest | str] = {}

    def nest(self, at: int) -> SimpleNest | str:
        if at not in self._nests:
            self._nests[at] = simple_nest(self.body[at])
        return self._nests[at]

    def writer(self, buffer: Buffer, before: int) -> int | None:
        """The position of the last earlier statement that stores to a buffer."""
        return next((at for at in range(before)[::-1] if buffer.data in self.writes[at]), None)

    def dependents(self, start: int) -> set[int]:
        """A statement, and the later ones that must stay after it, directly or not."""
        found, used, written = {start}, set(self.uses[start]), set(self.writes[start])
        for at in range(start + 1, len(self.body)):
            if self.uses[at] & written or self.writes[at] & used:
                found.add(at)
                used |= self.uses[at]
                written |= self.writes[at]
        return found

    def inlined(
        self,
        root: Expr,
        reader: SimpleNest,
        wanted: Callable[[SimpleNest, Load], bool],
        found: set[int],
    ) -> Expr:
        """An expression of `reader`, with the `wanted` elementwise producers inlined at any depth.
        Their positions are added to `found`."""
        facts = Facts()
        for it in reader.axes:
            facts = facts.with_range(it.var, Poly.of(0), arith.index_poly(it.dom.extent, facts) - 1)
        budget = _MAX_INLINED_SIZE

        def expand(value: Expr, position: int) -> Expr:
            return map_expr(value, lambda x: source(x, position) if isinstance(x, Load) else x)

        def source(load: Load, position: int) -> Expr:
            nonlocal budget
            writer = self.writer(load.buffer, position)
            if writer is None or isinstance(nest := self.nest(writer), str):
                return load
            if budget <= 0 or not nest.is_elementwise or not wanted(nest, load):
                return load
            if (value := _stored_value(nest, load, facts)) is None:
                return load
            budget -= max(value.tree_size, _MAX_INLINED_SIZE // 100)  # It bounds the recursion too.
            found.add(writer)
            return expand(value, writer)

        return expand(root, self.position[reader.top])


def _stored_value(nest: SimpleNest, load: Load, facts: Facts) -> Expr | None:
    """What an elementwise nest stores in the loaded element, if it certainly stores there."""
    values = nest.instance_for(load)
    if values is None:
        return None
    for it in nest.axes:
        index, extent = values[it.var], arith.index_poly(it.dom.extent, facts)
        fits = it.var.dtype in (index.dtype, INT64) or isinstance(index, IntImm)
        if not (fits and index.is_index and facts.within(arith.index_poly(index, facts), extent)):
            return None
    return substitute(nest.store.value, {x: build.cast(x.dtype, y) for x, y in values.items()})


def names_used(stmt: Stmt) -> set[Var]:
    """The variables that a statement mentions, and the data of the buffers that it mentions."""
    roots = (root for inner in substmts((stmt,)) for root in own_exprs(inner))
    return {*variables(*roots), *(buffer.data for buffer in used_buffers((stmt,)))}


def _names_written(stmt: Stmt) -> set[Var]:
    found = {inner.buffer.data for inner in substmts((stmt,)) if isinstance(inner, Store)}
    found |= {buffer.data for buffer in defined_buffers(stmt)}
    return found | {stmt.var} if isinstance(stmt, Bind) else found
