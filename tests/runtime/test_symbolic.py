"""Sizes and numbers that change from call to call."""

import functools
import random

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, gradients
from thunder_like import IntegerProxy, cache_misses, jit, last_backward_traces
from thunder_like.runtime.segments import MOST_COMPILATIONS


def test_encoder_layer_with_varying_batch_and_length():
    def scenario(jit):
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True).double()
        f, sizes, results = jit(layer), random.Random(0), []
        for _ in range(40):
            x = torch.randn(sizes.randint(2, 6), sizes.randint(2, 20), 16, dtype=torch.float64)
            y = f(x.requires_grad_())
            y.sin().sum().backward()
            results.append((y, x.grad, gradients(layer)))
        return results

    assert cache_misses(assert_like_eager(scenario, fullgraph=True)) <= 3


def test_int_and_float_arguments_that_always_change():
    def function(x, count, rate):
        return (x * rate + count).sum(0) / (count + int(rate)), count * 2, rate**2

    def scenario(jit):
        f, results = jit(function), []
        for call in range(40):
            x = torch.randn(4, 3, requires_grad=True)
            y, *numbers = f(x, call + 1, 0.37 * call)
            results.append((y, numbers, torch.autograd.grad(y.sum(), x)))
        return results

    assert cache_misses(assert_like_eager(scenario, fullgraph=True)) == 2


def test_sizes_zero_and_one_compile_on_their_own():
    def scenario(jit):
        f = jit(lambda x: (x.squeeze(0) * 2, x.mean(0)))
        return [f(torch.randn(rows, 2)) for rows in (2, 3, 1, 0, 5, 1, 0)]

    assert cache_misses(assert_like_eager(scenario, fullgraph=True)) == 4


def test_sizes_that_coincide_are_not_assumed_equal():
    def scenario(jit):
        f = jit(lambda a, b: torch.cat([a, b]).cumsum(0) * a.shape[0])
        return [f(torch.randn(m), torch.randn(n)) for m, n in [(3, 3), (4, 7), (9, 2)]]

    assert cache_misses(assert_like_eager(scenario, fullgraph=True, dynamic=True)) == 1


@pytest.mark.parametrize(("dynamic", "misses"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_option_covers_sizes_and_attributes(dynamic, misses):
    class Gain(nn.Module):
        def forward(self, x):
            return x * self.gain

    def scenario(jit):
        f, results = jit(Gain()), []
        for size in range(2, 6):
            f.gain = size / 7
            results.append(f(torch.randn(size)))
        return results

    assert cache_misses(assert_like_eager(scenario, fullgraph=True, dynamic=dynamic)) == misses


def test_mark_dynamic_names_one_dimension():
    f, x = jit(lambda x: x.tanh(), fullgraph=True), torch.randn(3, 4)
    thunder_like.mark_dynamic(x, 0)
    for t in (x, torch.randn(7, 4)):
        torch.testing.assert_close(f(t), t.tanh())
    shape = thunder_like.last_traces(f)[0].inputs[0].shape
    assert cache_misses(f) == 1 and (type(shape[0]), shape[1]) == (IntegerProxy, 4)


def test_backward_binds_a_size_that_occurs_only_inside_a_sum():
    def scenario(jit):
        f, results = jit(lambda a, b: torch.cat([a, b]).mean()), []
        for m, n in [(2, 3), (5, 4)]:
            a, b = (torch.randn(size, requires_grad=True) for size in (m, n))
            results.append(torch.autograd.grad(f(a, b), (a, b)))
        return results

    f = assert_like_eager(scenario, fullgraph=True, dynamic=True)
    assert len(last_backward_traces(f)[-1].groups["numbers"]) == 2


@pytest.mark.parametrize("executors", [["cpu"], ["torch"]])
def test_shape_lists_mix_ints_and_proxies(executors):
    def scenario(jit):
        f = jit(lambda t: (t.reshape(t.shape[0], 4, 1, 2, 2) * 2).sum(1))
        return [f(torch.randn(rows, 16)) for rows in (2, 5, 3)]

    f = assert_like_eager(scenario, fullgraph=True, dynamic=True, executors=executors)
    assert cache_misses(f) == 1 and "s0, 4, 1, 2, 2" in str(thunder_like.last_traces(f)[0])


def test_too_many_compilations_warn_once_and_run_natively():
    f = jit(lambda x: x + 1, dynamic=False, executors=["torch"])
    with pytest.warns(UserWarning, match=f"compiled {MOST_COMPILATIONS} times.*x.shape") as caught:
        for size in range(MOST_COMPILATIONS + 5):
            assert f(torch.zeros(size)).tolist() == [1.0] * size
    assert len(caught) == 1 and cache_misses(f) == MOST_COMPILATIONS


@pytest.mark.parametrize("make", [torch.Tensor.new, lambda x, size: torch.FloatTensor(size)])
def test_legacy_constructors_take_a_symbolic_size_for_a_size(make):
    def scenario(jit):
        f = jit(lambda x: make(x, x.size()).fill_(2) * x)
        return [f(torch.ones(n, 3)) for n in (2, 4, 5)]

    assert_like_eager(scenario, fullgraph=True)


def test_cropping_more_than_there_is_raises():
    def scenario(jit):
        f, x = jit(lambda x, n: nn.functional.pad(x, (n, 3 - n)) * 2), torch.randn(6, 7)
        results = [f(x, n) for n in (2, 3, -7)]
        with pytest.raises(RuntimeError):
            f(x, -8)
        return results

    assert_like_eager(scenario, fullgraph=True)


def test_a_cached_function_of_sizes_leaves_them_symbolic():
    @functools.lru_cache(maxsize=64)
    def halves(shape):
        if shape[1] % 2:
            raise RuntimeError("odd")
        return [shape[0], shape[1] // 2, 2]

    def scenario(jit):
        f = jit(lambda x: (x * 2).reshape(halves(x.shape)).sum(1))
        results = [f(torch.randn(n, 2 * n + 2)) for n in range(2, 22)]
        with pytest.raises(RuntimeError, match="odd"):
            f(torch.randn(4, 5))
        return results

    report = thunder_like.explain(assert_like_eager(scenario))
    assert len(report.recompilations) == 2
    assert [stop.reason for stop in report.breaks] == ["halves raised RuntimeError"]


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("entries", [1, None])
def test_a_cached_function_runs_in_the_programs_modes(mode, entries):
    def scenario(jit):
        weight = torch.eye(12, requires_grad=True)

        @functools.lru_cache(maxsize=entries)
        def table(size):
            return weight[:size] @ weight

        def f(x):
            with mode():
                first, second = table(len(x)), table(1)
            return x + first + second, first

        f = jit(f)
        return [f(torch.ones(n, 12)) for n in (2, 3, 4, 5, 4, 2)]

    assert_like_eager(scenario, fullgraph=True)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_cached_function_gets_no_size_that_a_branch_keeps_from_it():
    def scenario(jit):
        seen = []
        double = functools.cache(lambda size: seen.append(size) or 2 * size)
        f = jit(lambda x: x * double(len(x)) if len(x) < 6 else x + 1)
        return [f(torch.ones(n)) for n in range(2, 10)], seen

    assert_like_eager(scenario, fullgraph=True)
