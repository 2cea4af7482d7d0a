"""Checks on data, which can fail only while the model runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorir.graph import ops
from tensorir.graph.frontends.torch.lowerings.table import Call, lowers
from tensorir.graph.ir import values
from tensorir.graph.ir.operators import FuncCall, Gather
from tensorir.graph.ir.values import Value
from tensorir.script import parse


@lowers("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def _already_checked(call: Call, *args: object, **kwargs: object) -> None:
    """The types of the inputs and the ranges of the symbols are checked by every call."""


def assertion_updates(assertions: Sequence[tuple[Value, str]]) -> list[tuple[Value, Value]]:
    """Each assertion is a kernel that writes a state, so that it is not dead code."""
    updates = []
    for position, (holds, message) in enumerate(assertions):
        func = parse(f"""
@T.prim_func
def check(Holds: T.Buffer((), "bool"), Passed: T.Buffer((), "bool")):
    assert Holds[()], {message!a}
    Passed[()] = Holds[()]""")["check"]
        state = ops.state(f"assertion{position}", np.zeros((), bool))
        updates.append((state, ops.call(func, [holds])[0]))
    return updates


def cannot_fail(results: Sequence[Value], inputs: Sequence[Value]) -> bool:
    """Whether the results can be computed from any inputs that have the right shapes."""
    known = values.merged_conditions(inputs)
    leaves = {*inputs, *(x.source for x in inputs)}
    return values.merged_conditions(results) <= known and not any(
        isinstance(x.op, Gather | FuncCall) and not x.is_constant and x not in leaves
        for x in values.in_order(results, leaves.__contains__)
    )
