"""A function as a list of top-level statements, so that an edit reanalyses only those it changed.

The top-level statements are those of the root block. An outline is derived from that of an earlier
version by comparing the two lists, and for the unchanged statements it only copies references.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter

from tensorir.analysis.accesses import Access, own_accesses
from tensorir.analysis.effects import Context
from tensorir.analysis.escapes import Escape, Escapes
from tensorir.analysis.memory import MemoryMap
from tensorir.analysis.scoping import parameter_names, stray_name
from tensorir.analysis.sites import BODY, EFFECT, Scope, Site, site_along, site_of, walk
from tensorir.analysis.top_level import Path, TopLevel, effectful_calls, top_level
from tensorir.ir import TRUE, Block, Buffer, Call, PrimFunc, Stmt, Var
from tensorir.ir.traverse import own_exprs, variables


class Outline(Mapping[int, Path]):
    """As a mapping, the path from the root to each loop and block, by id, in program order."""

    def __init__(self, func: PrimFunc, context: Context, earlier: Outline | None = None) -> None:
        self.func, self.context = func, context
        if earlier and (earlier.func.params is not func.params or earlier.context is not context):
            earlier = None
        self.root = root = _plain_root(func)
        self._prefix: Path = (root,) if root else ()
        self._start: Site = earlier._start if earlier else Site.of(func, (), context)
        self._given: set[Var | Buffer] = earlier._given if earlier else parameter_names(func)
        self._index_statements(root.body if root else func.body, earlier)
        self._index_allocations(root.alloc_buffers if root else (), earlier)

    def _index_statements(self, body: Path, earlier: Outline | None) -> None:
        known = earlier._known if earlier else {}
        now = set(body)
        self._known: dict[Stmt, TopLevel] = known.copy()
        self._owners: dict[int, TopLevel] = earlier._owners.copy() if earlier else {}
        self._count: int = earlier._count if earlier else 0
        for stmt in known.keys() - now:
            part = self._known.pop(stmt)
            self._count -= len(part.paths)
            for key in part.paths:
                self._owners.pop(key, None)
        for stmt in now.difference(known):
            part = self._known[stmt] = top_level(stmt)
            self._count += len(part.paths)
            self._owners.update(dict.fromkeys(part.paths, part))
        self._body = body
        self.parts: list[TopLevel] = [*map(self._known.__getitem__, body)]
        self._has_repeats = len(now) != len(body)
        if self._count != len(self._owners):  # An id is, or was, in several statements.
            self._owners = {key: part for part in self.parts for key in part.paths}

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
        return self._known[stmt]

    def parts_using(self, used: set[Var], written: set[Var] | None = None) -> list[TopLevel]:
        """Those that may access one of the buffers in `used`, or write one of those in `written`.
        Buffers are given by their `data`."""
        if not written and len(used) == 1:
            (data,) = used
            return [part for part in self.parts if data in part.uses.used]
        return [
            part
            for part in self.parts
            if not (used.isdisjoint(part.uses.used) and part.uses.written.isdisjoint(written or ()))
        ]

    def parts_not_in(self, other: Outline) -> list[TopLevel]:
        new = self._known.keys() - other._known.keys()
        return [self._known[stmt] for stmt in sorted(new, key=self._positions.__getitem__)]

    def in_order(self, parts: set[TopLevel]) -> list[TopLevel]:
        return sorted(parts, key=self.position) if len(parts) > 1 else [*parts]

    def position(self, part: TopLevel) -> int:
        return self._positions[part.stmt]

    @cached_property
    def _positions(self) -> dict[object, int]:
        return dict(zip(self._body, range(len(self._body)), strict=True))

    @property
    def depth(self) -> int:
        """The length of the longest path."""
        return len(self._prefix) + max(map(attrgetter("depth"), self.parts), default=0)

    @cached_property
    def has_jumps(self) -> bool:
        return any(map(attrgetter("has_jumps"), self.parts))

    @property
    def effectful_calls(self) -> list[Call]:
        own = effectful_calls(own_exprs(self.root)) if self.root and not self._are_plain else []
        return [*own, *chain.from_iterable(map(attrgetter("uses.effectful_calls"), self.parts))]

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
        if context.aliases or context.has_leaks or any(map(_affects_others, self.parts)):
            return False
        is_leaked = Escape.LEAKED in self.escapes.values()
        return not (is_leaked or self._start.scope.memory.depends_on_body)

    @cached_property
    def escapes(self) -> Escapes:
        """The same as `Escapes` of the whole body, if no statement defines a name for another."""
        found = Escapes(())
        for part in filter(attrgetter("uses.has_pointers"), self.parts):
            found.include(part.escapes)
        return found

    def site(self, path: Path, framed: Container[int]) -> Site:
        """The site of the last statement of a path."""
        if not self.is_separable:
            return site_of(Site.of(self.func, framed, self.context), path)
        scope = Scope(self._memory_map(self._start.scope.memory), False, framed)
        if len(path) == 1:
            return self._start._replace(time=(0,), scope=scope)
        return site_along(self._site_at(self._positions[path[1]], scope), path[1:])

    def accesses(self, part: TopLevel, framed: frozenset[int]) -> list[Access]:
        """The accesses of a top-level statement of a separable function."""
        own = {x: self._allocated[x] for x in part.uses.used if x in self._allocated}
        key = self._start.scope.memory, framed.intersection(part.paths), frozenset(own.values())
        if (found := part.accesses.get(key)) is None:
            if len(part.accesses) >= _MAX_ANALYSES:
                part.accesses.clear()
            # The cached sites refer to nothing whose size grows with the function's.
            memory = self._start.scope.memory.for_version(self.func, own, part.escapes)
            site = self._site_at(0, Scope(memory, False, framed))
            inner = (
                walk(body, site.inside(part.stmt, n))
                for n, body in enumerate(part.stmt.bodies)
                if body
            )
            statements = chain([(part.stmt, site)], *inner)
            found = part.accesses[key] = [a for pair in statements for a in own_accesses(*pair)]
        if not found:
            return []
        scope = Scope(self._memory_map(found[0].site.scope.memory), False, framed)
        start = self._site_at(self.position(part), scope)
        return [_moved(access, start) for access in found]

    def _memory_map(self, known: MemoryMap) -> MemoryMap:
        return known.for_version(self.func, self._allocated, self.escapes)

    def _site_at(self, position: int, scope: Scope) -> Site:
        start = self._start
        return Site(start.facts, start.guard, (0, EFFECT, BODY, position), self._prefix, scope)


_MAX_ANALYSES = 8  # that are kept for one statement
_affects_others = attrgetter("affects_others")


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
