import importlib
import os

import pytest


@pytest.fixture
def torch():
    if os.environ.get("CI"):
        return importlib.import_module("torch")
    return pytest.importorskip("torch", reason="needs PyTorch: pip install torch")
