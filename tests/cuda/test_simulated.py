"""Capture, transforms and the runtime on fake CUDA tensors, through `jit` itself."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import leaf
from tests.cuda.comparing import check_on_simulation, final_traces, operators
from tests.cuda.simulation import GPU, Simulated, aten, gradients, on_gpu
from thunder_like import cache_misses, jit, last_traces
from thunder_like.executors.selection import default_chain, resolve
from thunder_like.executors.triton import library as triton
from thunder_like.ir import Unsupported
from thunder_like.ops.recording import record

pytestmark = pytest.mark.usefixtures("simulated_gpu")
SECOND_GPU = torch.device("cuda", 1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_updates_its_statistics(training, layout):
    """On a GPU, batch norm is cuDNN's, whose schema hides that it writes them."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 4)).train(training)
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
    jitted = check_on_simulation(model.to(memory_format=layout), x, tolerance=1e-4)
    assert all(x.device == GPU for line in final_traces(jitted)[0].lines for x in line.outputs)


def test_a_transformer_layer_with_a_symbolic_batch():
    model = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    jitted = check_on_simulation(
        model, leaf(3, 5, 16), tolerance=1e-4, prepare=lambda x: thunder_like.mark_dynamic(x, 0)
    )
    x = leaf(4, 5, 16)
    torch.testing.assert_close(jitted(on_gpu(x)).host, model(x))
    assert cache_misses(jitted) == 1


def test_new_tensors_are_made_on_the_device():
    def f(x):
        steps = torch.arange(4, device="cuda" if x.is_cuda else "cpu")
        return x * steps + torch.ones(4, device=x.device) + x.new_tensor([1, 2, 3, 4])

    check_on_simulation(f, leaf(3, 4))


def test_gradients_return_to_the_host():
    def f(x, scale, shift):
        return (x * scale + shift.to(x.device)).tanh().cpu().exp()

    x, scale, shift = leaf(4), leaf(), leaf(4)
    expected = f(x, scale, shift)
    wanted = torch.autograd.grad(expected, (x, scale, shift), torch.ones(4))
    jitted, moved = jit(f, executors=["cpu"], fullgraph=True), on_gpu(x)
    for _ in range(2):
        result = jitted(moved, scale, shift)
        first, *others = gradients(result, torch.ones(4), (moved, scale, shift))
        torch.testing.assert_close((result, first.host, *others), (expected, *wanted))
    fused = [line for trace in final_traces(jitted) for line in trace.lines if line.children]
    assert fused and all(x.device.type == "cpu" for line in fused for x in line.inputs)


@pytest.mark.parametrize("other", [torch.device("cpu"), SECOND_GPU], ids=str)
@pytest.mark.parametrize("f", [torch.add, torch.mm, lambda a, b: torch.cat([a, b])])
def test_tensors_on_two_devices_do_not_mix(f, other):
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="same device"):
        jit(f, executors=["torch"])(on_gpu(x), on_gpu(x, other) if other.index else x)


def test_the_device_of_an_input_is_guarded():
    jitted = jit(lambda x: x + torch.ones(3, device=x.device), executors=["torch"], fullgraph=True)
    x = torch.ones(3)
    for operand in (x, on_gpu(x), on_gpu(x, SECOND_GPU), on_gpu(x)):
        assert jitted(operand).device == operand.device
    assert cache_misses(jitted) == 3


def test_the_current_device_is_guarded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: Simulated.current_index)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", torch.cuda.current_device)

    def f():
        x = torch.ones(3, device="cuda")
        return x, x.device

    jitted = jit(f, executors=["torch"], fullgraph=True)
    for index in (0, 1, 0):
        monkeypatch.setattr(Simulated, "current_index", index)
        x, reported = jitted()
        assert x.device == reported == torch.device("cuda", index)


def test_a_region_stays_on_one_device():
    class Everything(thunder_like.Executor):
        def can_fuse(self, line):
            return True

        def compile(self, region):
            return region.function

    x = torch.randn(3)
    jitted = jit(lambda a, b: (a.sin() + 1, b.cos() + 1), executors=[Everything("everything")])
    first, second = jitted(on_gpu(x), on_gpu(x, SECOND_GPU))
    torch.testing.assert_close((first.host, second.host), (x.sin() + 1, x.cos() + 1))
    assert [{x.device for x in line.inputs} for line in last_traces(jitted)[-1].lines] in (
        [{GPU}, {SECOND_GPU}],
        [{SECOND_GPU}, {GPU}],
    )


def test_work_is_launched_on_the_stream_that_the_program_chose(monkeypatch):
    """Compiled code uses the current stream, so a change of stream must end a segment."""
    current = [mock.Mock(device=GPU)]
    launches = []

    class Watching(thunder_like.Executor):
        def implement(self, line):
            def launch(*args):
                launches.append((line.symbol.name, current[0]))
                return line.symbol.function(*args)

            return thunder_like.Symbol("launch", launch)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current[0])
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: current.__setitem__(0, stream))

    def f(x, stream):
        x = x.sin()
        with torch.cuda.stream(stream):
            x = x.cos()
        return x.exp()

    jitted, main = jit(f, executors=[Watching("watching")]), current[0]
    for side in (mock.Mock(device=GPU), mock.Mock(device=GPU)):
        launches.clear()
        jitted(on_gpu(torch.ones(3)), side)
        assert launches == [("aten.sin", main), ("aten.cos", side), ("aten.exp", main)]


