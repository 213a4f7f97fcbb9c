"""Subclasses of `torch.autograd.Function` in a traced program."""

import enum
import types

import pytest
import torch
from torch import nn
from torch.autograd import Function

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, leaf

STRENGTH = 1.0


class Exponential(Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.scale, None


class Split(Function):
    @staticmethod
    def forward(x, weight):
        return x * weight, x.argmax(-1), x + weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, product, _, total):
        x, weight = ctx.saved_tensors
        first = product.clone()
        first[x < 0] = 0
        return first * weight + total, (product * x).sum(0) if ctx.needs_input_grad[1] else None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: Exponential.apply(x * w).sin(),
        lambda x, w, apply=Reverse.apply: apply(x, x.shape[0] / 2) * w,
        lambda x, w: Split.apply(x, w)[0] * 2,
        lambda x, w: Split.apply(x.t().contiguous().t(), w.detach())[2] * w,
    ],
)
def test_custom_function_is_one_trace_and_twice_differentiable(function):
    def scenario(jit):
        f, results = jit(function), []
        for rows in (3, 3, 4, 5):
            x, w = leaf(rows, 2, dtype=torch.float64), leaf(2, dtype=torch.float64)
            first = torch.autograd.grad(f(x, w).square().sum(), (x, w))
            (slope,) = torch.autograd.grad(f(x, w).square().sum(), x, create_graph=True)
            results.append((first, torch.autograd.grad(slope.square().sum(), (x, w))))
        return results

    assert thunder_like.cache_misses(assert_like_eager(scenario, fullgraph=True)) == 2


def test_second_derivative_of_a_custom_function_whose_sizes_are_rounded():
    def f(x):
        return Exponential.apply(nn.functional.interpolate(x, scale_factor=1.5)).sum()

    def scenario(jit):
        step, results = jit(f), []
        for x in (leaf(2, 3, 6), leaf(2, 3, 9)):
            (first,) = torch.autograd.grad(step(x), x, create_graph=True)
            results += torch.autograd.grad(first.sum(), x)
        return results

    assert_like_eager(scenario, dynamic=True, fullgraph=True)


