"""The format of an exported model's weights: a safetensors file that is used in place.

The same bytes are the weights of a model in memory. The safetensors library cannot write them,
because it neither keeps the order of the tensors nor aligns them to cache lines; here the gaps are
tensors named "padding".
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorir.errors import BuildError
from tensorir.graph.runtime.model import ALIGNMENT
from tensorir.ir import DType

VERSION = 1  # of an exported model: its interface, its main function and its weights
SUFFIX = ".safetensors"
TAG_LENGTH = 16
_BEFORE_TAG = '{"__metadata__":{"tensorir_layout":"'
TAG_OFFSET = 8 + len(_BEFORE_TAG)

_DTYPES = {
    "bool": "BOOL", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip


class Entry(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]


class Layout(NamedTuple):
    header: bytes
    offsets: list[int]  # of each entry, from the start of the file
    size: int


def lay_out(entries: Sequence[Entry], tag: str) -> Layout:
    listed: dict[str, object] = {
        "__metadata__": {"tensorir_layout": tag, "tensorir_version": str(VERSION)}
    }
    starts, end = [], 0

    def add(name: str, dtype: str, shape: Sequence[int], size: int) -> int:
        listed[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        return end + size

    for number, (name, dtype, shape) in enumerate(entries):
        if gap := -end % ALIGNMENT:
            end = add(f"padding.{number}", "U8", [gap], gap)
        starts.append(end)
        # Other 8-bit floats have no name in the format, and are listed as bytes.
        end = add(name, _DTYPES.get(dtype, "U8"), shape, math.prod(shape) * dtype.bytes)
    text = json.dumps(listed, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    header = struct.pack("<Q", len(text)) + text
    return Layout(header, [len(header) + start for start in starts], len(header) + end)


def require_ours(path: Path) -> None:
    """Exporting must not replace a checkpoint that happens to have the same name."""
    if not path.is_file():
        return
    with suppress(OSError), path.open("rb") as file:
        if file.read(TAG_OFFSET)[8:] == _BEFORE_TAG.encode():
            return
    cause = f"the weights would replace {path}, which tensorir did not write"
    raise BuildError(cause, hint="Export under another name, or move that file.")
