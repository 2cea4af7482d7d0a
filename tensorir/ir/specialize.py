"""Substitutes constants for a function's symbolic sizes and scalar parameters."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorir.errors import ScriptError, did_you_mean
from tensorir.ir import build
from tensorir.ir.expr import Buffer, Expr, FloatImm, IntImm, Var
from tensorir.ir.function import Key, PrimFunc
from tensorir.ir.rewrite import Substitution
from tensorir.ir.traverse import variables


def specialize(func: PrimFunc, values: Mapping[Key, object]) -> PrimFunc:
    """Each key of `values` is a parameter or a symbolic size, or the name of one.

    A scalar takes a number, and is removed from the parameters. A buffer takes a shape, or an
    object with a `shape`, which determines the symbolic sizes in the buffer's shape.
    """
    if not isinstance(values, Mapping):
        raise ScriptError(f"specialize takes a dictionary, but got {type(values).__name__}")
    sizes = variables(*(size for buffer in func.buffers for size in buffer.layout))
    known: dict[str, Buffer | Var] = {size.name: size for size in sizes}
    known |= {param.name: param for param in func.params}
    fixed: dict[Var, Expr] = {}
    shapes: list[tuple[Buffer, Sequence[int]]] = []

    def fix(var: Var, value: object) -> None:
        number = value.value if isinstance(value, IntImm | FloatImm) else value
        if not isinstance(number, numbers.Real):
            raise ScriptError(f"{var.name} needs a number, but got {type(value).__name__}")
        exact = int(number) if isinstance(number, numbers.Integral) else float(number)
        if var in sizes and exact < 0:
            raise ScriptError(f"the size {var.name} cannot be {exact}")
        constant = build.const(exact, var.dtype)
        if fixed.setdefault(var, constant) != constant:
            raise ScriptError(f"{var.name} cannot be both {fixed[var]} and {constant}")

    for key, value in values.items():
        target = known.get(key) if isinstance(key, str) else key
        if target is None or (target not in sizes and target not in func.params):
            hint = did_you_mean(str(key), known)
            raise ScriptError(f"{func.name} has no parameter or size {key}", hint=hint)
        if isinstance(target, Var):
            fix(target, value)
            continue
        shape = getattr(value, "shape", value)
        if not isinstance(shape, Sequence) or len(shape) != len(target.shape):
            raise ScriptError(f"{target.name} needs a shape of {len(target.shape)} sizes")
        shapes.append((target, shape))
        for size, given in zip(target.shape, shape, strict=True):
            if isinstance(size, Var):
                fix(size, given)

    rewrite = Substitution(fixed)
    for buffer, shape in shapes:
        for size, given in zip(rewrite.declared(buffer).shape, shape, strict=True):
            if not isinstance(size, IntImm):
                raise ScriptError(f"the size {size} of {buffer.name} still has unknown variables")
            if size.value != given:
                raise ScriptError(f"{buffer.name} has a size of {size.value}, not {given}")
    kept = [param for param in func.params if param not in fixed]
    params = tuple(rewrite.declared(p) if isinstance(p, Buffer) else p for p in kept)
    return replace(func, params=params, body=rewrite.body(func.body))
