"""Pickles a program as its script, which outlives changes to the node classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

from tensorir.ir.equality import labelled_nodes
from tensorir.ir.function import IRModule, PrimFunc
from tensorir.ir.stmt import Block


def reduced(program: PrimFunc | IRModule) -> tuple[object, ...]:
    """The script, and what it leaves out: names as they were given, and default symbols."""
    functions = [program] if isinstance(program, PrimFunc) else program.functions.values()
    labels = [[getattr(x, _label(x)) for x in labelled_nodes(func)] for func in functions]
    symbols = [func.name for func in functions if func.attrs.get("global_symbol") == func.name]
    return restored, (program.script(), isinstance(program, IRModule), labels, symbols)


def restored(
    text: str, is_module: bool, labels: Sequence[Sequence[str]], symbols: Sequence[str]
) -> PrimFunc | IRModule:
    """Pickles refer to this function by name, so its name and arguments must stay."""
    mod = import_module("tensorir.script").parse(text, "<pickle>")  # The parser is a later layer.
    functions = {}
    for (name, func), own in zip(mod.functions.items(), labels, strict=True):
        for node, label in zip(labelled_nodes(func), own, strict=True):
            object.__setattr__(node, _label(node), label)  # Nothing else has seen the node yet.
        symbol = {"global_symbol": name} if name in symbols else {}
        functions[name] = replace(func, attrs={**func.attrs, **symbol})
    result: PrimFunc | IRModule = IRModule(functions, mod.attrs) if is_module else functions[name]
    return result


def _label(node: object) -> str:
    return "intrinsic" if isinstance(node, Block) else "name"
