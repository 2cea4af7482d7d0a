"""Whether index arithmetic on symbolic sizes can be taken not to overflow 64 bits.

That cannot be proved from the types, since an int64 size may be anything. But sizes describe
arrays in memory and loops that end, so a product of different sizes and loop variables is barely
larger than one of them. That does not hold for a power of a loop variable or for a large
coefficient, as in a hash function.
"""

from __future__ import annotations

from tensorir.arith.facts import Facts
from tensorir.arith.poly import Atom, Monomial, Poly

_SIZE = 2**32  # the assumed bound of one symbolic size
_FURTHER_SIZE = 4  # how much each further size or loop variable adds to a product
_FURTHER_POWER = 2**28  # how much each further power of a loop variable adds


def fits_64_bits(poly: Poly, facts: Facts) -> bool:
    return _of_poly(poly, facts) < 2**63


def _of_poly(poly: Poly, facts: Facts) -> float:
    total: float = abs(poly.const)
    for monomial, coefficient in poly.terms.items():
        is_single = len(monomial) == 1
        bound = (
            min(_of_atom(monomial[0], facts), 2**64) if is_single else _of_product(monomial, facts)
        )
        total += min(abs(coefficient), 2**64) * bound
    return min(total, 2**64)


def _of_product(monomial: Monomial, facts: Facts) -> float:
    product: float = 1
    large: list[Atom] = []
    for atom in monomial:
        bound = _of_atom(atom, facts)
        if bound >= _SIZE // 2**12 and _is_symbolic(atom, facts):
            if large:
                is_power = atom in large and not _is_size(atom, facts)
                bound = max(bound / _SIZE, 1) * (_FURTHER_POWER if is_power else _FURTHER_SIZE)
                bound = max(bound, _start(atom, facts))
            large.append(atom)
        product = min(product * bound, 2**64)
    return product


def _of_atom(atom: Atom, facts: Facts) -> float:
    if (known := facts.magnitudes.get(atom)) is None:
        known = facts.magnitudes[atom] = _by_definition(atom, facts)
    return known


def _by_definition(atom: Atom, facts: Facts) -> float:
    if (var := atom.var) is not None:
        if _is_size(atom, facts):
            return _SIZE
        return max(_of_poly(end, facts) for end in facts.ranges[var])
    if not atom.args:
        return min(max(map(abs, atom.limits)), 2**64)
    a, b = (_of_poly(arg, facts) for arg in atom.args)
    if atom.kind == "//":
        return a / max(abs(atom.args[1].value or 1), 1) + 1
    return b if atom.kind == "%" else max(a, b)


def _start(atom: Atom, facts: Facts) -> float:
    """The constant that a loop variable counts from, which no array's size accounts for."""
    span = None if atom.var is None else facts.ranges.get(atom.var)
    return min(abs(span[0].const), 2**64) if span else 0


def _is_size(atom: Atom, facts: Facts) -> bool:
    """Whether a variable is a size or a scalar parameter, which only its type bounds, or
    an atom is such a size's number of tiles."""
    if atom.var is None:
        is_tiles = atom.kind == "//" and not atom.args[1].terms
        return is_tiles and all(_is_size(inner, facts) for inner in atom.args[0].atoms)
    span = facts.ranges.get(atom.var)
    return span is None or span[1].const >= atom.var.dtype.limits[1]


def _is_symbolic(atom: Atom, facts: Facts) -> bool:
    if atom.var is None:
        parts = atom.args[1:] if atom.kind == "%" else atom.args
    elif _is_size(atom, facts):
        return True
    else:
        parts = facts.ranges[atom.var]
    return any(_is_symbolic(inner, facts) for part in parts for inner in part.atoms)
