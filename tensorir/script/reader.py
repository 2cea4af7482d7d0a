"""Parses text into a syntax tree, using the grammar."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Iterator

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from tensorir.errors import did_you_mean
from tensorir.script import syntax as s
from tensorir.script.limits import MAX_PARENTHESES
from tensorir.script.source import Source
from tensorir.script.tables import load_parser
from tensorir.script.tree import Builder, Malformed, checked_name

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BRACKETS = frozenset({"LPAR", "RPAR", "LSQB", "RSQB", "LBRACE", "RBRACE"})
_STATEMENT_WORDS = (
    "assert",
    "class",
    "def",
    "elif",
    "else",
    "for",
    "if",
    "return",
    "while",
    "with",
)


def read(source: Source) -> list[s.Node]:
    try:
        tree: object = _parser().parse(source.text)
    except Malformed as error:
        raise source.error(error.node, error.cause) from None
    except UnexpectedCharacters as error:
        position = error.pos_in_stream or 0
        cause = "this string is never closed" if error.char in "'\"" else ""
        node = s.Node(position, position + 1)
        raise source.error(node, cause or f"unexpected character {error.char!r}") from None
    except UnexpectedToken as error:
        raise source.error(*_explained(error, source.text)) from None
    assert isinstance(tree, list)
    return tree


@functools.cache
def _parser() -> Lark:
    return load_parser(postlex=_Layout(), transformer=Builder())


class _Layout(PostLex):
    """Turns line breaks into the grammar's _NEWLINE, _INDENT and _DEDENT, and matches brackets.

    Unlike lark's Indenter, it lets the first line set the base indentation, keeps no state between
    texts, and reports the location of an error.
    """

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        margins: list[int] = []
        opened: list[Token] = []
        line_break = token = last = None
        for token in stream:
            if token.type == "_NEWLINE":
                line_break = None if opened else token
                continue
            if last is None:
                margins.append(_margin(line_break) if line_break else 0)
            elif line_break is not None:
                yield line_break
                yield from _indentation(margins, _margin(line_break), token)
            if token.type in _BRACKETS:
                _pair(opened, token)
            line_break, last = None, token
            yield token
        if opened:
            raise Malformed(opened[-1], f'"{opened[-1]}" is never closed')
        if last is not None:
            end = last.end_pos
            for kind in "_NEWLINE", *["_DEDENT"] * (len(margins) - 1):
                yield Token(kind, "", start_pos=end, end_pos=end)


def _margin(line_break: Token) -> int:
    return len(line_break.rpartition("\n")[2].rpartition("\f")[2].expandtabs(8))


def _indentation(margins: list[int], margin: int, token: Token) -> Iterator[Token]:
    if margin > margins[-1]:
        margins.append(margin)
        yield Token.new_borrow_pos("_INDENT", "", token)
    while margin < margins[-1]:
        margins.pop()
        if not margins or margin > margins[-1]:
            raise Malformed(token, "the indentation matches no outer level")
        yield Token.new_borrow_pos("_DEDENT", "", token)


def _pair(opened: list[Token], bracket: Token) -> None:
    if bracket.value in _CLOSERS:
        opened.append(bracket)
        if len(opened) > MAX_PARENTHESES:
            cause = f"brackets are nested deeper than the limit of {MAX_PARENTHESES}"
            raise Malformed(bracket, cause)
    elif not opened:
        raise Malformed(bracket, f'"{bracket}" has no opening bracket')
    elif _CLOSERS[(opener := opened.pop()).value] != bracket.value:
        raise Malformed(bracket, f'"{bracket}" cannot close the "{opener}" before it')


def _explained(error: UnexpectedToken, text: str) -> tuple[s.Node, str, str]:
    """The location, cause and hint for an unexpected token."""
    token, expected = error.token, error.expected
    start = len(text) if token.type == "$END" else token.start_pos
    node = s.Node(start, start + (1 if token.type == "_NEWLINE" else len(token.value)))
    if expected == {"_INDENT"}:
        return node, 'expected an indented body after the ":"', ""
    if token.type == "_INDENT":
        return node, "unexpected indent", ""
    if token.type == "NAME":
        try:
            checked_name(token)
        except Malformed as odd:
            return odd.node, odd.cause, ""
    line = text[text.rfind("\n", 0, start) + 1 : start]
    first = re.split(r"\W", line.lstrip(), maxsplit=1)[0]
    if token.type == "$END" or (token.type == "_NEWLINE" and not line.strip()):
        return node, "the script ends too early", ""
    if token.type == "_NEWLINE":
        wants_colon = first in _STATEMENT_WORDS and "COLON" in expected
        if wants_colon or not line.rstrip().endswith(":"):
            return node, 'expected ":"' if wants_colon else "this line ends too early", ""
    if keyword.iskeyword(first) and first not in (*_STATEMENT_WORDS, "import", "from", "pass"):
        return node, f'"{first}" statements are not supported', ""
    hint = ""
    if line.strip() == first and first not in _STATEMENT_WORDS:
        hint = did_you_mean(first, _STATEMENT_WORDS)
    elif token.type == "NAME" and first == "for":
        hint = did_you_mean(token.value, ["in"])
    what = "end of line" if token.type == "_NEWLINE" else f'"{token.value[:40]}"'
    return node, f"unexpected {what}", hint
