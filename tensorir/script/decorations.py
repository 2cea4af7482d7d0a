"""Interprets the decorators in a script's text, without executing them."""

from __future__ import annotations

from collections.abc import Mapping

from tensorir.errors import ScriptError, did_you_mean
from tensorir.script import python, values
from tensorir.script import syntax as s
from tensorir.script.evaluate import Evaluator

_OPTIONS = {
    "prim_func": ("private", "s_tir", "check_well_formed", "persistent"),
    "macro": ("hygienic",),
    "inline": ("hygienic",),
}


def checked_options(decorator: str, options: Mapping[str, object]) -> dict[str, bool]:
    for name in options:
        if name not in _OPTIONS[decorator]:
            hint = did_you_mean(name, _OPTIONS[decorator])
            raise ScriptError(f'T.{decorator} has no option "{name}"', hint=hint)
    return {name: python.holds(values.plain(value)) for name, value in options.items()}


def decoration(node: s.Def, evaluator: Evaluator) -> tuple[str, dict[str, bool]]:
    """Return the kind ("prim_func" or "macro") and options. An undecorated def is a macro."""
    source = evaluator.scope.source
    for decorator in node.decorators:
        kind = s.last_name(decorator)
        if kind == "staticmethod":
            continue
        if kind not in _OPTIONS:
            hint = did_you_mean(kind, _OPTIONS)
            raise source.error(decorator, f'unknown decorator "{kind}"', hint)
        options: dict[str, bool] = {}
        for argument in decorator.arguments if isinstance(decorator, s.Call) else ():
            if not isinstance(argument, s.Keyword):
                raise source.error(argument, f"the options of T.{kind} must be keyword arguments")
            with source.at(argument):
                options |= checked_options(kind, {argument.name.name: evaluator(argument.value)})
        return "prim_func" if kind == "prim_func" else "macro", options
    return "macro", {}
