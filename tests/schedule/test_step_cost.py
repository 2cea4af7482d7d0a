"""The work of a step depends on the statements that it touches, and not on the rest."""

import sys

import pytest

import tensorir
from tensorir import te
from tensorir.analysis import dependences
from tensorir.analysis.accesses import accesses_of
from tensorir.ir.traverse import substmts
from tensorir.schedule.program import Program


def chain(pairs):
    """Products, each of which reads a map of the one before."""
    x = first = te.placeholder((16, 16), name="A")
    for n in range(pairs):
        k = te.reduce_axis((0, 16), "k")
        y = te.compute((16, 16), lambda i, j: x[j, i] + first[i, j], name=f"map{n}")  # noqa: B023
        x = te.compute((16, 16), lambda i, j: te.sum(y[i, k] * first[k, j], axis=k), name=f"dot{n}")  # noqa: B023
    return tensorir.Schedule(te.create_prim_func([first, x]))


def schedule(sch, n):
    block = sch.get_block(f"dot{n}")
    sch.compute_inline(f"map{n}")
    outer, inner = sch.split(sch.get_loops(sch.cache_write(block, 0, "local"))[0], [None, 4])
    sch.compute_at(block, outer)
    *_, i, j, k = sch.get_loops(block)
    sch.reorder(k, i, j)
    sch.vectorize(j)
    sch.parallel(outer)
    sch.decompose_reduction(block, k)
    sch.unroll(inner)
    sch.transform_layout(block, ("write", 0), lambda i, j: (j, i))
    sch.set_scope(block, 0, "global")


def python_calls(run):
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and not frame.f_code.co_name.startswith("<")

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


def test_steps_make_as_many_calls_in_a_long_function_as_in_a_short_one():
    def cost(pairs):
        sch = chain(pairs)
        schedule(sch, 0)
        return python_calls(lambda: schedule(sch, 1))

    assert cost(60) < 1.05 * cost(3)


def test_the_kept_analyses_equal_fresh_ones():
    def summary(accesses):
        return [
            (a.memory, a.node, a.indices, a.is_write, a.site.time, a.site.path, a.site.guard)
            for a in accesses
        ]

    sch = chain(3)
    program = Program(sch.mod["main"])
    for n in 1, 2, 0:
        schedule(sch, n)
        program = program.with_func(func := sch.mod["main"])
        fresh = accesses_of(func)
        assert program.outline.is_separable
        assert summary(program.accesses) == summary(fresh)
        for memory in {access.memory for access in fresh}:
            own = [access for access in fresh if access.memory == memory]
            assert summary(program.memories[memory]) == summary(own)
        nodes = [stmt for stmt in substmts(func.body) if hasattr(stmt, "id")]
        assert [path[-1] for path in program.paths.values()] == nodes


def test_a_pointer_that_one_nest_leaks_is_seen_from_another():
    sch = tensorir.Schedule(
        tensorir.parse("""
@T.prim_func
def main(A: T.Buffer((8,), "int32"), Slot: T.Buffer((1,), "uint64"), B: T.Buffer((8,), "int32")):
    for i in range(1):
        Slot[0] = T.reinterpret("uint64", T.address_of(A[1]))
    for j in range(7):
        with T.block("shift"):
            v = T.axis.spatial(7, j)
            pointer = T.reinterpret("handle", Slot[0])
            Next = T.decl_buffer((7,), "int32", data=pointer)
            A[v] = Next[v] + B[v]
""")
    )
    with pytest.raises(tensorir.ScheduleError, match="might share A"):
        sch.parallel(*sch.get_loops("shift"))


def parallel_statements(count, last_row="i"):
    shape = f'T.Buffer((9, {count}), "int32")'
    rows = ["i"] * (count - 1) + [last_row]
    body = "".join(
        f"        B[i, {k}] = B[{row}, {(k + 1) % count}] + A[i, {k}]\n"
        for k, row in enumerate(rows)
    )
    head = f"@T.prim_func\ndef main(A: {shape}, B: {shape}):\n    for i in T.parallel(8):\n"
    return tensorir.parse(head + body)


def test_a_race_check_does_not_test_each_pair_of_statements(monkeypatch):
    tested, forced_equal = [], dependences.forced_equal
    monkeypatch.setattr(
        dependences, "forced_equal", lambda *x: tested.append(x) or forced_equal(*x)
    )
    tensorir.lower(parallel_statements(40))
    assert len(tested) < 40


def test_one_race_among_many_statements_is_found():
    with pytest.raises(tensorir.BuildError, match="iterations of parallel loop i share B"):
        tensorir.lower(parallel_statements(6, last_row="i + 1"))
