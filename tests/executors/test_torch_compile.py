"""The `torch_compile` executor on a CPU. Inductor takes minutes, so most tests stop short of it."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

from tests.cuda import models
from tests.cuda.comparing import final_traces
from tests.ops.comparing import assert_call_like_eager, assert_jits_like_eager
from thunder_like import cache_misses, jit


@pytest.fixture
def without_inductor(monkeypatch):
    """Dynamo still has to trace each region whole."""
    compile = functools.partial(torch.compile, backend="eager")
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile(f, **rest))


def executors_of(jitted):
    """Each operator of the forward and the backward, with the executor that ran it."""
    lines = [line for trace in final_traces(jitted) for line in trace.lines]
    return {part.symbol.name: line.executor for line in lines for part in line.children or [line]}


def mixed(x, weight, index):
    y = F.max_pool2d(F.conv2d(x, weight).relu(), 2).flatten(1)
    y[:, 0] *= 2
    return F.dropout(y.index_select(1, index), 0.0).softmax(-1), y.T.contiguous(), y.clone()


def mixed_operands(batch):
    x = torch.randn(batch, 2, 6, 6).contiguous(memory_format=torch.channels_last)
    return x.requires_grad_(), torch.randn(3, 2, 3, 3, requires_grad=True), torch.tensor([0, 5, 5])


def check_mixed(dynamic):
    jitted = jit(mixed, executors=["torch_compile"], fullgraph=True, dynamic=dynamic)
    for batch in (4, 5 if dynamic else 4):
        assert_call_like_eager(jitted, mixed, mixed_operands(batch))
    assert cache_misses(jitted) == 1
    found = executors_of(jitted)
    assert found["aten.convolution"] == found["aten._softmax_backward_data"] == "torch_compile"
    assert found["aten.index_select"] == "torch"


@pytest.mark.usefixtures("without_inductor")
def test_dynamo_traces_its_regions():
    check_mixed(dynamic=False)


@pytest.mark.usefixtures("without_inductor")
def test_the_compilers_own_operations_are_spelt_in_torch():
    def f(x):
        return F.dropout(x.exp(), 0.5) + torch.tensor(2.0)

    x = torch.randn(5, 8, requires_grad=True)
    jitted = jit(f, executors=["torch_compile"], fullgraph=True)
    assert_call_like_eager(jitted, jit(f, executors=["torch"], fullgraph=True), [x])
    assert executors_of(jitted)["prims.random_mask"] == "torch_compile"


def test_library_calls_alone_are_left_to_torch():
    def f(a, b):
        return (a.T @ b).T @ a.T

    operands = torch.randn(3, 3), torch.randn(3, 3)
    jitted = assert_jits_like_eager(f, operands, executors=["torch_compile"])
    assert set(executors_of(jitted).values()) == {"torch"}


@pytest.mark.slow
def test_inductor_with_symbolic_sizes():
    check_mixed(dynamic=True)


def _classify(model):
    images, labels = torch.randn(2, 3, 64, 64, dtype=torch.float64), torch.tensor([3, 7])
    return F.cross_entropy(model(images), labels)


def _predict(model):
    tokens = torch.randint(512, (2, 16))
    return model(input_ids=tokens, labels=tokens).loss


# In float32, fifty batch norms over so few values turn roundings into differences of percents.
_TRAINING = {
    "resnet50": (lambda: models.resnet50().double(), _classify, 1e-6),
    "gpt2": (lambda: models.gpt2(12, vocab_size=512), _predict, 1e-4),
}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", _TRAINING)
def test_inductor_trains_to_eagers_results(name):
    make, loss_of, tolerance = _TRAINING[name]
    model = make()
    jitted = jit(copy.deepcopy(model), executors=["torch_compile"], fullgraph=True)

    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=1e-4), []
        torch.manual_seed(1)
        for _ in range(2):
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            seen.append([loss.detach(), *(x.grad for x in model.parameters())])
        return seen, model.state_dict()

    torch.testing.assert_close(train(jitted), train(model), rtol=tolerance, atol=tolerance)
    found = executors_of(jitted)
    assert found["aten.addmm"] == found["aten.mm"] == "torch_compile"
    assert cache_misses(jitted) == 1
