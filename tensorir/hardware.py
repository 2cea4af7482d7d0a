"""What a plug-in uses to describe an accelerator, and to write its schedule rules."""

from tensorir.auto.accelerator import Parts, Product, Stage
from tensorir.schedule import BlockRV, LoopRV
from tensorir.simulate.accelerator import Simulation
from tensorir.target.accelerator import Accelerator, ComputeUnit, CopyEngine, Memory

__all__ = [
    "Accelerator",
    "BlockRV",
    "ComputeUnit",
    "CopyEngine",
    "LoopRV",
    "Memory",
    "Parts",
    "Product",
    "Simulation",
    "Stage",
]
