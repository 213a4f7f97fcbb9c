"""The options of `targets.py`."""

import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", help="such as cpu or cuda")
    parser.addoption(
        "--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"]
    )


@pytest.fixture
def device(request: pytest.FixtureRequest) -> torch.device:
    chosen = torch.device(request.config.getoption("--device"))
    if chosen.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return chosen


@pytest.fixture
def dtype(request: pytest.FixtureRequest) -> torch.dtype:
    chosen: torch.dtype = getattr(torch, request.config.getoption("--dtype"))
    return chosen
