"""Each operator that decomposes, on the CPU fuser."""

import pytest

from tests.ops.fusible_operators import OPERATORS, check_operator
from thunder_like.executors.cpu import CpuExecutor


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_operator(operator):
    check_operator(operator, CpuExecutor())
