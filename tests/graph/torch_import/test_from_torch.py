"""What `from_torch` makes of a program. Most graphs are run by the numpy evaluator, for speed."""

import io
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from support.tools import needs_packages

import tensorir
from tensorir import graph
from tensorir.errors import ArgumentError, KernelError, ModelError
from tensorir.graph import ops
from tensorir.graph.ir.operators import Constant, FuncCall, State
from tensorir.graph.ir.values import Fixed

with suppress(ImportError):
    import torch
    from graph.torch_import.running import Evaluator, assert_same, with_state
    from torch import nn
    from torch.export import Dim
    from torch.nn import functional as F

pytestmark = needs_packages("torch")


def check(function, *args, shapes=None, others=(), **options):
    """Compares the results and the inputs, which the function may write."""
    g = graph.from_torch(function, args, shapes, **options)
    for given in (args, *others):
        mine, theirs = ([x.clone() if torch.is_tensor(x) else x for x in given] for _ in "ab")
        with torch.no_grad():
            assert_same([Evaluator(g)(*mine), mine], [function(*theirs), theirs])
    return g


def computed(g):
    return [x.op.name for x in g.values() if x.op.kind not in ("source", "view") and x.operands]


def test_the_package_does_not_import_torch():
    code = "import sys, tensorir.graph; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_inputs_and_outputs_have_names():
    def f(x, scale, *, bias):
        return {"sum": x * scale + bias, "none": None, "parts": [x[0], x[1]]}

    x = torch.randn(2, 3)
    g = graph.from_torch(f, (x, 2.0), example_kwargs={"bias": x + 1})
    assert [g.inputs[0].op.label, g.inputs[1], g.inputs[2].op.label] == [
        "x",
        Fixed("scale", 2.0),
        "bias",
    ]
    assert [name for name, _ in g.outputs] == ["sum", "parts.0", "parts.1"]
    assert_same(Evaluator(graph.from_torch(torch.relu, x))(x), x.relu())
    assert graph.from_torch(lambda a, b: a - b, {"b": x, "a": x + 1}).inputs[0].op.label == "b"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_are_shared_and_stay_tied(dtype):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)).to(getattr(torch, dtype))
    model[1].weight = model[0].weight
    g = check(model, torch.tensor([1, 5]))
    (weight,) = (x for x in g.values() if isinstance(x.op, Constant))
    assert weight.op.array.ctypes.data == model[0].weight.data_ptr()
    assert g.outputs[0][1].source.origin == "1"


def test_types_are_promoted_as_in_pytorch():
    def f(half, small, scalar):
        return half * scalar + 70000.0 * small, small / 2, small > 2.5, half > 0.1, small.sum()

    half = torch.tensor([0.1, -2, float("nan")], dtype=torch.bfloat16)
    check(f, half, torch.tensor([2, 3, 127], dtype=torch.int8), torch.tensor(3.0).double())


def test_rearrangements_are_views():
    def f(x):
        x = F.pixel_shuffle(F.interpolate(x, scale_factor=2).roll(1, 2), 2)
        return x.repeat(2, 1, 1, 1).repeat_interleave(3, 1).unfold(3, 3, 2), torch.arange(1, 9, 2)

    assert set(computed(check(f, torch.randn(1, 4, 2, 3)))) <= {"copy"}


def test_as_strided_follows_the_traced_layout():
    x = torch.randn(4, 6)
    check(lambda x: (x.T * 2).as_strided((3, 2), (5, 1), 2), x)
    with pytest.raises(ModelError, match="memory that its operand does not cover"):
        graph.from_torch(lambda x: x[:, :2].as_strided((3, 3), (3, 1)), x)


def test_writes_are_seen_through_every_alias():
    def f(x):
        y = x + 1
        row, flat, copy, same = y[1], y.reshape(-1), y.T.reshape(-1), y.contiguous()
        y.T[2:].mul_(3)
        flat[::5] = -1
        copy += 100
        same.T.relu_()
        y.chunk(2, 1)[1].sub_(7)
        x[0] = y.diagonal().sum()
        return y, row, flat, copy

    check(f, torch.randn(3, 4))


