"""The CPU that this process runs on."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from tensorir.target import system

# Arm extensions that LLVM knows from the CPU's name alone. Linux's name -> LLVM's.
_ARM_EXTENSIONS = {
    "asimddp": "dotprod",
    "asimdhp": "fullfp16",
    "asimdfhm": "fp16fml",
    "asimdrdm": "rdm",
    "bf16": "bf16",
    "i8mm": "i8mm",
    "sve": "sve",
    "sve2": "sve2",
    "sme": "sme",
}


class Host(NamedTuple):
    triple: str
    cpu: str
    features: Mapping[str, bool]  # every feature that can be detected -> whether the CPU has it


@cache
def host() -> Host:
    system.require_package("llvmlite.binding")
    import llvmlite.binding as llvm  # Loading LLVM is slow, and naming a Target does not need it.

    triple = llvm.get_process_triple()
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # Not supported on every OS. The CPU's name then implies the features.
        features = {}
    if triple.startswith(("aarch64", "arm64")):
        features = {"neon": True, **_arm_extensions(), **features}
    if features.get("amx-tile") and system.IS_LINUX and not system.supports_amx():
        features |= {name: False for name in features if name.startswith("amx-")}
    return Host(triple, llvm.get_host_cpu_name(), features)


def _arm_extensions() -> dict[str, bool]:
    flags = system.cpu_flags()
    if "asimd" not in flags:  # Under an emulator, these are the flags of the real machine.
        return {}
    return {feature: flag in flags for flag, feature in _ARM_EXTENSIONS.items()}
