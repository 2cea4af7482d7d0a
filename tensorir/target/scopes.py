"""The names of storage scopes. A scope may have a tag after a dot, as in "shared.dyn"."""

from __future__ import annotations

from tensorir.errors import did_you_mean
from tensorir.target import accelerator, plugins

_TAGGED = "global", "shared", "local", "warp"
_FRAGMENTS = tuple(
    f"{family}.{role}"
    for family in ("wmma", "mma")
    for role in ("matrix_a", "matrix_b", "accumulator")
)
# TVM's, for its other targets. A CPU treats them as ordinary memory, as it does "shared".
_OTHERS = "texture", "amx.tmm", "metal.simdgroup", *(f"m16n8k8.matrix{x}" for x in "ABC")


def is_scope(name: str) -> bool:
    """Whether some target has the scope. That includes every `Accelerator` defined so far."""
    if name.partition(".")[0] in _TAGGED or name in (*_FRAGMENTS, *_OTHERS):
        return True
    if name not in accelerator.defined_scopes:
        for installed in plugins.accelerator_names():
            plugins.find_accelerator(installed)
    return name in accelerator.defined_scopes


def scope_hint(name: str) -> str:
    known = *_TAGGED, "shared.dyn", *_FRAGMENTS, *sorted(accelerator.defined_scopes)
    return did_you_mean(name, known) or (
        'Common scopes are "global", "shared" and "local". '
        "An accelerator's scopes exist once its Memory objects do."
    )
