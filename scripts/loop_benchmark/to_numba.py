"""A loop program for Numba, with `prange` on the outermost parallel loop of each nest."""

from tensorir import ir
from tensorir.analysis import races
from tensorir.analysis.accesses import accesses_of
from tensorir.ir.traverse import substmts

from .translate import Translator, is_scalar, parameters

_PRELUDE = """\
import math

import numpy as np
from numba import njit, prange


@njit(parallel=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")"""


def to_numba(func):
    """The source of a module with a function `kernel`."""
    writer = _Numba(func)
    signature = ", ".join(map(writer.name, parameters(func)))
    writer.body(func.body)
    return "\n".join([_PRELUDE, f"def kernel({signature}):", *writer.lines, ""])


def _parallel_loops(body, accesses):
    """The outermost loops without races. Numba makes only scalars private, and no array."""
    for stmt in body:
        if isinstance(stmt, ir.For) and _is_parallel(stmt, accesses):
            yield stmt
        else:
            for inner in stmt.bodies:
                yield from _parallel_loops(inner, accesses)


def _is_parallel(loop, accesses):
    statements = list(substmts(loop.body))
    if any(isinstance(stmt, ir.Jump) for stmt in statements):
        return False
    declared = {s.buffer for s in statements if isinstance(s, ir.Allocate) and is_scalar(s.buffer)}
    inside = [access for access in accesses if loop in access.site.path]
    private = {access.memory for access in inside if access.memory.owner in declared}
    return not any(races.races(loop, inside, private))


class _Numba(Translator):
    def __init__(self, func):
        super().__init__(func)
        self.parallel = set(_parallel_loops(func.body, accesses_of(func)))

    def declare(self, buffer):
        pass

    def bind(self, var, value):
        self.line(f"{self.name(var)} = {value}")

    def loop(self, loop, start, stop):
        kind = "prange" if loop in self.parallel else "range"
        bounds = stop if start == "0" else f"{start}, {stop}"
        name = self.name(loop.loop_var)
        self.nested("for", f"{name} in {kind}({bounds})", loop.body)

    def nested(self, keyword, header, body):
        self.line(f"{keyword} {header}:" if header else f"{keyword}:")
        self.indented(body)

    def subscript(self, indices):
        return f"[{', '.join(indices)}]"

    def constant(self, value, dtype):
        return repr(value) if dtype.bits == 64 else self.cast(repr(value), dtype)

    def cast(self, value, dtype):
        return f"np.{dtype}({value})"

    def operator(self, op):
        return op

    def select(self, condition, yes, no):
        return f"({yes} if {condition} else {no})"

    def function(self, call):
        return "abs" if call.op in ("abs", "fabs") else f"math.{call.op}"
