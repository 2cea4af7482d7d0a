"""Targets: descriptions of the CPUs, GPUs and accelerators that code is built for."""

from tensorir.target.target import Target, TargetSpec

__all__ = ["Target", "TargetSpec"]
