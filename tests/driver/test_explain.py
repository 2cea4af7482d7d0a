"""What `kernel.explain()` tells."""

from importlib import import_module

import pytest
from schedule.programs import SYMBOLIC, kernel, matmul

import tensorir
from tensorir.driver.explain import explain
from tensorir.ir import as_module

AVX2 = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver3 -num-cores=2"


def explained(program, target=AVX2):
    module = as_module(getattr(program, "mod", program))
    return explain(module, "main", tensorir.Target(target), check_bounds=True)


@pytest.mark.parametrize(
    ("body", "n", "told"),
    [
        ("B[i] = A[i]", 8, "i: vectors of 8\n"),
        ("B[i] = A[i]", SYMBOLIC, "i: vectors of 8; A is masked; B is masked"),
        ("B[i] = A[n - 1 - i]", 8, "vectors of 8; A is strided"),
        ("B[i] = A[At[i]]", 8, "i: vectors of 8; A is indexed by lane"),
        ("B[i] = A[i // 2]", 8, "i: vectors of 8; A is shuffled"),
        ("B[i] = A[At[i]]", 8, "checks that an index into A is in bounds"),
        ('assert A[i] > B[i], "too low"', 8, '> B[i] (its message is "too low")'),
        ("B[At[i] % n] = A[i]", 8, "B is indexed by lane"),
        ("B[At[i] % n] += A[i]", 8, "i: runs serially. Its accesses to B may overlap"),
        ("while B[i] < 1.0:\n  B[i] += 1.0", 8, "as it contains a while loop"),
        ('B[i] = T.call_pure_extern("float32", "cbrtf", A[i])', 8, "calls cbrtf"),
    ],
)
def test_vectorized_loops(body, n, told):
    assert told in explained(
        kernel(f"for i in T.vectorized(n):\n {body}", n=n, A="n", B="n", At="n: int32")
    )


def test_intrinsics_threads_and_temporaries():
    text = explained(tensorir.auto_schedule(matmul(256), AVX2))
    assert "x86.gemm_f32_avx2" in text and "iterations, shared among the threads" in text
    assert "Tile: 384 bytes, local, in each iteration of" in text
    assert text.endswith("Checks at run time:\n  none")


def test_a_gpu_kernel():
    text = explained(import_module("tensor_core_gemm").scheduled(256, 128, 128), "cuda")
    assert "kernel 1: blockIdx.y 2, blockIdx.x 1, threadIdx.y 4, threadIdx.x 32; 3 barriers" in text
    assert "A_shared in words of 16 bytes, asynchronously" in text
    assert (
        "A_shared: 24,576 bytes, shared" in text and 'cuda.mma_f16, in block "C_update_o"' in text
    )