def test_masks_and_negative_indices():
    def f(x, index, new):
        y, z = x.clone(), x.clone()
        y[x > 0] = 5
        y.index_put_((index, index), new, accumulate=True)
        z[:, torch.tensor([True, False, True, True])] = new
        return y, z, x[index, -1], x.masked_scatter(x < 0, x.flip(0))

    check(f, torch.randn(3, 4), torch.tensor([-1, 0, 2]), torch.randn(3))


def write_positions(cache, new, at):
    cache[:, :, at] = new


def write_one_layer(cache, new, at):
    cache[1, :, at] = new[0]


def write_a_slice(cache, new, at):
    cache[:, :, 3:5] = new


def write_a_slice_of_one_layer(cache, new, at):
    cache[1][:, 3:5].copy_(new[0])


def write_by_index_copy(cache, new, at):
    cache[:, 1:].index_copy_(2, at, new[:, 1:])


def write_by_scatter(cache, new, at):
    cache.scatter_(2, at[:, None].expand(new.shape), new)


def write_flattened(cache, new, at):
    cache.view(6, 50, 4)[:, at] = new.view(6, 2, 4)


@pytest.mark.parametrize(
    "write",
    [write_positions, write_one_layer, write_a_slice, write_a_slice_of_one_layer, write_by_index_copy, write_by_scatter, write_flattened],
)  # fmt: skip
@pytest.mark.parametrize("functionalized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cache_is_updated_by_one_scatter(write, functionalized):
    model = with_state(lambda cache, *args: (write(cache, *args), cache.sum(2))[1], 2, 3, 50, 4)
    args = torch.randn(2, 3, 2, 4), torch.tensor([7, 9])
    program = torch.export.export(model, args)
    g = graph.from_torch(program.run_decompositions() if functionalized else program)
    ((state, new),) = g.updates
    assert isinstance(state.op, State) and isinstance(new.op, FuncCall) and new.operands[0] is state
    assert [x for x in g.values() if x.size >= 200 and x.source not in (state, new)] == []
    run = Evaluator(g)
    for given in args, (args[0] + 1, torch.tensor([49, 0])):
        assert_same(run(*given), model(*given))


def test_a_dictionary_is_matched_by_its_keys():
    a, b = torch.randn(2, 3)
    model = graph.build(
        graph.from_torch(lambda x, d: x * d["a"] - d["b"], (a + 1, {"a": a + 0, "b": b}))
    )
    assert_same(model(b, {"b": b, "a": a})[0], b * a - b)
    with pytest.raises(ArgumentError, match='has no input "c"'):
        model(b, {"a": a, "c": b})


def test_two_views_of_one_cache_are_each_written_once():
    def step(cache, new, at):
        keys, values = cache[0], cache[1]
        keys[:, at], values[:, at] = new, new * 2
        return keys[:, :4] + values[:, :4]

    g = graph.from_torch(
        with_state(step, 2, 3, 50, 4), (torch.randn(3, 2, 4), torch.tensor([1, 2]))
    )
    assert sum(isinstance(x.op, FuncCall) for x in g.values()) == 2


def test_one_row_fits_at_the_end_of_a_cache():
    def step(cache, new, start):
        cache[start : start + new.shape[0]] = new
        return cache[63] + 0

    dynamic = torch.export.Dim.DYNAMIC
    run = Evaluator(
        graph.from_torch(with_state(step, 64), (torch.ones(3), 4), (({0: dynamic}, dynamic),))
    )
    assert run(torch.ones(1), 63)[0] == 1
    with pytest.raises(ArgumentError):
        run(torch.ones(2), 63)


def test_an_index_outside_a_view_does_not_reach_its_base():
    def f(cache, at):
        cache[2:4].index_fill_(0, at, 1.0)

    run = Evaluator(graph.from_torch(f, (torch.zeros(8), torch.tensor([1]))))
    with pytest.raises(KernelError):
        run(torch.zeros(8), torch.tensor([2]))


def test_symbols_have_the_users_names_and_ranges():
    batch, length = Dim("batch"), Dim("length", min=3, max=9)

    def f(x, y):
        return torch.cat([x[:, -1:], y[:, 1:]], 1).softmax(1) / x.shape[1] ** 0.5

    args, others = (torch.randn(2, 4), torch.randn(2, 5)), [(torch.randn(1, 3), torch.randn(1, 4))]
    g = check(f, *args, shapes=({0: batch, 1: length}, {0: batch, 1: length + 1}), others=others)
    assert str(g.inputs[1].shape) == "(batch, length + 1)"
    ranges = [(x.low, x.high) for size in g.inputs[0].shape for x in size.poly.variables]
    assert ranges == [(0, 2**31 - 1), (3, 9)]


def test_integers_may_be_sizes():
    def f(x, n, position):
        at = position.item()
        torch._check(at >= 0)
        torch._check(at + 2 <= 8)
        x[at : at + 2] = 0
        return x.repeat(n)

    others = [(torch.randn(8), 1, torch.tensor(6))]
    g = check(
        f, torch.randn(8), 3, torch.tensor(2), shapes=(None, Dim.DYNAMIC, None), others=others
    )
    assert [*g.counts.values()] == [*g.inputs[1:]]
    with pytest.raises(ArgumentError):
        Evaluator(g)(torch.randn(8), 1, torch.tensor(7))


def test_an_integer_that_is_not_a_size_may_be_negative():
    g = check(lambda x, n: x[n.item()] * n.item(), torch.randn(3), torch.tensor(-2))
    assert not g.counts

    def write(x, n):
        x[n.item()] = 0

    assert check(write, torch.randn(3), torch.tensor(2)).counts


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_branch_on_a_size_becomes_a_condition(is_saved):
    model = with_state(lambda state, x: x + state if x.shape[0] % 3 else x, 1)
    program = torch.export.export(model, (torch.ones(4),), dynamic_shapes=(({0: Dim.AUTO},),))
    if is_saved:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    run = Evaluator(graph.from_torch(program))
    assert_same(run(torch.ones(5)), model(torch.ones(5)))
    with pytest.raises(ArgumentError):
        run(torch.ones(6))


def test_squeezing_a_symbolic_size_of_1_is_an_error():
    g = check(lambda x: x.squeeze(), torch.ones(3, 1), shapes=({0: Dim("batch")},))
    with pytest.raises(ArgumentError, match="2 <= batch"):
        Evaluator(g)(torch.ones(1, 1))


def test_an_assertion_on_data_fails_the_call():
    def f(x):
        torch._assert_async((x > 0).all(), 'x must be "positive"')
        return x * x.max().item()

    with pytest.raises(KernelError, match='x must be "positive"'):
        Evaluator(check(f, torch.rand(3) + 1))(torch.zeros(3))


def test_a_rotary_embedding_in_complex_numbers():
    turns = torch.polar(torch.ones(9, 2), torch.randn(9, 2))

    def f(x, angles):
        pairs = torch.view_as_complex(x.reshape(3, 2, 2)) * turns[1:4]
        return torch.view_as_real(pairs * torch.polar(angles + 1, angles)[None].to(x.device) + 2j)

    check(f, torch.randn(3, 4), torch.rand(2))
    with pytest.raises(ModelError, match="cannot return a complex tensor"):
        graph.from_torch(torch.view_as_complex, torch.ones(2))


def test_one_example_may_stand_for_two_inputs():
    x = torch.randn(3)
    check(lambda a, b: a - 2 * b, x, x, others=[(x, x + 1)])


def test_autocast_and_grad_mode():
    def f(x):
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, x).relu()

    check(f, torch.randn(3, 3))


