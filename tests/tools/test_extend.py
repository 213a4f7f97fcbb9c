"""Executors and transforms that users write."""

import pytest
import torch
import torch.nn.functional as F

from tests.checking import leaf
from tests.ops.comparing import assert_jits_like_eager
from thunder_like import cache_misses, jit, last_backward_traces, last_traces
from thunder_like.extend import OperatorExecutor

aten = torch.ops.aten


def claimed(f, *args, executor, **options):
    """How many lines of the forward the executor took, once the results have proved eager's."""
    jitted = assert_jits_like_eager(f, args, executors=[executor, "cpu"], **options)
    assert cache_misses(jitted) == 1
    return sum(line.executor == executor.name for line in last_traces(jitted)[-1].lines)


def executor_for(target, kernel, **options):
    executor = OperatorExecutor("mine")
    executor.claim(target, **options)(kernel)
    return executor


def gated(gate, value):
    return F.silu(gate) * value


@torch.no_grad()
def unwatched_silu(x):
    return F.silu(x)


def opaque_gated(gate, value):
    """Autograd cannot see through it, as it cannot through a real kernel."""
    return gated(gate.detach(), value.detach())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda a, b: gated(a, b).sum(), 1),
        (lambda a, b: gated(gated(a, a), b[0]), 2),
        (lambda a, b: (lambda inner: inner * b + inner)(F.silu(a)), 1),
        (lambda a, b: gated(a.T, b.T).T, 1),
        (lambda a, b: F.silu(a).detach() * b, 0),
        (lambda a, b: unwatched_silu(a) * b, 0),
        (lambda a, b: F.silu(a) * 2 + b, 0),
    ],
)
def test_a_pattern_keeps_the_gradient_of_its_target(f, count, dynamic):
    executor = executor_for(gated, opaque_gated)
    assert claimed(f, leaf(3, 4), leaf(3, 4), executor=executor, dynamic=dynamic) == count


def test_constants_and_repeated_operands_must_agree():
    executor = executor_for(lambda x: x * (x + 3), lambda x: x * x + 3 * x)
    a, b = leaf(4), leaf(4)
    assert claimed(lambda a, b: a * (a + 3) + b, a, b, executor=executor) == 1
    assert claimed(lambda a, b: a * (a + 4) + b, a, b, executor=executor) == 0
    assert claimed(lambda a, b: a * (b + 3), a, b, executor=executor) == 0


def test_a_pattern_follows_the_shapes_that_it_finds():
    def pattern(x, weight):
        return F.layer_norm(F.linear(x, weight), weight.shape[:1])

    example = [torch.ones(2, 3, 4), torch.ones(5, 4)]
    executor = executor_for(pattern, lambda x, weight: pattern(x, weight), example=example)
    assert (
        claimed(lambda x, w: pattern(x, w).sin(), leaf(3, 2, 8), leaf(6, 8), executor=executor) == 1
    )


def test_a_checker_chooses_among_calls():
    executor = executor_for(
        F.gelu, lambda x: x * torch.special.ndtr(x), checker=lambda x: x.ndim == 1
    )

    def f(a, b):
        return F.gelu(a) + F.gelu(b) + F.gelu(a, approximate="tanh")

    assert claimed(f, leaf(4), leaf(2, 4), executor=executor) == 1


def test_an_operator_is_claimed_in_the_backward_too():
    executor = executor_for(aten.mm.default, lambda a, b: (b.T @ a.T).T)
    jitted = assert_jits_like_eager(torch.mm, [leaf(3, 4), leaf(4, 5)], executors=[executor])
    assert str(last_backward_traces(jitted)[-1]).count("mine_lambda(") == 2


def test_a_gradient_of_ones_own_is_used_and_can_be_differentiated_again():
    calls = []

    def backward(grad, a, b):
        calls.append(grad)
        return grad * b, grad * a

    executor = executor_for(aten.mul.Tensor, lambda a, b: a * b, gradient=backward)
    assert claimed(lambda a, b: (a * b).sin(), leaf(4), leaf(4), executor=executor) == 1
    assert len(calls) == 2
    doubles = [leaf(4, dtype=torch.float64) for _ in range(2)]
    assert torch.autograd.gradgradcheck(jit(torch.mul, executors=[executor]), doubles)


def test_an_earlier_executor_goes_first():
    executor = executor_for(gated, opaque_gated)
    jitted = assert_jits_like_eager(gated, [leaf(4), leaf(4)], executors=["cpu", executor])
    assert {line.executor for line in last_traces(jitted)[-1].lines} == {"cpu"}


def test_a_kernel_may_return_its_argument():
    executor = executor_for(aten.abs.default, lambda x: x)
    assert claimed(lambda x: x.abs(), torch.rand(4), executor=executor) == 1


def test_a_result_of_the_wrong_shape_is_not_read():
    executor = executor_for(aten.abs.default, lambda x: x[:2].abs())
    jitted, x = jit(lambda x: x.abs().exp(), executors=[executor, "cpu"]), torch.randn(64)
    with pytest.warns(UserWarning, match=r"mine_lambda.*\[2\].*\[64\]"):
        torch.testing.assert_close(jitted(x), x.abs().exp())


@pytest.mark.usefixtures("lenient")
def test_a_kernel_that_raises_is_heard_of():
    jitted = jit(torch.abs, executors=[executor_for(aten.abs.default, lambda x: 1 / 0)])
    with pytest.warns(UserWarning, match="mine_lambda raised ZeroDivisionError"):
        assert jitted(torch.tensor(-2.0)) == 2


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (aten.gelu, {}, "aten.gelu.default"),
        (aten.relu_.default, {}, "functional form"),
        (aten.t.default, {}, "view"),
        (aten.linear.default, {}, "as a pattern"),
        (aten.sort.default, {"gradient": print}, "one result"),
        (lambda x: x.T, {}, "view"),
        (lambda x: (x + 1, x + 2), {}, "one tensor"),
        (lambda x: x + torch.rand(2), {}, "random"),
        (lambda x: x.add_(1) * 2, {}, "write"),
        (lambda x: torch.ones(2), {}, "each of its arguments"),
    ],
)
def test_a_target_that_cannot_be_claimed_is_refused_at_once(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        executor_for(target, lambda x: x, **options)
