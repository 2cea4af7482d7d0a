"""A fused kernel and its gradient as a PyTorch custom operator: silu(gate) * up."""

import torch

import tensorir
from tensorir.script import ir as I
from tensorir.script import tir as T


@I.ir_module
class SwiGlu:
    @T.prim_func
    def forward(gate: T.handle, up: T.handle, out: T.handle):
        n = T.int64()
        Gate, Up = T.match_buffer(gate, (n,)), T.match_buffer(up, (n,))
        Out = T.match_buffer(out, (n,))
        for i in range(n):
            with T.block("out"):
                v = T.axis.spatial(n, i)
                Out[v] = Gate[v] * T.sigmoid(Gate[v]) * Up[v]

    @T.prim_func
    def backward(grad: T.handle, gate: T.handle, up: T.handle, d_gate: T.handle, d_up: T.handle):
        n = T.int64()
        Grad = T.match_buffer(grad, (n,))
        Gate, Up = T.match_buffer(gate, (n,)), T.match_buffer(up, (n,))
        DGate, DUp = T.match_buffer(d_gate, (n,)), T.match_buffer(d_up, (n,))
        for i in range(n):
            with T.block("gradients"):
                v = T.axis.spatial(n, i)
                s = T.sigmoid(Gate[v])
                DGate[v] = Grad[v] * Up[v] * s * (1.0 + Gate[v] * (1.0 - s))
                DUp[v] = Grad[v] * Gate[v] * s


kernel = tensorir.build(tensorir.auto_schedule(SwiGlu).mod)


def flat(x: torch.Tensor) -> torch.Tensor:
    return x.detach().contiguous().view(-1)


@torch.library.custom_op("tensorir_example::swiglu", mutates_args=(), device_types="cpu")
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return kernel["forward"].apply(flat(gate), flat(up)).view(gate.shape)


@torch.library.custom_op("tensorir_example::swiglu_backward", mutates_args=(), device_types="cpu")
def swiglu_backward(
    grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    d_gate, d_up = kernel["backward"].apply(flat(grad), flat(gate), flat(up))
    return d_gate.view(gate.shape), d_up.view(up.shape)


# torch.compile calls these to get the shapes of the results.
swiglu.register_fake(lambda gate, up: gate.new_empty(gate.shape))
swiglu_backward.register_fake(
    lambda _, gate, up: (gate.new_empty(gate.shape), up.new_empty(up.shape))
)

swiglu.register_autograd(
    lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def main():
    gate, up = (torch.randn(64, 1000, requires_grad=True) for _ in range(2))
    ours, theirs = swiglu(gate, up), torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (gate, up)) for y in (ours, theirs)))
    print("The values and the gradients match PyTorch's.")


if __name__ == "__main__":
    main()
