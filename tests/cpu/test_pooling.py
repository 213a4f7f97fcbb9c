"""Pooling kernels, reached through a convolution that leaves its input as it is."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.cpu import convolving


def compare(pool, x, kernel):
    def function(x, ones):
        return pool(getattr(F, f"conv{x.ndim - 2}d")(x, ones, groups=x.shape[1]))

    ones = torch.ones(x.shape[1], *[1] * (x.ndim - 1), dtype=x.dtype)
    jitted = convolving.compare(function, x.requires_grad_(), ones, close={})
    assert f"{kernel}(" in convolving.forward_text(jitted)
    assert kernel in convolving.backward_text(jitted)


def random_windows(seed):
    choose = random.Random(seed).choice
    size = choose([(2, 2), (3, 3), (3, 2), (1, 4)])
    options = {
        "kernel_size": size,
        "stride": choose([None, 1, 2, (3, 1), 5]),
        "padding": tuple(choose([0, n // 2]) for n in size),
        "ceil_mode": choose([False, True]),
    }
    return torch.randint(-3, 4, (2, 43, choose([4, 9]), choose([5, 12]))).float(), options, choose


@pytest.mark.parametrize("seed", range(8))
def test_maxima_and_their_ties(seed):
    x, options, choose = random_windows(seed)
    x[0, :2], x[1, :, 1:3, 2] = -math.inf, math.nan
    options["return_indices"] = choose([False, True])
    compare(lambda y: F.max_pool2d(y, **options), x, "cpu_max_pool")


@pytest.mark.parametrize("seed", range(8))
def test_averages(seed):
    x, options, choose = random_windows(seed)
    options |= choose([{}, {"count_include_pad": False}, {"divisor_override": 5}])
    compare(lambda y: F.avg_pool2d(y, **options), x, "cpu_average_pool")


@pytest.mark.parametrize("sizes", [(3, 4), (11, 2)])
def test_adaptive_windows(sizes):
    x = torch.randn(2, 9, 7, 10)
    compare(lambda y: F.adaptive_avg_pool2d(y, sizes), x, "cpu_average_pool")
    compare(lambda y: F.adaptive_max_pool2d(y, sizes, True), x, "cpu_max_pool")


@pytest.mark.parametrize("seed", range(4))
def test_volumes(seed):
    x, options, choose = random_windows(seed)
    x = torch.randint(-3, 4, (2, 11, choose([3, 7]), *x.shape[2:])).float()
    options["kernel_size"] += (choose([2, 3]),)
    options |= {"padding": (*options["padding"], 1), "stride": choose([None, 2, (1, 3, 2)])}
    compare(lambda y: F.max_pool3d(y, **options, return_indices=seed > 1), x, "cpu_max_pool")
    options |= [{}, {"count_include_pad": False}, {"divisor_override": 5}][seed % 3]
    compare(lambda y: F.avg_pool3d(y, **options), x, "cpu_average_pool")


def test_adaptive_windows_in_volumes():
    x = torch.randn(2, 9, 5, 7, 10)
    compare(lambda y: F.adaptive_avg_pool3d(y, (2, 9, 3)), x, "cpu_average_pool")
    compare(lambda y: F.adaptive_max_pool3d(y, (2, 9, 3), True), x, "cpu_max_pool")


def test_bfloat16():
    x = torch.randint(-3, 4, (2, 16, 8, 8)).bfloat16()
    compare(lambda y: F.max_pool2d(y, 3, 2, 1), x, "cpu_max_pool")
    compare(lambda y: F.avg_pool2d(y, 2), x, "cpu_average_pool")


def test_dilated_windows_are_left_to_torch():
    compare(lambda y: F.max_pool2d(y, 2, dilation=2), torch.randn(2, 8, 7, 7), "with_indices")
