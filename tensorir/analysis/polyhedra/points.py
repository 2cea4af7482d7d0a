"""Finding integer points that satisfy guards, within a quota."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from tensorir.arith import Atom, Either, Guard, Poly
from tensorir.arith.guards import guard_polys, split_min_max
from tensorir.arith.poly import Monomial
from tensorir.ir import Var
from tensorir.target import system

if TYPE_CHECKING:
    import islpy

# In isl's own operations, which get slower as its tableaus grow: a hard query uses these up in
# about a second, and ten times as many in minutes. Usual queries take under a third of them.
_QUOTA = 300_000


class Point(NamedTuple):
    """A solution of a query. Unless `is_certain`, it satisfies only a relaxation of the query."""

    values: Mapping[Var, int]
    is_certain: bool


def find_point(guard: Guard, unless: Sequence[tuple[Set[Var], Guard]] = ()) -> Point | None:
    """A point where `guard` holds and no guard of `unless` does, for any values of its variables.

    None is a proof that there is no such point.
    """
    writer = _Writer()
    wanted = writer.guard(guard)
    excluded = []
    for hidden, other in unless:
        if all(poly is not None and _is_affine(poly, hidden) for poly in guard_polys(other)):
            names = {var: f"e{i}" for i, var in enumerate(sorted(hidden, key=lambda v: v.serial))}
            text = writer.guard(other, names)
            excluded.append(f"exists ({', '.join(names.values())} : {text})" if names else text)
        else:
            writer.is_exact = False
    space = f"[{', '.join(writer.dims.values())}]"
    wanted = " and ".join([wanted, *writer.limits])
    try:
        found = _solve(space, len(writer.dims), wanted, tuple(excluded))
    except _OutOfQuota:
        return Point({}, is_certain=False)
    if found is None:
        return None
    variables = [monomial[0].var if len(monomial) == 1 else None for monomial in writer.dims]
    values = {var: value for var, value in zip(variables, found, strict=True) if var is not None}
    return Point(values, writer.is_exact)


class _OutOfQuota(Exception):
    pass


_per_thread = threading.local()


@functools.lru_cache(maxsize=4096)
def _solve(space: str, rank: int, wanted: str, excluded: tuple[str, ...]) -> list[int] | None:
    system.require_package("islpy")
    import islpy  # It is slow to import, and most schedules do not need it.

    if not hasattr(_per_thread, "context"):
        _per_thread.context = islpy.Context()
        _per_thread.context.set_max_operations(_QUOTA)
    context: islpy.Context = _per_thread.context
    context.reset_operations()
    try:
        points = islpy.Set(f"{{ {space} : {wanted} }}", context=context)
        for text in excluded:
            points = points.subtract(islpy.Set(f"{{ {space} : {text} }}", context=context))
        if points.is_empty():
            return None
        point = points.sample_point()
        return [point.get_coordinate_val(islpy.dim_type.set, i).to_python() for i in range(rank)]
    except islpy.Error:
        raise _OutOfQuota from None


def _is_affine(poly: Poly, variables: Set[Var]) -> bool:
    """Whether isl can represent every term that depends on `variables` or on data."""
    return all(
        not any(atom.varies(variables) for atom in monomial)
        or (_is_readable(monomial) and all(_is_affine(arg, variables) for arg in monomial[0].args))
        for monomial in poly.terms
    )


def _is_readable(monomial: Monomial) -> bool:
    atom = monomial[0]
    if len(monomial) > 1 or not atom.args:
        return len(monomial) == 1 and not atom.is_data
    return atom.kind in ("min", "max") or (atom.args[1].value or 0) > 0


class _Writer:
    """Writes isl's syntax. A term that isl cannot represent becomes a fresh variable."""

    def __init__(self) -> None:
        self.dims: dict[Monomial, str] = {}
        self.limits: list[str] = []
        self.is_exact = True

    def guard(self, guard: Guard, hidden: Mapping[Var, str] | None = None) -> str:
        parts = []
        for clause in guard:
            if clause is None:
                self.is_exact = False
            elif isinstance(clause, Either):
                options = [f"({self.guard(option, hidden)})" for option in clause.options]
                parts.append(f"({' or '.join(options) or 'false'})")
            else:
                parts += [f"{self.poly(x, hidden or {})} >= 0" for x in split_min_max(clause)]
        return " and ".join(parts) or "true"

    def poly(self, poly: Poly, hidden: Mapping[Var, str]) -> str:
        terms = [f"{c}*{self.term(monomial, hidden)}" for monomial, c in poly.terms.items()]
        return " + ".join([*terms, str(poly.const)])

    def term(self, monomial: Monomial, hidden: Mapping[Var, str]) -> str:
        atom = monomial[0]
        if not _is_readable(monomial):
            self.is_exact = False
            return self.dim(monomial, atom if len(monomial) == 1 else None)
        if (var := atom.var) is not None:
            return hidden.get(var) or self.dim(monomial)
        a, b = (self.poly(arg, hidden) for arg in atom.args)
        if atom.kind == "//":
            return f"floor(({a})/{b})"
        return f"(({a}) mod {b})" if atom.kind == "%" else f"{atom.kind}({a}, {b})"

    def dim(self, monomial: Monomial, limited: Atom | None = None) -> str:
        if monomial not in self.dims:
            name = self.dims[monomial] = f"x{len(self.dims)}"
            for limit, op in zip(limited.limits if limited else (), (">=", "<="), strict=False):
                self.limits += [f"{name} {op} {limit}"] if isinstance(limit, int) else []
        return self.dims[monomial]
