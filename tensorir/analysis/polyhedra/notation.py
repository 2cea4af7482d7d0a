"""Polynomials and guards in isl's notation, and the context that limits isl's work."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

import islpy as isl

from tensorir import arith
from tensorir.analysis.affine_nests import NotAffine, identifier, is_affine
from tensorir.arith import Either, Facts, Guard, Poly, variable
from tensorir.arith.guards import split_min_max
from tensorir.arith.poly import Monomial
from tensorir.ir import Var

QUOTA = 4_000_000  # of isl's operations for one nest, which take a few seconds at most

_per_thread = threading.local()


def context() -> isl.Context:
    if not hasattr(_per_thread, "context"):
        _per_thread.context = found = isl.Context()
        found.set_schedule_maximize_band_depth(1)
        found.set_schedule_whole_component(1)
        found.set_schedule_max_coefficient(8)
        found.set_schedule_max_constant_term(32)
        found.set_schedule_treat_coalescing(0)  # The bound on coefficients prevents it.
    return _per_thread.context  # type: ignore[no-any-return]


@contextmanager
def quota() -> Iterator[None]:
    """All work on a model runs inside this. It raises `NotAffine` if isl gives up."""
    context().set_max_operations(QUOTA)
    context().reset_operations()
    try:
        yield
    except isl.Error as error:
        cause = f"isl needs more than its quota of {QUOTA:,} operations"
        raise NotAffine(cause if is_out_of_quota() else f"isl failed: {error}") from None


def is_out_of_quota() -> bool:
    """isl's parser reports this as a syntax error, so ask for one more operation."""
    try:
        isl.Val.zero(context())
    except isl.Error:
        return True
    return False


class Notation:
    """A term that the `free` variables do not change is a parameter, even if it is a product."""

    def __init__(self, free: Set[Var]) -> None:
        self.free = free
        self.names: dict[Monomial, str] = {}
        self.values: dict[str, Poly] = {}

    def parameter(self, monomial: Monomial) -> str:
        if monomial not in self.names:
            var = monomial[0].var if len(monomial) == 1 else None
            name = self.names[monomial] = identifier(getattr(var, "name", "size"), self.values)
            self.values[name] = Poly({monomial: 1})
        return self.names[monomial]

    def poly(self, poly: Poly, names: Mapping[Var, str]) -> str:
        terms = sorted(poly.terms.items(), key=lambda x: (x[1] < 0, [a.order for a in x[0]]))
        text = ""
        for monomial, weight in (*terms, *[((), poly.const)] * bool(poly.const or not terms)):
            factors = [str(abs(weight))] * (abs(weight) != 1 or not monomial)
            factors += [self._term(monomial, names)] if monomial else []
            text += f" {'-' if weight < 0 else '+'} {'*'.join(factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def _term(self, monomial: Monomial, names: Mapping[Var, str]) -> str:
        atom = monomial[0]
        if len(monomial) == 1 and atom.var is not None and atom.var in names:
            return names[atom.var]
        if len(monomial) > 1 or not atom.args or (atom.kind in "//%" and atom.args[1].terms):
            return self.parameter(monomial)
        if atom.kind in "//%" and atom.args[1].const <= 0:
            return self.parameter(monomial)
        a, b = (self.poly(arg, names) for arg in atom.args)
        if atom.kind in ("min", "max"):
            return f"{atom.kind}({a}, {b})"
        a = a if atom.args[0].atom else f"({a})"
        return f"floor({a}/{b})" if atom.kind == "//" else f"({a} mod {b})"

    def guard(self, guard: Guard, names: Mapping[Var, str]) -> str:
        """A clause that is not affine is left out, so the result may hold at more points."""
        parts = []
        for clause in guard:
            if isinstance(clause, Either):
                options = (f"({self.guard(option, names)})" for option in clause.options)
                parts.append(f"({' or '.join(options) or 'false'})")
            elif clause is not None:
                known = (x for x in split_min_max(clause) if is_affine(x, self.free))
                parts += (f"{self.poly(x, names)} >= 0" for x in known)
        return " and ".join(parts) or "true"

    def enclosed(self, body: str) -> str:
        return f"[{', '.join(self.values)}] -> {{ {body} }}" if self.values else f"{{ {body} }}"

    def set(self, variables: Sequence[Var], guard: Guard) -> isl.Set:
        names = dimensions(variables)
        body = f"[{', '.join(names.values())}] : {self.guard(guard, names)}"
        return isl.Set(self.enclosed(body), context=context())

    def map(self, variables: Sequence[Var], values: Iterable[Poly], guard: Guard = ()) -> isl.Map:
        names = dimensions(variables)
        image = ", ".join(f"({self.poly(value, names)})" for value in values)
        body = f"[{', '.join(names.values())}] -> [{image}] : {self.guard(guard, names)}"
        return isl.Map(self.enclosed(body), context=context())

    def read(self, aff: isl.Aff, variables: Sequence[Var]) -> Poly:
        """An affine function with integer values, whose inputs are `variables`."""
        kinds, scale = isl.dim_type, aff.get_denominator_val()
        aff = aff.scale_val(scale)
        total = Poly.of(aff.get_constant_val().to_python())
        for kind in kinds.param, kinds.in_, kinds.div:
            for position in range(aff.dim(kind)):
                if not (weight := aff.get_coefficient_val(kind, position).to_python()):
                    continue
                if kind == kinds.div:
                    total += self.read(aff.get_div(position), variables) * weight
                elif kind == kinds.param:
                    total += self.values[aff.get_dim_name(kind, position) or ""] * weight
                else:
                    total += variable(variables[position]) * weight
        return arith.floordiv(total, Poly.of(scale.to_python()), Facts())

    def convex_parts(self, points: isl.Set, variables: Sequence[Var]) -> list[tuple[Poly, ...]]:
        """Disjoint conjunctions whose union is a set."""
        parts = []
        for part in points.coalesce().compute_divs().make_disjoint().get_basic_sets():
            clauses = []
            for constraint in part.get_constraints():
                poly = self.read(constraint.get_aff(), variables)
                clauses += [poly, -poly] if constraint.is_equality() else [poly]
            parts.append(tuple(clauses))
        return parts


def dimensions(variables: Sequence[Var]) -> dict[Var, str]:
    """Names that no parameter has, since `identifier` gives none a leading underscore."""
    return {var: f"_{position}" for position, var in enumerate(variables)}
