"""The CPU parameters that the rules use."""

from __future__ import annotations

from dataclasses import dataclass

from tensorir.ir import DType
from tensorir.runtime import num_threads
from tensorir.target import Target
from tensorir.target.system import cache_sizes

_TASKS_PER_CORE = 8  # enough for load balancing when one core falls behind
_USUAL_CACHES = {1: 32 << 10, 2: 512 << 10}


@dataclass(frozen=True)
class Machine:
    target: Target
    cores: int
    l1: int  # bytes of data cache for one core
    l2: int

    @staticmethod
    def of(target: Target) -> Machine:
        """A CPU other than the host is assumed to have typical cache sizes."""
        sizes = _USUAL_CACHES | ({} if target.host_mismatch else cache_sizes())
        return Machine(target, target.num_cores or num_threads(), sizes[1], sizes[2])

    @property
    def enough_tasks(self) -> int:
        return self.cores * _TASKS_PER_CORE

    @property
    def vector_bytes(self) -> int:
        return self.target.vector_bits // 8

    @property
    def registers(self) -> int:
        return self.target.vector_registers

    def lanes(self, dtype: DType) -> int:
        """Half-precision floats are computed as single ones."""
        return self.vector_bytes // max(dtype.bytes, 4 if dtype.is_float else 1)