@pytest.mark.slow
def test_cond_selects_where_both_branches_are_safe():
    x, index = torch.rand(4), torch.tensor([3, 0, 1, 1])
    check(
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)),
        x,
        others=[(-x,)],
    )
    with pytest.raises(ModelError, match="cond, at cond: both branches would run"):
        graph.from_torch(
            lambda x, i: torch.cond(i.max() < 4, lambda x, i: x[i], lambda x, i: x + 1, (x, i)),
            (x, index),
        )


def test_batch_norm_in_training_mode_updates_its_statistics():
    model, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    run = Evaluator(graph.from_torch(model, x))
    assert_same(run(x), model(x))
    states = {state.op.label: array for state, array in run.states.items()}
    np.testing.assert_allclose(states["running_var"], model.running_var, rtol=1e-5)


def test_one_error_lists_every_unsupported_operator():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout()

        def forward(self, x):
            torch.rand(())  # It is not used.
            y = torch.linalg.cholesky(self.drop(x)).relu()
            return y.nonzero().float().sin().digamma(), torch.fft.fft(y).abs()

    with pytest.raises(ModelError) as error:
        graph.from_torch(Model(), torch.eye(3))
    lines = error.value.cause.splitlines()[1:]
    names = "dropout", "linalg_cholesky", "nonzero", "digamma", "fft_fft"
    assert [line.split(",")[0].strip() for line in lines] == [f"aten::{name}" for name in names]
    assert "at drop: " in lines[0] and "module.eval()" in lines[0]
    assert "a size depends on the values" in lines[2]


