"""An unchecked step is trusted only if the caller's own rules take it."""

import json

import numpy as np
import pytest
from auto.tuning import kit

import tensorir
from tensorir import TensorIRError

pytestmark = kit.TUNING

# With the offset 0 the loops can be swapped, but the compiler cannot know its value.
SHIFT = """
@T.prim_func
def main(A: T.Buffer((16, 32)), Offset: T.Buffer((1,), "uint8")):
    for i, j in T.grid(15, 16):
        with T.block("A"):
            vi, vj = T.axis.remap("SS", [i, j])
            A[vi + 1, vj] = A[vi, vj + T.int32(Offset[0]) // 255 * (vj % 2)] + 1.0
"""


def swap(sch):
    i, j = sch.get_loops("A")
    with sch.unchecked():
        sch.reorder(j, i)
    sch.split(i, [None, sch.sample_categorical([1, 3], [1, 1])])


def swapping_rule(sch, block, target):
    swap(sch)
    return True


def split(sch):
    sch.split(sch.get_loops("A")[0], [None, sch.sample_categorical([1, 3], [1, 1])])


def is_swapped(sch):
    return sch.get(sch.get_loops("A")[0]).extent.value == 16


@pytest.mark.parametrize("options", [{"space": swap}, {"rules": [swapping_rule]}])
@pytest.mark.slow
def test_the_callers_own_step_is_applied_and_resumed_but_not_passed_on(tmp_path, options):
    path = tmp_path / "records.db"
    for trials in 1, 1, 2:
        sch, _ = kit.tune(SHIFT, database=path, trials=trials, **options)
        assert is_swapped(sch) and "sch.unchecked()" in str(sch.trace)
    a = np.zeros((16, 32), "float32")
    tensorir.build(sch.mod)(a, np.uint8([0]))
    assert a[:, 0].tolist() == list(range(16))
    assert not is_swapped(tensorir.auto_schedule(tensorir.parse(SHIFT), database=path, space=split))


@pytest.mark.slow
def test_a_stored_step_that_the_space_does_not_take_is_checked(tmp_path):
    path = tmp_path / "records.db"
    kit.tune(SHIFT, database=path, trials=2, space=split)
    swap(other := tensorir.Schedule(tensorir.parse(SHIFT)))
    trace = json.dumps(other.trace.as_json())
    kit.query(path, f"UPDATE trials SET trace = '{trace}', seconds = 1e-9 WHERE id = 2")
    kit.query(path, "UPDATE winners SET trial = 2")
    assert not is_swapped(kit.tune(SHIFT, database=path, trials=2, space=split)[0])

    kit.query(path, "UPDATE tasks SET script = replace(script, '1.0', '2.0')")
    with pytest.raises(TensorIRError, match=r"is damaged.*the script of task 1"):
        kit.tune(SHIFT, database=path, trials=2, space=split)
