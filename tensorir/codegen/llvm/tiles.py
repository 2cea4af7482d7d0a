"""Request the permission that Linux requires before a process uses AMX."""

from tensorir.codegen.llvm.writer import Function, Value
from tensorir.ir import INT32

REFUSAL = (
    "Linux refused the use of AMX (arch_prctl ARCH_REQ_XCOMP_PERM), as it does in some sandboxes "
    "and if a thread's signal stack is too small; schedule and build with -mattr=-amx-tile"
)


def needs_permission(code: Function, intrinsic: str) -> bool:
    """Only ldtilecfg needs the check, since it precedes every other tile instruction."""
    target = code.module.target
    is_linux_on_x86 = target.arch == "x86_64" and "linux" in target.machine.triple
    return intrinsic == "llvm.x86.ldtilecfg" and is_linux_on_x86


def is_permitted(code: Function) -> Value:
    """Emit a request for the permission, which is skipped once it has been granted."""
    code.module.support.add("tiles")
    return code.call_c(INT32, "tensorir_request_tiles", attributes="nounwind").compare("!=", 0)