def test_bad_arguments_are_explained():
    with pytest.raises(ModelError, match="needs example_inputs"):
        graph.from_torch(nn.ReLU())
    with pytest.raises(ModelError, match="not str"):
        graph.from_torch("model.pt", torch.ones(1))
    with pytest.raises(ModelError, match=r"torch\.export cannot trace"):
        graph.from_torch(nn.Linear(2, 2), torch.ones(3))
    with pytest.raises(ModelError, match=r"weight: .* on the device meta"):
        graph.from_torch(nn.Linear(2, 2, device="meta"), torch.ones(2, device="meta"))


def test_a_user_defines_operators():
    @torch.library.custom_op("tensorir_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    func = tensorir.parse("""
@T.prim_func
def triple(X: T.Buffer(("n",), "float32"), Y: T.Buffer(("n",), "float32")):
    for i in range(X.shape[0]):
        Y[i] = X[i] * 3""")
    x = torch.randn(5)
    operators = {
        "tensorir_test::triple": func,
        "aten::relu": lambda x: ops.elementwise("maximum", x, 0),
    }
    assert computed(check(lambda x: triple(x).relu_(), x, operators=operators)) == [
        "triple",
        "maximum",
    ]
    with pytest.raises(ModelError, match=r"gives float32\[1\], where PyTorch has float32\[5\]"):
        graph.from_torch(torch.relu, x, operators={"aten::relu": lambda x: ops.mean(x, [0], True)})


@pytest.mark.slow
def test_a_long_chain_of_views_needs_no_recursion():
    def f(x):
        view = y = x + 1
        for _ in range(1100):
            view = view.t()
        view[0] += 1
        return y, view

    check(f, torch.randn(2, 3))


@pytest.mark.slow
def test_a_built_model_keeps_its_state_and_its_assertions():
    def step(cache, new, at):
        torch._assert_async(new.isfinite().all(), "the values must be finite")
        cache[1, :, at] = new
        return cache[1].sum(1)

    model, new = with_state(step, 2, 3, 50), torch.randn(3, 1)
    built = graph.build(graph.from_torch(model, (new, torch.tensor([0]))), progress=False)
    for at in torch.tensor([[3], [-1]]):
        assert_same(built(new, at), model(new, at))
    with pytest.raises(KernelError, match="must be finite"):
        built(new / 0, at)
