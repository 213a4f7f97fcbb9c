"""Branches and loops in an exported file."""

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import assert_same, compiled_lines


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_takes_any_length(exported, kind):
    layer = kind(3, 4, bidirectional=True).eval()
    loaded = exported(layer, torch.randn(5, 2, 3), dynamic=True)
    for length in (5, 8):
        x = torch.randn(length, 2, 3)
        with torch.no_grad():
            assert_same(loaded(x), layer(x))
    assert [line.symbol.name for line in compiled_lines(loaded)].count("cpu_scan") == 2


def test_a_branch_with_a_constant_inside_a_loop(exported):
    def step(x):
        return (torch.cond(x[0] > 2, lambda: x * torch.tensor([2.0, 3.0]), lambda: x + 1),)

    def grow(x):
        return torch.while_loop(lambda x: x.sum() < 10, step, (x,))[0]

    loaded = exported(grow, torch.ones(2))
    for first, last in [([1.0, 1.0], [6.0, 9.0]), ([3.0, 0.0], [12.0, 0.0])]:
        assert_same(loaded(torch.tensor(first)), torch.tensor(last))
    assert "prims.cond" in str(thunder_like.last_traces(loaded)[-1])
