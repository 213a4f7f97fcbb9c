"""Convolutions that leave out the channels which are zero in a whole tile. Sums here are exact."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.convolving import calls, compare, forward_text
from tests.cpu.processors import (
    OUR_ROUTES,
    using_pairs,
    using_target,
    using_threads,
    with_vector_bytes,
)
from tests.cpu.test_convolution_kernels import image, reference
from thunder_like.executors.cpu.convolution import compacting, planning, sparsity, symbols
from thunder_like.executors.cpu.planning import _shared_function

ROUTES = {
    "float32": (torch.float32, contextlib.nullcontext),
    "narrow float32": (torch.float32, lambda: using_target(with_vector_bytes(32))),
    "pairs": (torch.bfloat16, using_pairs),
    "narrow pairs": (torch.bfloat16, lambda: using_pairs(16)),
}


@pytest.fixture
def planned(monkeypatch):
    """Lets any processor compact layers of any size. It gives the methods that were planned."""
    monkeypatch.setattr(compacting, "_can_compress", lambda tile: True)
    monkeypatch.setattr(sparsity, "_has_quick_loads", lambda *_: True)
    monkeypatch.setattr(sparsity, "_LEAST_WORK", 0)
    names = []
    for name in ("compacting", "direct", "sparse", "winograd"):
        plan = getattr(planning, f"plan_{name}")
        spy = mock.Mock(side_effect=lambda *a, name=name, plan=plan: names.append(name) or plan(*a))
        monkeypatch.setattr(planning, f"plan_{name}", spy)
    _shared_function.cache_clear()
    yield names
    _shared_function.cache_clear()


def patchy(shape, dtype, layout="last"):
    """Its zeros, of both signs, fill some channels, some lines of others, and its first pixels."""
    x = image(shape, layout, dtype)
    x *= torch.rand(1, shape[1], *[1] * (len(shape) - 2)) > 0.2
    x *= torch.rand(*shape[:-1], 1) > 0.4
    x[0, :, ..., :7] = 0
    return x


def check(x, weight, settings):
    expected = reference(x, weight, settings).to(x.dtype)
    for _ in range(2):
        actual = symbols.convolution.function(x, weight, (*settings, ("compacted",)))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(8))
def test_any_geometry(route, seed, planned):
    (dtype, context), choose = ROUTES[route], random.Random(seed).choice
    rank, summed = 1 + seed % 3, choose([64, 96, 288, 608, 1184])
    sizes = [(211,), (13, 17), (5, 7, 9)][rank - 1]
    taps, stride, padding, dilation = (
        tuple(choose(each) for _ in sizes) for each in ([1, 2, 3], [1, 1, 2], [0, 1, 3], [1, 2])
    )
    x = patchy((3, summed, *sizes), dtype, choose(["last", "gaps"]))
    weight = image((choose([64, 192, 640]), summed, *taps), choose(["first", "last"]), dtype)
    with context(), using_threads(choose([1, 2, 5])):
        check(x, weight, (stride, padding, dilation, 1))
    assert planned == ["compacting"]


@pytest.mark.parametrize("route", ["float32", "pairs"])
@pytest.mark.parametrize("place", ["input", "weight"])
def test_infinities_spread_as_in_eager(route, place, planned):
    dtype, context = ROUTES[route]
    x, weight = patchy((2, 64, 9, 9), dtype), image((64, 64, 1, 1), "first", dtype)
    x[:, 5] = 0
    if place == "weight":
        weight[9, 5] = math.inf
    else:
        x[1, 5, 3, 3], x[1, 6, 8, 8] = math.inf, math.nan
    with context():
        check(x, weight, ((1, 1), (0, 0), (1, 1), 1))
    assert planned == ["compacting", *["direct"] * (place == "weight")]


@pytest.mark.parametrize(
    "activation, is_compacted",
    [
        (F.relu, True),
        (F.relu6, True),
        (lambda x: torch.cat([x[:, :32].relu(), x[:, 32:].clamp(min=0)], 1), True),
        (lambda x: torch.cat([x[:, :32].relu(), x[:, 32:]], 1), False),
        (F.hardtanh, False),
        (lambda x: x.clamp(max=0.5), False),
    ],
)
def test_only_what_a_relu_gave_is_compacted(activation, is_compacted, planned):
    def block(x, weight, bias, residual):
        return (F.conv2d(activation(x), weight, bias, padding=1) + residual).relu()

    x, weight, rest = image((2, 64, 9, 9)) + 2, image((128, 64, 3, 3)), image((2, 128, 9, 9))
    with using_target(OUR_ROUTES):
        jitted = compare(block, x, weight, image((1, 128), "first")[0], rest)
    assert "residual=" in calls(forward_text(jitted), "cpu_convolution")[0]
    assert ("compacting" in planned) == is_compacted and ("direct" in planned) != is_compacted


def test_a_wide_frozen_layer_of_pairs_needs_no_transformed_weight(planned):
    layers = [torch.nn.ReLU(), torch.nn.Conv2d(256, 256, 3, padding=1), torch.nn.BatchNorm2d(256)]
    model, x = (
        torch.nn.Sequential(*layers).bfloat16().eval(),
        patchy((4, 256, 8, 8), torch.bfloat16),
    )
    model[1].weight.data, model[1].bias = image((256, 256, 3, 3), "first", x.dtype), None
    model[2].eps = 3.0  # so that it divides exactly
    expected = (reference(x.relu(), model[1].weight, (1, 1)) / 2).bfloat16()
    jitted = thunder_like.jit(model, fullgraph=True, freeze=True)
    with using_pairs(), torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(jitted(x), expected)
    assert "winograd" in forward_text(jitted) and planned == ["compacting"]
