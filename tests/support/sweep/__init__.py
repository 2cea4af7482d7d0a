"""The sweep of vectorized casts that scripts/sweep_vectors.py runs.

`kernels` writes the programs, `values` computes inputs and expected results with numpy, and
`runner` compiles the programs and has driver.c run them between inaccessible pages.
"""

from support.sweep.kernels import TYPES, Kernel, kernels_for
from support.sweep.runner import PLATFORMS, Report, Sweep, Unavailable

__all__ = ["PLATFORMS", "TYPES", "Kernel", "Report", "Sweep", "Unavailable", "kernels_for"]
