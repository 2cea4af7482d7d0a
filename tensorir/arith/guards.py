"""Conditions as formulas over polynomials."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import TypeAlias

from tensorir.arith.algebra import substitute
from tensorir.arith.convert import data_poly, index_poly, natural_type, to_expr
from tensorir.arith.facts import Facts
from tensorir.arith.poly import Poly
from tensorir.ir import COMPARISONS, Binary, Call, Expr, IntImm, Not, Operator, Var, build

_MAX_DEPTH = 16


@dataclass(frozen=True, slots=True)
class Either:
    options: tuple[Guard, ...]


# A clause is `poly >= 0`, a disjunction of guards, or None for a condition that is not analysed.
Clause: TypeAlias = Poly | Either | None
Guard: TypeAlias = tuple[Clause, ...]  # a conjunction

_NEGATION = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def read_guard(condition: Expr, facts: Facts, holds: bool = True, depth: int = 0) -> Guard:
    """The guard under which `condition` is true, or false if not `holds`."""
    clauses: list[Clause] = []
    pending = [(condition, holds)]
    while pending:
        node, holds = pending.pop()
        if node.dtype.lanes > 1 or depth > _MAX_DEPTH:
            clauses.append(None)
        elif isinstance(node, IntImm):
            clauses += [] if bool(node) == holds else [Poly.of(-1)]
        elif isinstance(node, Not):
            pending.append((node.value, not holds))
        elif isinstance(node, Call) and node.op == "likely":
            pending.append((node.args[0], holds))
        elif isinstance(node, Binary) and node.op in ("and", "or"):
            if (node.op == "and") == holds:
                pending += (node.b, holds), (node.a, holds)
            else:
                sides = (read_guard(side, facts, holds, depth + 1) for side in node.children)
                clauses.append(Either(tuple(sides)))
        elif isinstance(node, Binary) and node.op in COMPARISONS and node.a.dtype.is_integer:
            read = index_poly if node.a.is_index and node.b.is_index else data_poly
            gap = read(node.b, facts) - read(node.a, facts)
            clauses += _comparison(node.op if holds else _NEGATION[node.op], gap)
        else:
            clauses.append(None)
    return tuple(clauses)


def _comparison(op: str, gap: Poly) -> Guard:
    """`0 op gap`."""
    if op == "==":
        return gap, -gap
    if op == "!=":
        return (any_nonzero(gap),)
    return ((gap if op[0] == "<" else -gap) - (len(op) == 1),)


def all_zero(polys: Iterable[Poly]) -> Guard:
    return tuple(side for poly in polys for side in (poly, -poly))


def any_nonzero(*polys: Poly) -> Either:
    return Either(tuple((side - 1,) for poly in polys for side in (poly, -poly)))


def map_guard(guard: Guard, change: Callable[[Poly], Poly]) -> Guard:
    def mapped(clause: Clause) -> Clause:
        if isinstance(clause, Either):
            return Either(tuple(map_guard(option, change) for option in clause.options))
        return None if clause is None else change(clause)

    return tuple(map(mapped, guard))


def substitute_guard(guard: Guard, values: Mapping[Var, Poly], facts: Facts) -> Guard:
    return map_guard(guard, lambda poly: substitute(poly, values, facts))


def involves(clause: Clause, free: Set[Var]) -> bool:
    """Whether a clause may change with some variables. One that depends on data always may."""
    return any(poly is None or poly.varies(free) for poly in guard_polys((clause,)))


def guard_polys(guard: Guard) -> Iterator[Poly | None]:
    for clause in guard:
        if isinstance(clause, Either):
            for option in clause.options:
                yield from guard_polys(option)
        else:
            yield clause


def split_min_max(clause: Poly) -> Iterator[Poly]:
    """Clauses that are together equivalent to one, as `a` and `b` are to `min(a, b)`."""
    for monomial, weight in clause.terms.items():
        if len(monomial) == 1 and monomial[0].kind == ("min" if weight > 0 else "max"):
            rest = clause - Poly({monomial: weight})
            for arg in monomial[0].args:
                yield from split_min_max(rest + arg * weight)
            return
    yield clause


def assume(facts: Facts, guard: Iterable[Clause]) -> Facts:
    constraints: list[Poly] = []
    for clause in guard:
        if isinstance(clause, Either):
            left = [option for option in clause.options if decide(option, facts) is not False]
            constraints += [c for c in left[0] if isinstance(c, Poly)] if len(left) == 1 else []
        elif clause is not None:
            constraints.append(clause)
    return facts.assuming(constraints)


def proves(facts: Facts, guard: Guard) -> bool:
    return all(
        any(proves(facts, option) for option in clause.options)
        if isinstance(clause, Either)
        else clause is not None and facts.nonnegative(clause)
        for clause in guard
    )


def decide(guard: Guard, facts: Facts) -> bool | None:
    """True or False if that is proved, else None."""
    verdict: bool | None = True
    for clause in guard:
        if isinstance(clause, Either):
            options = [decide(option, facts) for option in clause.options]
            holds, fails = True in options, all(option is False for option in options)
        else:
            holds = clause is not None and facts.nonnegative(clause)
            fails = clause is not None and not holds and facts.nonnegative(-clause - 1)
        if fails:
            return False
        verdict = verdict if holds else None
    return verdict


def compare(op: Operator, a: Poly, b: Poly) -> Expr:
    dtype = natural_type(a, b)
    return build.binary(op, to_expr(a, dtype), to_expr(b, dtype))


def guard_expr(guard: Guard) -> Expr:
    """The inverse of `read_guard`, for a guard with no unknown part."""
    parts: list[Expr] = []
    for position, clause in enumerate(guard):
        assert clause is not None
        if isinstance(clause, Either):
            options = map(guard_expr, clause.options)
            parts.append(build.any_of(options))
        elif -clause in guard[position + 1 :]:
            plus = Poly({m: c for m, c in clause.terms.items() if c > 0})
            sides = (plus, plus - clause) if plus.terms else (-clause + clause.const, clause.const)
            parts.append(compare("==", sides[0], Poly.of(sides[1])))
        elif -clause not in guard[:position]:
            parts.append(nonnegative_expr(clause))
    return build.all_of(parts)


def nonnegative_expr(poly: Poly) -> Expr:
    """`poly >= 0` as a readable comparison, with no negative term on either side."""
    plus = Poly({m: c for m, c in poly.terms.items() if c > 0})
    quotient = (-poly + poly.const).atom
    if quotient is not None and quotient.kind == "//" and (quotient.args[1].value or 0) > 0:
        return nonnegative_expr(quotient.args[1] * (poly.const + 1) - quotient.args[0] - 1)
    minus = plus + poly.const - poly
    if not minus.terms:
        return compare("<=", Poly.of(-poly.const), plus)
    bound = poly.const + 1
    return compare("<", minus + max(-bound, 0), plus + max(bound, 0))
