"""Encoding a trace's arguments as Python text and as JSON. Decoding never executes code."""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorir.errors import ScheduleError, ScriptError
from tensorir.ir import Binary, DType, Expr, FloatImm, IntImm, Var, build
from tensorir.ir.expr import INDEX_OPERATORS
from tensorir.ir.traverse import fold_expr
from tensorir.schedule.index_map import IndexMap

VARIADIC = frozenset({"loops", "ordered_loops"})  # Parameters that are written `*loops`.


@dataclass(frozen=True, slots=True)
class Name:
    """A reference to the handle that an earlier step returned."""

    text: str


def map_leaves(value: object, change: Callable[[Any], object]) -> object:
    if isinstance(value, list | tuple | range):
        items = [map_leaves(item, change) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return change(value)


def bound(value: object, handles: Mapping[str, object]) -> object:
    def lookup(leaf: object) -> object:
        if isinstance(leaf, Name) and leaf.text not in handles:
            raise ScheduleError(f"the trace uses {leaf.text} before any step defines it")
        return handles[leaf.text] if isinstance(leaf, Name) else leaf

    return map_leaves(value, lookup)


def as_python(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(as_python, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_python, value))}{',' * (len(value) == 1)})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{as_python(k)}: {as_python(v)}' for k, v in value.items())}}}"
    if isinstance(value, str):
        return json.dumps(value) if value.isascii() else repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return value.text if isinstance(value, Name) else repr(value)


def as_json(value: object) -> object:
    """A value with no JSON equivalent becomes an object with one key, which names its type."""
    if isinstance(value, list):
        return [*map(as_json, value)]
    if isinstance(value, tuple):
        return {"tuple": [*map(as_json, value)]}
    if isinstance(value, Mapping):
        return {"dict": {key: as_json(item) for key, item in value.items()}}
    if isinstance(value, Name):
        return {"handle": value.text}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, IntImm | FloatImm):
        return {"constant": [str(value.dtype), as_json(value.value)]}
    if isinstance(value, IndexMap):
        names = [var.name for var in value.initial_indices]
        trees = [_tree(index, value.initial_indices) for index in value.final_indices]
        return {"index_map": [names, trees]}
    return value


def _tree(index: Expr, variables: Sequence[Var]) -> object:
    def node(expr: Expr, operands: Sequence[object]) -> object:
        if isinstance(expr, Var):
            return ["index", variables.index(expr)]
        if isinstance(expr, Binary):
            return [expr.op, *operands]
        return expr.value if isinstance(expr, IntImm) else operands[0]

    return fold_expr(index, node)


def from_json(value: Any) -> object:
    if isinstance(value, list):
        return [*map(from_json, value)]
    if not isinstance(value, Mapping):
        return value
    ((kind, content),) = value.items()
    try:
        return _READERS[kind](content)
    except ScriptError as error:
        raise ValueError(error.cause) from None


def require_identifier(word: Any) -> str:
    if not isinstance(word, str) or not word.isidentifier() or keyword.iskeyword(word):
        raise ValueError(f"{word!r} is not a name")
    return word


def _index_map(content: Any) -> IndexMap:
    variables = tuple(Var(require_identifier(name)) for name in content[0])

    def expr(tree: Any) -> Expr:
        if isinstance(tree, int):
            return build.as_expr(int(tree))
        if tree[0] == "index":
            return variables[int(tree[1])]
        if tree[0] not in INDEX_OPERATORS:
            raise ValueError(f"{tree[0]!r} is not an operator of an index map")
        return build.binary(tree[0], expr(tree[1]), expr(tree[2]))

    return IndexMap(variables, tuple(map(expr, content[1])))


def _constant(content: Any) -> Expr:
    number: Any = from_json(content[1])
    return build.const(number, DType(content[0]))


_READERS: dict[str, Callable[[Any], object]] = {
    "tuple": lambda items: tuple(map(from_json, items)),
    "dict": lambda entries: {key: from_json(item) for key, item in entries.items()},
    "handle": lambda text: Name(require_identifier(text)),
    "float": float,
    "constant": _constant,
    "index_map": _index_map,
}
