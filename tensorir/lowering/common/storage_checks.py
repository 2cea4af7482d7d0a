"""Reject a buffer in a scope that no target has, and a use of a value that nothing has written."""

from __future__ import annotations

from collections.abc import Sequence

from tensorir.analysis.accesses import Access
from tensorir.analysis.initialization import unwritten_use
from tensorir.errors import BuildError
from tensorir.ir import PrimFunc, printer
from tensorir.ir.traverse import defined_buffers, substmts
from tensorir.target.scopes import is_scope, scope_hint


def verify_storage(func: PrimFunc, accesses: Sequence[Access]) -> None:
    declared = (buffer for stmt in substmts(func.body) for buffer in defined_buffers(stmt))
    for buffer in (*func.buffers, *declared):
        if not is_scope(buffer.scope):
            cause = f'{buffer.name} is in scope "{buffer.scope}", which no target has'
            raise BuildError(cause, hint=scope_hint(buffer.scope))
    if found := unwritten_use(accesses):
        cause, read = found
        hint = "A temporary starts uninitialized. Store to it first; a reduction needs T.init()."
        raise BuildError(cause, place=printer.excerpt(func, [read.node]), hint=hint)
