"""A sample of what scripts/check_torch.py runs. It has a process of its own, because importing
PyTorch's samples changes the settings of PyTorch and of hypothesis."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.tools import needs_packages

pytestmark = [needs_packages("torch", "expecttest"), pytest.mark.slow]

SCRIPT = Path(__file__).resolve().parents[3] / "scripts" / "check_torch.py"

COMPILED = """
addmm argmax cumsum index_put scatter_reduce.amax sort topk nn.functional.avg_pool2d
nn.functional.conv_transpose2d nn.functional.embedding_bag nn.functional.pad.reflect
"""
EVALUATED = """
__getitem__ aminmax any as_strided baddbmm bitwise_right_shift bucketize cat clamp cummax diagonal
div.floor_rounding einsum flip fmax fmod gather index_add kthvalue linalg.vector_norm logsumexp
masked_fill median narrow pow remainder repeat roll scatter_reduce.mean searchsorted sign split
slice_scatter std tril unfold where _upsample_bilinear2d_aa nn.functional.adaptive_avg_pool2d
nn.functional.adaptive_max_pool2d nn.functional.bilinear nn.functional.conv1d nn.functional.elu
nn.functional.cross_entropy nn.functional.interpolate.(nearest|bicubic) nn.functional.max_pool2d
nn.functional.instance_norm nn.functional.one_hot nn.functional.pad.circular nn.functional.unfold
"""


@pytest.mark.parametrize(
    "names, options",
    [(COMPILED, "--dtypes float32"), (EVALUATED, "--evaluate --dtypes float32 int64")],
    ids=["compiled", "evaluated"],
)
def test_samples(names, options):
    pattern = f"^({'|'.join(names.split())})$"
    command = [sys.executable, SCRIPT, pattern, "--samples=1", "--refusals", *options.split()]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "refused:" not in run.stdout, run.stdout + run.stderr
    assert int(re.search(r"float32: (\d+) right", run.stdout)[1]) >= len(names.split()) - 3
