"""A function as a list of top-level statements, so that an edit reanalyses only those it changed.

The top-level statements are those of the root block. An outline is derived from that of an earlier
version by comparing the two lists, and for the unchanged statements it only copies references.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, count
from operator import attrgetter, is_not

from tensorir.analysis.accesses import Access, nested_accesses
from tensorir.analysis.effects import Context
from tensorir.analysis.escapes import Escapes
from tensorir.analysis.memory import MemoryMap
from tensorir.analysis.scoping import parameter_names, stray_name
from tensorir.analysis.sites import BODY, EFFECT, Scope, Site, site_along, site_of
from tensorir.analysis.top_level import Path, TopLevel, effectful_calls, top_level
from tensorir.ir import TRUE, Block, Buffer, Call, PrimFunc, Stmt, Var
from tensorir.ir.traverse import own_exprs, variables


class Outline(Mapping[int, Path]):
    """As a mapping, the path from the root to each loop and block, by id, in program order."""

    def __init__(self, func: PrimFunc, context: Context, earlier: Outline | None = None) -> None:
        self.func, self.context = func, context
        if earlier and (earlier.func.params is not func.params or earlier.context is not context):
            earlier = None
        self._positions: dict[Stmt, int] = {}
        self.root = root = _plain_root(func)
        self._prefix: Path = (root,) if root else ()
        self._start: Site = earlier._start if earlier else Site.of(func, (), context)
        self._given: set[Var | Buffer] = earlier._given if earlier else parameter_names(func)
        self._index_statements(root.body if root else func.body, earlier)
        self._index_allocations(root.alloc_buffers if root else (), earlier)

    def _index_statements(self, body: Path, earlier: Outline | None) -> None:
        was = earlier.parts if earlier else []
        start, end = _common_ends(earlier._body if earlier else (), body)
        known = {part.stmt: part for part in was[start : len(was) - end]}
        middle = [known.get(stmt) or top_level(stmt) for stmt in body[start : len(body) - end]]
        self._body: Path = body
        self.parts: list[TopLevel] = was[:start] + middle + was[len(was) - end :]
        removed, added = (
            set(known.values()).difference(middle),
            set(middle).difference(known.values()),
        )
        self._owners: dict[int, TopLevel] = earlier._owners.copy() if earlier else {}
        for key in (key for part in removed for key in part.paths):
            self._owners.pop(key, None)
        for part in added:
            self._owners.update(dict.fromkeys(part.paths, part))
        self._unusual: set[TopLevel] = (earlier._unusual if earlier else set()) - removed
        self._unusual.update(part for part in added if part.is_unusual)
        # A statement or an id may appear twice, though no step leaves a function like that.
        self._ids: int = (earlier._ids if earlier else 0) + _count_ids(middle)
        self._ids -= _count_ids(was[start : len(was) - end])
        self._has_repeats: bool = self._ids != len(self._owners)
        has_no_id = any(not part.paths for part in middle)
        if self._has_repeats or has_no_id or (earlier and earlier._has_repeats):
            self._owners = {key: part for part in self.parts for key in part.paths}
            self._unusual = {part for part in self.parts if part.is_unusual}
            self._has_repeats = self._ids != len(self._owners) or len(set(body)) != len(body)

    def _index_allocations(self, buffers: Sequence[Buffer], earlier: Outline | None) -> None:
        self._buffers: Sequence[Buffer] = buffers
        self._allocated: dict[Var, Buffer]
        self._are_plain: bool  # whether their layouts use only the parameters
        if earlier and earlier._buffers is buffers:
            self._allocated, self._are_plain = earlier._allocated, earlier._are_plain
            return
        self._allocated = dict(zip(map(attrgetter("data"), buffers), buffers, strict=True))
        new = set(buffers).difference(earlier._buffers if earlier and earlier._are_plain else ())
        layouts = [size for buffer in new for size in buffer.layout]
        self._are_plain = (
            len(self._allocated) == len(buffers)
            and all(size.is_index for size in layouts)
            and self._given.issuperset(variables(*layouts))
        )

    def __getitem__(self, key: int) -> Path:
        if (part := self._owners.get(key)) is not None:
            return self._prefix + part.paths[key]
        if self.root is None or key != self.root.id:
            raise KeyError(key)
        return self._prefix

    def __iter__(self) -> Iterator[int]:
        root = [self.root.id] if self.root else []
        return iter(dict.fromkeys(chain(root, *(part.paths for part in self.parts))))

    def __len__(self) -> int:
        return len(self._owners) + len(self._prefix)

    def part_with(self, key: int) -> TopLevel:
        """The top-level statement that contains a loop or a block other than the root."""
        return self._owners[key]

    def part_of(self, stmt: Stmt) -> TopLevel:
        return self.parts[self._position(stmt)]

    def parts_using(self, used: set[Var], written: set[Var] | None = None) -> list[TopLevel]:
        """Those that may access one of the buffers in `used`, or write one of those in `written`.
        Buffers are given by their `data`."""
        found: set[TopLevel] = set()
        for data in used:
            found.update([part for part in self.parts if data in part.used])
        for data in written or ():
            found.update([part for part in self.parts if data in part.written])
        return self.in_order(found)

    def parts_not_in(self, other: Outline) -> list[TopLevel]:
        start, end = _common_ends(other._body, self._body)
        old = set(other._body[start : len(other._body) - end])
        return [x for x in self.parts[start : len(self.parts) - end] if x.stmt not in old]

    def in_order(self, parts: set[TopLevel]) -> list[TopLevel]:
        return sorted(parts, key=self.position) if len(parts) > 1 else [*parts]

    def position(self, part: TopLevel) -> int:
        return self._position(part.stmt)

    def _position(self, stmt: Stmt) -> int:
        if stmt not in self._positions:  # A few searches cost less than a table.
            if len(self._positions) < _MAX_SEARCHES:
                self._positions[stmt] = self._body.index(stmt)
            else:
                self._positions = dict(zip(self._body, count()))
        return self._positions[stmt]

    def depth_of(self, parts: Iterable[TopLevel]) -> int:
        """The length of the longest path into some top-level statements."""
        return len(self._prefix) + max((part.depth for part in parts), default=0)

    @property
    def has_jumps(self) -> bool:
        return any(map(attrgetter("has_jumps"), self._unusual))

    @property
    def effectful_calls(self) -> list[Call]:
        own = effectful_calls(own_exprs(self.root)) if self.root and not self._are_plain else []
        parts = filter(attrgetter("effectful_calls"), self.parts if self._unusual else ())
        return [*own, *(call for part in parts for call in part.effectful_calls)]

    @property
    def stray_name(self) -> Var | Buffer | None:
        """A variable or buffer that is used where it is not defined, if there is one."""
        if self.root and self.is_separable and not (self.root.reads or self.root.writes):
            known = self._given.union(self._buffers, self._allocated)
            if all(map(known.issuperset, map(attrgetter("free_names"), self.parts))):
                return None
        return stray_name(self.func)

    @cached_property
    def is_separable(self) -> bool:
        """Whether each top-level statement can be analysed alone, and accesses only the buffers
        that it names, apart from external state."""
        context = self.context
        if not (self.root and self._are_plain) or self._has_repeats:
            return False
        if context.aliases or context.has_leaks or any(map(_affects_others, self._unusual)):
            return False
        return not self._start.scope.memory.depends_on_body

    @cached_property
    def escapes(self) -> Escapes:
        """The same as `Escapes` of the whole body, if no statement defines a name for another."""
        found = Escapes(())
        for part in self._unusual:
            found.include(part.escapes)
        return found

    def site(self, path: Path, framed: Container[int]) -> Site:
        """The site of the last statement of a path."""
        if not self.is_separable:
            return site_of(Site.of(self.func, framed, self.context), path)
        scope = Scope(self._memory_map(self._start.scope.memory), False, framed)
        if len(path) == 1:
            return self._start._replace(time=(0,), scope=scope)
        return site_along(self._site_at(self._position(path[1]), scope), path[1:])

    def accesses(self, part: TopLevel, framed: frozenset[int]) -> list[Access]:
        """The accesses of a top-level statement of a separable function."""
        own = {x: self._allocated[x] for x in part.used if x in self._allocated}
        key = self._start.scope.memory, framed.intersection(part.paths), frozenset(own.values())
        if (found := part.accesses.get(key)) is None:
            if len(part.accesses) >= _MAX_ANALYSES:
                part.accesses.clear()
            # The cached sites refer to nothing whose size grows with the function's.
            memory = self._start.scope.memory.for_version(self.func, own, lambda: part.escapes)
            site = self._site_at(0, Scope(memory, False, framed))
            found = part.accesses[key] = nested_accesses(part.stmt, site)
        if not found:
            return []
        scope = Scope(self._memory_map(found[0].site.scope.memory), False, framed)
        start = self._site_at(self.position(part), scope)
        return [_moved(access, start) for access in found]

    def _memory_map(self, known: MemoryMap) -> MemoryMap:
        return known.for_version(self.func, self._allocated, lambda: self.escapes)

    def _site_at(self, position: int, scope: Scope) -> Site:
        start = self._start
        return Site(start.facts, start.guard, (0, EFFECT, BODY, position), self._prefix, scope)


_MAX_ANALYSES = 8  # that are kept for one statement
_MAX_SEARCHES = 8
_affects_others = attrgetter("affects_others")


def _common_ends(a: Path, b: Path) -> tuple[int, int]:
    """The lengths of the longest common prefix, and of the longest common suffix after it."""
    most = min(len(a), len(b))
    start = next(compress(count(), map(is_not, a, b)), most)
    end = next(compress(count(), map(is_not, reversed(a), reversed(b))), most)
    return start, min(end, most - start)


def _count_ids(parts: Iterable[TopLevel]) -> int:
    return sum(len(part.paths) for part in parts)


def _plain_root(func: PrimFunc) -> Block | None:
    match func.body:
        case [Block(iter_vars=(), init=(), match_buffers=()) as root] if root.predicate == TRUE:
            return root
    return None


def _moved(a: Access, start: Site) -> Access:
    """An access of a top-level statement that is now at `start`."""
    facts, guard, time, path, _, uncertain = a.site
    time, path = start.time + time[len(start.time) :], start.path + path[1:]
    site = Site(facts, guard, time, path, start.scope, uncertain)
    element, names = (a.memory, a.buffer, a.indices), (a.reduction, a.named, a.relative)
    return Access(*element, a.is_write, site, a.stmt, a.node, a.lanes, *names)
