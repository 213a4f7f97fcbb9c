import copy
import random

import pytest
import torch

import thunder_like
from tests.models.comparing import assert_as_accurate, step

torchvision = pytest.importorskip("torchvision")


def resnet50():
    """With small gains at each block's end, so that its gradients are well conditioned."""
    model = torchvision.models.resnet50(num_classes=10)
    for name, module in model.named_modules():
        if name.endswith("bn3"):
            torch.nn.init.uniform_(module.weight, 0.01, 0.03)
    return model


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trains_and_evaluates_as_one_trace(autocast):
    eager = resnet50()
    jitted, exact = thunder_like.jit(resnet50(), fullgraph=True), resnet50().double()
    optimizer = torch.optim.SGD(jitted.parameters(), lr=1e-3, momentum=0.9)
    for training in (True, True, True, False, False):
        args = [torch.randn(4, 3, 48, 48)]
        for model in (eager, exact, jitted):
            model.load_state_dict(jitted.state_dict())
            model.train(training)
        results = [step(model, args, {}, autocast=autocast) for model in (jitted, eager)]
        assert_as_accurate(*results, step(exact, args, {}, torch.float64))
        if training:
            optimizer.step()
            backward = thunder_like.last_backward_traces(jitted)[-1]
            assert "cpu_fusion" in str(backward) and not backward.groups["numbers"]
    assert (thunder_like.cache_misses(jitted), thunder_like.cache_hits(jitted)) == (2, 3)


@pytest.mark.slow
@pytest.mark.long
def test_varying_batch():
    eager = resnet50().double()
    jitted, sizes = thunder_like.jit(copy.deepcopy(eager), fullgraph=True), random.Random(0)
    for _ in range(40):
        args = [torch.randn(sizes.randint(1, 5), 3, 40, 40)]
        torch.testing.assert_close(*(step(x, args, {}, torch.float64) for x in (jitted, eager)))
    assert thunder_like.cache_misses(jitted) <= 3
