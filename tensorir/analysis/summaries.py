"""Interprocedural analysis: what each callee does, and which parameters its callers alias."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from tensorir.analysis.accesses import Access, accesses_of, calls_in, every_element, through_pointer
from tensorir.analysis.coverage import reads_unwritten, uncovered
from tensorir.analysis.dependences import conflicting_pairs, may_meet
from tensorir.analysis.effects import ALONE, Context, Reach, Summary, callee_of, effects_of
from tensorir.analysis.escapes import Escape
from tensorir.analysis.memory import WORLD
from tensorir.analysis.sites import Site, walk
from tensorir.ir import Buffer, Call, IRModule, PrimFunc, Var, calls, structural_equal
from tensorir.ir.traverse import body_exprs

Aliases = dict[tuple[int, int], bool]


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
        try:
            order = list(TopologicalSorter(graph).static_order())
        except CycleError:
            self.contexts |= {name: Context({}, _all_pairs(module[name]), True) for name in called}
            return
        summaries: dict[str, Summary] = {}
        for name in order:
            if graph[name] or name in called:
                context = Context({x: summaries[x] for x in graph[name]}, {}, name in called)
                self.contexts[name] = context
            if name in called:
                summaries[name] = _summarize(module[name], self.contexts[name])
        for name in reversed(order):
            found = _aliased_arguments(module[name], self.contexts[name]) if graph[name] else ()
            for callee, pair, is_same in found:
                known = self.contexts[callee].aliases
                aliases = {**known, pair: is_same and known.get(pair, True)}
                self.contexts[callee] = replace(self.contexts[callee], aliases=aliases)

    def written(self, name: str) -> frozenset[int]:
        """The positions of the parameters that a function may write through."""
        func, context = self.module[name], self.contexts[name]
        found = accesses_of(func, replace(context, aliases={})) if context.aliases else None
        stored = {a.memory.owner.data for a in found or self.accesses(name) if a.is_write}
        return frozenset(n for n, param in enumerate(func.params) if _data(param) in stored)


model_of = functools.lru_cache(maxsize=4)(ModuleModel)


def _data(param: Buffer | Var) -> Var:
    return param.data if isinstance(param, Buffer) else param


def _all_pairs(func: PrimFunc) -> Aliases:
    pointers = [n for n, param in enumerate(func.params) if _data(param).dtype == "handle"]
    return dict.fromkeys(itertools.permutations(pointers, 2), False)


def _summarize(func: PrimFunc, context: Context) -> Summary:
    accesses, start = accesses_of(func, context), Site.of(func, context=context)
    reaches = [
        _reach(param, [a for a in accesses if a.memory.owner.data is _data(param)], start)
        for param in func.params
    ]
    leaks = Escape.LEAKED in start.scope.memory.escapes.values()
    return Summary(func, tuple(reaches), any(a.memory == WORLD for a in accesses), leaks)


def _reach(param: Buffer | Var, uses: Sequence[Access], start: Site) -> Reach:
    writes = [access for access in uses if access.is_write]
    mask = calls.WRITE if writes else 0
    if isinstance(param, Var) or any(access.indices is None for access in uses):
        return Reach(mask | (calls.READ if len(writes) < len(uses) else 0))
    mask |= calls.READ if reads_unwritten(uses, 0) else 0
    if not writes:
        return Reach(mask, param)
    site, indices, lanes = every_element(start.placement(param), param, start)
    whole = replace(writes[0], buffer=start.placement(param).base, site=site, lanes=lanes)
    return Reach(mask, param, not uncovered([replace(whole, indices=indices)], writes, 0, False))


def _aliased_arguments(
    func: PrimFunc, context: Context
) -> Iterator[tuple[str, tuple[int, int], bool]]:
    """Each callee, two of its parameters that conflict in a call, and whether they are equal."""
    for stmt, start in walk(func.body, Site.of(func, context=context)):
        for call, site in calls_in(stmt, start):
            if (callee := callee_of(call)) not in context.callees or callee is None:
                continue
            reaches, _ = effects_of(call, context)
            made = {n: [*through_pointer(call, n, x, stmt, site)] for n, x in reaches.items()}
            for m, n in itertools.permutations(made, 2):
                pairs = conflicting_pairs(made[m], made[n])
                if any(may_meet(a, b, len(site.time)) for a, b in pairs):
                    is_same = structural_equal(call.args[m], call.args[n])
                    yield callee, (m - 1, n - 1), is_same
