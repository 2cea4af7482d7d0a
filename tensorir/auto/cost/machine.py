"""The parameters of a CPU from which every cost is computed. Times are in cycles of one core."""

from __future__ import annotations

from dataclasses import dataclass

from tensorir.ir import DType
from tensorir.runtime import num_threads
from tensorir.target import Target
from tensorir.target.system import cache_sizes

LINE, PAGE = 64, 4096  # bytes. Addresses a page apart fall in one set of a cache.

_TASKS_PER_CORE = 8  # enough for load balancing when one core falls behind
_USUAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 16 << 20}


@dataclass(frozen=True)
class Machine:
    """The sizes come from the target and the host. The rates are those of most recent cores."""

    target: Target
    cores: int
    l1: int  # bytes of data cache for one core
    l2: int
    l3: int = _USUAL_CACHES[3]  # for all cores

    fma_ports: int = 2  # vector multiply-adds that start in a cycle
    vector_ports: int = 3  # vector operations of any kind
    load_ports: int = 2
    issue_width: int = 5  # instructions of any kind
    fma_latency: int = 4
    l1_ways: int = 8
    l2_bandwidth: int = 32  # bytes in a cycle, for one core
    l3_bandwidth: int = 12
    memory_bandwidth: int = 5
    streams: int = 12  # the sequences of addresses that the hardware prefetcher follows
    stream_start: int = 256  # the bytes that could arrive while it picks one up
    memory_start: int = 768  # the same, for a stream from main memory
    branch_miss: int = 16
    launch: int = 4000  # starting and ending a parallel loop

    @staticmethod
    def of(target: Target) -> Machine:
        """A CPU other than the host is assumed to have typical cache sizes."""
        sizes = _USUAL_CACHES | ({} if target.host_mismatch else cache_sizes())
        return Machine(target, target.num_cores or num_threads(), sizes[1], sizes[2], sizes[3])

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
        return max(self.vector_bytes // max(dtype.bytes, 4 if dtype.is_float else 1), 1)

    def far_bandwidth(self, working_set: float) -> int:
        """The rate at which data that is not in L2 arrives."""
        return self.l3_bandwidth if working_set <= self.l3 // 2 else self.memory_bandwidth
