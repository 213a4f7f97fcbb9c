"""These tests run Triton kernels: on a GPU, or on the host under `TRITON_INTERPRET=1`."""

import pytest
import torch

from tests.gpu.launching import DEVICE


@pytest.fixture(autouse=True)
def _needs_somewhere_to_run():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU; `make test-triton` runs this in Triton's interpreter")
