"""The converters, by subject. A standard operator that has none is expanded from its function."""

from tensorir.graph.frontends.onnx.converters import (  # noqa: F401
    attention,
    casts,
    control_flow,
    convolution,
    elementwise,
    indexing,
    microsoft,
    quantization,
    recurrent,
    reductions,
    sampling,
    shapes,
    signals,
)
from tensorir.graph.frontends.onnx.nodes import CONVERTERS

__all__ = ["CONVERTERS", "REFUSED"]

_REASONS = {
    "the shape of its result depends on data": "Compress NonMaxSuppression NonZero Unique",
    "random numbers are not supported": (
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
    ),
    "strings are not supported": "RegexFullMatch StringConcat StringNormalizer StringSplit",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
