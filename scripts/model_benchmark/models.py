"""The models that are measured, as modules that take and return plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

TOKENS = 128
Case = tuple[nn.Module, tuple[Tensor, ...]]


class Block(nn.Module):
    """A residual block of ResNet-18, with the names of timm's checkpoint."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(filters), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(channels, filters, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(filters))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        pairs = (64, 64), (64, 128), (128, 256), (256, 512)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(channels, filters), Block(filters, filters))
            for channels, filters in pairs
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class FirstOutput(nn.Module):
    """A model of transformers, with its inputs by position."""

    def __init__(self, model: nn.Module, *names: str, **options: object) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


class Step(nn.Module):
    """Takes tokens and each layer's keys and values. Returns the logits, and the longer cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(tokens, cache=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def pretrained(kind: str, name: str) -> nn.Module:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def tokens(count: int) -> Tensor:
    return torch.randint(1000, 20000, (1, count))


def resnet18() -> Case:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model, (torch.randn(1, 3, 224, 224),)


def minilm() -> Case:
    model = pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    mask = torch.ones(1, TOKENS, dtype=torch.int64)
    return FirstOutput(model, "input_ids", "attention_mask"), (tokens(TOKENS), mask)


def prompt(name: str) -> Case:
    model = pretrained("AutoModelForCausalLM", name)
    return FirstOutput(model, "input_ids", use_cache=False), (tokens(TOKENS),)


def step(name: str) -> Case:
    model = pretrained("AutoModelForCausalLM", name)
    with torch.no_grad():
        layers = model(tokens(TOKENS), use_cache=True).past_key_values.layers
    return Step(model), (tokens(1), *(x.contiguous() for y in layers for x in (y.keys, y.values)))


def vision(kind: str, name: str) -> Case:
    return FirstOutput(pretrained(kind, name), "pixel_values"), (torch.randn(1, 3, 224, 224),)


def untrained(family: str) -> Case:
    """The family's default configuration, with PyTorch's own initial weights."""
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")())
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return FirstOutput(model, "pixel_values"), (torch.randn(1, 3, 224, 224),)


def whisper_encoder() -> Case:
    encoder = pretrained("AutoModel", "openai/whisper-tiny").encoder
    return FirstOutput(encoder, "input_features"), (torch.randn(1, 80, 3000),)


def wav2vec2() -> Case:
    model = pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    return FirstOutput(model, "input_values"), (torch.randn(1, 32000),)


MODELS: dict[str, Callable[[], Case]] = {
    "resnet18": resnet18,
    "minilm": minilm,
    "distilgpt2_prompt": partial(prompt, "distilbert/distilgpt2"),
    "distilgpt2_step": partial(step, "distilbert/distilgpt2"),
    "smollm2_step": partial(step, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "resnet50": partial(vision, "AutoModelForImageClassification", "microsoft/resnet-50"),
    "dinov2_small": partial(vision, "AutoModel", "facebook/dinov2-small"),
    "whisper_encoder": whisper_encoder,
    "wav2vec2": wav2vec2,
    "mobilenet_v2": partial(untrained, "MobileNetV2"),
    "convnext_tiny": partial(untrained, "ConvNext"),
}


def load(name: str) -> Case:
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    return module.eval(), inputs
