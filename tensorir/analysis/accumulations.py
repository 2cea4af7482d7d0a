"""Which products a store may fuse with an addition.

Only an *accumulation*, a store that adds products to its own cell, may skip the rounding of those
products. A cast to the product's own type asks for the rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from tensorir.ir import Binary, Cast, Expr, Load, Store, structural_equal
from tensorir.ir.rewrite import rebuilt
from tensorir.ir.traverse import fold_expr

# A sum on the way from a stored value down to the load of its cell, and the operand to follow.
Link = tuple[Binary, int]


def sums_onto_cell(store: Store) -> list[Link]:
    """The additions and subtractions that a store applies to its own cell, outermost first."""
    if not store.value.dtype.is_float:
        return []

    def leaf(node: Expr) -> bool | None:
        if type(node) is Binary and node.op in ("+", "-"):
            return None
        is_same_buffer = type(node) is Load and node.buffer is store.buffer
        return is_same_buffer and structural_equal(node.children[:rank], store.indices)

    def combine(node: Expr, has_cell: Sequence[bool]) -> bool:
        if has_cell[0] or (has_cell[1] and type(node) is Binary and node.op == "+"):
            slots[id(node)] = int(not has_cell[0])
        return id(node) in slots

    rank, slots = len(store.indices), dict[int, int]()
    fold_expr(store.value, combine, leaf)
    chain, node = [], store.value
    while id(node) in slots and isinstance(node, Binary):
        chain.append((node, slots[id(node)]))
        node = node.children[slots[id(node)]]
    return chain


def _product(link: Link) -> Binary | None:
    term = link[0].children[1 - link[1]]
    return term if type(term) is Binary and term.op == "*" else None


def fusable(store: Store) -> set[int]:
    """The positions, in `sums_onto_cell`, of the sums whose other operand is a product."""
    products = map(_product, sums_onto_cell(store))
    return {depth for depth, product in enumerate(products) if product is not None}


def map_products(
    store: Store, change: Callable[[Link, Binary], Expr], skipped: Container[int] = ()
) -> Store:
    """Replace each sum that may be fused with `change(link, product)`."""
    chain = sums_onto_cell(store)
    if not chain:
        return store
    value = chain[-1][0].children[chain[-1][1]]
    for depth, (old, slot) in reversed([*enumerate(chain)]):
        node = rebuilt(old, (old.a, value) if slot else (value, old.b))
        assert isinstance(node, Binary)
        product = None if depth in skipped else _product((node, slot))
        value = node if product is None else change((node, slot), product)
    return store if value is store.value else replace(store, value=value)


def with_rounded_products(store: Store, may_fuse: Container[int]) -> Store:
    """Forbid fusing, except at these positions. Inlining uses this to keep a product's rounding."""

    def rounded(link: Link, product: Binary) -> Expr:
        (node, slot), term = link, Cast(product.dtype, product)
        return node.with_children((term, node.b) if slot else (node.a, term))

    return map_products(store, rounded, may_fuse)
