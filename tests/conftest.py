import gc
import os
import sys

import pytest

# A fault of the compiler must fail a test, not fall back to eager. This also verifies every pass.
os.environ.setdefault("THUNDER_LIKE_STRICT", "1")
# Routes must not depend on how busy the computer is. Tests of measuring switch it on.
os.environ.setdefault("THUNDER_LIKE_TUNING", "0")

pytest.register_assert_rewrite(
    "tests.gpu.launching",
    "tests.checking",
    "tests.capture.replaying",
    "tests.cpu.fusing",
    "tests.ops.comparing",
)


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    if torch := sys.modules.get("torch"):  # the interpreter's tests run without it
        torch.manual_seed(0)
        # A test that uses torch.compile switches this off for good.
        torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def lenient(monkeypatch):
    """Faults of the compiler fall back with a warning, as they do for users."""
    monkeypatch.setenv("THUNDER_LIKE_STRICT", "0")


@pytest.fixture
def without_cycle_collector():
    gc.disable()
    yield
    gc.enable()
