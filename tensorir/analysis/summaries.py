"""Interprocedural analysis: what each callee does, and which parameters its callers alias."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from tensorir import arith
from tensorir.analysis.accesses import Access, accesses_of, call_accesses, calls_in
from tensorir.analysis.call_regions import Region, regions_through
from tensorir.analysis.coverage import reads_unwritten, uncovered
from tensorir.analysis.dependences import conflicting_pairs, may_meet
from tensorir.analysis.effects import (
    ALONE,
    Context,
    Reach,
    Summary,
    as_passed,
    callee_of,
    effects_of,
)
from tensorir.analysis.escapes import Escape, escapes_in
from tensorir.analysis.layouts import is_injective
from tensorir.analysis.memory import WORLD
from tensorir.analysis.sites import Site, walk
from tensorir.ir import HANDLE, Buffer, Call, IRModule, PrimFunc, Stmt, Var, calls
from tensorir.ir.traverse import body_exprs

_MOST_ALIASES = 16  # Beyond this many, their distances are forgotten.


def callees(func: PrimFunc, module: IRModule) -> list[str]:
    """The functions of the module that `func` calls directly."""
    names = (callee_of(node) for node in body_exprs(func.body) if isinstance(node, Call))
    return [name for name in dict.fromkeys(names) if name is not None and name in module.functions]


class ModuleModel:
    """The context and the accesses of each function. In a module with recursion, which does not
    build, calls are opaque and may alias anything."""

    def __init__(self, module: IRModule) -> None:
        self.module = module
        self.accesses = functools.cache(lambda name: accesses_of(module[name], self.contexts[name]))
        self.contexts = dict.fromkeys(module.functions, ALONE)
        functions = module.functions if len(module.functions) > 1 else {}
        graph = {name: callees(func, module) for name, func in functions.items()}
        called = {name for names in graph.values() for name in names}
        bodies = (func.body for func in functions.values() if called)
        has_leaks = any(Escape.LEAKED in escapes_in(body).values() for body in bodies)
        try:
            order = list(TopologicalSorter(graph).static_order())
        except CycleError:
            self.contexts |= {name: _worst_context(module[name]) for name in called}
            return
        summaries: dict[str, Summary] = {}
        for name in (name for name in order if graph[name] or name in called):
            context = Context({x: summaries[x] for x in graph[name]}, name in called, has_leaks)
            self.contexts[name] = context
            if name in called:
                overlapping = _worst_context(module[name]).overlapping
                widest = replace(context, overlapping=overlapping)
                summaries[name] = summarize(module[name], widest)
        for name in (name for name in reversed(order) if graph[name]):
            entry = Site.of(module[name], (), self.contexts[name])
            for stmt, start in walk(module[name].body, entry):
                for call, site in calls_in(stmt, start):
                    self._note_arguments(call, stmt, site)

    def _note_arguments(self, call: Call, stmt: Stmt, site: Site) -> None:
        """Add to a callee's context what overlaps in one call."""
        if (name := callee_of(call)) is None or name not in self.contexts:
            return
        callee, context = self.module[name], self.contexts[name]
        aliases = dict.fromkeys((*context.aliases, *_aliases(call, stmt, site)))
        if len(aliases) > _MOST_ALIASES:
            aliases = dict.fromkeys((mine, theirs, None) for mine, theirs, _ in aliases)
        overlapping = {
            position
            for position, param in enumerate(callee.params)
            if isinstance(param, Buffer)
            if not is_injective(as_passed(param, callee, call) or param, site.facts)
        }
        overlapping |= context.overlapping
        self.contexts[name] = replace(
            context, aliases=(*aliases,), overlapping=frozenset(overlapping)
        )

    def written(self, name: str) -> frozenset[int]:
        """The positions of the parameters that a function may write through."""
        func, context = self.module[name], self.contexts[name]
        found = accesses_of(func, replace(context, aliases=())) if context.aliases else None
        stored = {a.memory.owner.data for a in found or self.accesses(name) if a.is_write}
        return frozenset(n for n, param in enumerate(func.params) if _data(param) in stored)


model_of = functools.lru_cache(maxsize=4)(ModuleModel)


def _data(param: Buffer | Var) -> Var:
    return param.data if isinstance(param, Buffer) else param


def _worst_context(func: PrimFunc) -> Context:
    pointers = [n for n, param in enumerate(func.params) if _data(param).dtype is HANDLE]
    aliases = tuple((mine, theirs, None) for mine, theirs in itertools.permutations(pointers, 2))
    return Context({}, True, True, aliases, frozenset(pointers))


def summarize(func: PrimFunc, context: Context) -> Summary:
    accesses, start = accesses_of(func, context), Site.of(func, context=context)
    reaches = [
        _reach(param, [a for a in accesses if a.memory.owner.data is _data(param)], start)
        for param in func.params
    ]
    return Summary(func, tuple(reaches), any(access.memory is WORLD for access in accesses))


def _reach(param: Buffer | Var, uses: Sequence[Access], start: Site) -> Reach:
    writes = [access for access in uses if access.is_write]
    mask = (calls.WRITE if writes else 0) | (calls.READ if reads_unwritten(uses, 0) else 0)
    if isinstance(param, Var) or any(access.indices is None for access in uses):
        return Reach(mask)
    shape = [arith.index_poly(size, start.facts) for size in param.shape]
    whole = Region(start.placement(param), calls.WRITE, shape, fills=True)
    every = call_accesses(Call("call_func", (), HANDLE), [whole], Stmt(), start)
    return Reach(mask, param, bool(writes) and not uncovered(every, writes, 0, ordered=False))


def _aliases(call: Call, stmt: Stmt, site: Site) -> Iterator[tuple[int, int, int | None]]:
    """The pairs of a call's parameters that conflict, in the form of `Context.aliases`."""
    reaches, _ = effects_of(call, site.scope.memory.context)
    made = {
        n: [*call_accesses(call, regions_through(call, n, reach, site), stmt, site)]
        for n, reach in reaches.items()
    }
    for m, n in itertools.permutations(made, 2):
        if any(may_meet(a, b, len(site.time)) for a, b in conflicting_pairs(made[m], made[n])):
            pairs = itertools.product(site.pointers(call.args[m]), site.pointers(call.args[n]))
            shared = ((a, b) for a, b in pairs if a.memory == b.memory)
            yield from ((m - 1, n - 1, (a.start - b.start).value) for a, b in shared)
