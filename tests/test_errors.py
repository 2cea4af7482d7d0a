import pytest

from tensorir.errors import did_you_mean


@pytest.mark.parametrize(
    ("typed", "known", "meant"),
    [
        ("rwo", ["row", "col"], "row"),
        ("nup", ["llvm", "npu"], "npu"),
        ("cpu", ["mcpu", "mattr"], "mcpu"),
        ("alfa", ["alpha", "beta"], "alpha"),
        ("b", ["A", "B"], "B"),
        ("allocbuffer", ["alloc_buffer", "decl_buffer"], "alloc_buffer"),
        ("vectorise", ["vectorlow", "vectorized"], "vectorized"),
        ("float", ["float32", "bfloat16"], "float32"),
        ("shapes", ["strides", "shape"], "shape"),
        ("cpu", ["llvm", "cuda", "npu"], None),
        ("print", ["int", "min"], None),
        ("atomic_add", ["alloc_shared", "Add"], None),
        ("i", ["j", "k"], None),
        ("rows", ["cols"], None),
    ],
)
def test_only_a_plausible_mistake_gets_a_suggestion(typed, known, meant):
    assert did_you_mean(typed, known) == (f'Did you mean "{meant}"?' if meant else "")
