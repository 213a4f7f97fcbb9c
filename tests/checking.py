"""Operands and comparisons that many tests share."""

import torch
from torch import nn

import thunder_like
from thunder_like.ir.strides import strides_in_order


def leaf(*shape, dtype=torch.float32, order=None):
    """Random values that need a gradient, with the dimensions in memory in the given order."""
    strides = strides_in_order(shape, order or range(len(shape)))
    return torch.empty_strided(shape, strides, dtype=dtype).normal_().requires_grad_()


def small_network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def unrolled_gru(layer, xs):
    """One layer as eager spells it, whose writes to pieces leave gaps in buffers."""
    states = [torch.zeros(xs.shape[1], layer.hidden_size)]
    for x in nn.functional.linear(xs, layer.weight_ih_l0, layer.bias_ih_l0).unbind():
        hidden = nn.functional.linear(states[-1], layer.weight_hh_l0, layer.bias_hh_l0)
        given, hidden = x.unsafe_chunk(3, 1), hidden.unsafe_chunk(3, 1)
        reset, update = (hidden[n].add_(given[n]).sigmoid_() for n in (0, 1))
        new = given[2].add(hidden[2].mul_(reset)).tanh_()
        states.append((states[-1] - new).mul_(update).add_(new))
    return torch.stack(states[1:]), torch.stack(states[-1:])


def assert_same(got, want, where="result"):
    """Compare nested results: values, dtypes, shapes and whether they require a gradient."""
    if isinstance(want, torch.Tensor):
        assert type(got) is type(want), where
        assert got.requires_grad == want.requires_grad, where
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text: f"{where}: {text}")
    elif isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, (left, right) in enumerate(zip(got, want, strict=True)):
            assert_same(left, right, f"{where}[{index}]")
    else:
        assert type(got) is type(want) and got == want, f"{where}: {got!r}, not {want!r}"


def assert_like_eager(scenario, **options):
    """Run `scenario(jit)` with the identity and with the compiler. Return what it jitted."""
    jitted = []

    def jit(target):
        jitted.append(thunder_like.jit(target, **options))
        return jitted[-1]

    torch.manual_seed(0)
    want = scenario(lambda target: target)
    torch.manual_seed(0)
    assert_same(scenario(jit), want)
    return jitted[0] if len(jitted) == 1 else jitted


def gradients(module):
    found = {name: parameter.grad for name, parameter in module.named_parameters()}
    module.zero_grad()
    return found


def saved_for_backward(function, x):
    """The bytes of each storage that autograd holds after a call, by address, and the result."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return sizes, function(x)


def compiled_lines(jitted):
    """The lines that the latest call ran, in all of its segments."""
    traces = thunder_like.last_traces(jitted)
    return [line for trace in traces for line in trace.lines if line.executor]
