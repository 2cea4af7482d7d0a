"""Kernels inside PyTorch: unusual tensors, autograd's version counter, and torch.compile."""

from importlib import import_module

import numpy as np
import pytest
from support.gpu import needs_cxx, needs_opencl

import tensorir
from tensorir import ArgumentError, KernelError, graph
from tensorir.graph import ops

AFFINE = """
@T.prim_func
def main(A: T.Buffer((4,)), B: T.Buffer((4,))):
    for i in {}:
        B[i] = A[i] * 2.0 + 1.0
"""
each_target = pytest.mark.parametrize(
    "target",
    ["llvm", pytest.param("opencl", marks=needs_opencl), pytest.param("cuda", marks=needs_cxx)],
)


def affine(target="llvm"):
    loop = "range(4)" if target == "llvm" else 'T.thread_binding(4, "threadIdx.x")'
    kernel = tensorir.build(tensorir.parse(AFFINE.format(loop)), target)
    return kernel.emulate if target == "cuda" else kernel


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def wrapper_subclass(torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **keywords):
            raise NotImplementedError

    return torch.Tensor._make_subclass(Wrapper, torch.ones(4))


UNUSABLE = {
    "freed": (lambda torch: shrunk(torch.ones(4), 0), "no memory"),
    "freed view": (lambda torch: shrunk(torch.ones(8)[4:], 0), "no memory"),
    "shrunk": (lambda torch: shrunk(torch.ones(4), 12), "no memory"),
    "shrunk strided": (lambda torch: shrunk(torch.ones(8)[::2], 24), "no memory"),
    "meta": (lambda torch: torch.ones(4, device="meta"), "no memory"),
    "lazy zeros": (lambda torch: torch._efficientzerotensor(4), "no memory"),
    "fake": (lambda torch: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(4)), "class"),
    "subclass": (wrapper_subclass, "its own operators"),
    "sparse": (lambda torch: torch.ones(4).to_sparse(), "sparse"),
    "negated": (lambda torch: torch.ones(4)._neg_view(), "resolve_neg"),
    "conjugated": (lambda torch: torch.ones(4, dtype=torch.complex64).conj(), "resolve_conj"),
}


@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_tensor_whose_memory_is_not_its_value_is_refused(torch, kind, target):
    loop = "range(4)" if target == "llvm" else 'T.thread_binding(4, "threadIdx.x")'
    kernel, (make, cause) = (
        tensorir.build(tensorir.parse(AFFINE.format(loop)), target),
        UNUSABLE[kind],
    )
    for args in (make(torch), torch.ones(4)), (torch.ones(4), make(torch)):
        with pytest.raises(ArgumentError, match=cause):
            kernel(*args)


def test_a_model_refuses_them_too(torch):
    x = ops.placeholder("x", [4], "float32")
    model = graph.build(graph.Graph((x,), (("y", x + 1),)))
    for make, cause in UNUSABLE.values():
        with pytest.raises(ArgumentError, match=cause):
            model(make(torch))
    with pytest.raises(ArgumentError, match="requires a gradient"):
        model(torch.ones(4, requires_grad=True))
    numbers = torch.arange(9.0)
    for view in numbers[5:], numbers[1::2]:
        assert torch.equal(model(view)[0], view + 1)


@pytest.mark.filterwarnings("ignore")
def test_transforms_that_cannot_see_into_a_kernel_are_refused(torch):
    apply, x = affine().apply, torch.ones(4)
    with pytest.raises(ArgumentError, match="no memory"):
        torch.func.functionalize(apply)(x)
    with pytest.raises(ArgumentError, match="no memory"):
        torch.func.vmap(lambda row: apply(row))(torch.ones(2, 4))
    with pytest.raises(ArgumentError, match="would not record"):
        torch.jit.trace(lambda x: apply(x), x)
    with pytest.raises(ArgumentError, match="would not record"):
        import_module("torch.fx.experimental.proxy_tensor").make_fx(lambda x: apply(x))(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ArgumentError, match="forward"):
        apply(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
def test_a_kernel_inside_an_autograd_function_can_be_traced(torch):
    kernel = affine()

    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return kernel.apply(x)

    traced = torch.jit.trace(lambda x: Affine.apply(x), torch.ones(4))
    assert traced(torch.full((4,), 2.0)).tolist() == [5] * 4


def test_ordinary_subclasses_and_lazy_copies_are_accepted(torch):
    class Tagged(torch.Tensor):
        pass

    kernel, x = affine(), torch.ones(4)
    for tensor in x.as_subclass(Tagged), torch.nn.Parameter(x, requires_grad=False):
        assert kernel.apply(tensor).tolist() == [3] * 4
    kernel(torch.zeros(4) + 2, lazy := x._lazy_clone())
    assert (lazy.tolist(), x.tolist()) == ([5] * 4, [1] * 4)
    with torch.inference_mode():
        assert kernel.apply(torch.ones(4)).tolist() == [3] * 4


@each_target
def test_autograd_notices_that_a_saved_tensor_was_overwritten(torch, target):
    kernel, weights, a, b = affine(target), torch.ones(4, requires_grad=True), *torch.ones(2, 4)
    a, b = a.clone(), b.clone()
    for call in [lambda: kernel(a, b)] * 2 + [lambda: kernel(a, B=b[:]), lambda: kernel(b, b)]:
        of_input, of_output = (weights * a).sum(), (weights * b).sum()
        call()
        of_input.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_output.backward()


def test_the_version_changes_whenever_a_call_may_have_written(torch):
    kernel = tensorir.build(
        tensorir.parse("""
@T.prim_func
def main(A: T.Buffer((1,), "int32"), B: T.Buffer((4,))):
    B[0] = 1.0
    B[A[0]] = 2.0
""")
    )
    b = torch.ones(4, requires_grad=True)

    def changes(call, *args, **keywords):
        before = b._version
        try:
            with torch.no_grad():
                call(*args, **keywords)
        except (ArgumentError, KernelError):
            pass
        return b._version > before

    assert changes(kernel.apply, np.int32([1]), B=b)
    assert changes(kernel, np.int32([9]), b)
    assert not changes(kernel, np.int64([1]), b)


@each_target
def test_every_form_of_call_works_under_torch_compile(torch, target):
    kernel = affine(target)

    def model(x):
        y, z = torch.empty(4), torch.empty(4)
        kernel(x + 1, y)
        kernel(y.relu(), B=z)
        if target == "cuda":
            return z
        on_host = kernel.apply(x.numpy() + 1)
        return kernel["main"].apply(z).relu() + torch.from_numpy(on_host)

    x = torch.arange(4.0)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


def test_the_interpreter_treats_tensors_as_a_kernel_does(torch):
    copy = "@T.prim_func\ndef f(A: T.Buffer((2,)), B: T.Buffer((2,))):\n    B[0] = A[1]"
    a, b = torch.tensor([1.0, 2.0]), torch.zeros(2)
    tensorir.interpret(tensorir.parse(copy), a, b)
    assert (b.tolist(), a._version, b._version) == ([2, 0], 0, 1)
    with pytest.raises(ArgumentError, match="no memory of its own"):
        tensorir.interpret(tensorir.parse(copy), a, torch.zeros(2, device="meta"))
