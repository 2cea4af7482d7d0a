"""Import ONNX models. The onnx package is an extra, so only the modules below import it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorir.errors import ModelError
from tensorir.graph.ir.values import Graph

__all__ = ["from_onnx"]


def from_onnx(
    path_or_model: Any,
    *,
    shapes: Mapping[str, int | Sequence[int | str]] | None = None,
    operators: Mapping[str, Any] | None = None,
) -> Graph:
    """Convert an ONNX file, its bytes or a `ModelProto`.

    `shapes` maps the name of a symbolic dimension to its size, or the name of an input to its
    shape, in which a string is a symbolic dimension. `operators` maps "Op" or "domain::Op" to a
    PrimFunc, or to a function `f(*values, **attributes)` that uses `graph.ops`. These take the
    place of built-in operators.

    Raises one `ModelError` that lists every node that cannot be converted.
    """
    require_onnx()
    from tensorir.graph.frontends.onnx import importer, loading, signature

    model = loading.load(path_or_model)
    inputs = signature.placeholders(model, shapes or {})
    return signature.as_graph(*importer.Importer(model, operators or {}).convert_general(inputs))


def require_onnx() -> None:
    try:
        import onnx  # noqa: F401
    except ImportError:
        hint = "Install it with: pip install tensorir[onnx]"
        raise ModelError("reading an ONNX model needs the onnx package", hint=hint) from None
