"""Where the passes, the executors and torch's autograd meet."""

import pytest
import torch
import torch.nn.functional as F
from checking import assert_like_eager, compiled_lines
from torch import nn


def leaves(count, *shape):
    return [torch.randn(shape, requires_grad=True) for _ in range(count)]


def test_equal_gradients_each_get_their_own_memory():
    def scenario(jit):
        tensors, function = leaves(4, 3), jit(lambda a, b, c, d: (a + b + c + d).sin().sum())
        for _ in range(2):
            function(*tensors).backward()
        return [x.grad for x in tensors]

    assert_like_eager(scenario, fullgraph=True)


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(context, first, second):
        return first + (second + 1), second.exp()


class AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(context, x, loss):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones_like(gradient)


def with_auxiliary_loss(x, y):
    hidden = x * y
    return AuxiliaryLoss.apply(hidden, hidden.sin()), hidden.cos()


@pytest.mark.parametrize("function", [lambda x, y: Affine.apply(x, y), with_auxiliary_loss])
def test_unused_result_beside_a_backward_that_is_not_linear(function):
    def scenario(jit):
        tensors, jitted = leaves(2, 3), jit(function)
        return [torch.autograd.grad(jitted(*tensors)[used].sum(), tensors) for used in (0, 1)]

    assert_like_eager(scenario, fullgraph=True)


class PartlyConstant(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        with torch.no_grad():
            factor = 3 * x
        return gradient * factor * x


def test_no_grad_in_a_backward_holds_for_the_second_derivative():
    def scenario(jit):
        (x,), function = leaves(1, 3), jit(lambda x: PartlyConstant.apply(x.sin()).sum())
        for _ in range(2):
            torch.autograd.grad(function(x), x, create_graph=True)[0].sum().backward()
        return x.grad

    assert compiled_lines(assert_like_eager(scenario))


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


@pytest.mark.parametrize("dynamic", [False, True])
def test_data_is_replaced_between_the_forward_and_the_backward(dynamic):
    def scenario(jit):
        (x, weight), function = leaves(2, 3, 4), jit(lambda x, weight: (x * weight).sum())
        first, second = function(x, weight), function(x, weight)
        weight.data = weight.data.t().contiguous().t()
        first.backward()
        weight.data = torch.empty(0)
        with pytest.raises(RuntimeError):
            second.backward()
        return x.grad

    assert_like_eager(scenario, fullgraph=True, dynamic=dynamic)


def test_fused_attention_lets_its_mask_and_result_be_overwritten():
    def attend(query, key, value, mask):
        return (query @ key.mT / 4 + mask).softmax(-1) @ value

    def scenario(jit):
        tensors, function, found = leaves(3, 1, 1, 16, 16), jit(attend), []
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
        tensors = leaves(1, 1, 2, 0, 4) + leaves(2, 1, 2, 3, 4)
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
