"""Seeded samples of PyTorch's tables of operators and modules. The scripts here check them all."""

import random

import pytest
import torch

import thunder_like
from tests.ops import module_table, recompilation
from tests.ops.comparing import assert_call_like_eager
from tests.ops.operator_table import TABLE, check_entry, check_errors
from tests.ops.transforming import autograd_grad

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = random.Random(0).sample(sorted(TABLE), 80)


def test_a_sample_is_right_and_mostly_captured():
    broken = {name: reason for name in SAMPLE for reason in check_entry(name, 1) if reason}
    assert len(broken) <= 0.05 * len(SAMPLE), broken


@pytest.mark.parametrize("under", [["vmap"], ["autograd_grad"]], ids=str)
def test_a_sample_is_right_when_batched_and_when_differentiated_twice(under):
    reasons = [reason for name in SAMPLE[:25] for reason in check_entry(name, 1, under=under)]
    assert reasons.count(None) >= 10, reasons


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "logsigmoid", "rrelu"])
def test_what_an_operator_returns_for_its_backward_is_constant_in_a_second_derivative(name):
    assert set(check_entry(f"nn.functional.{name}", 4, under=["autograd_grad"])) == {None}


def test_the_second_derivative_of_a_weight_norm_is_that_of_its_formula():
    """Eager's own kernel holds the norm constant, and fails `gradgradcheck`."""
    formula = autograd_grad(lambda x, length: x * length / x.norm(dim=1, keepdim=True))
    compiled = thunder_like.jit(autograd_grad(torch._weight_norm), fullgraph=True)
    operands = [torch.randn(5, size, requires_grad=True) for size in (4, 1)]
    for _ in range(2):
        assert_call_like_eager(compiled, formula, operands)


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
