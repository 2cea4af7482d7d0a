"""Runs CUDA C on the host, and checks it as it runs.

`source` and `ptx` turn the text into C++ with the same lines, and `toolchain` compiles that against
the headers in include/. `device` runs it in a child process, whose sources are in machine/.
"""

from tensorir.simulate.cuda.device import Emulator
from tensorir.simulate.cuda.report import Counts, Emulation

__all__ = ["Counts", "Emulation", "Emulator"]
