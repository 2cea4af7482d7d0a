"""Builds the syntax tree. The parser calls these actions as it reduces, without recursion."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

from lark import Token, Transformer, v_args

from tensorir.errors import ScriptError
from tensorir.ir.printer.spelling import COMPARISON, PRECEDENCE, UNARY
from tensorir.script import syntax as s

_CONSTANTS = {"True": True, "False": False, "None": None}
_ESCAPE = re.compile(
    r"""\\(?:[\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x.{0,2}|u.{0,4}|U.{0,8}|N\{.{0,99}?\})"""
)
_MAX_DIGITS = 620  # enough for any attribute

_Body = list[s.Node]


class Malformed(ScriptError):
    """A syntax error at a span of the text being parsed."""

    def __init__(self, where: Token | s.Node, cause: str) -> None:
        super().__init__(cause)
        self.node = s.Node(*span(where))


def span(first: Any, last: Any = None) -> tuple[int, int]:
    """From the start of one token or node to the end of another."""
    last = first if last is None else last
    start = first.start if isinstance(first, s.Node) else first.start_pos
    return start, last.end if isinstance(last, s.Node) else last.end_pos


def _nodes(children: Sequence[Any]) -> list[Any]:
    return [child for child in children if type(child) is not Token]


def checked_name(token: Token) -> s.Name:
    name = token.value
    if not name.isascii():
        name = unicodedata.normalize("NFKC", name)
        if not token.value.isidentifier():
            odd = next((c for c in token.value if not f"a{c}".isidentifier()), token.value[0])
            cause = f"{odd!r} (U+{ord(odd):04X}) is allowed only in strings and comments"
            raise Malformed(token, cause)
    return s.Name(*span(token), name)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text)


def _string_parts(token: Token) -> list[str | tuple[str, str, str]]:
    literal = token.value.lstrip("rRfFuU")
    prefix = token.value[: -len(literal)].lower()
    quotes = 3 if literal[:3] in ('"""', "'''") else 1
    text = literal[quotes:-quotes] if "r" in prefix else _unescaped(literal[quotes:-quotes])
    if "f" not in prefix:
        return [text]
    parts: list[str | tuple[str, str, str]] = []
    for plain, field, spec, conversion in string.Formatter().parse(text):
        parts += [plain] if field is None else [plain, (field, conversion or "", spec or "")]
    return parts


@v_args(inline=True)
class Builder(Transformer[Token, list[s.Node]]):
    """Each method is named after a rule, and takes the rule's children."""

    def start(self, *children: Token | s.Node) -> list[s.Node]:
        return _nodes(children)

    suite = decorators = parameters = arguments = lambda_names = start

    # Statements

    def assign(self, *sides: s.Node) -> s.Node:
        return s.Assign(*span(sides[0], sides[-1]), list(sides[:-1]), sides[-1])

    def augment(self, target: s.Node, op: Token, value: s.Node) -> s.Node:
        return s.Augment(*span(target, value), target, op.value[:-1], value)

    def annotate(self, target: s.Node, annotation: s.Node, value: s.Node | None) -> s.Node:
        return s.Annotate(*span(target, value or annotation), target, annotation, value)

    def assert_(self, word: Token, condition: s.Node, message: s.Node | None) -> s.Node:
        return s.Assert(*span(word, message or condition), condition, message)

    def jump(self, word: Token, value: s.Node | None = None) -> s.Node:
        return s.Jump(*span(word, value), word.value, value)

    def import_(self, statement: Token) -> s.Node:
        text = re.sub(r"#.*|[()\\]", " ", statement.value)
        package, listed = re.split(r"\bimport\b", text, maxsplit=1)
        prefix = "".join(f"{word}." for word in package.split()[1:])
        names = {}
        for words in filter(None, map(str.split, listed.split(","))):
            path = words[0] if len(words) > 1 else words[0].partition(".")[0]
            names[words[-1] if len(words) > 1 else path] = prefix + path
        return s.Import(*span(statement), names)

    def if_(self, word: Token, condition: s.Node, body: _Body, *rest: Any) -> s.Node:
        otherwise = rest[0] if rest and isinstance(rest[0], list) else list(rest)
        return s.If(*span(word, condition), body, condition, otherwise)

    def for_(self, word: Token, target: s.Node, _: Token, source: s.Node, body: _Body) -> s.Node:
        return s.For(*span(word, source), body, target, source)

    def while_(self, word: Token, condition: s.Node, body: _Body) -> s.Node:
        return s.While(*span(word, condition), body, condition)

    def with_(self, word: Token, *children: Any) -> s.Node:
        body: _Body = children[-1]
        for value, target in reversed(children[:-1]):
            body = [s.With(*span(word, target or value), body, value, target)]
        return body[0]

    def with_item(self, *pair: s.Node | None) -> tuple[s.Node | None, ...]:
        return pair

    entry = with_item

    def def_(self, decorators: list[s.Node], word: Token, name: Token, *rest: Any) -> s.Node:
        _, parameters, _, returns, body = rest
        title = checked_name(name).name
        return s.Def(*span(word, name), body, title, decorators, parameters, returns)

    def class_(self, decorators: list[s.Node], word: Token, name: Token, *rest: Any) -> s.Node:
        return s.Class(*span(word, name), rest[-1], checked_name(name).name, decorators)

    def parameter(
        self, stars: Token | None, name: Token, annotation: s.Node | None, default: s.Node | None
    ) -> s.Node:
        title = checked_name(name).name
        return s.Parameter(*span(name), title, str(stars or ""), annotation, default)

    # Expressions

    def items(self, *children: Token | s.Node) -> s.Node:
        if len(children) == 1 and isinstance(children[0], s.Node):
            return children[0]
        return s.Display(*span(children[0], children[-1]), _nodes(children))

    def starred(self, stars: Token, value: s.Node) -> s.Node:
        return s.Starred(*span(stars, value), stars.value, value)

    def conditional(self, if_true: s.Node, _: Token, condition: s.Node, if_false: s.Node) -> s.Node:
        return s.Conditional(*span(if_true, if_false), condition, if_true, if_false)

    def lambda_(self, word: Token, names: list[s.Node], body: s.Node) -> s.Node:
        parameters = []
        for node in names:
            stars, name = ("*", node.value) if isinstance(node, s.Starred) else ("", node)
            if not isinstance(name, s.Name):
                raise Malformed(node, "a lambda's parameter must be a name")
            parameters.append(s.Parameter(*span(node), name.name, stars))
        return s.Lambda(*span(word, body), parameters, body)

    def chain(self, *children: Token | s.Node) -> s.Node:
        return _Chain().grouped(children)

    def name(self, token: Token) -> s.Node:
        if token.value in _CONSTANTS:
            return s.Constant(*span(token), _CONSTANTS[token.value])
        return checked_name(token)

    def number(self, token: Token) -> s.Node:
        if len(text := token.value) > _MAX_DIGITS:
            raise Malformed(token, f"a number can have at most {_MAX_DIGITS} digits")
        is_integer = text.replace("_", "").isdigit() or text[:2].lower() in ("0x", "0o", "0b")
        try:
            return s.Constant(*span(token), int(text, 0) if is_integer else float(text))
        except ValueError:
            raise Malformed(token, f'"{text}" is not a number') from None

    def string(self, *tokens: Token) -> s.Node:
        start, end = span(tokens[0], tokens[-1])
        try:
            parts = [part for token in tokens for part in _string_parts(token)]
        except ValueError as error:
            reason = error.reason if isinstance(error, UnicodeDecodeError) else error
            raise Malformed(s.Node(start, end), f"this string is malformed: {reason}") from None
        plain = [part for part in parts if isinstance(part, str)]
        if len(plain) == len(parts):
            return s.Constant(start, end, "".join(plain))
        return s.Template(start, end, parts)

    def attribute(self, value: s.Node, name: Token) -> s.Node:
        return s.Attribute(*span(value, name), value, checked_name(name))

    def call(self, function: s.Node, _: Token, arguments: list[s.Node], closing: Token) -> s.Node:
        return s.Call(*span(function, closing), function, arguments)

    def subscript(self, value: s.Node, *bracketed: Token | s.Node) -> s.Node:
        return s.Subscript(*span(value, bracketed[-1]), value, _nodes(bracketed))

    def slice(self, *children: Any) -> s.Node:
        lower, _, upper, *rest = children
        written = [child for child in children if child is not None]
        return s.Slice(*span(written[0], written[-1]), lower, upper, rest[-1] if rest else None)

    def parenthesized(self, opening: Token, inner: s.Node | None, closing: Token) -> s.Node:
        node = inner or s.Display(0, 0, [])
        node.start, node.end = span(opening, closing)
        return node

    def list_(self, *children: Any) -> s.Node:
        items = _nodes(children)
        first = items[0] if items else None
        # A comprehension with its own brackets starts before its element, and is a single item.
        if isinstance(first, s.Comprehension) and first.start == first.element.start:
            return self.parenthesized(*children)
        return s.Display(*span(children[0], children[-1]), items)

    def dict_(self, *children: Any) -> s.Node:
        return s.Dictionary(*span(children[0], children[-1]), _nodes(children))

    def keyword(self, name: Token, value: s.Node) -> s.Node:
        return s.Keyword(*span(name, value), checked_name(name), value)

    def comprehension(self, element: s.Node, *clauses: Any) -> s.Node:
        _, source, conditions = clauses[-1]
        return s.Comprehension(*span(element, [source, *conditions][-1]), element, list(clauses))

    def clause(self, *children: Token | s.Node) -> tuple[s.Node, s.Node, list[s.Node]]:
        target, source, *conditions = _nodes(children)
        return target, source, conditions


class _Chain:
    """Groups a flat run of operands and operators by precedence (the shunting-yard method)."""

    def __init__(self) -> None:
        self.operands: list[s.Node] = []
        self.waiting: list[tuple[int, str, Token | None]] = []  # the token, if it is a prefix
        self.comparisons: set[s.Node] = set()  # those that a further comparison chains onto

    def grouped(self, children: Sequence[Any]) -> s.Node:
        wants_operand = True
        for position, child in enumerate(children):
            if type(child) is not Token:
                self.operands.append(child)
                wants_operand = False
            elif not wants_operand:
                self._infix("not in" if child.value == "not" else child.value)
                wants_operand = True
            elif child.value == "not" and position and children[position - 1] == "is":
                self.waiting[-1] = COMPARISON, "is not", None
            elif child.value != "in":
                self.waiting.append((PRECEDENCE["not"] if child == "not" else UNARY, child, child))
        while self.waiting:
            self._reduce()
        return self.operands[0]

    def _infix(self, op: str) -> None:
        level = PRECEDENCE[op]
        while self.waiting and self.waiting[-1][0] >= level + (op == "**"):
            self._reduce()
        self.waiting.append((level, op, None))

    def _reduce(self) -> None:
        level, op, prefix = self.waiting.pop()
        right = self.operands.pop()
        if prefix is not None:
            self.operands.append(s.Unary(*span(prefix, right), prefix.value, right))
            return
        left = self.operands[-1]
        if level != COMPARISON:
            self.operands[-1] = s.Binary(left.start, right.end, op, left, right)
        elif isinstance(left, s.Comparison) and left in self.comparisons:
            left.ops.append(op)
            left.operands.append(right)
            left.end = right.end
        else:
            self.operands[-1] = s.Comparison(left.start, right.end, [op], [left, right])
            self.comparisons.add(self.operands[-1])
