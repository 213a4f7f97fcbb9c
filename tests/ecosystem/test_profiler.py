import pytest
import torch
from torch import nn

from thunder_like import cache_misses, explain, jit, last_traces


def profiled(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, [event.name for event in profile.events()]


@pytest.mark.parametrize("training", [True, False])
def test_regions_show_by_name(training):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Softmax(1))
    jitted, x = jit(model, fullgraph=True), torch.randn(4, 8)

    def step():
        with torch.set_grad_enabled(training):
            y = jitted(x)
        return torch.autograd.grad(y.square().sum(), [*model.parameters()]) if training else y

    expected = step()
    result, names = profiled(step)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    (segment,) = explain(jitted).segments
    assert len(segment.regions) >= 2 + training and cache_misses(jitted) == 1
    assert all(names.count(region) == 1 for region in segment.regions), names


def test_the_first_call_may_be_profiled():
    jitted, x = jit(lambda x: x.sin() + 1, fullgraph=True), torch.randn(4)
    result, names = profiled(lambda: jitted(x))
    torch.testing.assert_close(result, x.sin() + 1)
    assert "cpu_fusion0" in names


def test_a_sequence_of_small_kernels_is_one_event():
    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(8, 8), nn.Tanh())))
    jitted, x = jit(model.requires_grad_(False), fullgraph=True), torch.randn(4, 8)
    jitted(x)
    assert "cpu_sequence0" in str(last_traces(jitted)[-1])
    assert "cpu_sequence0" in profiled(lambda: jitted(x))[1]
