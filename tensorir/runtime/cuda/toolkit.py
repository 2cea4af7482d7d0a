"""Finding NVIDIA's headers and programs, in its wheels or in an installed toolkit."""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
from pathlib import Path

from tensorir.target import system


def _wheels() -> list[Path]:
    """CUDA 13's wheels all unpack to nvidia/cu13. Each of CUDA 12's has a folder of its own."""
    spec = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _toolkits() -> list[Path]:
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parents[1]))
    return [Path(root) for root in (*roots, system.CUDA_HOME) if root]


def include_folders(major: int) -> list[Path]:
    """The folders with cuda_fp16.h, cuda_bf16.h and mma.h for this major version of NVRTC."""
    parts = ("cuda_runtime", "cuda_nvcc", "cuda_cccl") if major == 12 else (f"cu{major}",)
    targets = f"targets/{platform.machine().replace('aarch64', 'sbsa')}-linux"
    folders = [wheels / part / "include" for wheels in _wheels() for part in parts]
    # Wheels take priority, as they do for NVRTC itself. A toolkit replaces a missing wheel.
    folders += [root / part / "include" for root in _toolkits() for part in ("", targets)]
    return [path for folder in folders for path in (folder, folder / "cccl") if path.is_dir()]


def programs(name: str) -> list[str]:
    folders = [folder for wheels in _wheels() for folder in sorted(wheels.glob("cu*/bin"))]
    paths = [*map(str, folders), None, *(str(root / "bin") for root in _toolkits())]
    return list(dict.fromkeys(filter(None, (shutil.which(name, path=path) for path in paths))))
