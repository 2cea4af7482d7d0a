"""Whether reprinting a kernel would lose the constants, macros or branches of its source."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection

from tensorir.ir import IntImm, PrimFunc

_RESPELT = frozenset({"T", "_", "range", "min", "max", "abs", "pow", "float", "int", "bool"})
# Strings that the printer omits as defaults, or spells differently: types, iterator kinds, access
# masks and the function's own symbol.
_IMPLIED = re.compile(
    r"(bool|u?int\d+|b?float\d+)(x\d+)?|handle|void|[SR]+|r?w?|[-+]?(inf|nan)"
    r"|global|default|root|global_symbol|thread_extent|virtual_thread|ThreadIndex|\w+Error"
)
_EVALUATED = (
    *(ast.If, ast.Assert, ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp),
    *(ast.JoinedStr, ast.Import, ast.ImportFrom),
)


def loses_text(
    old: ast.FunctionDef, new: ast.FunctionDef, func: PrimFunc, constants: Collection[str]
) -> bool:
    """`new` is `func` as printed. `constants` are the names that the file defines around `old`."""
    before, after = [*ast.walk(old)][1:], [*ast.walk(new)][1:]
    kept = {node.id for node in after if isinstance(node, ast.Name)}
    kept |= {node.arg for node in after if isinstance(node, ast.arg)}
    kept |= _RESPELT | {parameter.arg for parameter in old.args.args}  # A handle is renamed.
    fewer = Counter(map(type, before)) - Counter(map(type, after))
    sums = {ast.dump(node) for node in after if _is_sum_of_numbers(node)}
    tests = {ast.dump(node.test) for node in after if isinstance(node, ast.If | ast.Assert)}
    words = kept | {old.name} | {word for node in after for word in _words(node)}
    docstrings = {node.value for node in before if isinstance(node, ast.Expr)}
    # A symbolic size is printed by its name, which says as much as `A.shape[0]` does.
    named = {x.name for x in func.buffers if not any(isinstance(n, IntImm) for n in x.shape)}

    def is_lost(node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return name not in kept or name in constants
            case ast.Attribute(ast.Name(name), "shape" | "dtype" as attribute):
                return attribute == "dtype" or name not in named
            case ast.IfExp(test):
                return _is_number(test)
            case ast.If(test) | ast.Assert(test) if ast.dump(test) in tests:
                return False
        return (
            (node not in docstrings and not words.issuperset(_words(node)))
            or (_is_sum_of_numbers(node) and ast.dump(node) not in sums)
            or (isinstance(node, _EVALUATED) and type(node) in fewer)
        )

    return any(map(is_lost, before))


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
