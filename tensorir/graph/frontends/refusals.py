"""Collect what an importer cannot convert, so that one error lists all of it."""

from __future__ import annotations

from collections import defaultdict

from tensorir.errors import ModelError
from tensorir.graph.ir.values import printable

_PLACES_SHOWN = 3


class Refusals:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, operator: str, place: str, reason: str = "") -> None:
        """`reason` is for an operator that is supported, but not as it is used here."""
        self._places[operator, reason].append(place)

    def __bool__(self) -> bool:
        return bool(self._places)

    def error(self) -> ModelError:
        lines = []
        for (operator, reason), places in self._places.items():
            more = len(places) - _PLACES_SHOWN
            where = ", ".join(places[:_PLACES_SHOWN]) + f" and {more} more" * (more > 0)
            lines.append(printable(f"  {operator}, at {where}: {reason or 'not supported'}"))
        hint = "To add an operator, pass operators={name: prim_func}."
        is_missing = any(not reason for _, reason in self._places)
        cause = "\n".join(["cannot compile this model:", *lines])
        return ModelError(cause, hint=hint if is_missing else "")
