"""Programs on which the CPU executor once differed from eager: one for each kind of fault."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, assert_same
from tests.cpu.convolving import forward_text
from thunder_like.executors.cpu.convolution import routes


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


def test_convolved_mask_keeps_its_zeros():
    def scenario(jit):
        valid, ones = torch.ones(2, 32, 24, 24), torch.ones(32, 32, 3, 3)
        valid[:, :, 5:17, 6:19] = 0
        f = jit(lambda valid: F.conv2d(valid, ones, padding=1) > 0)
        return f(valid), f(valid)

    assert "cpu_convolution" in forward_text(assert_like_eager(scenario, fullgraph=True))


@pytest.mark.parametrize(
    "norm",
    [nn.Identity, lambda: nn.BatchNorm2d(64).eval(), lambda: nn.GroupNorm(2, 64)],
    ids=["alone", "with a norm that keeps zeros", "with a norm that keeps ties"],
)
def test_flat_background_keeps_its_gradients(norm):
    def scenario(jit):
        convolution = nn.Conv2d(32, 64, 3, padding=1, bias=False)
        f = jit(nn.Sequential(convolution, norm(), nn.ReLU(), nn.MaxPool2d(2)))
        x = torch.zeros(16, 32, 28, 28)
        x[:, :, 5:23, 11:16] = torch.rand(16, 32, 18, 5)
        gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0] for _ in range(2)]
        return [gradient[..., :8] for gradient in gradients]

    assert "cpu_convolution" in forward_text(assert_like_eager(scenario, fullgraph=True))


@pytest.mark.parametrize("by_library", [False, True], ids=["our kernels", "the library"])
@pytest.mark.parametrize(("channels", "size"), [(1, 8), (5, 3)], ids=["one channel", "one pixel"])
def test_one_channel_result_has_eager_strides(channels, size, by_library, monkeypatch):
    def scenario(jit):
        f, x = jit(nn.Conv2d(3, channels, 3)), torch.randn(2, 3, size, size)
        return [(y, y.stride(), y.add_(1).sum()) for y in (f(x), f(x))]

    monkeypatch.setattr(routes, "has_matrix_unit", lambda *_: by_library)
    text = forward_text(assert_like_eager(scenario, fullgraph=True))
    assert ("cpu_convolution" in text) != by_library
