"""Conversion between expressions and polynomials."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tensorir.arith import algebra
from tensorir.arith.facts import Facts
from tensorir.arith.magnitudes import fits_64_bits
from tensorir.arith.poly import Atom, Monomial, Poly, opaque, variable
from tensorir.ir import INT32, INT64, Binary, Call, Cast, DType, Expr, IntImm, Select, Var, build
from tensorir.ir.traverse import fold_expr

# Beyond these limits a term is opaque. They bound the work and the recursion on hostile input.
_MAX_PRODUCT_TERMS = 64
_MAX_ATOM_DEPTH = 12
_MAX_XOR_BITS = 6


def index_poly(expr: Expr, facts: Facts) -> Poly:
    """The value of a scalar integer expression in an index position."""
    if type(expr) is IntImm:
        return Poly({}, expr.value)
    if not expr.is_index:
        return _read(expr, facts, exact=False)
    if type(expr) is Var:
        return facts.values.get(expr) or variable(expr)
    return facts.polys.get(expr) or _read(expr, facts, exact=True)


def data_poly(expr: Expr, facts: Facts) -> Poly:
    """The value of a scalar integer expression that wraps. A part that may wrap is opaque."""
    return _read(expr, facts, exact=False)


def _read(expr: Expr, facts: Facts, exact: bool) -> Poly:
    known = facts.polys

    def shortcut(node: Expr) -> Poly | None:
        if type(node) is IntImm:
            return Poly.of(node.value)
        if exact:
            return (
                (facts.values.get(node) or variable(node)) if type(node) is Var else known.get(node)
            )
        operands = node.children[1:] if isinstance(node, Select) else node.children
        if isinstance(node, Var | Binary | Cast | Select) and all(map(_is_integer, operands)):
            return None if _is_integer(node) else _unknown(node)
        if isinstance(node, Call) and node.op == "likely":
            return None
        return _unknown(node)

    def combine(node: Expr, operands: Sequence[Poly]) -> Poly:
        value = _apply(node, operands, facts)
        if value is None:
            return _unknown(node)
        is_wide = exact or (node.dtype is INT64 and _is_of_ranges(value, facts))
        if is_wide and fits_64_bits(value, facts):
            return value
        if isinstance(node, Binary) and node.op == "^":  # It cannot overflow.
            return value
        least, greatest = (INT64 if exact else node.dtype).limits
        fits = facts.within(value - least, Poly.of(greatest - least + 1))
        return value if fits else _unknown(node, exact)

    def remember(node: Expr, operands: Sequence[Poly]) -> Poly:
        if not (value := combine(node, operands)).is_data:
            known[node] = value
        return value

    result = shortcut(expr)
    return fold_expr(expr, remember if exact else combine, shortcut) if result is None else result


def _is_integer(node: Expr) -> bool:
    return node.dtype.is_integer and node.dtype.lanes == 1


def _unknown(node: Expr, exact: bool = False) -> Poly:
    if exact or not (_is_integer(node) or node.dtype == "bool"):
        return opaque(node, (-math.inf, math.inf))
    return opaque(node, INT64.limits if node.is_index else node.dtype.limits)


def _is_of_ranges(poly: Poly, facts: Facts) -> bool:
    """Whether it has only sizes, and loop variables that count from such a value. Any other value
    that a caller passes may be arbitrarily large."""
    spans = [facts.ranges.get(var) for var in poly.variables]
    return not poly.is_data and all(span and _is_of_ranges(span[0], facts) for span in spans)


def _apply(node: Expr, operands: Sequence[Poly], facts: Facts) -> Poly | None:
    if isinstance(node, Var):
        return facts.values.get(node) or variable(node)
    if isinstance(node, Select):
        (a_low, a_high), (b_low, b_high) = map(facts.interval, operands[1:])
        return opaque(node, (min(a_low, b_low), max(a_high, b_high)))
    if not isinstance(node, Binary):
        return operands[0]
    op: str = node.op
    a, b = operands
    if op in ("+", "-"):
        return algebra.recombine(a + b if op == "+" else a - b, facts)
    if op in ("<<", ">>") and b.value is not None and 0 <= b.value < node.dtype.bits:
        op, b = "*" if op == "<<" else "//", Poly.of(1 << b.value)
    elif op == "&" and b.value is not None and b.value >= 0 and b.value & (b.value + 1) == 0:
        op, b = "%", b + 1
    elif op in ("/", "truncmod") and facts.nonnegative(a) and facts.nonnegative(b):
        op = "//" if op == "/" else "%"
    if op == "^":
        return _exclusive_or(a, b, facts) or _within_bits(node, a, b, facts)
    if op == "*":
        return a * b if len(a.terms) * len(b.terms) <= _MAX_PRODUCT_TERMS else None
    if op in algebra.OPERATIONS and all(t.depth < _MAX_ATOM_DEPTH for t in a.atoms + b.atoms):
        return algebra.OPERATIONS[op](a, b, facts)
    return None


def _exclusive_or(a: Poly, b: Poly, facts: Facts) -> Poly | None:
    """Bit by bit, if one operand has few bits, as in a swizzled layout."""
    if a.is_data or b.is_data or any(t.depth >= _MAX_ATOM_DEPTH - 3 for t in a.atoms + b.atoms):
        return None
    highs = [high for low, high in map(facts.interval, (a, b)) if low >= 0]
    if not highs or min(highs) >= 2**_MAX_XOR_BITS:
        return None
    two, bits = Poly.of(2), int(min(highs)).bit_length()
    shifted = [
        algebra.floordiv(a, Poly.of(2**n), facts) + algebra.floordiv(b, Poly.of(2**n), facts)
        for n in range(bits + 1)
    ]
    low_bits = (algebra.floormod(shifted[n], two, facts) * (1 << n) for n in range(bits))
    return sum(low_bits, start=shifted[bits] * (1 << bits))


def _within_bits(node: Expr, a: Poly, b: Poly, facts: Facts) -> Poly | None:
    """An unknown value with no more bits than the operands."""
    (a_low, a_high), (b_low, b_high) = map(facts.interval, (a, b))
    if min(a_low, b_low) < 0 or not math.isfinite(high := max(a_high, b_high)):
        return None
    return opaque(node, (0, (1 << int(high).bit_length()) - 1))


def is_expressible(poly: Poly) -> bool:
    """Whether `to_expr` can convert it: an opaque atom has a value only where it was read."""
    return all(atom.kind != "opaque" and all(map(is_expressible, atom.args)) for atom in poly.atoms)


def natural_type(*polys: Poly) -> DType:
    """int32, unless a variable or a constant needs int64."""

    def is_wide(poly: Poly) -> bool:
        return any(not INT32.holds(abs(c)) for _, c in poly.items()) or any(
            any(map(is_wide, atom.args)) or (atom.var is not None and atom.var.dtype.bits > 32)
            for atom in poly.atoms
        )

    return INT64 if any(map(is_wide, polys)) else INT32


def to_expr(poly: Poly, dtype: DType | None = None) -> Expr:
    """The polynomial as an index expression, with the largest terms first."""
    natural = natural_type(poly)
    if dtype is None:
        return _write(poly, natural)
    return build.cast(dtype, _write(poly, INT64 if dtype is INT64 else natural))


def _write(poly: Poly, dtype: DType) -> Expr:
    def atom_expr(atom: Atom) -> Expr:
        if (var := atom.var) is not None:
            return build.cast(dtype, var)
        assert atom.kind != "var" and atom.kind != "opaque"
        return Binary(atom.kind, *(_write(arg, dtype) for arg in atom.args))

    def term_expr(monomial: Monomial, coefficient: int) -> Expr:
        # Sizes are made before loop variables, and `i * n` reads better than `n * i`.
        factors = [*map(atom_expr, reversed(monomial)), IntImm(coefficient, dtype)]
        return functools.reduce(lambda a, b: build.binary("*", a, b), factors)

    def weight(term: tuple[Monomial, int]) -> tuple[object, ...]:
        monomial, coefficient = term
        return coefficient < 0, -len(monomial), -abs(coefficient), [a.order for a in monomial]

    terms = sorted(poly.terms.items(), key=weight)
    if poly.const and terms and terms[0][1] < 0 < poly.const:
        terms.insert(0, ((), poly.const))
    elif poly.const or not terms:
        terms.append(((), poly.const))
    total = term_expr(*terms[0])
    for monomial, coefficient in terms[1:]:
        subtract = coefficient < 0 and dtype.holds(-coefficient)
        size = -coefficient if subtract else coefficient
        total = Binary("-" if subtract else "+", total, term_expr(monomial, size))
    return total
