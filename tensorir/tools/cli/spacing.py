"""Formatting source text without reprinting it: only the space between its tokens changes."""

from __future__ import annotations

import io
import keyword
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from tokenize import TokenInfo

from tensorir.ir.printer.statements import INDENT

_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_PREFIXES = "-", "+", "~", "*", "**", "@"
_LAYOUT = tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER


def respaced(lines: Sequence[str], margin: str) -> list[str]:
    """A def with the usual indentation and spaces. Its line breaks and comments stay."""
    result = list(lines)
    for row, start, end, space in sorted(_edits(lines, margin), reverse=True):
        result[row - 1] = result[row - 1][:start] + space + result[row - 1][end:]
    return result


@dataclass
class _Bracket:
    text: str
    first_item: tuple[int, int] | None = None  # its old and new column, if on the bracket's line


def _edits(lines: Sequence[str], margin: str) -> Iterator[tuple[int, int, int, str]]:
    """(line number, first column, end column, the space that replaces those columns)."""
    levels: list[int] = []  # the old column of each open body
    brackets: list[_Bracket] = []
    earlier: list[TokenInfo] = []  # in this statement, without comments
    comments: list[TokenInfo] = []  # on their own lines, before the next statement
    statement_shift = shift = last_row = last_column = 0
    for token in _tokens(lines):
        (row, column), is_comment = token.start, token.type == tokenize.COMMENT
        if token.type in _LAYOUT:
            if token.type == tokenize.NEWLINE:
                earlier = []
            if token.type in (tokenize.NEWLINE, tokenize.NL):
                yield row, last_column if row == last_row else 0, len(lines[row - 1]), ""
            continue
        if row == last_row:
            inside = brackets[-1].text if brackets else ""
            space = "  " if is_comment else _space(earlier, token, inside)
            shift += len(space) - (column - last_column)
            yield row, last_column, column, space
            if earlier[-1].string in _OPENING:
                brackets[-1].first_item = column, column + shift
        elif earlier:  # A continuation stays under the first item, or moves with its statement.
            old, new = (brackets and brackets[-1].first_item) or (-1, -1)
            shift = new - old if column == old else max(statement_shift, -column)
            yield row, 0, column, " " * (column + shift)
        elif is_comment:
            comments.append(token)
        else:
            before, levels = levels, [*(x for x in levels if x < column), column]
            for number, start in (comment.start for comment in comments):
                # A comment that is indented further ends a body that has just closed.
                depth = max(len(levels), sum(x <= start for x in before) * (start > column))
                yield number, 0, start, margin + INDENT * (depth - 1)
            comments, indent = [], margin + INDENT * (len(levels) - 1)
            statement_shift = shift = len(indent) - column
            yield row, 0, column, indent
        last_row, last_column = token.end
        shift *= last_row == row  # The last line of a long string does not move.
        earlier += [token] * (not is_comment)
        if token.string in _OPENING:
            brackets.append(_Bracket(token.string))
        elif token.string in _CLOSING:
            brackets.pop()


def _tokens(lines: Sequence[str]) -> Iterator[TokenInfo]:
    """Each f-string is one token. From Python 3.12 on, the tokenizer splits them."""
    starts: list[TokenInfo] = []
    for token in tokenize.generate_tokens(io.StringIO("\n".join(lines) + "\n").readline):
        name = tokenize.tok_name[token.type]
        if name.endswith("STRING_START"):
            starts.append(token)
        elif name.endswith("STRING_END"):
            token = starts.pop()._replace(type=tokenize.STRING, end=token.end)
        if not starts:
            yield token


def _space(earlier: Sequence[TokenInfo], token: TokenInfo, bracket: str) -> str:
    left, right = earlier[-1].string, token.string
    is_prefix = left in _PREFIXES and not (len(earlier) > 1 and _ends_operand(earlier[-2]))
    is_tight = (
        left in _OPENING
        or right in _CLOSING
        or right in (",", ";")
        or is_prefix
        or left == "."
        or (right == ":" and left != ",")
        or (left == ":" and bracket == "[" and all(x.string != "lambda" for x in earlier))
        or ("=" in (left, right) and bracket == "(" and left != ",")
        or (right in ("(", "[") and _ends_operand(earlier[-1]))
        or (right == "." and _ends_operand(earlier[-1]) and earlier[-1].type != tokenize.NUMBER)
    )
    return "" if is_tight else " "


def _ends_operand(token: TokenInfo) -> bool:
    if token.type == tokenize.OP:
        return token.string in (*_CLOSING, "...")
    return not keyword.iskeyword(token.string) or token.string in ("True", "False", "None")
