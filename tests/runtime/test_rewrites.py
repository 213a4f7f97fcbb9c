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
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).double().eval()
        f, x, results = jit(model), torch.randn(1, 3, 5, 5).double(), []
        with torch.no_grad():
            for _ in range(2):
                results += [f(x), f(x)]
                model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()})
        return results

    assert thunder_like.cache_misses(assert_like_eager(scenario, freeze=True, fullgraph=True)) == 2
