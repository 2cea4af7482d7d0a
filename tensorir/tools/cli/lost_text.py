"""Finding what `fmt` would lose: the constants, macros and branches that the parser evaluates."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator

Loss = tuple[ast.expr | ast.stmt, str]

_RESPELT = frozenset({"T", "_", "range", "min", "max", "abs", "pow", "float", "int", "bool"})
# Strings that the printer omits as defaults, or spells differently: types, iterator kinds, access
# masks and the function's own symbol.
_IMPLIED = re.compile(
    r"(bool|u?int\d+|b?float\d+)(x\d+)?|handle|void|[SR]+|r?w?|[-+]?(inf|nan)"
    r"|global|default|root|global_symbol|thread_extent|virtual_thread|ThreadIndex|\w+Error"
)
_EVALUATED: dict[type, str] = {
    ast.If: "a branch that is evaluated at parse time",
    ast.Assert: "an assertion that is evaluated at parse time",
    ast.FunctionDef: "a macro",
    ast.Lambda: "a lambda",
    ast.ListComp: "a comprehension",
    ast.GeneratorExp: "a comprehension",
    ast.JoinedStr: "an f-string",
    ast.Import: "an import",
    ast.ImportFrom: "an import",
}


def first_lost_text(old: ast.FunctionDef, new: ast.FunctionDef) -> Loss | None:
    return min(_losses(old, new), key=lambda x: (x[0].lineno, x[0].col_offset), default=None)


def _losses(old: ast.FunctionDef, new: ast.FunctionDef) -> Iterator[Loss]:
    before, after = [*ast.walk(old)], [*ast.walk(new)]
    kept = {node.id for node in after if isinstance(node, ast.Name)}
    kept |= {node.arg for node in after if isinstance(node, ast.arg)}
    kept |= _RESPELT | {parameter.arg for parameter in old.args.args}  # A handle is renamed.
    fewer = Counter(map(type, before)) - Counter(map(type, after))
    sums = {ast.dump(node) for node in after if _is_sum_of_numbers(node)}
    tests = {ast.dump(node.test) for node in after if isinstance(node, ast.If | ast.Assert)}
    words = kept | {old.name} | {word for node in after for word in _words(node)}
    docstrings = {node.value for node in before if isinstance(node, ast.Expr)}
    for node in before:
        if not isinstance(node, ast.expr | ast.stmt) or node is old:
            continue
        if isinstance(node, ast.Name) and node.id not in kept:
            yield node, f'formatting would replace "{node.id}" with its value'
        elif node not in docstrings and not words.issuperset(_words(node)):
            yield node, "formatting would remove this string"
        elif _is_sum_of_numbers(node) and ast.dump(node) not in sums:
            yield node, "formatting would replace this expression with its value"
        elif type(node) in _EVALUATED and type(node) in fewer:
            if not (isinstance(node, ast.If | ast.Assert) and ast.dump(node.test) in tests):
                yield node, f"formatting would remove {_EVALUATED[type(node)]}"
        elif isinstance(node, ast.IfExp) and _is_number(node.test):
            yield node, f"formatting would remove {_EVALUATED[ast.If]}"


def _words(node: ast.AST) -> list[str]:
    """The words of a string. It may be a size, "n * 2", whose names are printed as variables."""
    match node:
        case ast.Constant(str(text)) if not _IMPLIED.fullmatch(text):
            return re.findall(r"[^\W\d]\w*", re.sub(r"^tirx?\.", "", text))
    return []


def _is_sum_of_numbers(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and _is_number(node.left) and _is_number(node.right)


def _is_number(node: ast.AST) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)
