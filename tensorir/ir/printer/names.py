"""Names for variables and buffers: valid in Python, and unique among those in scope."""

import keyword
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from tensorir.ir.expr import Buffer, Var

_RESERVED = frozenset({*keyword.kwlist, "T", "I", "Module", "range", "float", "__debug__"})


def identifier(hint: str) -> str:
    """The valid Python identifier that is closest to `hint`."""
    name = unicodedata.normalize("NFKC", hint)
    if name.isidentifier():
        return name
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name.isidentifier() else f"v{name}"


class Names:
    def __init__(self) -> None:
        self._texts: dict[Var | Buffer, str] = {}
        self._taken = set(_RESERVED)
        self._suffixes: dict[str, int] = {}  # the last one given to each name that is in scope
        self._scopes: list[list[tuple[Var | Buffer | None, str, str]]] = [[]]

    def get(self, thing: Var | Buffer) -> str | None:
        return self._texts.get(thing)

    def define(self, thing: Var | Buffer, outermost: bool = False) -> str:
        """Name `thing`, either until the current scope closes or permanently."""
        return self.reserve(thing.name, thing, outermost)

    def reserve(self, hint: str, thing: Var | Buffer | None = None, outermost: bool = False) -> str:
        name = stem = identifier(hint)
        while name in self._taken:
            suffix = self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{suffix}"
        self._taken.add(name)
        self._scopes[0 if outermost else -1].append((thing, name, stem))
        if thing is not None:
            self._texts[thing] = name
        return name

    def alias(self, var: Var, text: str) -> None:
        """Spell `var` as `text`, such as "A.data", until the current scope closes."""
        self._texts[var] = text
        self._scopes[-1].append((var, text, text))

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append([])
        yield
        for thing, name, stem in self._scopes.pop():
            self._taken.discard(name)
            self._suffixes.pop(stem, None)
            if thing is not None:
                self._texts.pop(thing, None)
