"""Arguments that are not plain numbers: symbolic sizes, arithmetic on samples, and functions."""

import numpy as np
import pytest
from schedule.checks import accepted, assert_replays, loops, refused, temporaries
from schedule.programs import SYMBOLIC, alloc, block, double, kernel

import tensorir
from tensorir import IndexMap, Schedule, ScheduleError, Trace, te
from tensorir.script import tir as T


def two_stages(rows, columns):
    shape = f"{rows}, {columns}"
    stages = [block("P", "P[vi, vj] = A[vi, vj] * 2.0", i=rows, j=columns)]
    stages += [block("B", "B[vi, vj] = P[vi, vj] + 1.0", i=rows, j=columns)]
    return kernel(alloc("P", shape), *stages, n=SYMBOLIC if "n" in shape else 0, A=shape, B=shape)


def test_arithmetic_on_a_sample_follows_a_new_decision():
    with accepted(func := two_stages(10, 12)) as sch:
        v = sch.sample_categorical([2, 3], [0.5, 0.5], decision=0)
        sch.split(sch.get_loops("B")[1], [None, 2 * v + 1])
        sch.transform_layout("P", "P", lambda i, j: (i // v, j, i % v))
    assert (sch.get(v * v - 1), loops(sch, "B")) == (3, "i:10 j_0:3 j_1:5")
    trace, other = sch.trace.simplified(), Schedule(func)
    trace.with_decision(trace.insts[0], 1).apply_to_schedule(other)
    assert (loops(other, "B"), temporaries(other)) == ("i:10 j_0:2 j_1:7", {"P": (4, 12, 3)})


def test_a_sample_of_another_schedule_is_refused():
    sch, other = Schedule(double()), Schedule(double())
    (i, _), v = sch.get_loops("B"), other.sample_categorical([2], [1.0])
    with refused(sch, "neither a size of main nor sampled by this schedule"):
        sch.split(i, [None, v * 2])


@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize(
    "factor", [lambda n: n, lambda n: n // 2, lambda n: n - 3, lambda n: n * n]
)
def test_a_symbolic_split_factor(size, factor):
    with accepted(double(SYMBOLIC), n=size) as sch:
        i, j = sch.get_loops("B")
        extent = sch.get(j).extent
        outer, _ = sch.split(sch.fuse(i, j), [None, factor(extent)])
        sch.parallel(outer)


def test_a_size_is_found_by_name():
    sch = Schedule(double(SYMBOLIC))
    with refused(sch, 'no symbolic size "rows"', hint="It has n"):
        sch.get_size("rows")
    sch.split(sch.fuse(*sch.get_loops("B")), [None, sch.get_size("n")])
    assert "T.grid(n, n)" in sch.mod.script() and "T.where" not in sch.mod.script()


@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize(
    "mapping",
    [lambda n: lambda i, j: i * n + j, lambda n: lambda i, j: (i // (n // 2), j, i % (n // 2))],
)
def test_a_symbolic_size_in_an_index_map(size, mapping):
    with accepted(two_stages(5, "n"), n=size) as sch:
        sch.transform_layout("P", "P", mapping(sch.get_size("n")))
        sch.parallel(sch.get_loops("B")[0])


@pytest.mark.filterwarnings("error")
def test_a_swizzled_temporary_can_still_be_scheduled():
    with accepted(two_stages(8, 16)) as sch:
        sch.transform_layout("P", "P", lambda i, j: (i, j // 4 ^ i % 4, j % 4))
        sch.compute_at("P", sch.get_loops("B")[0])
        sch.parallel(sch.get_loops("B")[0])
    assert "check_bounds" not in tensorir.lower(sch.mod).script()


@pytest.mark.parametrize("shape", [(7, 6), (130, 200)])
def test_a_swizzled_output_is_padded(shape):
    sch, swizzle = Schedule(two_stages(*shape)), IndexMap.from_func(lambda i, j: (i, i ^ j))
    sch.transform_layout("B", "B", swizzle, pad_value=-7)
    a = np.random.default_rng(0).random(shape, "float32")
    np.testing.assert_array_equal(
        tensorir.build(sch.mod).apply(a), swizzle.map_tensor(a * 2 + 1, -7)
    )


def test_an_exclusive_or_that_collides_is_refused():
    sch = Schedule(two_stages(4, 4))
    with refused(sch, "to one element"):
        sch.transform_layout("P", "P", lambda i, j: i ^ j)


def test_a_pad_value_may_depend_on_the_new_indices():
    sch = Schedule(func := two_stages(2, 5))
    value = lambda i, a, b: T.Select(b > 2, T.sqrt(T.Cast("float32", i * 4)), -1.5)  # noqa: E731
    sch.transform_layout("B", "B", lambda i, j: (i, j // 4, j % 4), pad_value=value)
    assert_replays(func, sch)
    padded = tensorir.build(sch.mod).apply(np.zeros((2, 5), "float32"))
    np.testing.assert_array_equal(padded[:, 1], [[1, -1.5, -1.5, 0], [1, -1.5, -1.5, 2]])


def test_an_undefined_pad_value_leaves_the_padding():
    with accepted(two_stages(2, 5)) as sch:
        sch.transform_layout("P", "P", lambda i, j: (i, j // 4, j % 4), pad_value=T.undef())
    assert "if_then_else" not in sch.mod.script()


def test_a_stored_unchecked_step_needs_proof_or_consent():
    def shifting(source):
        return kernel(block("A", f"A[vi + 1, vj] = {source} + 1.0", i=7, j=7), A="8, 8")

    first = Schedule(shifting("A[vi + 1, vj]"))
    with first.unchecked():
        first.reorder(*reversed(first.get_loops("A")))
    trace = Trace.from_json(first.trace.as_json())
    trace.apply_to_schedule(provable := Schedule(shifting("A[vi, vj]")))
    assert loops(provable, "A") == "j:7 i:7"
    other = Schedule(shifting("A[vi, vj + 1]"))
    with refused(other, "before it is written", hint="replay the trace under"):
        trace.apply_to_schedule(other)
    with other.unchecked():
        trace.apply_to_schedule(other)
    assert loops(other, "A") == "j:7 i:7"


def test_the_independence_annotation_needs_proof_too():
    sch = Schedule(kernel(block("H", "H[K[vi]] = vi", i=8), K="8: int32", H="8: int32"))
    (loop,) = sch.get_loops("H")
    with refused(sch, "might share H"):
        sch.annotate(loop, "tir.independent_iterations", True)


@pytest.mark.parametrize("tree", [["call", "call_extern", "int32"], ["**", 1, 2], ["handle", "l0"]])
def test_a_stored_expression_is_validated(tree):
    steps = [{"step": "get_loops", "arguments": {"block": "B"}, "outputs": ["l0", "l1"]}]
    arguments = {"loop": {"handle": "l0"}, "factors": [None, {"expression": tree}]}
    steps.append({"step": "split", "arguments": arguments, "outputs": ["l2", "l3"]})
    with pytest.raises(ScheduleError, match=r"not an operator|not a number"):
        data = {"format": "tensorir-trace", "version": 1, "steps": steps}
        Trace.from_json(data).apply_to_schedule(Schedule(double()))


def test_a_tensor_expressions_size_is_a_size():
    n, m = te.var("n"), te.var("m")
    x = te.placeholder((n, m), name="X")
    with accepted(
        te.create_prim_func([x, te.compute((n, m), lambda i, j: x[i, j], "Y")]), m=3
    ) as sch:
        sch.transform_block_layout("Y", lambda i, j: i * m + j)
        v = sch.sample_categorical([2], [1.0])
        outer, _ = sch.split(*sch.get_loops("Y"), [None, m])
        sch.split(outer, [None, T.min(v, 4)])


def test_an_index_map_cannot_branch_on_an_index():
    sch = Schedule(two_stages(4, 4))
    with refused(sch, "cannot be traced"):
        sch.transform_layout("P", "P", lambda i, j: (3 if i == 0 else i, j))


@pytest.mark.parametrize(
    "mapping",
    [
        lambda i, j: (i, j // 8, (j % 8) ^ (j // 8)),
        lambda i, j: (i * 64 + j,),
    ],
)
def test_an_index_stays_exact_beside_one_that_wraps(mapping):
    gather = block("C", "C[vi] = B[K[vi] % 2, (vi * 1103515245 + 12345) % 61]", i=32)
    fill = block("B", "B[vi, vj] = A[vi, vj]", i=2, j=64)
    func = kernel(alloc("B", "2, 64"), fill, gather, A="2, 64", K="32: int32", C=32)
    with accepted(func) as sch:
        sch.transform_layout("B", "B", mapping)


@pytest.mark.parametrize(
    "value",
    [
        lambda a, b: T.Cast("int64", b) * 2**30,
        lambda a, b: T.Cast("int64", b * 2**20) * T.Cast("int64", a * 2**10),
        lambda a, b: b * T.int64(2**30),
    ],
)
def test_a_pad_value_keeps_its_types(value):
    sch = Schedule(func := kernel(block("B", "B[vi] = vi", i=6), B="6: int64"))
    sch.transform_layout("B", "B", lambda i: (i // 4, i % 4), pad_value=value)
    assert_replays(func, sch)
    tensorir.build(sch.mod)(b := np.zeros((2, 4), "int64"))
    assert b[1, 2:].tolist() == [2 * 2**30, 3 * 2**30]


@pytest.mark.parametrize("test", [lambda v: v == 2, lambda v: v != 2, lambda v: v in (2, 4), bool])
def test_a_branch_on_a_sample_needs_its_value(test):
    sample = Schedule(double()).sample_categorical([2], [1.0])
    with pytest.raises(ScheduleError, match=r"sch\.get"):
        test(sample)
