"""The PyTorch importer and the `torch.compile` backend. Importing this package imports torch."""

from tensorir.graph.frontends.torch.exported import from_torch

__all__ = ["from_torch"]
