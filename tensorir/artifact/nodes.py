"""JSON for the IR nodes that a call needs: the parameters, and the host code of a GPU function.

A table is a list of rows, `[kind, field, ...]`. A field that is a node is `[row]`, always an
earlier one, and a tuple is `{"of": [...]}`. Reading a table needs neither the parser nor recursion.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tensorir import ir
from tensorir.ir import DType

# This is a stored format: to change a row, raise `package.VERSION` and go on reading the old one.
_FIELDS = {
    "Var": ("name", "dtype", "is_data"),
    "IntImm": ("value", "dtype"),
    "FloatImm": ("value", "dtype"),
    "StringImm": ("value",),
    "Cast": ("dtype", "value"),
    "Binary": ("op", "a", "b"),
    "Not": ("value",),
    "Select": ("condition", "true_value", "false_value"),
    "Let": ("var", "value", "body"),
    "Call": ("op", "args", "dtype"),
    "Buffer": (
        *("name", "dtype", "shape", "data", "scope"),
        *("strides", "elem_offset", "align", "offset_factor"),
    ),
    "Bind": ("var", "value"),
    "Allocate": ("buffer",),
    "DeclBuffer": ("buffer",),
    "Assert": ("condition", "message"),
    "For": ("loop_var", "min", "extent", "body"),
    "If": ("condition", "then_case", "else_case"),
    "PrimFunc": ("name", "params", "body", "ret_type"),
}
_NODES = ir.Expr, ir.Stmt, ir.Buffer, ir.PrimFunc


class TableWriter:
    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._numbers: dict[int, int] = {}
        self._kept: list[object] = []  # keeps the nodes alive, so that no id is reused

    def add(self, root: object) -> int:
        """Add a node and its descendants, and return the number of its row."""
        pending = [root]
        while pending:
            node = pending[-1]
            if id(node) in self._numbers:
                pending.pop()
                continue
            kind = type(node).__name__
            fields = [getattr(node, name) for name in _FIELDS[kind]]
            if unseen := [x for x in _nodes_in(fields) if id(x) not in self._numbers]:
                pending += reversed(unseen)
                continue
            self._numbers[id(node)] = len(self.rows)
            self.rows.append([kind, *map(self._field, fields)])
            self._kept.append(node)
        return self._numbers[id(root)]

    def _field(self, value: object) -> object:
        if isinstance(value, tuple):
            return {"of": [self._numbers[id(item)] for item in value]}
        return [self._numbers[id(value)]] if isinstance(value, _NODES) else value


def _nodes_in(fields: Sequence[object]) -> Iterator[object]:
    for field in fields:
        if isinstance(field, tuple):
            yield from field
        elif isinstance(field, _NODES):
            yield field


def read_table(rows: Sequence[Sequence[Any]]) -> list[Any]:
    nodes: list[Any] = []

    def field(name: str, value: Any) -> object:
        if isinstance(value, dict):
            return tuple(nodes[row] for row in value["of"])
        if isinstance(value, list):
            return nodes[value[0]]
        return DType(value) if name in ("dtype", "ret_type") else value

    for kind, *values in rows:
        pairs = zip(_FIELDS[kind], values, strict=True)
        nodes.append(getattr(ir, kind)(**{name: field(name, value) for name, value in pairs}))
    return nodes
