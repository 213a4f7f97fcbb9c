"""A seeded sample of PyTorch's table of operators. `operator_table.py` checks all of it."""

import random

import pytest

from tests.ops.operator_table import TABLE, check_entry, check_errors

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = random.Random(0).sample(sorted(TABLE), 80)


def test_a_sample_is_right_and_mostly_captured():
    broken = {name: reason for name in SAMPLE for reason in check_entry(name, 1) if reason}
    assert len(broken) <= 0.05 * len(SAMPLE), broken


def test_bad_inputs_raise_eagers_errors():
    for name in SAMPLE:
        check_errors(name, 3)


@pytest.mark.parametrize(
    "name",
    [
        "empty_strided", "unsafe_chunk", "view_as", "masked.softmax", "fft.rfftn", "linalg.svd",
        "nn.functional.interpolate.bilinear", "nn.functional.pad.circular",
    ],
)  # fmt: skip
def test_awkward_operators_are_captured_with_symbolic_sizes(name):
    assert check_entry(name, 2, executors=["torch"], dynamic=True) == [None, None]
