"""Calling compiled code. Nothing here imports LLVM."""

from tensorir.runtime.call.kernel import Kernel, always_raises
from tensorir.runtime.call.signature import Signature
from tensorir.runtime.call.timing import Timing
from tensorir.runtime.cpu.abi import Library, support_source
from tensorir.runtime.cpu.function import CompiledFunction, is_brief
from tensorir.runtime.cpu.thread_pool import ThreadPool, num_threads

__all__ = [
    "CompiledFunction",
    "Kernel",
    "Library",
    "Signature",
    "ThreadPool",
    "Timing",
    "always_raises",
    "is_brief",
    "num_threads",
    "support_source",
]
