"""`torch.compile(backend="tensorir")`."""

import copy
import ctypes
import gc
import mmap
import os
import warnings
import weakref
from contextlib import suppress

import numpy as np
import pytest
from support.tools import needs_packages

from tensorir import graph
from tensorir.graph.ir.operators import FuncCall

with suppress(ImportError):
    import torch
    from graph.torch_import.running import Evaluator, assert_same, with_state
    from torch import nn

    from tensorir.graph.frontends.torch.write_watch import Watch

pytestmark = needs_packages("torch")


@pytest.fixture(autouse=True)
def inference():
    """A warning means that something ran in PyTorch."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tensorir")
        yield
    torch.compiler.reset()


@pytest.fixture
def evaluated(monkeypatch):
    """The graphs that the backend builds. The evaluator runs them, which takes less time."""
    graphs = []
    monkeypatch.setattr(graph, "build", lambda g: graphs.append(g) or Evaluator(g), raising=False)
    return graphs


def compiled(function, **options):
    return torch.compile(function, backend="tensorir", **options)


def small_model(width=40):
    return nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.GELU()).eval()


WIDE = mmap.PAGESIZE // 4  # A row of weights is then as long as a page.


@pytest.fixture
def watched():
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        start = np.frombuffer(memory, "uint8").ctypes.data
        if obstacle := Watch({0: range(start, start + len(memory))}).obstacle:
            pytest.skip(f"needs Linux 6.7 and userfaultfd: {obstacle}")


def test_a_model_is_compiled():
    model, x = small_model(), torch.randn(3, 40)
    fast = compiled(model, options={"target": "llvm", "trials": 0, "progress": False})
    assert_same(fast(x), model(x))


def test_an_unsupported_operator_runs_in_pytorch(evaluated):
    def f(x):
        y = torch.linalg.cholesky(x @ x.T + torch.eye(3)).T
        return (y[1:].relu() + x[:2]).digamma().digamma(), y

    x = torch.rand(3, 3)
    with pytest.warns(UserWarning, match="tensorir") as caught:
        assert_same(compiled(f)(x), f(x))
    (warning,) = (str(x.message) for x in caught if "tensorir" in str(x.message))
    assert "aten::linalg_cholesky_ex" in warning and warning.count("aten::digamma") == 1
    assert len(evaluated) == 2


def test_gradients_are_right(evaluated):
    model, x = small_model().train(), torch.randn(3, 40)
    twin = copy.deepcopy(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        compiled(model)(x).square().sum().backward()
        twin(x).square().sum().backward()
    assert_same(*([[p.grad for p in m.parameters()], [*m.buffers()]] for m in (model, twin)))


def replace_data(model):
    model[0].weight.data = model[0].weight * 2


def replace_parameter(model):
    model[0].bias = nn.Parameter(torch.randn(8))


def write_through_numpy(model):
    model[0].weight.detach().numpy()[5, 11] += 1


def offload_and_reload(model):
    storage, values = model[0].weight.untyped_storage(), model[0].weight + 1
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    model[0].weight.data.copy_(values)


CHANGES = [
    lambda model: model[0].weight[3, 7].add_(5),
    lambda model: model.load_state_dict(small_model(WIDE).state_dict()),
    lambda model: model[0].weight.data[0, 0].add_(3),
    lambda model: model[0].weight.data[-1, -1].add_(3),
    lambda model: model[1].running_mean.add_(1),
    replace_data,
    replace_parameter,
    offload_and_reload,
    write_through_numpy,  # It is last because it makes the tensor unresizable.
]


def test_weights_are_constants_but_never_stale(watched, evaluated, monkeypatch):
    monkeypatch.setattr("tensorir.graph.frontends.torch.parts._MAX_BUILDS", 99)
    model, x = small_model(WIDE), torch.randn(3, WIDE)
    fast = compiled(model)
    for change in (lambda model: None), *CHANGES:
        change(model)
        assert_same([fast(x), fast(x)], [model(x)] * 2)
    assert [len(g.inputs) for g in evaluated] == [1] * (1 + len(CHANGES))


def test_a_write_through_an_old_pointer_is_seen(watched, evaluated, tmp_path):
    model, x = small_model(WIDE), torch.randn(3, WIDE)
    row = (ctypes.c_float * WIDE).from_address(model[0].weight[4].data_ptr())
    fast = compiled(model)
    assert_same([fast(x), fast(x)], [model(x)] * 2)
    row[9] = 100
    assert_same([fast(x), fast(x)], [model(x)] * 2)
    np.ones(WIDE, "float32").tofile(tmp_path / "row")
    with open(tmp_path / "row", "rb", buffering=0) as file:
        file.readinto(row)  # Here the operating system writes.
    assert_same([fast(x), fast(x)], [model(x)] * 2)
    assert [len(g.inputs) for g in evaluated] == [1] * 3
    assert model[0].weight.requires_grad_(False).resize_(16, WIDE).fill_(1).sum() == 16 * WIDE


def test_a_write_is_seen_by_every_graph_and_a_read_by_none(watched, evaluated, tmp_path):
    torch.save(small_model(WIDE).state_dict(), tmp_path / "weights.pt")
    model, x = small_model(WIDE), torch.randn(3, WIDE)
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    first, second = compiled(lambda x: model(x) + 1), compiled(lambda x: model(x) * 2)
    for change in lambda w: None, lambda w: w.data_ptr(), lambda w: w.data[2, 9].add_(3):
        change(model[0].weight)
        assert_same([first(x), second(x)], [model(x) + 1, model(x) * 2])
    assert [len(g.inputs) for g in evaluated] == [1] * 4


@pytest.mark.parametrize("shared", [False, True])
def test_a_weight_that_is_mapped_from_a_file_follows_eager(watched, evaluated, tmp_path, shared):
    model, x, path = small_model(WIDE), torch.randn(3, WIDE), tmp_path / "weights"
    editor = np.memmap(path, "float32", "w+", shape=(8, WIDE))
    editor[:] = 0.5
    os.utime(path, (0, 0))
    model[0].weight.data = torch.from_file(str(path), shared, 8 * WIDE).view(8, WIDE)
    fast = compiled(model)
    assert_same(fast(x), before := model(x))
    editor[3] = 1
    assert_same(fast(x), model(x))
    np.full((8, WIDE), -1, "float32").tofile(path)
    assert not torch.equal(model(x), before)
    assert_same(fast(x), model(x))
    assert [len(g.inputs) for g in evaluated] == ([2] if shared else [1, 1])


def test_weights_may_overlap_and_their_neighbours_may_change(watched, evaluated):
    model = nn.Sequential(nn.Linear(WIDE, 4), nn.Linear(4, WIDE), nn.Linear(WIDE, 16))
    memory, x = torch.randn(16 * WIDE + 2), torch.randn(3, WIDE)
    model[2].weight.data = memory[1:-1].view(16, WIDE)
    model[0].weight.data = model[2].weight.data[6:10]
    fast = compiled(model)
    for at, builds in (0, 1), (-1, 1), (8 * WIDE, 2), (0, 2), (1, 3):
        memory[at] += 9
        assert_same(fast(x), model(x))
        assert len(evaluated) == builds


def test_a_weight_that_is_changed_and_restored_during_a_build(monkeypatch):
    def build(g):
        model[0].bias += 1
        made = original(g)
        model[0].bias.copy_(saved)
        return made

    model, x, original = small_model(), torch.randn(3, 40), graph.build
    saved, fast = model[0].bias.clone(), compiled(model)
    monkeypatch.setattr(graph, "build", build)
    assert_same([fast(x), fast(x)], [model(x)] * 2)


def test_weights_can_be_swapped(evaluated):
    model, x = small_model(), torch.randn(3, 40)
    fast = compiled(model)
    fast(x)
    torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.randn(8)))
    assert_same(fast(x), model(x))


def test_weights_that_seldom_change_stay_constants(evaluated, monkeypatch):
    monkeypatch.setattr("tensorir.graph.frontends.torch.parts._ENOUGH_CALLS", 2)
    model, x = small_model(), torch.randn(3, 40)
    fast = compiled(model)
    for _ in range(5):
        model[0].bias += 1
        assert_same([fast(x), fast(x)], [model(x)] * 2)
    assert [len(g.inputs) for g in evaluated] == [1] * 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_use_its_parents_record(watched):
    array = np.zeros(8 * mmap.PAGESIZE, "uint8")
    spans = {0: range(array.ctypes.data, array.ctypes.data + array.size)}
    watch = Watch(spans)
    if not (child := os.fork()):
        try:
            array[array.size // 2] = 1
            os._exit(int(watch.changed([0]) != {0} or bool(Watch(spans).changed([0]))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert not watch.changed([0])


def test_weights_that_cannot_be_watched_are_inputs_unless_frozen(evaluated, monkeypatch):
    monkeypatch.setattr("tensorir.graph.frontends.torch.write_watch._USERFAULTFD", {})
    monkeypatch.setattr("tensorir.graph.frontends.torch.write_watch._watches", weakref.WeakSet())
    model, x = small_model(WIDE), torch.randn(3, WIDE)
    fast = compiled(model)
    with pytest.warns(UserWarning, match="cannot be detected here"):
        fast(x)
    write_through_numpy(model)
    assert_same(fast(x), model(x))
    assert_same(compiled(model, options={"freezing": True})(x), model(x))
    assert [len(g.inputs) for g in evaluated] == [2, 1]


def test_a_weight_that_keeps_changing_becomes_an_input(evaluated):
    model, x = small_model(), torch.randn(3, 40)
    fast = compiled(model)
    for _ in range(10):
        model[0].bias += 1
        assert_same(fast(x), model(x))
    assert [len(g.inputs) for g in evaluated] == [1, 1, 1, 2]


def test_instances_share_code_but_not_weights(evaluated):
    f, x = compiled(lambda model, x: model(x)), torch.randn(3, 40)
    models = [small_model() for _ in range(6)]
    for model in models[:2] * 2:
        assert_same(f(model, x), model(x))
    assert len(evaluated) == 2
    for model in models * 2:
        assert_same(f(model, x), model(x))
    assert len(evaluated) <= 5


@pytest.mark.slow
def test_a_build_is_freed_with_any_of_its_weights(monkeypatch):
    builds, build = weakref.WeakSet(), graph.build
    monkeypatch.setattr(graph, "build", lambda g: builds.add(made := build(g)) or made)
    model, x = small_model(WIDE), torch.randn(3, WIDE)
    with warnings.catch_warnings(action="ignore"):
        compiled(model)(x)
    storage = weakref.ref(model[1].bias.untyped_storage())
    assert len(builds) == 1
    model[1].bias.data = torch.zeros(8)
    gc.collect()
    gc.collect()
    assert storage() is None and not builds


@pytest.mark.slow
def test_weights_from_inference_mode_are_watched_too(evaluated):
    with torch.inference_mode():
        model, x = small_model(), torch.randn(3, 40)
        fast = compiled(model)
        fast(x)
        model[0].weight[3, 7] += 5
        assert_same(fast(x), model(x))
    assert len(evaluated) == 2


@pytest.mark.slow
def test_one_build_serves_every_size():
    def f(x, n, scale):
        y = (x.reshape(-1)[1:] * scale + n).cumsum(0)
        return y.digamma().neg(), y.shape[0] + n

    fast = compiled(f, dynamic=True, options={"progress": False})
    with pytest.warns(UserWarning, match="digamma"):
        fast(torch.rand(2, 3), 5, 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        args = torch.rand(7, 4), 9, 1.5
        assert_same(fast(*args), f(*args))
        args = torch.rand(7, 4) + 9, -2, 1.5
        with pytest.warns(UserWarning, match="this call runs in PyTorch"):
            assert_same(fast(*args), f(*args))


@pytest.mark.slow
def test_strides_aliases_and_writes_are_as_in_eager_mode():
    def f(x, image):
        y = x.mul_(2) + 1
        return y, y[1:].T, x[0], image.relu_().sin(), y.clone()

    def arguments():
        torch.manual_seed(0)
        return torch.randn(4, 6)[:, ::2], torch.randn(2, 3, 4, 5).to(
            memory_format=torch.channels_last
        )

    mine, theirs = arguments(), arguments()
    results, expected = compiled(f, options={"progress": False})(*mine), f(*theirs)
    assert [x.stride() for x in results] == [x.stride() for x in expected]
    for each in results, expected:
        each[0].add_(1)
        each[2].add_(1)
    assert_same([results, mine], [expected, theirs])


@pytest.mark.slow
def test_a_cache_is_written_in_place(evaluated):
    def step(cache, new, at):
        cache[1, :, at] = new
        return cache[1].sum(1)

    model, new = with_state(step, 2, 3, 50), torch.randn(3, 1)
    twin, fast = copy.deepcopy(model), compiled(model)
    for at in torch.tensor([[3], [4]]):
        assert_same([fast(new, at), model.state], [twin(new, at), twin.state])
    (g,) = evaluated
    ((cache, updated),) = g.updates
    assert isinstance(updated.op, FuncCall) and updated.operands[0] is cache


@pytest.mark.slow
def test_other_devices_and_random_numbers_are_left_to_pytorch(evaluated):
    def f(x, other):
        return (x + 1) * torch.rand_like(x), other.sin()

    args = torch.ones(3), torch.ones(2, device="meta")
    with pytest.warns(UserWarning, match=r"aten::rand_like .*aten::sin \(on the device meta\)"):
        torch.manual_seed(0)
        result, other = compiled(f)(*args)
    torch.manual_seed(0)
    assert_same(result, f(*args)[0])
    assert other.is_meta


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer(evaluated, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    for masks in {}, {"src_key_padding_mask": padding}, {"src_mask": torch.ones(3, 3).triu(1) > 0}:
        assert_same(compiled(layer, dynamic=False)(x, **masks), layer(x, **masks))
    assert len(evaluated) == 3


@pytest.mark.slow
def test_channels_last(evaluated):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    )
    model, x = model.to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)
    assert_same(compiled(model)(x), model(x))
    assert len(evaluated) == 1


@pytest.mark.slow
def test_a_graph_without_inputs():
    def f():
        return torch.arange(5).bfloat16() * 2

    assert_same(compiled(f, options={"progress": False})(), f())


def test_a_misspelt_option_is_an_error():
    with pytest.raises(Exception, match="has no option 'trails'"):
        compiled(torch.relu, options={"trails": 3})(torch.ones(2))
