"""Operators made with `torch.library`."""

import pytest
import torch
from torch import Tensor

import thunder_like
from tests.checking import compiled_lines
from tests.ops.comparing import assert_call_like_eager, assert_jits_like_eager

calls = []


@torch.library.custom_op("tested::scaled_sin", mutates_args=())
def scaled_sin(x: Tensor, scale: float) -> Tensor:
    return torch.from_numpy(x.detach().numpy() * scale).sin()


def _save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[1]


scaled_sin.register_fake(lambda x, scale: torch.empty_like(x))
scaled_sin.register_autograd(
    lambda ctx, grad: (grad * (ctx.saved_tensors[0] * ctx.scale).cos() * ctx.scale, None),
    setup_context=_save,
)


@torch.library.custom_op("tested::noisy", mutates_args=())
def noisy(x: Tensor) -> tuple[Tensor, Tensor]:
    calls.append("noisy")
    noise = torch.rand_like(x)
    return x * noise, noise


noisy.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
noisy.register_autograd(
    lambda ctx, grad, _: grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


@torch.library.custom_op("tested::accumulate", mutates_args=("total", "counts"))
def accumulate(total: Tensor, x: Tensor, counts: list[Tensor]) -> None:
    total.add_(x)
    for count in counts:
        count.add_(1)


@torch.library.custom_op("tested::exchange", mutates_args=("slot",))
def exchange(slot: Tensor, value: Tensor) -> Tensor:
    old = slot.clone()
    slot.copy_(value)
    return old


exchange.register_fake(lambda slot, value: torch.empty_like(slot))


@torch.library.custom_op("tested::log", mutates_args=())
def log(x: Tensor) -> None:
    calls.append(x.tolist())


@torch.library.custom_op("tested::first_half", mutates_args=())
def first_half(x: Tensor) -> Tensor:
    return x[: len(x) // 2].clone()


@torch.library.custom_op("tested::mistaken", mutates_args=())
def mistaken(x: Tensor) -> Tensor:
    return x[:-1].clone()


mistaken.register_fake(lambda x: torch.empty_like(x))


def test_gradients_come_from_the_registered_backward():
    assert_jits_like_eager(
        lambda x: scaled_sin(x + 1, 2.0) * x, [torch.randn(3, 4, requires_grad=True)]
    )


def test_no_gradient_flows_under_no_grad():
    def function(x):
        with torch.no_grad():
            y = torch.ops.tested.scaled_sin(x, 2.0)
        return y * x

    assert_jits_like_eager(function, [torch.randn(3, requires_grad=True)])


def test_sizes_stay_symbolic():
    def function(x):
        return scaled_sin(x, 2.0).sum(0)

    compiled = thunder_like.jit(function, fullgraph=True, dynamic=True)
    for size in (3, 5, 8):
        assert_call_like_eager(compiled, function, [torch.randn(size, 2, requires_grad=True)])
    assert thunder_like.cache_misses(compiled) == 1


def test_equal_calls_are_neither_merged_nor_run_again_in_the_backward():
    x = torch.randn(5, requires_grad=True)
    compiled = assert_jits_like_eager(lambda x: noisy(x)[0] - noisy(x)[0], [x])
    calls.clear()
    compiled(x).sum().backward()
    assert calls == ["noisy", "noisy"]


def test_writes_reach_inputs_views_and_lists():
    def function(total, x, count):
        before = total * 2
        accumulate(total[:, 1], x, [count, before[0]])
        return before, total + count

    assert_jits_like_eager(function, [torch.randn(3, 4), torch.randn(3), torch.zeros(())])


def test_an_operator_can_write_and_return():
    assert_jits_like_eager(
        lambda slot, x: exchange(slot, exchange(slot, x + 1) * 2), [torch.randn(4), torch.randn(4)]
    )


def test_reading_what_it_writes_gives_eagers_result():
    assert_jits_like_eager(lambda x: accumulate(x, x, [x]), [torch.randn(4)], fullgraph=False)


def test_an_operator_without_results_runs_in_order():
    def function(x):
        log(x)
        x.add_(1)
        log(x)

    compiled = thunder_like.jit(function, fullgraph=True)
    for start in (0.0, 5.0):
        calls.clear()
        compiled(torch.tensor([start]))
        assert calls == [[start], [start + 1]]


@pytest.mark.parametrize("operator", [first_half, mistaken], ids=["absent", "mistaken"])
def test_a_bad_fake_kernel_does_not_change_the_result(operator):
    def function(x):
        return operator(x).exp() + 1

    compiled = assert_jits_like_eager(function, [torch.randn(6)], fullgraph=False)
    assert compiled_lines(compiled)
