"""Results that programs round to whole numbers, where the last place decides."""

import pytest
import torch

import thunder_like
from tests.checking import compiled_lines


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("logarithm", "base"), [(torch.log2, 2), (torch.log10, 10)])
def test_the_logarithm_of_a_power_is_its_exponent(logarithm, base, dtype):
    def bounds(x):
        return logarithm(x).floor(), logarithm(x).ceil()

    exponents = torch.arange(-37, 39, dtype=dtype)
    powers = torch.tensor([float(base**n) for n in range(-37, 39)], dtype=dtype)
    jitted = thunder_like.jit(bounds, fullgraph=True)
    for run in (bounds, jitted, jitted):
        assert all(torch.equal(bound, exponents) for bound in run(powers))
    assert {line.executor for line in compiled_lines(jitted)} == {"cpu"}
