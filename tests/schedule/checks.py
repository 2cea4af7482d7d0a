"""What an accepted schedule and a refused step must satisfy, and short views of a schedule."""

import json
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
from support import assert_round_trips, assert_same_results, random_arguments, results
from support.checks import assert_arguments_equal

import tensorir
from tensorir import Schedule, ScheduleError, Trace, ir
from tensorir.ir.traverse import substmts


def assert_replays(original, sch):
    """The trace gives the same program again, as stored JSON and as printed Python."""
    stored, printed, namespace = Schedule(original), Schedule(original), {}
    Trace.from_json(json.dumps(sch.trace.as_json(), allow_nan=False)).apply_to_schedule(stored)
    exec(str(sch.trace), namespace)
    namespace["apply_trace"](printed)
    for again in stored, printed:
        tensorir.assert_structural_equal(again.mod, sch.mod)
        assert str(again.trace) == str(sch.trace)


def assert_interpreted_alike(original, scheduled, arguments):
    assert_round_trips(scheduled)
    got, wanted = (
        results(partial(tensorir.interpret, p), arguments) for p in (scheduled, original)
    )
    assert_arguments_equal(original, got, wanted, "the interpreter")


@contextmanager
def accepted(program, *, compare=assert_same_results, **sizes):
    """A schedule. Once its steps are taken it must replay, and compute what the program does."""
    sch = Schedule(program, seed=0)
    yield sch
    assert_replays(program, sch)
    compare(program, sch.mod, random_arguments(program, sizes={"n": 7, **sizes}))


@contextmanager
def refused(sch, *causes, hint=""):
    """The one step inside is refused, on a screen, for these causes, and changes nothing."""
    mod, steps = sch.mod, sch.trace.insts
    with pytest.raises(ScheduleError) as caught:
        yield
    for cause in causes:
        assert cause in caught.value.cause
    assert hint in caught.value.hint
    assert len(str(caught.value).splitlines()) <= 24
    assert sch.mod is mod and sch.trace.insts == steps


def refused_unless(is_legal, sch, *causes):
    return nullcontext() if is_legal else refused(sch, *causes)


def loops(sch, block):
    """The loops of a block, as in "i_0:2 i_1:4"."""
    sch = sch.copy()
    found = [sch.get(loop) for loop in sch.get_loops(block)]
    return " ".join(f"{x.loop_var.name}:{getattr(x.extent, 'value', '?')}" for x in found)


def _blocks(sch):
    return [stmt for stmt in substmts(sch.mod["main"].body) if isinstance(stmt, ir.Block)]


def blocks(sch):
    """The names of the blocks under the root, in the written order."""
    return [block.name_hint for block in _blocks(sch)[1:]]


def temporaries(sch):
    """Their shapes, by name; a symbolic size is None."""
    buffers = [buffer for block in _blocks(sch) for buffer in block.alloc_buffers]
    return {b.name: tuple(getattr(size, "value", None) for size in b.shape) for b in buffers}


def tile(sch, block, *sizes):
    """Split each loop of a block, and move the inner parts inside. Gives the outer, then the inner."""
    parts = [sch.split(x, [None, n]) for x, n in zip(sch.get_loops(block), sizes, strict=True)]
    order = [part for side in zip(*parts, strict=True) for part in side]
    sch.reorder(*order)
    return order
