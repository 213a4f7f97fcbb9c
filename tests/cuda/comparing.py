"""Runs a program in eager on the host and jitted on a GPU, real or simulated."""

import copy

import torch

import thunder_like
from tests.cuda.simulation import gradients, on_gpu


def check_on_simulation(target, *inputs, tolerance=None, prepare=lambda *inputs: None, **options):
    """Compare the result, the gradients and a module's buffers on two calls. Returns the jitted."""
    is_module = isinstance(target, torch.nn.Module)
    twin = on_gpu(copy.deepcopy(target)) if is_module else target
    jitted = thunder_like.jit(twin, **{"fullgraph": True, "executors": ["torch"], **options})
    moved = [on_gpu(x) if torch.is_tensor(x) else x for x in inputs]
    prepare(*moved)

    def observe(function, owner, operands, differentiate, place):
        result = function(*operands)
        tensors = [*filter(torch.is_tensor, operands), *(owner.parameters() if is_module else ())]
        leaves = [x for x in tensors if x.requires_grad]
        cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
        found = differentiate(result, place(cotangent.to(result.dtype)), leaves) if leaves else []
        return [result, *found, *(owner.buffers() if is_module else ())]

    for _ in range(2):
        expected = observe(
            target, target, inputs, lambda y, g, xs: torch.autograd.grad(y, xs, g), torch.clone
        )
        actual = observe(jitted, twin, moved, gradients, on_gpu)
        assert all(x.is_cuda for x in actual)
        torch.testing.assert_close(
            [x.host for x in actual], expected, rtol=tolerance, atol=tolerance
        )
    assert thunder_like.cache_misses(jitted) == 1
    return jitted


def final_traces(jitted):
    """The forward and each backward, as they ran."""
    stages = [*thunder_like.last_traces(jitted), *thunder_like.last_backward_traces(jitted)]
    return [stage for stage in stages if stage.stage.startswith("As run")]


def operators(jitted):
    return [line.symbol.name for trace in final_traces(jitted) for line in trace.lines]
