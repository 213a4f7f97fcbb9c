"""Operators that lost to eager when a trace held nothing else."""

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.convolving import backward_text, calls, compare, forward_text, tensors


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bias", [(), ((5,),)], ids=["plain", "bias"])
def test_a_lone_pointwise_convolution_is_a_product(bias, dynamic):
    inputs = tensors((3, 20, 6, 7), (5, 20, 1, 1), *bias, grad=False)
    text = forward_text(compare(lambda *x: F.conv2d(*x).relu(), *inputs, dynamic=dynamic))
    assert calls(text, "cpu_baddbmm" if bias else "cpu_bmm")
    assert not calls(text, "prims.relayout")


def test_a_lone_depthwise_convolution_keeps_its_layout():
    inputs = tensors((2, 16, 9, 9), (16, 1, 3, 3), grad=False)
    text = forward_text(compare(lambda x, w: F.conv2d(x, w, groups=16), *inputs))
    assert not calls(text, "prims.relayout")


@pytest.mark.parametrize("settings", [{"stride": 2}, {"padding": 1}])
def test_a_window_of_one_that_skips_or_pads_is_not_a_product(settings):
    inputs = tensors((2, 8, 6, 6), (4, 8, 1, 1), grad=False)
    text = forward_text(compare(lambda x, w: F.conv2d(x, w, **settings), *inputs))
    assert calls(text, "cpu_convolution")


def test_an_overwritten_input_gets_whole_vectors():
    jitted = thunder_like.jit(lambda x: x.relu_(), fullgraph=True)
    for x in torch.randn(2, 1001):
        want = x.relu()
        assert torch.equal(jitted(x), want) and torch.equal(x, want)
    (region,) = thunder_like.regions(thunder_like.last_traces(jitted)[-1]).values()
    assert "store volatile" in region.code


@pytest.mark.parametrize("dynamic", [False, True])
def test_planes_are_averaged_by_our_kernels(dynamic):
    def pool(x):
        return F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)

    jitted = compare(pool, *tensors((2, 19, 9, 12)), dynamic=dynamic)
    assert calls(forward_text(jitted), "cpu_average_pool")
    assert calls(backward_text(jitted), "cpu_average_pool")
