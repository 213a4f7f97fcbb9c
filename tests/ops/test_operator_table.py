"""Seeded samples of PyTorch's tables of operators and modules. The scripts here check them all."""

import random

import pytest

from tests.ops import module_table, recompilation
from tests.ops.operator_table import TABLE, check_entry, check_errors

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = random.Random(0).sample(sorted(TABLE), 80)


def test_a_sample_is_right_and_mostly_captured():
    broken = {name: reason for name in SAMPLE for reason in check_entry(name, 1) if reason}
    assert len(broken) <= 0.05 * len(SAMPLE), broken


@pytest.mark.parametrize("under", [["vmap"], ["autograd_grad"]], ids=str)
def test_a_sample_is_right_when_batched_and_when_differentiated_twice(under):
    reasons = [reason for name in SAMPLE[:25] for reason in check_entry(name, 1, under=under)]
    assert reasons.count(None) >= 10, reasons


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


@pytest.mark.parametrize("name", ["cat", "constant_pad_nd"])
def test_every_sample_of_an_operator_that_was_once_wrong(name):
    assert not any(check_entry(name))
    check_errors(name)


@pytest.mark.parametrize("name", random.Random(1).sample(sorted(module_table.TABLE), 6))
def test_a_module_is_right_at_realistic_lengths(name):
    assert module_table.check_entry(name, 1)


def test_a_sample_settles_when_sizes_and_numbers_keep_changing():
    names = random.Random(0).sample(recompilation.NAMES, 20)
    names += ["kron", "nn.functional.avg_pool1d", "nn.functional.huber_loss", "split", "sgn"]
    verdicts = {name: recompilation.check_entry(name, executors=["torch"]) for name in names}
    found = [verdict for series in verdicts.values() for _, verdict in series]
    assert "endless" not in found and found.count("whole") >= 15 and "broken" in found, verdicts
