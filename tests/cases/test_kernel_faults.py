"""Programs on which the CPU executor once differed from eager: one for each kind of fault."""

import torch
from torch import nn

import thunder_like
from tests.checking import assert_same


def test_recurrent_layer_gives_eager_gradients():
    """The gates are pieces of `unsafe_chunk`, so a sequence holds tensors that have gaps."""
    layer, x = nn.GRU(8, 16), torch.randn(6, 4, 8)
    jitted = thunder_like.jit(layer, fullgraph=True)
    expected, *results = (
        torch.autograd.grad(run(x)[0].square().mean(), list(layer.parameters()))
        for run in (layer, jitted, jitted)
    )
    assert_same(results, [expected] * 2)
    assert "cpu_sequence" in str(thunder_like.last_backward_traces(jitted)[-1])
