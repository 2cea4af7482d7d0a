"""Which pointers LLVM may be told do not alias, and how deep a module's calls go."""

from __future__ import annotations

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tensorir.analysis.escapes import Escape, escapes_in
from tensorir.analysis.summaries import callees, model_of
from tensorir.errors import BuildError
from tensorir.ir import HANDLE, Bind, IRModule, Let, Var
from tensorir.ir.traverse import body_exprs, substmts


@dataclass
class PointerUse:
    derived: frozenset[Var]  # the pointers that are neither a buffer parameter nor an allocation
    call_depth: int  # the length of the longest chain of calls that starts in the function
    may_be_aliased: bool  # whether a parameter's memory may be reached in another way


def analyze_pointers(lowered: IRModule, source: IRModule) -> dict[str, PointerUse]:
    graph = {name: callees(func, lowered) for name, func in source.functions.items()}
    try:
        callees_first = list(TopologicalSorter(graph).static_order())
    except CycleError as cycle:
        raise BuildError(
            f"a kernel cannot be recursive: {' calls '.join(reversed(cycle.args[1]))}",
            hint="Write the recursion as a loop.",
        ) from None
    uses: dict[str, PointerUse] = {}
    for name in callees_first:
        func, context = lowered[name], model_of(source).contexts[name]
        leaks = context.has_leaks or Escape.LEAKED in escapes_in(source[name].body).values()
        nodes = (*substmts(func.body), *body_exprs(func.body))
        bound = (*func.params, *(node.var for node in nodes if isinstance(node, Bind | Let)))
        uses[name] = PointerUse(
            frozenset(var for var in bound if isinstance(var, Var) and var.dtype is HANDLE),
            1 + max((uses[callee].call_depth for callee in graph[name]), default=0),
            leaks or bool(context.aliases),
        )
    return uses
