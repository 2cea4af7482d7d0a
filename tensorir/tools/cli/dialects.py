"""Converting source text between the dialects by renaming, for kernels that are not reprinted."""

from __future__ import annotations

import ast
import re

_S_TIR_NAMES = {
    "block": "sblock",
    "block_attr": "sblock_attr",
    "alloc_buffer": "sblock_alloc_buffer",
}
_CLASSIC_NAMES = {new: old for old, new in _S_TIR_NAMES.items()}
_IMPORT_OF_T = re.compile(r"^([# \t]*from [\w.]+ import .*\b)tirx?( as T\b)", re.MULTILINE)


def says_s_tir(node: ast.FunctionDef) -> bool:
    return any(
        (isinstance(part, ast.Attribute) and part.attr.startswith("sblock"))
        or (isinstance(part, ast.keyword) and ast.unparse(part) == "s_tir=True")
        for part in ast.walk(node)
    )


def with_import(text: str, dialect: str) -> str:
    """A kernel without blocks takes its dialect from the import of T."""
    return _IMPORT_OF_T.sub(rf"\1{'tirx' if dialect == 's_tir' else 'tir'}\2", text)


def rename(node: ast.FunctionDef, lines: list[str], dialect: str) -> None:
    """Edit a kernel or a macro in `lines`, the file. Every statement stays on its line."""
    names = _S_TIR_NAMES if dialect == "s_tir" else _CLASSIC_NAMES
    edits: list[tuple[int, int, str, str]] = []  # line, byte offset, a pattern, its replacement
    for part in ast.walk(node):
        match part:
            case ast.Attribute(ast.Name("T"), name) if name in names:
                edits.append((part.lineno, part.col_offset, rf"\b{name}\b", names[name]))
    for part in node.decorator_list:
        if "prim_func" not in ast.unparse(part):
            continue
        keywords = part.keywords if isinstance(part, ast.Call) else []
        if flag := next((x for x in keywords if x.arg == "s_tir"), None):
            value = r"s_tir\s*=\s*\w+"
            if dialect == "s_tir":
                edits.append((flag.lineno, 0, value, "s_tir=True"))
            else:
                edits.append((flag.lineno, 0, rf"\({value}\)|{value}\s*,\s*|(,\s*)?{value}", ""))
        elif dialect == "s_tir" and keywords:
            edits.append((part.lineno, 0, r"\(", "(s_tir=True, "))
        elif dialect == "s_tir":
            edits.append((part.lineno, 0, r"prim_func(\(\))?", "prim_func(s_tir=True)"))
    for number, offset, pattern, new in sorted(edits, reverse=True):
        line = lines[number - 1].encode()
        rest = re.sub(pattern, new, line[offset:].decode(), count=1)
        lines[number - 1] = line[:offset].decode() + rest
