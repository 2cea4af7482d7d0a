"""Preserving a kernel's comments, docstring and blank lines when `fmt` reprints it.

Each is attached to a statement. The printer merges, adds and reorders statements, so old and new
statements are matched by what they define or open. A comment whose statement has no match moves to
the next statement that has one, so none is dropped.
"""

from __future__ import annotations

import ast
import io
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from tensorir.ir.printer.statements import INDENT


def comments_of(text: str) -> dict[int, str]:
    """The comments by line number, from 1."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return {x.start[0]: x.string.rstrip() for x in tokens if x.type == tokenize.COMMENT}


def first_line(node: ast.stmt) -> int:
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return min([node.lineno, *(part.lineno for part in decorators)])


def carried_over(
    old: ast.FunctionDef,
    lines: Sequence[str],
    comments: Mapping[int, str],
    new: ast.FunctionDef,
    printed: Sequence[str],
) -> list[str]:
    """`printed`, the lines of `new`, with the indentation and comments of `old` in `lines`."""
    statements = _statements(old)
    counterparts = _paired([node for node in statements if not _is_text(node)], _statements(new))
    above: dict[int, list[str]] = defaultdict(list)  # by printed line
    beside: dict[int, list[str]] = defaultdict(list)
    waiting: list[str] = []
    done = first_line(old) - 1  # the last line that has been looked at
    for node in statements:
        for number in range(done + 1, first_line(node)):
            if number in comments:
                waiting.append(comments[number])
            elif not lines[number - 1].strip() and waiting[-1:] != [""]:
                waiting.append("")
        own = range(max(done + 1, first_line(node)), _end_of_head(node) + 1)
        done = max(done, own.stop - 1)
        within = [comments[number] for number in own if number in comments]
        if _is_text(node):
            waiting += [ast.get_source_segment("\n".join(lines), node) or "", *within]
        elif node not in counterparts:
            waiting += within
        else:
            is_merged = counterparts[node].lineno in beside
            above[first_line(counterparts[node])] += filter(None, waiting) if is_merged else waiting
            beside[counterparts[node].lineno] += within
            waiting = []
        if _is_text(node) and node is old.body[0]:  # The docstring stays first.
            above[new.body[0].lineno] += waiting
            waiting = []
    waiting += (text for number, text in comments.items() if done < number <= (old.end_lineno or 0))

    margin = _indent(lines[old.lineno - 1])
    result: list[str] = []
    for number, line in enumerate(printed, 1):
        result += (text and margin + _indent(line) + text for text in above[number])
        result.append("  ".join([margin + line, *beside[number]]))
    return result + [margin + INDENT + text for text in waiting if text]


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _statements(function: ast.FunctionDef) -> list[ast.stmt]:
    found = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _is_text(node: ast.stmt) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


def _end_of_head(node: ast.stmt) -> int:
    """The last line of a statement, excluding its body."""
    if not hasattr(node, "body"):
        return node.end_lineno or node.lineno
    head = (part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt))
    ends = (getattr(inner, "end_lineno", 0) for part in head for inner in ast.walk(part))
    return max(node.lineno, max(ends, default=0))


def _paired(old: Sequence[ast.stmt], new: Sequence[ast.stmt]) -> dict[ast.stmt, ast.stmt]:
    before, after = ([(key, node) for node in nodes for key in _keys(node)] for nodes in (old, new))
    keys = [key for key, _ in before], [key for key, _ in after]
    runs = SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks()
    pairs = {a + n: b + n for a, b, size in runs for n in range(size)}
    spare: dict[str, list[int]] = defaultdict(list)  # Those that have moved, such as allocations.
    for position in sorted(set(range(len(after))) - set(pairs.values()), reverse=True):
        spare[keys[1][position]].append(position)
    for position, key in enumerate(keys[0]):
        if position not in pairs and spare[key] and key.startswith("define"):
            pairs[position] = spare[key].pop()
    return {before[a][1]: after[b][1] for a, b in sorted(pairs.items(), reverse=True)}


def _keys(node: ast.stmt) -> Iterator[str]:
    """The keys by which a statement is matched with its printed form, in either dialect."""
    match node:
        case ast.For(target):
            yield from (f"for {name}" for name in _targets(target))
        case ast.Assign([target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target):
            yield from _targets(target)
        case ast.With([ast.withitem(ast.Call(ast.Attribute(_, name))), *_]):
            yield f"with {name.replace('sblock', 'block')}"
        case ast.Expr(ast.Call(ast.Attribute(_, name))):
            key = name.replace("sblock", "block")
            yield f"define {key}" if key == "func_attr" else f"call {key}"
        case _:
            yield type(node).__name__


def _targets(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(name):
            yield f"define {name}"
        case ast.Subscript(ast.Name(name)):
            yield f"store {name}"
        case ast.Tuple(items) | ast.List(items):
            yield from (key for item in items for key in _targets(item))
