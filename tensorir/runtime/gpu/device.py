"""The little that running a program needs of a GPU, or of something that stands in for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorir.artifact.device_program import Launch

Memory: TypeAlias = Any  # whatever a device's `allocate` returns
Bytes: TypeAlias = NDArray[np.uint8]  # contiguous, with one axis


class Device(Protocol):
    """A device with one program loaded. Operations take effect in the order of the calls."""

    def allocate(self, size: int, name: str) -> Memory:
        """Unwritten bytes, aligned to 256. The size may be 0; the name is for messages."""

    def free(self, memory: Memory) -> None: ...

    def upload(self, memory: Memory, data: Bytes) -> None: ...

    def download(self, data: Bytes, memory: Memory) -> None:
        """Returns when the bytes have arrived."""

    def launch(
        self,
        launch: Launch,
        grid: tuple[int, int, int],
        dynamic_shared_bytes: int,
        args: Sequence[Memory | np.generic],
    ) -> None:
        """`args` has a value for each of the launch's own, and then the status if it reports."""
