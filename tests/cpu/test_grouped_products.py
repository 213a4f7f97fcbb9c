"""Products in groups, whose sizes are data."""

import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM

import thunder_like
from tests.checking import leaf
from tests.ops.comparing import assert_call_like_eager, assert_same_values, eager_error
from thunder_like.executors.cpu.products import planning


def ends_at(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def experts(x, weights, ends):
    return torch._grouped_mm(x.tanh(), weights, ends).sin()


def names_in(*traces):
    return [line.symbol.name for trace in traces for line in trace.lines]


@pytest.mark.parametrize("library", [False, True], ids=["our kernels", "the library"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_split_of_any_number_of_rows(monkeypatch, library, order, dtype):
    monkeypatch.setattr(planning, "prefers_library", lambda *_: library)
    jitted = thunder_like.jit(experts, fullgraph=True, dynamic=True)
    weights = (leaf(3, 32, 40, order=order) / 6).detach().to(dtype).requires_grad_()
    for ends in [(8, 16, 24), (0, 0, 24), (1, 2, 37), (700, 700, 711), (5, 5, 5)]:
        x = torch.randn(ends[-1], 32, dtype=dtype, requires_grad=True)
        assert_call_like_eager(jitted, experts, (x, weights, ends_at(*ends)))
    assert thunder_like.cache_misses(jitted) == 1
    traces = thunder_like.last_traces(jitted)[-1], thunder_like.last_backward_traces(jitted)[-1]
    assert sum(name.startswith("cpu_grouped_mm") for name in names_in(*traces)) == 3


@pytest.mark.parametrize("executor", ["cpu", "torch"])
def test_rows_of_no_group_get_no_gradient(executor):
    x, weights = leaf(10, 8), leaf(2, 8, 4)
    jitted = thunder_like.jit(experts, fullgraph=True, executors=[executor])
    for _ in range(2):
        found = torch.autograd.grad(jitted(x, weights, ends_at(3, 7))[:7].sum(), (x, weights))
    wanted = torch.autograd.grad(experts(x[:7], weights, ends_at(3, 7)).sum(), (x, weights))
    for actual, expected in zip(found, wanted, strict=True):
        assert_same_values(actual, expected)


@pytest.mark.parametrize(
    ("x", "weights", "ends"),
    [
        (torch.randn(6, 7), torch.randn(2, 7, 4), ends_at(3, 6)),
        (torch.randn(6, 8), torch.randn(2, 4, 4), ends_at(3, 6)),
        (torch.randn(6, 8), torch.randn(3, 8, 4), ends_at(3, 6)),
        (torch.randn(6, 8), torch.randn(2, 8, 4), torch.tensor([3, 6])),
    ],
    ids=["unaligned", "depths differ", "counts differ", "wide offsets"],
)
def test_what_eager_refuses_is_refused(x, weights, ends):
    assert eager_error(experts, (x, weights, ends)) is RuntimeError
    assert eager_error(thunder_like.jit(experts), (x, weights, ends)) is RuntimeError


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_mixtral_settles(implementation):
    config = MixtralConfig(
        num_hidden_layers=1, hidden_size=32, intermediate_size=48, num_attention_heads=4,
        num_key_value_heads=2, num_local_experts=4, vocab_size=50, use_cache=False,
        experts_implementation=implementation,
    )  # fmt: skip
    model = MixtralForCausalLM(config)
    jitted = thunder_like.jit(model, fullgraph=True)
    for length in (20, 27, 33, 41):
        ids = torch.randint(50, (2, length))
        losses = [callee(ids, labels=ids).loss for callee in (jitted, model)]
        pairs = [torch.autograd.grad(loss, [*model.parameters()]) for loss in losses]
        for actual, expected in [losses, *zip(*pairs, strict=True)]:
            assert_same_values(actual, expected)
    assert thunder_like.cache_misses(jitted) == 2
    names = names_in(thunder_like.last_backward_traces(jitted)[-1])
    assert not any(name.startswith("backward_of") for name in names)
