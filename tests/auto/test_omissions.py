"""auto_schedule says which named intrinsic it did not use, and which large block it left."""

import pytest
from schedule.programs import block, double, kernel, matmul

import tensorir


def register(name, statement, **layouts):
    func = kernel(
        block("tile", statement, **dict.fromkeys("ij" + "k" * ("vk" in statement), 4)), **layouts
    )
    tensorir.TensorIntrin.register(name, func, func)


SQUARE = dict.fromkeys("ABC", "4, 4")


@pytest.mark.parametrize(
    ("statement", "layouts", "reason"),
    [
        ("C[vi, vj] = A[vi, vj] + B[vi, vj]", SQUARE, "its description is not one"),
        (
            "C[vi, vj] += A[vi, vk] * B[vk, vj]",
            dict.fromkeys("ABC", "4, 4: float64"),
            'float64 from float64 and float64, and block "C" computes float32 from',
        ),
        ("C[vi, vj] += A[vi, vk] - B[vk, vj]", SQUARE, r"it computes `C\[vi, vj\] \+ \(A"),
    ],
)
def test_an_intrinsic_that_matches_no_block(statement, layouts, reason):
    register("test.other", statement, **layouts)
    with pytest.warns(UserWarning, match=f'did not use "test.other": .*{reason}'):
        tensorir.auto_schedule(matmul(16), intrinsics=["test.other"])


def test_a_program_without_a_contraction():
    register("test.product", "C[vi, vj] += A[vi, vk] * B[vk, vj]", **SQUARE)
    with pytest.warns(UserWarning, match="no block is a contraction"):
        tensorir.auto_schedule(double(), intrinsics=["test.product"])


@pytest.mark.filterwarnings("error")
def test_nothing_is_said_if_nothing_is_left_out():
    register("test.product", "C[vi, vj] += A[vi, vk] * B[vk, vj]", **SQUARE)
    tensorir.auto_schedule(matmul(64), intrinsics=["test.product"])
    tensorir.auto_schedule(
        kernel(block("A", "A[vi + 1] += A[vi]", i=7), A=8)
    )  # too small to matter


def test_a_large_block_that_stays_serial():
    with pytest.warns(UserWarning, match=r'left block "A" of main unscheduled: .* share A\['):
        tensorir.auto_schedule(kernel(block("A", "A[vi + 1] += A[vi]", i=99_999), A=100_000))


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_a_block_named_root_is_scheduled(target):
    sch = tensorir.auto_schedule(kernel(block("root", "B[vi] = A[vi]", i=64), A=64, B=64), target)
    assert {"vectorize", "bind"} & {step.name for step in sch.trace.insts}
    tensorir.assert_equivalent(sch.mod, kernel(block("B", "B[vi] = A[vi]", i=64), A=64, B=64))
