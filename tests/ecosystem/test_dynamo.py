import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_like
from thunder_like import DynamoBackend, explain, last_backward_traces, last_traces


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def assert_same_step(compiled, model, reference, *args):
    results = []
    for function, owner in ((compiled, model), (reference, reference)):
        output = function(*args)
        results.append((output, torch.autograd.grad(output.square().sum(), [*owner.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_entry_point():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU())
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend="thunder_like", options={"fullgraph": True})
    for _ in range(2):
        assert_same_step(compiled, model, reference, torch.randn(4, 8))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert compiled(torch.randn(4, 8)).grad_fn.name() == "CompiledBackward"


@pytest.mark.parametrize("dynamic", [True, None])
def test_dynamic_shapes(dynamic):
    class Model(nn.Linear):
        def forward(self, x, scale):
            batch, length, _ = x.shape
            return super().forward(x).tanh().view(batch * length, -1) * scale / length

    model, backend = Model(8, 4), DynamoBackend()
    compiled = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)
    for batch, length, scale in [(3, 5, 0.5), (6, 7, 0.25), (2, 9, 1.5), (5, 5, 3.0)]:
        assert_same_step(compiled, model, model, torch.randn(batch, length, 8), scale)
    assert len(backend.graphs) == (1 if dynamic else 2)
    graph = backend.graphs[-1]
    assert thunder_like.cache_misses(graph) == 1 and not explain(graph).breaks
    assert "f32[s0, s1, 8]" in str(last_traces(graph)[0])
    assert "cpu_fusion" in str(last_backward_traces(graph)[-1])


def test_modes_checkpoints_and_writes_are_one_trace():
    def f(x, count):
        with torch.no_grad():
            count.add_(1)
            shift = x * 2
        return checkpoint(lambda y: (y + shift).cos(), x, use_reentrant=False)

    backend = DynamoBackend()
    compiled = torch.compile(
        f, backend=backend, options={"fullgraph": True, "executors": ["torch"]}
    )
    x, count = torch.randn(5, requires_grad=True), torch.zeros(())
    for _ in range(2):
        results = [function(x, count) for function in (compiled, f)]
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])
    assert count == 4 and explain(backend.graphs[0]).shares == {"torch": 1.0}


def test_a_custom_backward_is_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, cotangent):
            return -cotangent

    backend = DynamoBackend()
    compiled = torch.compile(lambda x: Reversed.apply(x.sin()).sum(), backend=backend)
    x = torch.randn(5, requires_grad=True)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], -x.cos())
    assert "cpu" in explain(backend.graphs[0]).shares


def test_jit_still_makes_modules_once_dynamo_has_patched_them():
    torch.compile(lambda x: x + 1, backend="thunder_like")(torch.ones(2))
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(3)
    jitted = thunder_like.jit(lambda x: model[:1](x), fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(jitted(x), x.tanh())


def test_a_mode_is_refused():
    compiled = torch.compile(lambda x: x + 1, backend="thunder_like", mode="max-autotune")
    with pytest.raises(Exception, match="thunder_like has no mode 'max-autotune'"):
        compiled(torch.ones(2))
