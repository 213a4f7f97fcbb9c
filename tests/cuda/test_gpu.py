"""The CUDA chains on a real GPU, against eager on the same GPU."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.cuda import models
from tests.cuda.comparing import final_traces, operators
from thunder_like import cache_misses, jit
from thunder_like.executors.nvfuser import library

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["nvfuser", "triton", "torch_compile", "torch"])
def executor(request):
    if request.param == "nvfuser" and not library.is_available():
        pytest.skip("nvFuser is not installed")
    return request.param


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def with_gradients(function, operands, parameters=()):
    result = function(*operands)
    cotangent = torch.linspace(-1, 1, result.numel(), device="cuda").view_as(result)
    return result, torch.autograd.grad(result, [*operands, *parameters], cotangent.to(result.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"), [(models.resnet50, (3, 64, 64)), (models.GPT2Block, (16, 768))]
)
def test_models_with_a_symbolic_batch(make, shape, executor):
    model = make().to("cuda", torch.float64)
    jitted = jit(copy.deepcopy(model), executors=[executor], fullgraph=True)
    for batch in (4, 5, 6):
        x = leaf(batch, *shape, dtype=torch.float64)
        found = [(with_gradients(m, [x], m.parameters()), m.state_dict()) for m in (jitted, model)]
        assert_close(*found, rtol=1e-6, atol=1e-6)
    assert cache_misses(jitted) == 2
    assert all(executor in {n.executor for n in trace.lines} for trace in final_traces(jitted))


def test_layouts_and_aliasing(executor):
    def f(x):
        return x.clone(), x.exp(), x.sum(0).expand(4, 4).contiguous()

    jitted, x = jit(f, executors=[executor], fullgraph=True), torch.randn(4, 4, device="cuda")
    for operand in (x, x.T, x[:1].expand(4, 4), x):
        results = jitted(operand)
        assert_close(results, f(operand), check_stride=True)
        assert len({y.data_ptr() for y in (x, *results)}) == 4


@pytest.mark.parametrize(
    "backend",
    [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION],
    ids=str,
)
def test_attention(backend):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU is too old for these kernels")

    def f(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    jitted = jit(f, executors=["torch"], fullgraph=True)
    operands = [leaf(2, 4, 64, 64, dtype=torch.float16) for _ in range(3)]
    with sdpa_kernel(backend):
        for context in (nullcontext(), torch.autograd.graph.save_on_cpu()):
            with context:
                found = [with_gradients(function, operands) for function in (jitted, f)]
            assert_close(*found, rtol=2e-3, atol=2e-3)
    assert any(name.endswith("attention_backward") for name in operators(jitted))


def test_autocast_on_a_side_stream(executor):
    def f(x, weight):
        with torch.autocast("cuda"):
            return F.linear(x, weight).softmax(-1)

    jitted, operands = jit(f, executors=[executor], fullgraph=True), [leaf(8, 16), leaf(4, 16)]
    expected, side = with_gradients(f, operands), torch.cuda.Stream()
    for _ in range(2):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            actual = with_gradients(jitted, operands)
        side.synchronize()
        assert_close(actual, expected, rtol=2e-3, atol=2e-3)


def test_dropout_follows_the_seed_and_is_replayed_for_a_double_backward():
    jitted, x = jit(lambda x: F.dropout(x * x, 0.5), fullgraph=True), leaf(256)
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(jitted(x))
    assert_close(*results)
    (gradient,) = torch.autograd.grad(results[0].sum(), x, create_graph=True)
    assert_close(gradient * x, 2 * results[0])
