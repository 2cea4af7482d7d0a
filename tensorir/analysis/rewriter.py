"""A rewriter that tracks the `Site` of the current statement."""

from __future__ import annotations

from tensorir.analysis.effects import ALONE, Context
from tensorir.analysis.sites import EVERY_BLOCK, Site
from tensorir.ir import Body, PrimFunc, Stmt
from tensorir.ir.rewrite import IndexRewriter, identical, updated


class SiteRewriter(IndexRewriter):
    """`site` is the current statement's site in the original program. Every block is framed, so
    proofs about an iterator use its binding, and not its declared domain."""

    site: Site

    def function(self, func: PrimFunc, context: Context = ALONE) -> PrimFunc:
        self.site = Site.of(func, EVERY_BLOCK, context)
        return updated(func, body=self.body(func.body))

    def body(self, body: Body) -> Body:
        start = self.site
        result: list[Stmt] = []
        for stmt, self.site in start.statements(body):
            result += self.stmt(stmt)
        self.site = start
        return body if identical(result, body) else tuple(result)

    def stmt(self, stmt: Stmt) -> Body:
        if not stmt.bodies:
            return (self.parts(stmt),)
        bodies = [self.nested(stmt, slot) for slot in range(len(stmt.bodies))]
        bare = stmt.with_bodies([()] * len(bodies))
        head = self.parts(bare)
        if head is bare and all(map(identical, bodies, stmt.bodies)):
            return (stmt,)
        return (head.with_bodies(bodies),)

    def nested(self, stmt: Stmt, slot: int) -> Body:
        """One of the bodies of the current statement, rewritten."""
        body, here = stmt.bodies[slot], self.site
        if not body:
            return body
        self.site = here.inside(stmt, slot)
        body = self.body(body)
        self.site = here
        return body
