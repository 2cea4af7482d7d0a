"""The grammar's LALR tables.

Generating them takes longer than parsing and scheduling a kernel, so they are cached next to the
grammar in tables.json. The cache is ignored if the grammar or lark's version has changed. `python
scripts/parser_tables.py` regenerates it.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

GRAMMAR = Path(__file__).with_name("grammar.lark")
TABLES = Path(__file__).with_name("tables.json")


def load_parser(**callbacks: object) -> lark.Lark:
    grammar = GRAMMAR.read_text(encoding="utf-8")
    text = TABLES.read_text(encoding="utf-8") if TABLES.exists() else "{}"
    stored = json.loads(text, object_pairs_hook=_with_integer_keys)
    if (stored.get("grammar"), stored.get("lark")) != (fingerprint(grammar), lark.__version__):
        return compile_parser(grammar, **callbacks)
    stored["data"]["options"] |= callbacks
    return lark.Lark.load(stored)  # Given a dictionary, lark does not unpickle.


def compile_parser(grammar: str, **callbacks: object) -> lark.Lark:
    return lark.Lark(grammar, parser="lalr", lexer="basic", **callbacks)


def fingerprint(grammar: str) -> int:
    return zlib.crc32(grammar.encode())


def write_tables() -> None:
    grammar = GRAMMAR.read_text(encoding="utf-8")
    data, memo = compile_parser(grammar).memo_serialize([TerminalDef, Rule])
    stored = {"grammar": fingerprint(grammar), "lark": lark.__version__, "data": data, "memo": memo}
    TABLES.write_text(json.dumps(stored, separators=(",", ":")) + "\n", encoding="utf-8")


def _with_integer_keys(pairs: list[tuple[str, Any]]) -> dict[Any, Any]:
    """JSON has turned the numbers of states, tokens and rules into strings."""
    is_numbered = pairs and pairs[0][0].isdigit()
    return {int(key): value for key, value in pairs} if is_numbered else dict(pairs)
