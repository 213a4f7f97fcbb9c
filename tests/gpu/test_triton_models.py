"""Small models, trained for several steps beside eager."""

import copy
import subprocess
import sys

import pytest
import torch
import torchvision

from tests.gpu.launching import DEVICE, jit, kernels, unfused
from tests.models import small_transformers
from tests.models.comparing import assert_as_accurate, flat, step


def small_resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 10)
    return model, {"x": torch.randn(2, 3, 32, 32)}


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["resnet", "gpt2", "llama"])
def test_training(name, autocast):
    model, inputs = small_resnet() if name == "resnet" else small_transformers.build(name)
    model, inputs = model.to(DEVICE).train(), {k: x.to(DEVICE) for k, x in inputs.items()}
    jitted, exact = jit(copy.deepcopy(model)), copy.deepcopy(model).double()
    optimizers = [torch.optim.SGD(m.parameters(), 1e-3, 0.9) for m in (jitted, model, exact)]
    updates = [jit(optimizers[0].step), optimizers[1].step, optimizers[2].step]
    for _ in range(3):
        results = [step(m, (), inputs, autocast=autocast) for m in (jitted, model)]
        results.append(step(exact, (), inputs, torch.float64))
        for result, update, trained in zip(results, updates, (jitted, model, exact), strict=True):
            update()
            result["gradients"] = torch.cat([result["gradients"], flat(trained.parameters())])
        assert_as_accurate(*results)
    assert kernels(jitted) and kernels(updates[0])
    if name == "resnet":
        assert unfused(jitted) == {
            "aten.convolution",
            "aten.convolution_backward",
            "aten.addmm",
            "aten.mm",
        }


def test_neither_dynamo_nor_inductor_is_imported():
    program = f"""
import sys, torch, thunder_like
from torch import nn
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
model = thunder_like.jit(model.to("{DEVICE}"), executors=["triton"], fullgraph=True)
with torch.autocast("{DEVICE}", torch.bfloat16):
    model(torch.ones(2, 3, 8, 8, device="{DEVICE}")).sum().backward()
assert "triton_fusion" in str(thunder_like.last_backward_traces(model)[-1])
assert not {{"torch._dynamo", "torch._inductor", "llvmlite"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
