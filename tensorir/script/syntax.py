"""The syntax tree. A compound statement's span is that of its first line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

C = TypeVar("C", bound=type)


@dataclass_transform(eq_default=False)
def record(cls: C) -> C:
    """A dataclass with only a constructor, which is several times faster to create at import."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # Otherwise dataclass generates one, slowly.
    return dataclass(eq=False, repr=False)(cls)  # type: ignore[return-value]


@record
class Node:
    """The characters from `start` up to `end`."""

    start: int
    end: int


@record
class Name(Node):
    name: str


@record
class Constant(Node):
    value: object


@record
class Template(Node):
    """An f-string: text, and fields given as (expression, conversion, format)."""

    parts: list[str | tuple[str, str, str]]


@record
class Display(Node):
    """A tuple or a list. Both evaluate to a tuple."""

    items: list[Node]


@record
class Dictionary(Node):
    entries: list[tuple[Node, Node] | Starred]


@record
class Comprehension(Node):
    """Each clause is a target, its iterable and its conditions."""

    element: Node
    clauses: list[tuple[Node, Node, list[Node]]]


@record
class Attribute(Node):
    value: Node
    name: Name


@record
class Subscript(Node):
    value: Node
    indices: list[Node]


@record
class Slice(Node):
    lower: Node | None
    upper: Node | None
    step: Node | None


@record
class Starred(Node):
    stars: str
    value: Node


@record
class Keyword(Node):
    name: Name
    value: Node


@record
class Call(Node):
    function: Node
    arguments: list[Node]


@record
class Unary(Node):
    op: str
    operand: Node


@record
class Binary(Node):
    op: str
    left: Node
    right: Node


@record
class Comparison(Node):
    """A chain such as `1 <= i < 15`."""

    ops: list[str]
    operands: list[Node]


@record
class Conditional(Node):
    condition: Node
    true_value: Node
    false_value: Node


@record
class Parameter(Node):
    name: str
    stars: str = ""
    annotation: Node | None = None
    default: Node | None = None


@record
class Lambda(Node):
    parameters: list[Parameter]
    body: Node


@record
class Assign(Node):
    """With no targets, this is an expression statement."""

    targets: list[Node]
    value: Node


@record
class Augment(Node):
    target: Node
    op: str
    value: Node


@record
class Annotate(Node):
    target: Node
    annotation: Node
    value: Node | None


@record
class Assert(Node):
    condition: Node
    message: Node | None


@record
class Jump(Node):
    """return, break, continue or pass."""

    word: str
    value: Node | None


@record
class Import(Node):
    """Maps each imported name to its dotted path."""

    names: dict[str, str]


@record
class Compound(Node):
    body: list[Node]


@record
class If(Compound):
    condition: Node
    otherwise: list[Node]


@record
class For(Compound):
    target: Node
    source: Node


@record
class While(Compound):
    condition: Node


@record
class With(Compound):
    value: Node
    target: Node | None


@record
class Def(Compound):
    name: str
    decorators: list[Node]
    parameters: list[Parameter]
    returns: Node | None


@record
class Class(Compound):
    name: str
    decorators: list[Node]


def statements(body: Sequence[Node]) -> Iterator[Node]:
    """The statements of a body at any depth, in source order."""
    pending = list(reversed(body))
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, If):
            pending += reversed(node.otherwise)
        if isinstance(node, Compound):
            pending += reversed(node.body)


def mentions(body: Sequence[Node]) -> Iterator[tuple[int, str]]:
    """Each use of a name in a body, with its offset, in no particular order."""
    pending: list[object] = list(body)
    while pending:
        match node := pending.pop():
            case Name():
                yield node.start, node.name
            case Template():
                fields = " ".join(part[0] for part in node.parts if isinstance(part, tuple))
                yield from ((node.start, name) for name in re.findall(r"\w+", fields))
            case Attribute() | Keyword():
                pending.append(node.value)
            case Node():
                pending += vars(node).values()
            case list() | tuple():
                pending += node


def end_of(body: Sequence[Node]) -> int:
    """Where the last statement of a body ends."""
    last = body[-1]
    while isinstance(last, Compound):
        last = (last.otherwise if isinstance(last, If) and last.otherwise else last.body)[-1]
    return last.end


def last_name(node: Node | None) -> str:
    """The "c" of `c`, `a.b.c`, `a.b.c(...)` or `a.b.c[...]`."""
    if isinstance(node, Call):
        node = node.function
    elif isinstance(node, Subscript):
        node = node.value
    if isinstance(node, Attribute):
        node = node.name
    return node.name if isinstance(node, Name) else ""
