"""Whole programs through `jit`, on fake CUDA tensors and with NVIDIA's wheel."""

import itertools
import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cuda import models
from tests.cuda.comparing import check_on_simulation, final_traces
from tests.cuda.simulation import gradients, on_gpu
from tests.nvfuser.evaluating import Evaluating
from thunder_like import cache_misses, explain, jit, last_traces
from thunder_like.executors.torch_compile import TorchCompileExecutor
from thunder_like.ir import Tag

MODELS = {"resnet50": (models.resnet50, (3, 33, 33)), "gpt2_block": (models.GPT2Block, (5, 768))}
_LEFT_TO_TORCH = re.compile(
    r"aten\.(convolution|max_pool|b?mm|addmm)|prims\.(write|data)|with_strides"
)


class WithoutInductor(TorchCompileExecutor):
    """Claims what `torch_compile` does. Inductor itself would need a GPU."""

    def compile(self, region):
        return super().compile(region) and region.function


def train(jitted, module, x):
    y = jitted(x)
    found = gradients(y, on_gpu(torch.randn(y.shape).to(y.dtype) / 100), list(module.parameters()))
    assert all(gradient.host.isfinite().all() for gradient in found)


@pytest.mark.parametrize("is_symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_every_region_builds_and_evaluates(name, dtype, is_symbolic):
    make, shape = MODELS[name]
    module, executor = on_gpu(make().to(dtype)), Evaluating()
    jitted = jit(module, executors=[executor], fullgraph=True)
    x = on_gpu(torch.randn(2, *shape, dtype=dtype))
    if is_symbolic:
        thunder_like.mark_dynamic(x, 0)
    train(jitted, module, x)
    if is_symbolic:
        train(jitted, module, on_gpu(torch.randn(3, *shape, dtype=dtype)))
    assert cache_misses(jitted) == 1
    assert executor.evaluated == set(executor.built)
    for trace in final_traces(jitted):
        assert "nvfuser_fusion" in str(trace)
        left = {n.symbol.name for n in trace.lines if n.executor == "torch" and not n.has(Tag.VIEW)}
        assert [name for name in left if not _LEFT_TO_TORCH.match(name)] == []


def test_three_executors_share_resnet50():
    module, x = on_gpu(models.resnet50()), on_gpu(torch.randn(2, 3, 33, 33))
    thunder_like.mark_dynamic(x, 0)
    jitted = jit(module, executors=[Evaluating(), WithoutInductor(), "torch"], fullgraph=True)
    train(jitted, module, x)
    forward, backward = final_traces(jitted)
    for trace in (forward, backward):
        assert {line.executor for line in trace.lines} == {"nvfuser", "torch_compile", "torch"}
        for region in (line for line in trace.lines if line.children):
            assert any(child.inputs and not child.has(Tag.VIEW) for child in region.children)
    calls = re.findall(r"^    \S.* = (aten\.convolution|nvfuser_fusion)", str(forward), re.M)
    # In each of the 16 blocks, a region follows each of the three convolutions.
    assert [call for call, _ in itertools.groupby(calls)].count("nvfuser_fusion") >= 48


def test_results_and_gradients_are_eagers():
    def f(x, weight, scale):
        y = F.layer_norm(F.gelu(x.mT + weight), (5,)) * scale
        return F.pad(torch.cat([y[:, 1:], y.softmax(0)], 1), (1, 2), value=0.5).flatten(1)

    operands = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 4), (5,)]]
    for dynamic in (False, True):
        executor = Evaluating()
        check_on_simulation(f, *operands, 0.7, executors=[executor], dynamic=dynamic)
        assert len(executor.evaluated) == 2


def test_numbers_arrive_at_run_time():
    executor, x = Evaluating(), torch.randn(8, 6)
    jitted = jit(lambda x, n, f: x[:n].exp() * f + n, executors=[executor], dynamic=True)
    for n, f in [(3, 0.5), (5, -2.5)]:
        torch.testing.assert_close(jitted(on_gpu(x), n, f).host, x[:n].exp() * f + n)
    assert len(executor.evaluated) == 1


def test_each_layout_has_a_definition_of_its_own():
    executor, x = Evaluating(), torch.randn(4, 4)
    operands = [x, x.T, x[:, ::2], x[:1], x[:1].expand(4, 4), x[None], x.double()]

    def f(operands):
        return [x.exp() + 1 for x in operands]

    for operand in operands + operands:
        torch.testing.assert_close(
            jit(f, executors=[executor])([on_gpu(operand)])[0].host, *f([operand])
        )
    inputs = {re.search(r"define_tensor\(.*", fusion.code)[0] for fusion in executor.built}
    assert len(inputs) == len(operands)


@pytest.mark.usefixtures("lenient")
def test_without_a_driver_every_launch_passes_to_torch():
    layers = [torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.Linear(4, 4), torch.nn.Tanh()]
    with warnings.catch_warnings(record=True, action="always") as caught:
        jitted = check_on_simulation(
            torch.nn.Sequential(*layers), torch.randn(2, 4), executors=["nvfuser"]
        )
    (warning,) = caught
    assert "nvfuser could not run a region" in str(warning.message)
    assert explain(jitted).fallbacks
    (first, _) = thunder_like.regions(last_traces(jitted)[-1]).values()
    assert "fd.ops.erf" in first.code


def test_nvfuser_leads_the_default_chain():
    jitted = jit(torch.mm)
    jitted(*[on_gpu(torch.ones(2, 2))] * 2)
    assert last_traces(jitted)[-1].stage == "As run, by nvfuser, triton, torch"
