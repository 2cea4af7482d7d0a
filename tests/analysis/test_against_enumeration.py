"""The analyses against a list of every access that a program makes.

An answer of None must be true, and an answer that names a cell must be real. A witness does not
say for which sizes it holds, so it is checked only in programs of constant size.
"""

import itertools
import random
from collections import Counter, defaultdict
from functools import cache

from support.executions import traced_programs
from support.integers import guard_value, poly_value

from tensorir import ir
from tensorir.analysis import coverage, dependences
from tensorir.analysis.accesses import accesses_of
from tensorir.analysis.domains import image
from tensorir.analysis.regions import touched
from tensorir.analysis.sites import Site, site_of
from tensorir.arith import variable

SEEDS = range(100)


@cache
def programs():
    return [(*traced, accesses_of(traced[0])) for traced in traced_programs(SEEDS)]


def values(event, loops):
    return [event.point[var] for var in loops if isinstance(var, ir.Var)]


def depths(a, b):
    return [0, *(a.site.time.index(var) + 1 for var in dependences.shared_loops(a, b, 0))]


def conflicts():
    """Pairs of accesses, with the pairs of their events that touch one cell."""
    for func, sizes, events, accesses in programs():
        pairs = list(dependences.conflicting_pairs(accesses, accesses))
        for a, b in random.Random(0).sample(pairs, min(len(pairs), 8)):
            at = defaultdict(list)
            for y in events[b.node]:
                at[y.allocation, y.cell].append(y)
            meetings = [(x, y) for x in events[a.node] for y in at[x.allocation, x.cell]]
            yield func, sizes, a, b, meetings


def within(meetings, prefix):
    return [(x, y) for x, y in meetings if values(x, prefix) == values(y, prefix)]


def is_at(event, execution, cell):
    name = f"{execution.access.buffer.name}[{', '.join(map(str, event.cell))}]"
    return name == cell and execution.loops.items() <= event.point.items()


def judged(conflict, real, func, sizes):
    """Checks an answer against the real pairs, and says which kind of answer it was."""
    if conflict is None:
        assert not real, func
        return "none"
    if conflict.cell is None or sizes:
        return "doubt"
    first, second, cell = conflict
    assert any(is_at(x, first, cell) and is_at(y, second, cell) for x, y in real), (conflict, func)
    return "witness"


def assert_mostly_settled(answers):
    assert min(answers["none"], answers["witness"]) > answers.total() / 20, answers


def test_accesses_give_the_cells_and_the_conditions_of_the_events():
    assert len(programs()) > 0.7 * len(SEEDS)
    for func, _, events, accesses in programs():
        assert {node for node in events if events[node]} <= {a.node for a in accesses}, func
        for access in accesses:
            for event in events[access.node]:
                assert guard_value(access.site.guard, event.point), func
                assert tuple(poly_value(i, event.point) for i in access.indices) == event.cell, func


def test_forced_equal():
    forced = 0
    for func, _, a, b, meetings in conflicts():
        for depth in depths(a, b):
            equal = dependences.forced_equal(a, b, depth)
            real = within(meetings, a.site.time[:depth])
            assert within(real, equal) == real, (equal, a.node, b.node, func)
            forced += len(equal)
    assert forced > len(SEEDS)


def test_may_precede():
    answers = Counter()
    for func, sizes, a, b, meetings in conflicts():
        for depth in depths(a, b):
            real = [(x, y) for x, y in within(meetings, a.site.time[:depth]) if x.time < y.time]
            answers[judged(dependences.may_precede(a, b, depth), real, func, sizes)] += 1
    assert_mostly_settled(answers)


def test_carried_by():
    answers = Counter()
    for func, sizes, a, b, meetings in conflicts():
        for loop in dependences.shared_loops(a, b, 0):
            same_run = within(meetings, a.site.time[: a.site.time.index(loop)])
            real = [(x, y) for x, y in same_run if x.point[loop] < y.point[loop]]
            answers[judged(dependences.carried_by(a, b, loop), real, func, sizes)] += 1
    assert_mostly_settled(answers)


def test_reversed_by():
    answers = Counter()
    for func, sizes, a, b, meetings in conflicts():
        chains = [
            (outer.loop_var, outer.body[0].loop_var)
            for outer in a.site.path
            if isinstance(outer, ir.For) and [type(stmt) for stmt in outer.body] == [ir.For]
        ]
        for old in chains if not a.commutes_with(b) else ():
            if {*old} <= {*dependences.shared_loops(a, b, 0)}:
                new = old[::-1]
                real = [
                    (x, y)
                    for x, y in within(meetings, a.site.time[: a.site.time.index(old[0])])
                    if values(x, old) < values(y, old) and values(x, new) > values(y, new)
                ]
                found = dependences.reversed_by(a, b, old, [*map(variable, new)])
                answers[judged(found, real, func, sizes)] += 1
    assert_mostly_settled(answers)


def test_uncovered():
    answers = Counter()
    for func, sizes, events, accesses in programs():
        reads = [access for access in accesses if not access.is_write][:4]
        for read, ordered in itertools.product(reads, (True, False)):
            for depth in depths(read, read) if ordered else [0]:
                prefix, first_written = read.site.time[:depth], {}
                writes = [
                    w
                    for w in accesses
                    if w.is_write and w.buffer is read.buffer and w.site.time[:depth] == prefix
                ]
                for x in sorted((x for w in writes for x in events[w.node]), reverse=True):
                    key = ordered and x.allocation, x.cell, *values(x, prefix)
                    first_written[key] = x.time * ordered
                real = [
                    (y, y)
                    for y in events[read.node]
                    if first_written.get(
                        (ordered and y.allocation, y.cell, *values(y, prefix)), y.time
                    )
                    >= y.time
                ]
                gap = coverage.uncovered([read], writes, depth, ordered)
                conflict = gap and dependences.Conflict(gap.at, gap.at, gap.cell)
                answers[judged(conflict, real, func, sizes)] += 1
    assert_mostly_settled(answers)


def test_touched_holds_every_cell():
    for func, _, events, accesses in programs():
        for access in accesses[:6]:
            path = access.site.path
            for loop in (stmt for stmt in path if isinstance(stmt, ir.For)):
                site = site_of(Site.of(func), path[: path.index(loop) + 1]).inside(loop)
                group = [a for a in accesses if a.buffer is access.buffer and a.under(loop)]
                box = touched(group, len(site.time), site.facts)
                for event in events[access.node]:
                    for index, span in zip(event.cell, box, strict=True):
                        low, high = (poly_value(end, event.point) for end in span)
                        assert low <= index <= high, (access.node, loop.loop_var, func)


def test_an_image_is_exactly_the_cells_that_are_touched():
    found = 0
    for func, sizes, events, accesses in programs():
        for access in accesses:
            axes = {ir.Var("axis"): index for index in access.indices}
            result = image(axes, set(access.site.loops), access.site, Site.of(func))
            if result is None or not events[access.node]:
                continue
            found += 1
            ends = [[poly_value(end, sizes) for end in result.spans[axis]] for axis in axes]
            claimed = {}
            for cell in itertools.product(*(range(low, high + 1) for low, high in ends)):
                point = sizes | dict(zip(axes, cell, strict=True))
                if guard_value(result.condition, point):
                    claimed[cell] = [
                        poly_value(result.inverse[v], point) for v in access.site.loops
                    ]
            real = [(event.cell, values(event, access.site.loops)) for event in events[access.node]]
            assert sorted(claimed.items()) == sorted(real), (access.node, func)
    assert found > len(SEEDS)
