"""Small random models, compiled and compared with eager PyTorch."""

from contextlib import suppress

import pytest
from support.tools import needs_packages

from tensorir import graph

with suppress(ImportError):
    import torch
    from graph.torch_import.running import assert_same, runner
    from torch import nn
    from torch.export import Dim
    from torch.nn import functional as F

pytestmark = [needs_packages("torch", "transformers"), pytest.mark.slow]

LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**LAYERS, "vocab_size": 64, "max_position_embeddings": 64, "pad_token_id": 0}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
SEQUENCES = {
    "vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "use_cache": False,
}  # fmt: skip


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def model_of(name, options, dtype="float32", head="AutoModel"):
    """Every weight is disturbed, since biases and running means start as zeros."""
    import transformers

    config = transformers.AutoConfig.for_model(name, **options)
    model = getattr(transformers, head).from_config(config).eval()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * (0.01 if "running_var" in key else 0.1)
    return model.to(getattr(torch, dtype))


def check(model, calls, shapes=None, compiles=True):
    """One build serves all the calls. Each is a dict of keyword arguments."""
    built = runner(graph.from_torch(model, calls[0], shapes), compiles)
    for given in calls:
        assert_same(built(*given.values()), model(**given))


def tokens(batch, length):
    return torch.randint(3, 64, (batch, length))


@pytest.mark.parametrize(
    "name, options, dtype, is_dynamic",
    [
        ("bert", {}, "float32", True),
        ("distilbert", {"hidden_dim": 48}, "float16", False),
        ("mpnet", {}, "float32", False),
        (
            "deberta-v2",
            {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
            "float32",
            False,
        ),
    ],
)
def test_encoder(name, options, dtype, is_dynamic):
    def call(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[0, length // 2 + 1 :] = 0
        return {"input_ids": tokens(batch, length), "attention_mask": mask}

    axes = {0: Dim("batch"), 1: Dim("length", max=64)}
    calls = [call(2, 7), *[call(1, 1), call(3, 21)] * is_dynamic]
    check(model_of(name, TEXT | options, dtype), calls, (axes, axes) if is_dynamic else None)


def decoding_step(model):
    import transformers

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, keys, values):
            cache = transformers.DynamicCache()
            cache.update(keys, values, 0)
            logits = self.model(ids, past_key_values=cache, use_cache=True).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    return Step()


@pytest.mark.parametrize(
    "name, options, dtype, is_dynamic",
    [
        ("gpt2", TEXT, "float32", False),
        ("llama", GROUPED, "float32", True),
        ("qwen3", GROUPED, "bfloat16", False),
        (
            "gemma2",
            {**GROUPED, "sliding_window": 4, "attn_implementation": "eager"},
            "float32",
            False,
        ),
        ("mixtral", {**GROUPED, "num_local_experts": 4}, "float32", False),
    ],
)
def test_decoder_with_a_cache(name, options, dtype, is_dynamic):
    def call(batch, length, past):
        shape = batch, options.get("num_key_value_heads", 4), past, 8
        keys, values = (torch.randn(shape).to(getattr(torch, dtype)) for _ in "kv")
        return {"ids": tokens(batch, length), "keys": keys, "values": values}

    batch, length, past = Dim("batch"), Dim("length", max=32), Dim("past", max=32)
    shapes = {0: batch, 1: length}, {0: batch, 2: past}, {0: batch, 2: past}
    calls = [call(2, 3, 5), *[call(1, 9, 0), call(1, 1, 9)] * is_dynamic]
    model = decoding_step(model_of(name, options, dtype, "AutoModelForCausalLM"))
    check(model, calls, shapes if is_dynamic else None)


@pytest.mark.parametrize(
    "name, options",
    [
        ("t5", {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "use_cache": False}),
        ("bart", SEQUENCES),
    ],
)  # fmt: skip
def test_encoder_and_decoder(name, options):
    check(model_of(name, options), [{"input_ids": tokens(2, 6), "decoder_input_ids": tokens(2, 6)}])


@pytest.mark.parametrize(
    "name, options, dtype, is_dynamic",
    [
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}, "float32", True),
        ("vit", {**LAYERS, "image_size": 32, "patch_size": 8}, "bfloat16", False),
        ("convnext", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}, "float32", False),
        ("swin", {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}, "float32", False),
    ],
)  # fmt: skip
def test_vision(name, options, dtype, is_dynamic):
    images = torch.randn(2, 3, 32, 32).to(getattr(torch, dtype))
    calls = [{"pixel_values": x} for x in (images, *[images[:1]] * is_dynamic)]
    check(model_of(name, options, dtype), calls, ({0: Dim("batch")},) if is_dynamic else None)


def test_whisper():
    model = model_of("whisper", {**SEQUENCES, "num_mel_bins": 8, "max_source_positions": 10})
    check(model, [{"input_features": torch.randn(1, 8, 20), "decoder_input_ids": tokens(1, 4)}])


def test_wav2vec2():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    calls = [{"input_values": torch.randn(1, n)} for n in (200, 333)]
    check(model_of("wav2vec2", LAYERS | convolutions | positions), calls, ({1: Dim.AUTO},))


def test_u_net():
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(
                nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(True)
            )
            self.up, self.out = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(28, 2, 1)

        def forward(self, x):
            small = F.max_pool2d(large := self.down(x), 2)
            resized = (
                F.interpolate(small, scale_factor=2, mode=x) for x in ("nearest", "bilinear")
            )
            return self.out(torch.cat([large, self.up(small), *resized], 1))

    check(UNet(), [{"x": torch.randn(1, 3, 8, 12)}])


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_recurrent_layers(layer):
    model = getattr(nn, layer)(8, 6, 2, bidirectional=True, batch_first=True)
    check(model, [{"input": torch.randn(2, 3, 8)}], compiles=False)


def test_a_transformer_through_torch_compile():
    model, ids = model_of("llama", GROUPED, head="AutoModelForCausalLM"), tokens(1, 5)
    fast = torch.compile(model, backend="tensorir", fullgraph=True, options={"progress": False})
    assert_same(fast(ids).logits, model(ids).logits)
    torch.compiler.reset()
