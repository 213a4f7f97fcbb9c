"""Random programs on the CPU fuser, with each width of vector."""

import os
import random

import pytest

from tests.cpu.processors import using_target, with_vector_bytes
from tests.ops.fusible_programs import check_random_program


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSER_TEST_PROGRAMS", 40))))
def test_random_program(seed):
    with using_target(with_vector_bytes(random.Random(seed).choice((16, 32, 64)))):
        check_random_program(seed, "cpu", most_elements=150_000)
