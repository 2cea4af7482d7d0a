"""The model kernels of examples/workloads, unscheduled and at full size."""

import pytest
from support import assert_round_trips
from workloads import HELD_OUT, WORKLOADS

import tensorir

KERNELS = WORKLOADS | HELD_OUT
each_workload = pytest.mark.parametrize("workload", KERNELS.values(), ids=KERNELS)


def test_every_kernel_file_is_a_workload():
    folder = WORKLOADS["softmax"].path.parent
    assert {path.stem for path in folder.glob("*.py")} == set(KERNELS)


@each_workload
def test_round_trips(workload):
    assert_round_trips(workload.load())


@each_workload
@pytest.mark.slow
def test_matches_numpy(workload):
    arrays = workload.arguments()
    tensorir.build(workload.load())(*arrays)
    workload.check(*arrays)


@pytest.mark.parametrize("name", ["softmax", "gemm_u8s8"])
def test_an_output_that_was_not_written_fails_the_check(name):
    with pytest.raises(AssertionError, match="differs from numpy"):
        WORKLOADS[name].check(*WORKLOADS[name].arguments())