@pytest.mark.parametrize("inside", [True, False])
def test_autocast_follows_the_rules_for_cuda(monkeypatch, inside):
    """There, unlike on a CPU, softmax and sum give float32."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def f(x, weight):
        product = F.linear(x, weight)
        return product, product.softmax(-1), product.sum()

    def within(function, *args):
        with torch.autocast("cuda"):
            return function(*args)

    x, weight = on_gpu(leaf(3, 8)), on_gpu(leaf(4, 8))
    jitted = jit(within if inside else f, executors=["torch"], fullgraph=True)
    for _ in range(2):
        actual = jitted(f, x, weight) if inside else within(jitted, x, weight)
        expected = within(f, x, weight)
        assert [y.dtype for y in actual] == [torch.float16, torch.float32, torch.float32]
        torch.testing.assert_close([y.host for y in actual], [y.host for y in expected])
    assert "aten._softmax_backward_data" in operators(jitted)
    assert inside or jitted(x, weight)[0].dtype == torch.float32


def test_dropout_draws_from_the_devices_generator(monkeypatch):
    generator = mock.Mock()
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    jitted, x = jit(lambda x: F.dropout(x, 0.5), executors=["torch"], fullgraph=True), leaf(64)
    moved = on_gpu(x)
    first, second = jitted(moved), jitted(moved)
    assert not torch.equal(first.host, second.host)
    (gradient,) = gradients(first, on_gpu(torch.ones(64)), [moved])
    torch.testing.assert_close(gradient.host * x, first.host)
    assert "aten.native_dropout" in operators(jitted)
    # A differentiable backward draws the mask again, from the state that each call kept.
    assert generator.get_state.call_count == 2


_ATTENTION = {
    "flash": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0, True, scale=0.3),
    "efficient": lambda q, k, v: aten._scaled_dot_product_efficient_attention(
        q, k, v, None, q.requires_grad, 0, True, scale=0.3
    ),
    "cudnn": lambda q, k, v: aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, q.requires_grad, 0, True, scale=0.3
    ),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", _ATTENTION)
def test_attention_operators(name, dynamic, training):
    """`F.scaled_dot_product_attention` picks one of them only after asking a real GPU."""
    kernel = _ATTENTION[name]

    def f(*operands):
        heads = [x.transpose(1, 2) for x in operands]
        if operands[0].is_cuda:
            return kernel(*heads)[0]
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=0.3)

    def operands(*lengths):
        return [torch.randn(2, n, 3, 8, requires_grad=training) for n in lengths]

    jitted = check_on_simulation(f, *operands(5, 7, 7), dynamic=dynamic)
    assert f"aten._scaled_dot_product_{name}_attention" in operators(jitted)
    assert (f"aten._scaled_dot_product_{name}_attention_backward" in operators(jitted)) == training
    if dynamic:
        longer = operands(6, 9, 9)
        torch.testing.assert_close(jitted(*map(on_gpu, longer)).host, f(*longer))
        assert cache_misses(jitted) == 1


@pytest.mark.parametrize("name", _ATTENTION)
def test_attention_under_saved_tensor_hooks(name):
    def f(x):
        if x.is_cuda:
            return _ATTENTION[name](x, x, x)[0]
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        check_on_simulation(f, leaf(2, 3, 5, 8))


def test_cudnns_recurrent_layers_are_not_recorded():
    def f(x, weight, state):
        settings = 1, 2, 0, 1, False, 0.0, False, False, [], None
        return aten._cudnn_rnn(x, [weight, weight], 2, None, state, None, *settings)

    with pytest.raises(Unsupported, match="recurrent"):
        record(f, *(on_gpu(torch.ones(shape)) for shape in [(3, 1, 2), (2, 2), (1, 1, 2)]))


@pytest.mark.parametrize("fuser", ["triton", "torch_compile"])
def test_the_default_chain_leaves_the_host_to_torch(fuser, monkeypatch):
    resolve(["triton"])
    monkeypatch.setattr(triton, "is_available", lambda: fuser == "triton")
    trace = record(lambda x, y: (x.sin(), y.sin()), on_gpu(torch.ones(3)), torch.ones(3))
    *first, chosen, last = default_chain(trace)
    assert [executor.name for executor in first] in ([], ["nvfuser"])
    assert (chosen.name, last.name) == (fuser, "torch")
    assert [chosen.can_fuse(line) for line in trace.lines] == [True, False]


def test_a_cuda_call_does_not_import_llvmlite():
    program = """
import sys, torch, thunder_like
from tests.cuda.simulation import on_gpu, simulation
with simulation():
    jitted = thunder_like.jit(lambda x, y: (x @ x, y.sin() + 1), fullgraph=True)
    jitted(on_gpu(torch.ones(3, 3)), torch.ones(3))
assert "triton" in thunder_like.last_traces(jitted)[-1].stage
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
