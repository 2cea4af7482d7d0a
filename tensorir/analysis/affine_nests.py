"""Loop nests as statements with affine iteration domains. A statement is a block."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from tensorir import arith
from tensorir.analysis.accesses import Access, nested_accesses
from tensorir.analysis.partial_results import with_reductions
from tensorir.analysis.sites import Site, leaves
from tensorir.arith import Guard, Poly, variable
from tensorir.arith.guards import guard_polys
from tensorir.ir import Allocate, Assert, Bind, Block, Expr, For, If, Jump, Stmt, Var, While, build

_KEYWORDS = {"and", "or", "not", "implies", "exists", "true", "false", "min", "max", "mod", "rat"}
_KEYWORDS |= {"floor", "ceil", "floord", "ceild", "infty", "infinity", "nan"}
_OBSTACLES = {While: "a while loop around other loops", Jump: "a jump", Assert: "an assert"}


class NotAffine(Exception):
    """A nest has no polyhedral model. The arguments are the reason, and any nodes to show."""


@dataclass(frozen=True, eq=False)
class Statement:
    """A block, which runs for the values of `loops` in `domain` at which `residue` holds."""

    block: Block
    loops: tuple[Var, ...]
    domain: Guard
    residue: Expr  # the part of its predicate that is not affine
    site: Site
    accesses: tuple[Access, ...]  # to the memory that outlives an instance


def identifier(name: str, taken: Container[str]) -> str:
    """A name that isl can read, and that is not taken."""
    stem = re.sub(r"[^A-Za-z0-9_]", "_", name)
    stem = stem if stem[:1].isalpha() and stem.lower() not in _KEYWORDS else f"x{stem}"
    found, count = stem, 0
    while found in taken:
        count += 1
        found = f"{stem}_{count}"
    return found


def is_affine(poly: Poly, free: Set[Var]) -> bool:
    """Whether it is quasi-affine in some variables, and does not depend on data."""
    if poly.is_data:
        return False
    for monomial in poly.split(free)[0].terms:
        atom = monomial[0]
        if len(monomial) > 1 or not all(is_affine(arg, free) for arg in atom.args):
            return False
        if atom.kind in ("//", "%") and (atom.args[1].value or 0) <= 0:
            return False
    return True


def is_affine_guard(guard: Guard, free: Set[Var]) -> bool:
    return all(poly is not None and is_affine(poly, free) for poly in guard_polys(guard))


def statements_of(nests: Iterable[tuple[Stmt, Site]]) -> list[Statement]:
    """The statements of some nests, in program order. Raises `NotAffine`."""
    return [found for stmt, site in nests for found in _statements(stmt, site, (), ())]


def _statements(stmt: Stmt, site: Site, loops: Sequence[Var], domain: Guard) -> Iterator[Statement]:
    if isinstance(stmt, Block):
        yield _statement(stmt, site, tuple(loops), domain)
        return
    if isinstance(stmt, For):
        low, extent = site.polys((stmt.min, stmt.extent))
        loops, count = (*loops, stmt.loop_var), variable(stmt.loop_var) - low
        guards: list[Guard] = [(count, extent - count - 1)]
        what = f"the bounds of loop {stmt.loop_var.name} are"
    elif isinstance(stmt, If):
        guards = [arith.read_guard(stmt.condition, site.facts, holds) for holds in (True, False)]
        what = f"the condition {stmt.condition} is"
    elif isinstance(stmt, Bind | Allocate):
        name = stmt.var.name if isinstance(stmt, Bind) else stmt.buffer.name
        raise NotAffine(f"{name} is defined between its statements", stmt)
    else:
        what = _OBSTACLES.get(type(stmt), "a statement outside any block")
        raise NotAffine(f"it has {what}", stmt)
    for slot, (body, guard) in enumerate(zip(stmt.bodies, guards, strict=True)):
        if not is_affine_guard(guard, set(loops)):
            raise NotAffine(f"{what} not affine", stmt)
        for inner, here in site.inside(stmt, slot).statements(body):
            yield from _statements(inner, here, loops, domain + guard)


def _statement(block: Block, site: Site, loops: tuple[Var, ...], domain: Guard) -> Statement:
    if leaves(block):
        raise NotAffine(f'block "{block.name_hint}" can be left early', block)
    rest = []
    for part in build.conjuncts(block.predicate):
        guard = arith.read_guard(part, site.facts)
        if is_affine_guard(guard, set(loops)):
            domain += guard
        else:
            rest.append(part)
    accesses = [a for a in nested_accesses(block, site) if a.memory.born <= len(site.time)]
    return Statement(
        block, loops, domain, build.all_of(rest), site, tuple(with_reductions(accesses))
    )
