"""Tiny models as PyTorch exports them, and as onnxruntime's tools then rewrite them."""

import warnings

import pytest
from support.tools import needs_packages

pytestmark = [needs_packages("onnx", "onnxruntime", "torch", "transformers"), pytest.mark.slow]
pytest.importorskip("onnx")

from graph.onnx_import.models import check, floats, integers  # noqa: E402

from tensorir import graph  # noqa: E402

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}  # fmt: skip


def text(batch, length):
    mask = integers(0, 5, batch, length).clip(0, 1)
    mask[:, 0] = 1
    return {"input_ids": integers(1, 50, batch, length), "attention_mask": mask}


def step(batch, length):
    cache = floats(batch, 1, length + 3, 16)
    mask = text(batch, 2 * length + 3)["attention_mask"]
    return text(batch, length) | {"attention_mask": mask, "keys": cache, "values": -cache}


def image(batch, length):
    return {"pixel_values": floats(batch, 3, 16 + length, 16 + 3 * length)}


def sound(batch, length):
    return {"input_values": floats(batch, 41 * length)}


# fmt: off
ARCHITECTURES = {
    "Bert": (text, {"vocab_size": 50, **SMALL}),
    "GPT2": (text, {"vocab_size": 50, "use_cache": False, **SMALL}),
    "Llama": (step, {"vocab_size": 50, "num_key_value_heads": 1, **SMALL}),
    "ConvNext": (image, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "Wav2Vec2": (sound, {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 4, **SMALL}),
}
# fmt: on


def exported(name, folder, dynamo=False):
    """The path of a model with dynamic sizes, and inputs of two other sizes than its example's."""
    import torch
    import transformers

    inputs, options = ARCHITECTURES[name]
    example, other = inputs(2, 7), inputs(3, 4)
    torch.manual_seed(0)
    inner = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options))
    for parameter in inner.parameters():  # Biases start as zeros, which would hide their use.
        parameter.data += torch.randn_like(parameter) / 20

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *tensors):
            given = dict(zip(example, tensors, strict=True))
            if "keys" not in given:
                return self.inner(**given)[0]
            cache = transformers.DynamicCache()
            cache.update(given.pop("keys"), given.pop("values"), 0)
            return self.inner(**given, past_key_values=cache)[0], cache.layers[0].keys

    axes = {
        key: [n for n, size in enumerate(x.shape) if size != other[key].shape[n]]
        for key, x in example.items()
    }
    if dynamo:
        each = (dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
        how = {"dynamic_shapes": (tuple(each),)}
    else:
        how = {"dynamic_axes": {key: {n: f"{key}_{n}" for n in own} for key, own in axes.items()}}
    path, tensors = folder / "model.onnx", tuple(map(torch.from_numpy, example.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Positional().eval(), tensors, path, input_names=[*example], dynamo=dynamo, **how)  # fmt: skip
    return path, other, inputs(1, 9)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_traced_export_has_plain_shapes(name, tmp_path):
    g = check(*exported(name, tmp_path))
    assert not any(word in str(x.shape) for x in g.values() for word in ("min(", "max("))


@needs_packages("onnxscript")
def test_a_dynamo_export_with_a_cache(tmp_path):
    g = check(*exported("Llama", tmp_path, dynamo=True))
    assert g.results[1].shape[2] == g.inputs[0].shape[1] + g.inputs[2].shape[2]


def test_an_export_compiles(tmp_path):
    check(*exported("Bert", tmp_path), compiler=graph.build)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_export(form, tmp_path):
    from onnxruntime import quantization

    path, *calls = exported("ConvNext", tmp_path)
    quantised, unsigned = tmp_path / "quantised.onnx", quantization.QuantType.QUInt8

    class Samples(quantization.CalibrationDataReader):
        pending = iter(calls)

        def get_next(self):
            return next(self.pending, None)

    if form == "dynamic":
        quantization.quantize_dynamic(path, quantised, weight_type=unsigned)
    else:
        types = {"activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(path, quantised, Samples(), quantization.QuantFormat[form], **types)  # fmt: skip
    # A last bit can move a number to the next of its 256 levels.
    check(quantised, *calls, tolerance=0.1)
