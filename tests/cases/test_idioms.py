"""Common ways of writing to tensors and of shaping a backward, each of which is one trace."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checking import assert_like_eager, gradients, leaf, small_network


def whole(scenario):
    def test():
        assert_like_eager(scenario, fullgraph=True)

    return test


@whole
def test_average_of_weights_through_data(jit):
    net, average = small_network(), small_network()

    def update(rate):
        for slow, fast in zip(average.parameters(), net.parameters(), strict=True):
            slow.data = slow.data * rate + fast.data * (1 - rate)

    f, old = jit(update), average[0].weight.data
    return [f(0.9), f(0.9), f(0.5)], average.state_dict(), old, average[0].weight._version


@whole
def test_a_weight_is_used_after_its_data_is_replaced(jit):
    weight, real, mask = leaf(2, 3), torch.randn(2, 3), torch.rand(2, 3) > 0.3

    def binary(x):
        weight.data = real.sign()
        weight.data *= mask
        return F.linear(x, weight).sin()

    f, x = jit(binary), leaf(4, 3)
    for _ in range(2):
        f(x).sum().backward()
        real.sub_(weight.grad)
    return weight, weight.grad, x.grad


@whole
def test_data_is_swapped_and_shared(jit):
    def swap(a, b, c):
        a.data, b.data = b.data, a.data
        c.data = a.data[:2]
        c.add_(1)
        return a * 2

    f, a, b, c = jit(swap), leaf(3), leaf(3), torch.zeros(5)
    results = [f(a, b, c).sum(), f(a, b, torch.zeros(5)).sum()]
    return results, a, b, c, c.data_ptr() == b.data_ptr()


@whole
def test_data_of_an_intermediate_is_rounded(jit):
    def straight_through(x):
        hidden = x.tanh() * 3
        hidden.data = hidden.data.round()
        return hidden.square()

    f = jit(straight_through)
    return [(out := f(x), torch.autograd.grad(out.sum(), x)) for x in (leaf(5), leaf(5))]


def _saved_and_then_replaced(x):
    hidden = x * 2
    result = hidden.sin()
    hidden.data = hidden.data + 1
    return result


def _viewed_after_it_is_replaced(x):
    x.data = x.data + 1
    return x[1:]


@pytest.mark.parametrize("function", [_saved_and_then_replaced, _viewed_after_it_is_replaced])
def test_data_that_a_trace_cannot_replace(function):
    def scenario(jit):
        f, x = jit(function), leaf(3)
        results = [f(x), f(x)]
        results[1].sum().backward()
        x.data.add_(1)
        return results, x.grad

    assert_like_eager(scenario)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_batch_norm(use_reentrant):
    def scenario(jit):
        block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=0.3), nn.Tanh())
        head, states = nn.Linear(3, 1), []

        def twice(x):
            hidden = checkpoint(block, x, use_reentrant=use_reentrant)
            return head(checkpoint(lambda x: block(block(x)), hidden, use_reentrant=use_reentrant))

        def note():
            states.append([x.clone() for x in block.buffers()])

        f = jit(twice)
        first, second = f(leaf(6, 3)).sum(), f(leaf(6, 3)).square().sum()
        note()
        for loss in (first, second, first):
            loss.backward(retain_graph=True)
            note()
        if not use_reentrant:
            torch.autograd.grad(second, head.weight)  # which does not reach the blocks
        note()
        return states, gradients(head)

    assert_like_eager(scenario, fullgraph=True)


def test_a_checkpoint_that_reads_the_statistics_runs_natively():
    def scenario(jit):
        norm = nn.BatchNorm1d(3)
        f = jit(lambda x: checkpoint(lambda x: norm(x) * norm.running_var, x, use_reentrant=False))
        for _ in range(2):
            f(leaf(6, 3)).sin().sum().backward()
        return norm.state_dict(), gradients(norm)

    assert_like_eager(scenario)


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
def test_function_that_follows_autocast(cast_inputs):
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g @ b.T, a.T @ g

    def scenario(jit):
        f, results = jit(lambda a, b: Product.apply(a, b) * 2), []
        for is_on in (False, True, False, True):
            a, b = leaf(3, 1), leaf(1, 1)
            with torch.autocast("cpu", enabled=is_on):
                out = f(a, b)
            results.append((out, torch.autograd.grad(out[0].sum(), (a, b))))
        return results

    assert_like_eager(scenario, fullgraph=True)


@pytest.mark.parametrize("shape, wrap", [((3, 4), False), ((7, 2), True), ((3, 3, 3), False)])
def test_fill_diagonal(shape, wrap):
    def scenario(jit):
        def fill(x, buffer):
            buffer.fill_diagonal_(0, wrap=wrap)
            return x.exp().add(1).fill_diagonal_(-torch.inf, wrap).softmax(-1).square()

        f, results = jit(fill), []
        for x, buffer in [(leaf(*shape), torch.ones(shape)) for _ in range(2)]:
            out = f(x, buffer)
            results.append((out, buffer, torch.autograd.grad(out.sum(), x)))
        return results

    assert_like_eager(scenario, fullgraph=True)
