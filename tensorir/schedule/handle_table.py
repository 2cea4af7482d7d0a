"""The handles that a schedule's steps have returned, with their names in the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorir.ir import Var
from tensorir.schedule.handles import ExprRV, Handle

Entry = tuple[Handle, str]


class HandleTable(NamedTuple):
    """Immutable, since versions share it. Each level is less than half the size of the one before,
    so a lookup and an extension take logarithmic time. Later levels are newer."""

    levels: tuple[dict[object, Entry], ...] = ()
    size: int = 0

    def extended(self, handles: Sequence[Handle], names: Sequence[str]) -> HandleTable:
        new: dict[object, Entry] = {}
        for handle, name in reversed([*zip(handles, names, strict=True)]):
            keys: list[object] = [id(handle)]
            if isinstance(handle, ExprRV):
                keys += [x for x in (handle.symbol, handle.value) if isinstance(x, Var)]
            else:
                keys.append(handle)
            new |= dict.fromkeys(keys, (handle, name))
        levels = self.levels
        while levels and len(levels[-1]) <= 2 * len(new):
            levels, new = levels[:-1], levels[-1] | new
        return HandleTable((*levels, new), self.size + len(handles)) if handles else self

    def name_of(self, handle: Handle) -> str | None:
        """If its lookup was undone, or was made on a copy, the name of an equal handle."""
        entry = self._find(id(handle)) or self._find(handle)
        return None if entry is None else entry[1]

    def for_variable(self, var: Var) -> ExprRV | None:
        """The handle of a size, or the sampled number that a symbol stands for."""
        entry = self._find(var)
        return entry[0] if entry is not None and isinstance(entry[0], ExprRV) else None

    def _find(self, key: object) -> Entry | None:
        return next((level[key] for level in reversed(self.levels) if key in level), None)


NO_HANDLES = HandleTable()
