"""The blocks and loops of a program, each with the code that finds it in a schedule."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from support.fuzz.programs import LONGEST
from support.fuzz.steps import Code, step
from tensorir import ir
from tensorir.ir.traverse import substmts, variables


def is_bound(stmt):
    return isinstance(stmt, ir.For) and bool(stmt.thread)


def constant(expr):
    return expr.value if isinstance(expr, ir.IntImm) else None


@dataclass(eq=False)
class LoopAt:
    node: ir.For
    code: Code
    is_reduce: bool  # for the block through which it was found

    @property
    def extent(self):
        return constant(self.node.extent)


@dataclass(eq=False)
class BlockAt:
    node: ir.Block
    code: Code
    parent: "BlockAt | None"
    loops: list = field(default_factory=list)

    @property
    def reads(self):
        return [region.buffer for region in self.node.reads]

    @property
    def writes(self):
        return [region.buffer for region in self.node.writes]

    @property
    def reduces(self):
        return any(it.kind == "reduce" for it in self.node.iter_vars)

    def feeds(self, other):
        return other is not self and bool({*self.writes} & {*other.reads})


def _children(bodies, loops=()):
    for body in bodies:
        for stmt in body:
            if isinstance(stmt, ir.Block):
                yield stmt, loops
            else:
                inside = (*loops, stmt) if isinstance(stmt, ir.For) else loops
                yield from _children(stmt.bodies, inside)


@lru_cache(maxsize=4)
def survey(func):
    """Every block but the root."""
    names = Counter(stmt.name_hint for stmt in substmts(func.body) if isinstance(stmt, ir.Block))
    root = func.body[0]
    if not isinstance(root, ir.Block):
        return []
    found = [BlockAt(root, step("get_block", root.name_hint), None)]
    for parent in found:
        for position, (node, loops) in enumerate(_children(parent.node.bodies)):
            code = step("get_child_blocks", parent.code).item(position)
            if names[node.name_hint] == 1:
                code = step("get_block", node.name_hint)
            reduced = variables(*(it.binding for it in node.iter_vars if it.kind == "reduce"))
            found.append(block := BlockAt(node, code, parent))
            for k, loop in enumerate(loops):
                loop_code = step("get_loops", code).item(k)
                block.loops.append(LoopAt(loop, loop_code, loop.loop_var in reduced))
    return found[1:]


def work(body):
    """About how many statements run."""
    total = 0
    for stmt in body:
        times = (constant(stmt.extent) or LONGEST) if isinstance(stmt, ir.For) else 1
        total += times * max(1, math.fsum(map(work, stmt.bodies)))
    return total
