"""What a GPU cannot do is an error that says why; what is in doubt runs serially."""

import numpy as np
import pytest
from lowering.gpu.programs import assert_refused, source, threaded
from schedule.programs import SYMBOLIC, chain, double
from support.gpu import assert_same_on_gpu, needs_cxx, runner

import tensorir

COPY = "B[i] = A[i]"
SHARED = 'S = T.alloc_buffer((n,), "float32", scope="shared")'
LOCAL = SHARED.replace("shared", "local")

FAULTS = {
    "unbound": ([f"for i in range(n):\n {COPY}"], 8, "outside any loop that is bound"),
    "two extents": (
        ["for b in bx(1):\n for i in tx(8):\n  B[i] = 1.0\n for i in tx(4):\n  A[i] = 1.0"],
        8,
        r"different extents to threadIdx.x: i \(8\) and i \(4\)",
    ),
    "too many threads": ([f"for i in tx(n):\n {COPY}"], 2048, "2,048 threads.* allows 1,024"),
    "too many on z": ([f"for i in tz(n):\n {COPY}"], 65, "threadIdx.z .* limit is 64"),
    "too many blocks": ([f"for i in by(n):\n {COPY}"], 70000, "limit is 65,535"),
    "symbolic threads": ([f"for i in tx(n):\n {COPY}"], SYMBOLIC, "must be a constant"),
    "a grid that varies": (
        ["for j in by(n):\n for i in bx(j):\n  B[j] = 1.0"],
        8,
        "known before the kernel starts",
    ),
    "unknown tag": (['for i in T.thread_binding(n, "thread.x"):\n B[i] = 1.0'], 8, "does not have"),
    "unknown scope": ([SHARED.replace("shared", "shard"), f"for i in tx(n):\n {COPY}"], 8, "shard"),
    "a race": (["for i in bx(n):\n B[0] = A[i]"], 8, r"share B\[0\]"),
    "too much shared memory": (
        [
            SHARED,
            "for b in bx(1):\n for i in range(n):\n  S[i] = A[i]\n for i in range(n):\n  B[i] = S[n - 1 - i]",
        ],
        40000,
        r"160,000 bytes of shared memory \(S 160,000\)",
    ),
    "local memory of any size": (
        [
            LOCAL,
            "for b in bx(1):\n for i in range(n):\n  S[i] = A[i]\n for i in range(n):\n  B[i] = S[n - 1 - i]",
        ],
        SYMBOLIC,
        "its size must be a constant",
    ),
    "shared by two kernels": (
        [SHARED, "for i in tx(n):\n S[i] = A[i]", "for i in tx(n):\n B[i] = S[i]"],
        8,
        "lasts for one launch",
    ),
    "another thread's local": (
        [
            LOCAL,
            "for b in bx(1):\n for i in tx(n):\n  S[i] = A[i]\n for i in tx(n):\n  B[i] = S[7 - i]",
        ],
        8,
        "each thread has its own S, but one reads",
    ),
    "a fetch that leaves a gap": (
        [SHARED, "for i in tx(4):\n S[i] = A[i]\n B[i] = S[i + 3] + 1.0"],
        8,
        r"do not fill all of S .* S\[[456]\] is read",
    ),
    "a barrier in a loop of uneven length": (
        ['for i in tx(n):\n for j in range(i):\n  T.tvm_storage_sync("shared")\n  B[i] = A[j]'],
        8,
        "must wait for each other inside loop j",
    ),
    "a while loop on the host": (
        [f"while n > 9:\n for i in tx(4):\n  {COPY}"],
        SYMBOLIC,
        "outside a kernel",
    ),
    "an LLVM call": (
        ['for i in tx(n):\n B[i] = T.call_llvm_pure_intrin("float32", "llvm.fabs", A[i])'],
        8,
        "call_llvm_pure_intrin cannot be compiled to CUDA",
    ),
    "code in a name": (
        ['for i in tx(n):\n B[i] = T.call_extern("float32", "f(); g", A[i])'],
        8,
        "not the name of a C function",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults(name):
    statements, n, cause = FAULTS[name]
    assert_refused(threaded(*statements, n=n, A="n", B="n"), cause)


def test_an_unscheduled_program_is_told_the_way_on():
    assert_refused(double(), "outside any loop", hint="auto_schedule")


def test_the_limits_are_the_target_s():
    program = threaded(f"for i in tx(n):\n {COPY}", n=512, A="n", B="n")
    assert_refused(program, "allows 256", "opencl")
    assert "512" in source(program, "opencl -max_num_threads=512")


@needs_cxx
def test_a_scatter_runs_serially_unless_it_is_marked_independent():
    text = 'for i in T.thread_binding(n, "threadIdx.x"{}):\n B[At[i] % n] = A[i]'
    program = threaded(text.format(""), A="n", At="n: int32", B="n")
    with pytest.warns(UserWarning, match="runs serially.*depends on data"):
        assert_same_on_gpu(program, program)
    marked = text.format(', annotations={"tir.independent_iterations": True}')
    assert "threadIdx.x" in source(threaded(marked, A="n", At="n: int32", B="n"))


@needs_cxx
def test_blocks_that_would_have_to_wait_for_each_other():
    text = "for t in tx(1):\n for i in bx(n):\n  A[i] = 2.0 * A[i]\n for i in bx(n):\n  B[i] = A[7 - i]"
    program = threaded(text, A="n", B="n")
    with pytest.warns(UserWarning, match="Blocks cannot wait"):
        assert_same_on_gpu(program, program)


@needs_cxx
def test_a_fetch_that_depends_on_the_thread_around_it_is_not_shared_out():
    sch = tensorir.Schedule(program := chain(8))
    row, _ = sch.get_loops("C")
    sch.bind(row, "threadIdx.x")
    sch.compute_at("B", row)
    sch.bind(sch.get_loops("B")[-1], "threadIdx.x")
    with pytest.warns(UserWarning, match="depends on loop i, which uses the same threads"):
        assert_same_on_gpu(program, sch)


@needs_cxx
def test_a_failed_check_is_reported_and_its_access_skipped():
    program = threaded("for i in tx(n):\n B[i] = A[At[i]]", n=4, A="n", At="n: int32", B="n")
    a, b = np.ones((2, 4), "float32")
    with pytest.raises(
        tensorir.KernelError, match=r"into A .* index is 1000000, and the extent is 4"
    ):
        runner(program)(a, np.int32([0, 10**6, 2, 3]), b)
    program = threaded(
        'for i in tx(n):\n assert A[i] > 0.0, "*/ \\" é"\n B[i] = 1.0', n=4, A="n", B="n"
    )
    with pytest.raises(tensorir.KernelError, match='\\*/ " é'):
        runner(program)(-a, b)