class Stashing(Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state, ctx.result = state, x * 2
        return ctx.result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.state[0] * ctx.result.detach(), None


class Counting(Stashing):
    @staticmethod
    def backward(ctx, grad):
        ctx.state = [ctx.state[0] + 1]
        return grad * ctx.state[0], None


def leaves_it(x, outside):
    return Stashing.apply(x, [outside, {"a": x.shape}]), None


def changes_a_list(x, outside):
    y = Stashing.apply(x, state := [1.0])
    state[0] = 5.0
    return y, None


def changes_a_tensor(x, outside):
    y = Stashing.apply(x, (outside,))
    outside.mul_(5)
    return y, None


def changes_the_result(x, outside):
    return Stashing.apply(x, [1.0]).mul_(3), None


def returns_the_list(x, outside):
    return Stashing.apply(x, state := [1.0]), state


def counts_backwards(x, outside):
    return Counting.apply(x, [1.0]), None


@pytest.mark.parametrize(
    "function",
    [
        leaves_it, changes_a_list, changes_a_tensor, changes_the_result, returns_the_list,
        counts_backwards,
    ],
)  # fmt: skip
def test_backward_sees_its_ctx_as_it_is_when_it_runs(function):
    def scenario(jit):
        step, results = jit(function), []
        for x in (leaf(3), leaf(3)):
            y, state = step(x, torch.ones(3))
            if state:
                state[0] = 4.0
            results += [torch.autograd.grad(y.sum(), x, retain_graph=True) for _ in range(2)]
        return results

    breaks = thunder_like.explain(assert_like_eager(scenario)).breaks
    assert any("its ctx holds" in stop.reason for stop in breaks) == (function is not leaves_it)


def test_backward_sees_state_as_it_is_when_it_runs():
    calls = []

    class Late(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * STRENGTH

    class Logged(Late):
        @staticmethod
        def backward(ctx, grad):
            calls.append("backward")
            return grad

    def scenario(jit):
        global STRENGTH
        calls.clear()
        f, results = jit(lambda x: Logged.apply(Late.apply(x.sin()).cos()).tanh()), []
        for strength in (2.0, 3.0):
            STRENGTH = 1.0
            x = leaf(3, dtype=torch.float64)
            y = f(x)
            STRENGTH = strength
            calls.append("between")
            results.append(torch.autograd.grad(y.sum(), x))
        return results, list(calls)

    assert compiled_lines(assert_like_eager(scenario))


class Affine(Function):
    @staticmethod
    def forward(ctx, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + (second + 1), second.exp()


class AuxiliaryLoss(Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones_like(gradient)


def with_auxiliary_loss(x, y):
    hidden = x * y
    return AuxiliaryLoss.apply(hidden, hidden.sin()), hidden.cos()


@pytest.mark.parametrize("function", [lambda x, y: Affine.apply(x, y), with_auxiliary_loss])
def test_unused_result_beside_a_backward_that_is_not_linear(function):
    def scenario(jit):
        tensors, jitted = [leaf(3), leaf(3)], jit(function)
        return [torch.autograd.grad(jitted(*tensors)[used].sum(), tensors) for used in (0, 1)]

    assert_like_eager(scenario, fullgraph=True)


class PartlyConstant(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            factor = 3 * x
        return gradient * factor * x


def test_no_grad_in_a_backward_holds_for_the_second_derivative():
    def scenario(jit):
        x, function = leaf(3), jit(lambda x: PartlyConstant.apply(x.sin()).sum())
        for _ in range(2):
            torch.autograd.grad(function(x), x, create_graph=True)[0].sum().backward()
        return x.grad

    assert compiled_lines(assert_like_eager(scenario))


class Sorting(Function):
    @staticmethod
    def forward(ctx, x):
        return x.sort()

    @staticmethod
    def backward(ctx, grad, _):
        return grad


class Quantizing(Function):
    @staticmethod
    def forward(ctx, x, kept):
        y = x.round()
        y.scale = 4
        kept["y"] = y if kept else None
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize(
    ("function", "is_one_trace"),
    [
        (lambda x: Sorting.apply(x)[0] + x, False),
        (
            lambda x: x * Quantizing.apply(x, {}).scale * Quantizing.apply(x.detach(), {}).scale,
            True,
        ),
        (lambda x: Quantizing.apply(x, kept := {"y": 0}) + kept["y"], False),
        (lambda x: (Quantizing.apply(x, kept := {"y": 0}), kept["y"])[1], False),
    ],
    ids=["a subclass of tuple", "an attribute", "one that is kept and used", "or returned"],
)
def test_results_are_the_forwards_own_tensors(function, is_one_trace):
    def scenario(jit):
        f = jit(function)
        return [torch.autograd.grad(f(x).sum(), x) for x in (leaf(3), leaf(3))]

    assert_like_eager(scenario, fullgraph=is_one_trace)


Mode = enum.Enum("Mode", "PLAIN REVERSED")


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda x, state, grad: grad * x.mask, lambda x, state: setattr(x, "mask", 0.0)),
        (
            lambda x, state, grad: grad * (x.grad is None),
            lambda x, state: setattr(x, "grad", torch.ones(3)),
        ),
        (
            lambda x, state, grad: grad if state.mode is Mode.PLAIN else -grad,
            lambda x, state: setattr(state, "mode", Mode.REVERSED),
        ),
        (
            lambda x, state, grad: state.rule(grad),
            lambda x, state: setattr(state, "rule", torch.neg),
        ),
    ],
    ids=["a tensor's attribute", "its gradient", "an enumeration", "a function"],
)
def test_backward_does_not_read_early(read, change):
    class Late(Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.x, ctx.state = x, state
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return read(ctx.x, ctx.state, grad), None

    def scenario(jit):
        f, results = jit(lambda x, state: Late.apply(x, state).sin()), []
        for x in (leaf(3), leaf(3)):
            x.mask, state = 1.0, types.SimpleNamespace(mode=Mode.PLAIN, rule=torch.abs)
            y = f(x, state)
            change(x, state)
            results += torch.autograd.grad(y.sum(), x)
        return results

    assert compiled_lines(assert_like_eager(scenario))


def backwards_of_plain_code():
    def helper(grad):
        return grad * 2

    def comprehension(ctx, grad):
        return torch.stack([part * 2 for part in grad.unbind()]) + sum(x for x in ctx.kept)

    def importing(ctx, grad):
        import math

        return grad * math.pi

    def local_helper(ctx, grad):
        return helper(grad)

    def deleting(ctx, grad):
        grad = grad * ctx.kept
        del ctx.kept
        return grad

    def forgetting(ctx, grad):
        grad, ctx.kept = grad * ctx.kept, None
        return grad

    return comprehension, importing, local_helper, deleting, forgetting


@pytest.mark.parametrize("rule", backwards_of_plain_code())
def test_ordinary_backwards_are_traced(rule):
    class Marking(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept, sign = x * 3, x.sign()
            ctx.mark_non_differentiable(sign)
            return x * 2, sign

        @staticmethod
        def backward(ctx, grad, _):
            return rule(ctx, grad)

    def f(x):
        y, sign = Marking.apply(x)
        return y * sign.add_(2)

    def scenario(jit):
        step = jit(f)
        return [torch.autograd.grad(step(x).sum(), x) for x in (leaf(3), leaf(3))]

    assert_like_eager(scenario, fullgraph=True)
