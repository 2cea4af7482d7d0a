"""Match a call's arguments, by position, by name or by key, to a model's inputs."""

from __future__ import annotations

import numbers
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from tensorir.errors import ArgumentError, suggest
from tensorir.graph.runtime.interface import ModelInterface

_Keys = tuple[str, ...]
_CONTAINERS = list, tuple, Mapping


def arranged(
    interface: ModelInterface, args: Sequence[object], named: Mapping[str, object]
) -> list[object]:
    """One value for each input. An argument that the graph was specialised for may be left out."""
    leaves = [*_leaves(args, ())]
    is_plain = not (named or interface.fixed or any(keys for keys, _ in leaves))
    if is_plain and len(leaves) == len(interface.inputs):
        return [value for _, value in leaves]
    matcher = _Matcher(interface)
    for keys, value in leaves:
        if keys:
            matcher.by_keys(keys, value)
        else:
            matcher.by_position(value)
    for name, value in named.items():
        matcher.by_keys((name,), value)
    return matcher.result()


def _leaves(items: Sequence[object], keys: _Keys) -> Iterator[tuple[_Keys, object]]:
    """Each value in some containers, with the keys of the dictionaries that it is in."""
    for item in items:
        if not isinstance(item, _CONTAINERS):
            yield keys, item
        elif isinstance(item, Mapping):
            for key, value in item.items():
                yield from _leaves([value], (*keys, str(key)))
        else:
            yield from _leaves(item, keys)


class _Matcher:
    """A slot is an input or a fixed argument."""

    def __init__(self, interface: ModelInterface) -> None:
        self._fixed, names = interface.fixed, (spec.name for spec in interface.inputs)
        slots = range(len(interface.inputs) + len(interface.fixed))
        self._names = [self._fixed[n][0] if n in self._fixed else next(names) for n in slots]
        self._by_keys: dict[_Keys, deque[int]] = defaultdict(deque)
        for slot, keys in enumerate(interface.keys):
            self._by_keys[keys].append(slot)
        for slot, name in enumerate(self._names):
            self._by_keys[name,].append(slot)
        self._given: dict[int, object] = {}
        self._next = 0

    def by_position(self, value: object) -> None:
        is_tensor = not isinstance(value, numbers.Number | str | None)
        while self._next in self._given or (is_tensor and self._next in self._fixed):
            self._next += 1
        if value is None and self._next not in self._fixed:
            return
        if self._next == len(self._names):
            hint = "A list is flattened into several inputs. Convert one that stands for an array."
            raise ArgumentError(
                f"the model takes only the inputs ({', '.join(self._names)})",
                hint="" if is_tensor else hint,
            )
        self._give(self._next, value)

    def by_keys(self, keys: _Keys, value: object) -> None:
        if (slots := self._by_keys.get(keys)) is None:
            hint = suggest(
                keys[-1], [name for n, name in enumerate(self._names) if n not in self._given]
            )
            raise ArgumentError(f'the model has no input "{".".join(keys)}"', hint=hint)
        while slots and slots[0] in self._given:
            slots.popleft()
        if not slots:
            raise ArgumentError(f'input "{".".join(keys)}" is given twice')
        self._give(slots[0], value)

    def _give(self, slot: int, value: object) -> None:
        if slot in self._fixed:
            name, fixed = self._fixed[slot]
            if not isinstance(value, numbers.Number | str | None) or value != fixed:
                raise ArgumentError(
                    f"the model was built for {name} = {fixed!r}, but got {value!r}"
                )
        self._given[slot] = value

    def result(self) -> list[object]:
        slots = [slot for slot in range(len(self._names)) if slot not in self._fixed]
        if missing := [f'"{self._names[slot]}"' for slot in slots if slot not in self._given]:
            raise ArgumentError(
                f"the call lacks the input{'s' * (len(missing) > 1)} {', '.join(missing)}"
            )
        return [self._given[slot] for slot in slots]
