"""These tests use NVIDIA's wheel without a GPU. `.ci/nvfuser` builds an environment that has it."""

import ctypes
import importlib.util
import pathlib
import subprocess
import tempfile

import pytest
import torch

from tests.cuda.simulation import simulated_gpu

__all__ = ["simulated_gpu"]

_IS_INSTALLED = importlib.util.find_spec("nvfuser_direct") is not None

# The dynamic linker must see the test double before nvFuser is imported.
if _IS_INSTALLED and not torch.cuda.is_available():
    with tempfile.TemporaryDirectory() as folder:
        source, built = (
            pathlib.Path(__file__).with_name("device_properties.c"),
            f"{folder}/double.so",
        )
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", built], check=True)
        ctypes.CDLL(built, ctypes.RTLD_GLOBAL)


@pytest.fixture(autouse=True)
def _needs_the_wheel(request):
    if not _IS_INSTALLED:
        pytest.skip("nvFuser is not installed")
    request.getfixturevalue("simulated_gpu")
