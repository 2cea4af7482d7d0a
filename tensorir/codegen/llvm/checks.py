"""Emit the bounds check of a vector index."""

from tensorir.codegen.llvm import arithmetic
from tensorir.codegen.llvm.frame import Frame
from tensorir.codegen.llvm.writer import Value, when
from tensorir.ir import BOOL, INT64
from tensorir.runtime.cpu.abi import Failure


def check_lanes(
    frame: Frame, message: str, index: Value, extent: Value, mask: Value | None = None
) -> Value:
    """One comparison and one branch. A failure reports the first bad lane."""
    code, lanes = frame.code, index.dtype.lanes
    wide, extent = arithmetic.cast(INT64.with_lanes(lanes), index), arithmetic.cast(INT64, extent)
    is_bad = wide.view("uint64") >= extent.intrinsic("smax", 0).view("uint64").broadcast(lanes)
    # An inactive lane may hold anything, and LLVM treats a branch on such a value as unreachable.
    is_bad = (is_bad if mask is None else mask.select(is_bad, 0)).frozen()
    with when(code.call(BOOL, "@llvm.vector.reduce.or", [is_bad]), "outside", "inside"):
        positions = code.constants(range(lanes), INT64)
        first = code.call(INT64, "@llvm.vector.reduce.umin", [is_bad.select(positions, lanes)])
        value = code.value(INT64, f"extractelement {wide}, {first}")
        frame.require(code.constant(0, BOOL), Failure.BOUNDS, message, value, extent)
    return index
