"""Caching a function's accesses, so that nests which an edit did not change are not reanalysed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from tensorir.analysis.accesses import Access, collect, own_accesses
from tensorir.analysis.effects import ALONE, Context
from tensorir.analysis.memory import WORLD
from tensorir.analysis.sites import Site, walk
from tensorir.ir import TRUE, Block, For, PrimFunc, Stmt


def recalled_accesses(func: PrimFunc, framed: frozenset[int], context: Context) -> list[Access]:
    """The result of `collect`, cached per nest. If the root contains only nests, each one's
    accesses depend only on it and the parameters, and only its position can have changed."""
    start = Site.of(func, framed, context)
    root = func.body[0] if len(func.body) == 1 else None
    if not _holds_only_nests(root) or start.scope.has_jumps or context is not ALONE:
        return collect(func.body, start)
    assert isinstance(root, Block)
    ((_, outside),) = start.statements(func.body)
    found = list(own_accesses(root, outside))
    for nest, site in outside.inside(root).statements(root.body):
        known = _slot(nest, func.params, framed)
        own = known[0] if known else _accesses_of(nest, site)
        if all(access.memory is not WORLD for access in own):  # Those depend on other nests' leaks.
            known[:] = [own]
        found += _moved(own, site)
    return found


def _holds_only_nests(root: Stmt | None) -> bool:
    if not isinstance(root, Block) or root.iter_vars or root.init or root.match_buffers:
        return False
    return root.predicate == TRUE and all(isinstance(stmt, For | Block) for stmt in root.body)


@lru_cache(maxsize=2048)  # Functions with more nests than this get no cache hits.
def _slot(nest: Stmt, params: object, framed: frozenset[int]) -> list[list[Access]]:
    return []


def _accesses_of(nest: Stmt, site: Site) -> list[Access]:
    inner = (walk(body, site.inside(nest, slot)) for slot, body in enumerate(nest.bodies) if body)
    statements = [(nest, site), *(pair for found in inner for pair in found)]
    return [access for stmt, place in statements for access in own_accesses(stmt, place)]


def _moved(accesses: list[Access], site: Site) -> Iterator[Access]:
    scope = site.scope
    if accesses:
        scope = scope._replace(memory=scope.memory.knowing(accesses[0].site.scope.memory))
    for access in accesses:
        old = access.site
        time, path = (*site.time, *old.time[len(site.time) :]), (*site.path, *old.path[1:])
        yield replace(access, site=old._replace(time=time, path=path, scope=scope))
