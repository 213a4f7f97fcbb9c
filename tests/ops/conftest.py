import os

import pytest
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite("tests.ops.comparing")


@pytest.fixture
def examples():
    """Settings for a property test. `OPERATOR_TEST_SCALE` multiplies its number of examples."""
    scale = float(os.environ.get("OPERATOR_TEST_SCALE", 1))
    return lambda count: settings(
        max_examples=max(round(count * scale), 1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
