"""The table of lowerings: ATen's operators in terms of `graph.ops`. Importing a module fills it."""

from tensorir.graph.frontends.torch.lowerings import (  # noqa: F401
    elementwise,
    indexing,
    normalizations,
    pooling,
    products,
    reductions,
    sequences,
    shapes,
)
from tensorir.graph.frontends.torch.lowerings.checks import assertion_updates, cannot_fail
from tensorir.graph.frontends.torch.lowerings.table import find

__all__ = ["assertion_updates", "cannot_fail", "find"]
