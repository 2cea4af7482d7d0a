"""Vectors whose lanes are known at compile time, up to a part that all the lanes share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.ir import (
    BOOL,
    FALSE,
    INT64,
    TRUE,
    Binary,
    Broadcast,
    DType,
    Expr,
    IntImm,
    Let,
    Not,
    Ramp,
    Select,
    Shuffle,
    Var,
    build,
)

_MOST_TERMS = 5  # in which the lanes of a pattern differ; with more, vector arithmetic is cheaper
_MAX_DEPTH = 16
_ZERO = IntImm(0, INT64)


class Pattern(NamedTuple):
    """The integer vector whose lane `i` is `base + offsets[i]`. Only `base` may depend on loads."""

    base: Expr
    offsets: tuple[Poly, ...]

    def vector(self, dtype: DType = INT64) -> Expr:
        """The base, plus a constant vector times a scalar for each term of the offsets."""
        lanes, rows = len(self.offsets), [dict(offset.items()) for offset in self.offsets]
        parts: list[Expr] = []
        if not build.equals(self.base, 0):
            parts.append(Broadcast(build.cast(dtype, self.base), lanes))
        for monomial in dict.fromkeys(monomial for row in rows for monomial in row):
            part = constants([dtype.wrap(row.get(monomial, 0)) for row in rows], dtype)
            if monomial:
                factor = build.cast(dtype, arith.to_expr(Poly({monomial: 1}), INT64))
                part = Binary("*", Broadcast(factor, lanes), part)
            parts.append(part)
        if not parts:
            return constants([0] * lanes, dtype)
        return functools.reduce(lambda a, b: Binary("+", a, b), parts)

    def at(self, offset: Poly) -> Expr:
        """The scalar `base + offset`."""
        if not self.base.is_index:
            return self.base + arith.to_expr(offset, INT64)
        total = arith.index_poly(self.base, Facts()) + offset
        is_exact = arith.is_expressible(total)
        return arith.to_expr(total, INT64) if is_exact else self.base + arith.to_expr(offset, INT64)

    def span(self, offset: Poly, count: int) -> Expr:
        """The index of `count` contiguous elements from `base + offset`."""
        return self.at(offset) if count == 1 else Ramp(self.at(offset), IntImm(1, INT64), count)


def pattern_of(index: Expr, depth: int = 0) -> Pattern | None:
    """The pattern of an int64 vector, if it is a sum of ramps, broadcasts and constant vectors."""
    lanes = index.dtype.lanes
    if lanes == 1 or index.dtype.scalar is not INT64 or depth > _MAX_DEPTH:
        return None
    if isinstance(index, Broadcast):
        return Pattern(index.value, (Poly.of(0),) * lanes)
    if isinstance(index, Ramp):
        step = _exact(index.stride)
        return None if step is None else Pattern(index.base, tuple(step * i for i in range(lanes)))
    if (values := constant_lanes(index)) is not None:
        return Pattern(_ZERO, tuple(map(Poly.of, values)))
    if not isinstance(index, Binary) or index.op not in ("+", "-", "*"):
        return None
    a, b = pattern_of(index.a, depth + 1), pattern_of(index.b, depth + 1)
    if a is None or b is None:
        return None
    if index.op != "*":
        sign = 1 if index.op == "+" else -1
        offsets = tuple(x + y * sign for x, y in zip(a.offsets, b.offsets, strict=True))
        return Pattern(build.binary(index.op, a.base, b.base), offsets)
    if isinstance(index.a, Broadcast):
        a, b = b, a
    if any(offset != 0 for offset in b.offsets) or (factor := _exact(b.base)) is None:
        return None
    base = a.base if build.equals(a.base, 0) else a.base * b.base
    return Pattern(base, tuple(offset * factor for offset in a.offsets))


def _exact(scalar: Expr) -> Poly | None:
    poly = arith.index_poly(scalar, Facts()) if scalar.is_index else None
    return poly if poly is not None and arith.is_expressible(poly) else None


def over_lanes(poly: Poly, var: Var, values: Sequence[Poly], facts: Facts) -> Pattern | None:
    """`poly` for each of the values of `var`, unless the results have too little in common."""
    if not arith.is_expressible(poly):
        return None
    terms = {m: c for m, c in poly.terms.items() if any(var in atom.variables for atom in m)}
    varying, lanes = Poly(terms), list[Poly]()
    is_closed = varying.variables == {var}
    differing: set[object] = set()
    for value in values:
        if is_closed and value.value is not None:
            lanes.append(Poly.of(varying.evaluate({var: value.const})))
            continue
        lanes.append(arith.substitute(varying, {var: value}, facts))
        differing.update((lanes[-1] - lanes[0]).terms)
        if len(differing) > _MOST_TERMS:
            return None
    common = Poly({m: c for m, c in lanes[0].terms.items() if m not in differing})
    base, offsets = poly - varying + common, [lane - common for lane in lanes]
    if base.value is not None:
        base, offsets = Poly.of(0), [offset + base for offset in offsets]
    numbers = (c for part in (base, *offsets) for _, c in part.items())
    if not all(map(INT64.holds, numbers)):
        return None
    return Pattern(arith.to_expr(base, INT64), tuple(offsets))


def constants(values: Sequence[int], dtype: DType) -> Expr:
    """A constant vector."""
    distinct = {value: position for position, value in enumerate(dict.fromkeys(values))}
    scalars = tuple(IntImm(int(value), dtype) for value in distinct)
    if len(scalars) == 1:
        return scalars[0] if len(values) == 1 else Broadcast(scalars[0], len(values))
    return Shuffle(scalars, tuple(distinct[value] for value in values))


def constant_lanes(vector: Expr) -> list[int] | None:
    """The inverse of `constants`."""
    if isinstance(vector, Broadcast) and isinstance(vector.value, IntImm):
        return [vector.value.value] * vector.lanes
    if not isinstance(vector, Shuffle):
        return None
    values = [part.value for part in vector.vectors if isinstance(part, IntImm)]
    return [values[i] for i in vector.indices] if len(values) == len(vector.vectors) else None


def both(outer: Expr | None, inner: Expr) -> Expr:
    """The lanes that are active in two masks. None stands for all lanes."""
    if outer is None:
        return inner
    a, b = constant_lanes(outer), constant_lanes(inner)
    if a is None or b is None:
        return Binary("and", outer, inner)
    return constants([x & y for x, y in zip(a, b, strict=True)], BOOL)


def inverted(mask: Expr) -> Expr:
    known = constant_lanes(mask)
    return Not(mask) if known is None else constants([1 - bit for bit in known], BOOL)


def any_lane(mask: Expr) -> Expr:
    """Whether a mask has an active lane. LLVM turns this into one test of the vector."""
    if (known := constant_lanes(mask)) is not None:
        return TRUE if any(known) else FALSE
    var = mask if isinstance(mask, Var) else Var("mask", mask.dtype, is_data=True)
    bits: list[Expr] = [Shuffle((var,), (lane,)) for lane in range(mask.dtype.lanes)]
    while len(bits) > 1:
        pairs = zip(bits[::2], bits[1::2], strict=False)
        bits = [*(Binary("|", a, b) for a, b in pairs), *bits[len(bits) // 2 * 2 :]]
    return bits[0] if var is mask else Let(var, mask, bits[0])


def zero_unless(condition: Expr | None, value: Expr) -> Expr:
    if condition is None or condition is TRUE:
        return value
    return Select(condition, value, build.const(0, value.dtype))
