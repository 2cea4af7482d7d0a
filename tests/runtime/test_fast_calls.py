"""Which arguments a repeated call checks in Python, and that the others are still checked."""

import ml_dtypes
import numpy as np
import pytest

import tensorir
from tensorir.runtime.call import dlpack, signature


def scaled(dtype):
    return tensorir.build(
        tensorir.parse(f"""
@T.prim_func
def main(x: T.handle, W: T.Buffer((2, 2), "{dtype}"), y: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n,), "float32")
    Y = T.match_buffer(y, (n,), "float32")
    for i in range(n):
        Y[i] = X[i] * T.Cast("float32", W[1, 0])
""")
    )


@pytest.fixture
def checked(monkeypatch):
    """The names of the parameters whose arguments Python has converted."""
    names, as_array = [], signature.as_array

    def spy(param, arg):
        names.append(param.name)
        return as_array(param, arg)

    monkeypatch.setattr(signature, "as_array", spy)
    monkeypatch.setattr("tensorir.runtime.cpu.function.as_array", spy)
    return names


def run(kernel, weights, n=3):
    kernel(np.ones(n, "float32"), weights, y := np.zeros(n, "float32"))
    return y.tolist()


def test_a_new_size_checks_only_the_arrays_that_depend_on_it(checked):
    kernel, weights = scaled("float32"), np.full((2, 2), 2, "float32")
    run(kernel, weights)
    checked.clear()
    assert run(kernel, weights, 5) == [2] * 5
    assert checked == ["X", "Y"]
    for wrong in weights.T, weights[:1], weights.astype("int32"):
        with pytest.raises(tensorir.ArgumentError, match='"W" expects'):
            run(kernel, wrong, 6)
    with pytest.raises(tensorir.ArgumentError, match='"Y" expects'):
        kernel(np.ones(7, "float32"), weights, np.zeros(8, "float32"))


def test_bfloat16_is_checked_once(checked):
    kernel, weights = scaled("bfloat16"), np.full((2, 2), 2, ml_dtypes.bfloat16)
    run(kernel, weights)
    checked.clear()
    assert run(kernel, weights) == [2] * 3
    assert checked == []
    for other in "uint16", "float16", "V2":
        with pytest.raises(tensorir.ArgumentError, match="expects dtype bfloat16"):
            run(kernel, weights.view(other))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.slow  # It imports PyTorch.
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_is_checked_once_but_its_state_each_time(checked, torch, dtype):
    if not dlpack.describer(torch.Tensor):
        pytest.skip("this PyTorch lacks DLPack's C exchange API")
    kernel = scaled(dtype)

    def weights(**options):
        return torch.full((2, 2), 2, dtype=getattr(torch, dtype), **options)

    run(kernel, weights())
    checked.clear()
    with torch.no_grad():
        assert run(kernel, weights()) == run(kernel, torch.nn.Parameter(weights())) == [2] * 3
    assert checked == []
    shrunk, freed = weights(), weights()
    shrunk.untyped_storage().resize_(6)
    freed.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([*weights()])
    others = weights().T, weights().int(), weights().to_sparse(), weights(device="meta"), nested
    for wrong in shrunk, freed, weights()._neg_view(), weights(requires_grad=True), *others:
        with pytest.raises(tensorir.ArgumentError, match='"W" expects'):
            run(kernel, wrong)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tensorir.ArgumentError):
        run(kernel, torch.autograd.forward_ad.make_dual(weights(), weights()))
