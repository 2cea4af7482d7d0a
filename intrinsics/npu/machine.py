"""The memories and units. The speeds are plausible for such a chip; none was measured on one.

global --load--> l1 --feed--> l0a, l0b --cube--> l0c --drain--> ub --store--> global
global --load--> ub --vector--> ub
"""

from tensorir.hardware import Accelerator, ComputeUnit, CopyEngine, Memory

KIB = 1024
SIDE = 16  # the side of the cube unit's tile

MACHINE = Accelerator(
    "npu",
    memories=[
        Memory("l1", 1024 * KIB, alignment=32),
        Memory("l0a", 64 * KIB, alignment=512),
        Memory("l0b", 64 * KIB, alignment=512),
        Memory("l0c", 256 * KIB, alignment=1024),
        Memory("ub", 256 * KIB, alignment=32),
    ],
    units=[
        CopyEngine("load", [("global", "l1"), ("global", "ub")], speed=64, setup=2),
        CopyEngine("feed", [("l1", "l0a"), ("l1", "l0b")], speed=512),
        CopyEngine("drain", [("l0c", "ub")], speed=256),
        CopyEngine("store", [("ub", "global")], speed=64, setup=2),
        ComputeUnit("cube", ["l0a", "l0b", "l0c"], speed=2 * SIDE**3, only_intrinsics=True),
        ComputeUnit("vector", ["ub"], speed=128),
        ComputeUnit("scalar", ["global"], speed=1, setup=8),
    ],
)
