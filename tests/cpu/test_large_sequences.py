"""Sequences of large kernels: what they hold, and the lines in them that may decline."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.convolving import compare
from tests.cpu.processors import OUR_ROUTES, using_target, using_threads
from tests.cpu.test_convolution_kernels import image
from tests.cpu.test_sequences import sequences
from thunder_like.executors.cpu import sequences as joining
from thunder_like.executors.cpu.convolution import planning, sparsity, weights
from thunder_like.executors.cpu.native import pool
from thunder_like.executors.cpu.planning import _shared_function
from thunder_like.torch_internals import SCAN as scan

LAYERS = 6


@pytest.fixture(autouse=True)
def skipping_zeros(monkeypatch):
    monkeypatch.setattr(sparsity, "_has_quick_loads", lambda *_: True)
    _shared_function.cache_clear()
    with using_target(OUR_ROUTES):
        yield


@pytest.fixture
def retreats(monkeypatch):
    """Has one entry for each sequence that has run line by line."""
    spy = mock.Mock(wraps=joining.Names)
    monkeypatch.setattr(joining, "Names", spy)
    monkeypatch.setattr(joining, "_MOST_SHARED_LINES", 0)
    return spy.call_args_list


def lengths(trace):
    return [sum(map(joining._is_kernel, line.children)) for line in sequences(trace)]


def last(jitted):
    return thunder_like.last_traces(jitted)[-1]


def mixing(x, weight):
    for _ in range(3 * LAYERS):
        x = (x @ weight).tanh()
    return x


def test_large_kernels_are_one_call():
    x, weight = torch.randn(8192, 64), torch.randn(64, 64) / 16
    assert lengths(last(compare(mixing, x, weight))) == [6 * LAYERS]


def test_a_sequence_ends_after_much_work(monkeypatch):
    x, weight = torch.randn(512, 64), torch.randn(64, 64) / 16
    monkeypatch.setattr(joining, "_MOST_WRITTEN_BYTES", 12 * x.nbytes)
    assert lengths(last(compare(mixing, x, weight))) == [12] * 3


def test_a_backward_frees_what_was_saved_on_its_way(monkeypatch):
    x, weight = torch.randn(512, 64, requires_grad=True), torch.randn(64, 64) / 16
    monkeypatch.setattr(joining, "_MOST_BYTES", 8 * x.nbytes)
    backward = thunder_like.last_backward_traces(compare(mixing, x, weight))[-1]
    read = [sum(each.shape == x.shape for each in line.inputs) for line in sequences(backward)]
    assert len(read) >= 3 and max(read) <= 8


class Layers(torch.nn.Module):
    """The input of every layer has about as many zeros as the first has."""

    def __init__(self):
        super().__init__()
        layers = [torch.nn.Conv2d(128, 128, 1, bias=False) for _ in range(LAYERS)]
        self.layers = torch.nn.ModuleList(layers).requires_grad_(False)

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x.relu()) / 8).tanh() + x
        return x


@pytest.mark.skipif(not OUR_ROUTES.is_x86, reason="only x86 skips zeros")
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_sequence_decides_on_each_call_whether_to_skip_zeros(threads, freeze, retreats):
    model, x = Layers(), torch.randn(4, 128, 17, 17).to(memory_format=torch.channels_last)
    jitted = thunder_like.jit(model, fullgraph=True, freeze=freeze)
    spy = mock.Mock(wraps=planning.plan_sparse)
    with using_threads(threads), mock.patch.object(planning, "plan_sparse", spy):
        for shift in [-1, 2, 0, 2, -1]:
            torch.testing.assert_close(jitted(x + shift), model(x + shift))
    assert spy.called and len(sequences(last(jitted))) == 1 and not retreats


@pytest.mark.skipif(not OUR_ROUTES.is_x86, reason="only x86 skips zeros")
def test_both_methods_read_one_copy_of_a_frozen_weight(monkeypatch):
    model, x = Layers(), torch.randn(4, 128, 17, 17)
    spy = mock.Mock(wraps=pool)
    monkeypatch.setattr(weights, "pool", spy)
    jitted = thunder_like.jit(model, fullgraph=True, freeze=True)
    for shift in [-1, 2]:
        torch.testing.assert_close(jitted(x + shift), model(x + shift))
    assert spy.empty.call_count == LAYERS


@pytest.mark.parametrize("freeze", [False, True])
def test_an_infinite_weight_is_not_skipped(freeze):
    model, x = Layers(), torch.randn(4, 128, 17, 17) - 1
    model.layers[-1].weight[3, 5] = math.inf
    jitted, expected = thunder_like.jit(model, fullgraph=True, freeze=freeze), model(x)
    for _ in range(2):
        torch.testing.assert_close(jitted(x), expected, equal_nan=True)
    assert expected.isnan().any() and sequences(last(jitted))


def normalized(x, weight, layers=LAYERS):
    for _ in range(layers):
        x = F.layer_norm(F.conv2d(x, weight, padding=1).movedim(1, -1), [32]).movedim(-1, 1)
    return x


@pytest.mark.parametrize("threads", [1, 3])
def test_a_sequence_runs_line_by_line_when_winograd_meets_a_nan(threads, retreats):
    x, weight = image((2, 32, 24, 24)), torch.randn(32, 32, 3, 3)
    with using_threads(threads):
        jitted = compare(normalized, x, weight)
        assert "winograd" in str(last(jitted)) and sequences(last(jitted)) and not retreats
        x[1, 3, 0, 0] = math.nan
        for _ in range(2):
            actual, expected = jitted(x, weight), normalized(x, weight)
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert len(retreats) == 1


def test_so_does_a_loop():
    def step(state, x):
        state = normalized(state + x, weight, layers=1)
        return state, state.sum()

    def looping(state, xs):
        return scan(step, state, xs)[0]

    state, weight = image((2, 32, 24, 24)), torch.randn(32, 32, 3, 3)
    xs = image((3 * 2, 32, 24, 24)).unflatten(0, (3, 2))
    jitted = thunder_like.jit(looping, fullgraph=True)
    for value in (0, math.nan, math.nan):
        xs[1, 1, 3, 0, 0], expected = value, state
        for x in xs:
            expected, _ = step(expected, x)
        actual = jitted(state, xs)
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert "cpu_scan" in str(last(jitted)) and "winograd" in str(last(jitted))
