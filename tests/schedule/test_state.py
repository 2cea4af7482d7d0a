import copy
import pickle

import pytest
from schedule.checks import accepted, assert_replays, blocks, loops, refused
from schedule.programs import block, chain, double, kernel, matmul, relax, row_sum
from support import assert_same_results, random_arguments

import tensorir
from tensorir import IRModule, Schedule, ScheduleError


def test_a_function_becomes_main_and_is_not_changed():
    func = IRModule({"twice": double()})["twice"]
    text = func.script()
    sch = Schedule(func, debug_mask="all")
    sch.split(sch.get_loops("B")[0], [2, 4])
    assert (list(sch.mod), func.script()) == (["main"], text)


def test_what_is_no_program():
    with pytest.raises(ScheduleError, match=r"tensorir\.parse"):
        Schedule(double().script())
    with pytest.raises(ScheduleError, match=r"pass sch\.mod"):
        Schedule(Schedule(double()))
    with pytest.raises(ScheduleError, match="a seed must be an integer"):
        Schedule(double(), seed="0")


def test_several_functions():
    mod = IRModule({"first": double(), "second": chain()})
    sch = Schedule(mod)
    with refused(sch, "several functions", hint="work_on"):
        sch.get_block("B")
    with refused(sch, 'no function "secnd"', hint='"second"'):
        sch.work_on("secnd")
    i, _ = sch.get_loops(sch.get_block("B", func_name="first"))
    sch.work_on("second")
    with refused(sch, "several functions: first, second"):
        sch.compute_at("B", i)
    sch.compute_inline("B")
    assert sch.mod["first"] is mod["first"] and sch.func_working_on == "second"
    sch.parallel(i)
    assert_replays(mod, sch)


def test_handles_follow_what_they_name():
    sch = Schedule(chain())
    producer, (i, j) = sch.get_block("B"), sch.get_loops("C")
    sch.reorder(j, i)
    sch.compute_at(producer, j)
    sch.cache_write(producer, 0, "local")
    assert sch.get_loops(producer)[0] == j
    assert sch.get(producer).writes[0].buffer.name == "B_local"


def test_stale_handles_name_the_step():
    sch = Schedule(chain())
    producer, (i, j) = sch.get_block("B"), sch.get_loops("C")
    sch.fuse(i, j)
    sch.compute_inline(producer)
    with refused(sch, "<loop j> no longer exists: fuse replaced it", hint="look them up again"):
        sch.parallel(j)
    with refused(sch, '<block "B"> no longer exists: compute_inline'):
        sch.get(producer)


def test_foreign_and_undone_handles():
    sch, other = Schedule(double()), Schedule(double())
    foreign, _ = other.get_loops("B")
    with refused(sch, "from another schedule"):
        sch.parallel(foreign)
    outer, _ = sch.split(sch.get_loops("B")[0], [2, 4])
    sch.undo()
    with refused(sch, "a step that was undone"):
        sch.parallel(outer)


def test_a_handle_from_a_copy_still_replays():
    with accepted(double()) as sch:
        sch.split(sch.get_loops("B")[0], [2, 4])
        *_, j = sch.copy().get_loops("B")
        sch.vectorize(j)
        sch.annotate(sch.copy().get_block("B"), "seen", True)


def test_copies_are_independent():
    sch = Schedule(double())
    i, j = sch.get_loops("B")
    other = sch.copy()
    sch.split(i, [2, 4])
    other.fuse(i, j)
    assert (loops(sch, "B"), loops(other, "B")) == ("i_0:2 i_1:4 j:8", "i_j_fused:64")
    assert [inst.name for inst in other.trace.insts] == ["get_loops", "fuse"]


def test_undo_and_diff():
    sch = Schedule(chain())
    start, (i, _) = sch.mod, sch.get_loops("C")
    sch.compute_inline("B")
    sch.parallel(i)
    sch.get_block("C")
    assert "+        for i in T.parallel(8):" in sch.diff().splitlines()
    sch.undo()
    assert (blocks(sch), sch.get(i).kind) == (["C"], "serial")
    sch.undo()
    assert sch.mod is start and len(sch.trace.insts) == 1
    for step in sch.undo, sch.diff:
        with refused(sch, "no step has changed the program"):
            step()


def test_show(capsys):
    sch = Schedule(double())
    sch.get_block("B")
    sch.show()
    assert capsys.readouterr().out == f"{sch.mod.script()}\n{sch.trace}\n"


def test_unchecked_runs_what_cannot_be_proved():
    scatter = kernel(block("B", "B[To[vi]] = A[vi]", i=8), A="8", To="8: int32", B="8")
    sch = Schedule(scatter)
    with sch.unchecked():
        sch.parallel(sch.get_loops("B")[0])
    sch.split(sch.get_loops("B")[0], [2, 4])
    arguments = random_arguments(scatter)
    arguments[1][:] = [3, 1, 4, 0, 5, 7, 2, 6]
    assert_same_results(scatter, sch, arguments)
    with (again := Schedule(scatter)).unchecked():
        sch.trace.apply_to_schedule(again)
    tensorir.assert_structural_equal(again.mod, sch.mod)


def test_unchecked_ends_with_its_statement():
    sch = Schedule(relax())
    i, j = sch.get_loops("relax")
    with refused(sch, "given twice"), sch.unchecked():
        sch.reorder(j, j)
    with refused(sch, "before it is written"):
        sch.reorder(j, i)


def test_a_refusal_underlines_and_crosses_processes():
    sch = Schedule(row_sum())
    with pytest.raises(tensorir.TensorIRError) as caught:
        sch.parallel(sch.get_loops("S")[1])
    *_, source, marks, _ = str(caught.value).splitlines()
    assert source[marks.index("^") :].startswith("k in T.parallel(8)")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_schedule_can_be_copied_and_pickled(clone):
    sch = tensorir.auto_schedule(matmul(32))
    with sch.unchecked():
        sch.annotate(sch.get_block("root"), "note", 1)
    before, other = sch.mod, clone(sch)
    tensorir.assert_structural_equal(other.mod, before)
    assert str(other.trace) == str(sch.trace)
    other.undo()
    assert sch.mod is before
