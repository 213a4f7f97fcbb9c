"""What must still hold once a program is simplified, fused or frozen."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, leaf


@pytest.mark.parametrize(
    "table", [torch.ones_like, lambda x: x[:1].expand(3), lambda x: x[:1], lambda x: x[:1] > 0]
)
def test_bad_index_into_equal_elements_raises(table):
    def scenario(jit):
        function, x = jit(lambda x, index: table(x)[index] * 2), torch.randn(3)
        result = function(x, torch.tensor([0, -1]))
        with pytest.raises(IndexError):
            function(x, torch.tensor([0, 3]))
        return result

    assert_like_eager(scenario, fullgraph=True)


def test_one_hot_checks_its_classes():
    def scenario(jit):
        function = jit(lambda labels, count: F.one_hot(labels, num_classes=count))
        for bad in (-1, 3):
            with pytest.raises(RuntimeError):
                function(torch.tensor([0, bad]), 3)
        shapes = [(2,), (4,), (2, 3), (), (0,)]
        found = [function(torch.randint(3, s), 3 + n) for n, s in enumerate(shapes)]
        return found, function(torch.tensor([[0, 1], [2, 1]]).t(), 3).stride()

    assert_like_eager(scenario, fullgraph=True)


def test_fused_attention_lets_its_mask_and_result_be_overwritten():
    def attend(query, key, value, mask):
        return (query @ key.mT / 4 + mask).softmax(-1) @ value

    def scenario(jit):
        tensors, function, found = [leaf(1, 1, 16, 16) for _ in range(3)], jit(attend), []
        for mask in torch.randn(2, 16, 16):
            result = function(*tensors, mask).add_(1)
            mask.zero_()
            found.append(torch.autograd.grad(result.mean(), tensors))
        return found

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert any("attention" in line.symbol.name for line in compiled_lines(jitted))


def test_attention_keeps_a_round_trip_through_a_narrower_dtype():
    def scenario(jit):
        function = jit(lambda q, k, v: (q @ k.mT).bfloat16().float().softmax(-1) @ v)
        # The scores are exact in float32, so that both sides round the same numbers.
        return [function(*torch.randint(-32, 32, (3, 1, 16, 16)) / 32) for _ in range(2)]

    assert_like_eager(scenario, fullgraph=True)


def test_attention_without_queries_has_gradients():
    def scenario(jit):
        tensors = [leaf(1, 2, length, 4) for length in (0, 3, 3)]
        function = jit(lambda *tensors: F.scaled_dot_product_attention(*tensors).sum())
        return [torch.autograd.grad(function(*tensors), tensors) for _ in range(2)]

    assert_like_eager(scenario, fullgraph=True)


@torch.no_grad()
def test_frozen_batch_norm_sees_statistics_that_training_has_updated():
    def scenario(jit):
        model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)).eval()
        jitted, x = jit(model), torch.randn(2, 3, 4, 4)
        before = jitted(x), jitted(x)
        model.train()(x)
        model.eval()
        return before, jitted(x)

    assert_like_eager(scenario, fullgraph=True, freeze=True)


def test_frozen_weights_are_folded_again_when_they_change():
    def scenario(jit):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
        f, x, results = jit(model), torch.randn(1, 3, 5, 5), []
        with torch.no_grad():
            for _ in range(2):
                results += [f(x), f(x)]
                model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()})
        return results

    assert thunder_like.cache_misses(assert_like_eager(scenario, freeze=True, fullgraph=True)) == 2


@pytest.mark.parametrize("is_input", [False, True])
def test_a_part_is_filled_with_what_an_input_held_before_it_was_overwritten(is_input):
    def step(cache, x, state):
        rows = cache.transpose(0, 1) if is_input else torch.zeros(4, 64, 64)
        new = x + state
        rows[0, 0], rows[1, 2] = x, state
        state.copy_(new)
        return rows

    def scenario(jit):
        function, cache, state = jit(step), torch.zeros(4, 64, 64), torch.randn(64)
        return [function(cache, torch.randn(64), state).clone() for _ in range(2)], state

    assert_like_eager(scenario, fullgraph=True)


def test_a_gradient_is_no_view_of_the_cotangent():
    def as_row(x):
        row = torch.zeros(1, 6)
        row[0] = x
        return row

    def scenario(jit):
        function, x, given = jit(as_row), leaf(6), torch.ones(1, 6)
        for _ in range(3):
            function(x).backward(given)
        return x.grad, given

    assert_like_eager(scenario, fullgraph=True)


def test_a_returned_attention_gets_the_gradient_of_its_later_uses():
    def attend(query, key, value):
        return torch.bmm(torch.bmm(query, key.mT).softmax(-1), value)

    def twice(query, key, value):
        hidden = attend(query, key, value)
        return hidden, attend(key, query, hidden)

    def scenario(jit):
        function, found = jit(twice), []
        for _ in range(2):
            hidden, result = function(*(leaf(4, 128, 32) / 4 for _ in range(3)))
            found += torch.autograd.grad(result.sum() + 0 * hidden.sum(), hidden)
        return found

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert any("attention" in line.symbol.name for line in compiled_lines(jitted))


@pytest.mark.parametrize("count", [2, 4])
def test_an_unused_infinite_result_does_not_reach_a_shared_weight(count):
    def products(weight, *inputs):
        doubled = weight * 2
        return [x @ doubled for x in inputs]

    def scenario(jit):
        function, weight, found = jit(products), leaf(64, 64), []
        for unused in (0, -1):
            inputs = list(torch.ones(count, 2, 64))
            inputs[unused] = inputs[unused] / 0
            results = function(weight, *inputs)
            del results[unused]
            found += torch.autograd.grad(sum(results).sum(), weight)
        return found

    assert_like_eager(scenario, fullgraph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp_max(-torch.nan),
        lambda x: F.interpolate(x[None, None], scale_factor=41) + 0,
        lambda x: torch.view_as_complex(x[1:].clone().view(-1, 2)) * 2,
        lambda x: x[1:].to(x.dtype, copy=True).view(torch.float64).view(torch.int32) + 1,
    ],
    ids=["a NaN with a sign", "a reciprocal that falls short", "a clone that aligns", "a copy"],
)
def test_corners_of_eagers_kernels(function):
    def scenario(jit):
        jitted = jit(function)
        return [jitted(torch.randn(49)) for _ in range(2)]

    assert_like_eager(scenario, fullgraph=True)
