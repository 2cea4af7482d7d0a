"""Load an exported model."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

import numpy as np

from tensorir.artifact import elf
from tensorir.artifact.package import Damaged, Newer
from tensorir.driver.load import loading, open_library, read_library
from tensorir.errors import TensorIRError
from tensorir.graph.runtime import weights_file
from tensorir.graph.runtime.interface import ModelInterface
from tensorir.graph.runtime.model import Model, NativeRunner
from tensorir.ir.arrays import Array
from tensorir.runtime.call.torch_tensors import uncompiled


@uncompiled
def load(path: str | os.PathLike[str]) -> Model:
    """Load the library that `model.export_library` wrote, and map the weights beside it.

    A library contains machine code, so load only one that you trust.
    """
    data = read_library(path, "graph.load")
    with loading(str(path)):
        contents = elf.package_in(data).contents
        if (stored := contents.get("model")) is None:
            raise Damaged("it holds kernels and not a model; tensorir.load_module loads those")
        if (version := stored["version"]) > (known := weights_file.VERSION):
            raise Newer(f"it has model format {version}, and this tensorir reads up to {known}")
        interface = ModelInterface.from_json(stored)
        weights = _mapped(Path(path).with_suffix(weights_file.SUFFIX), interface)
        library, pool = open_library(data, contents)
    (main,) = contents["functions"].values()
    return Model(interface, weights, NativeRunner(interface, library, main["symbol"], pool))


def _mapped(path: Path, interface: ModelInterface) -> Array:
    expected = interface.weights_bytes
    try:
        with path.open("rb") as file:
            tag = file.read(weights_file.TAG_OFFSET + weights_file.TAG_LENGTH)
            if tag[weights_file.TAG_OFFSET :] != interface.tag.encode():
                raise Damaged(f"{path} does not hold the weights that were exported with it")
            if (size := os.fstat(file.fileno()).st_size) != expected:
                raise Damaged(f"its weights have {expected:,} bytes, but {path} has {size:,}")
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        cause = f"cannot read the weights {path}: {error.strerror or error}"
        raise TensorIRError(cause, hint="They must stay beside the library.") from None
