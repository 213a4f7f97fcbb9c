"""Convolutional programs through the whole pipeline: layouts, routes and epilogues."""

import pytest
import torch
import torch.nn.functional as F

from thunder_like.executors.selection import resolve
from thunder_like.ops.recording import record
from thunder_like.runtime.pipeline import Compilation
from thunder_like.runtime.program import Program


def compare(function, *inputs):
    """Returns the text of the forward as it runs."""
    program = Program(record(function, *inputs), Compilation(resolve(["cpu"])))
    leaves = [x for x in inputs if x.requires_grad]
    for _ in range(2):
        actual, expected = program.function(*inputs), function(*inputs)
        torch.testing.assert_close(list(actual), list(expected), check_stride=False, **CLOSE)
        for ours, eagers in zip(actual, expected, strict=True):
            assert ours.stride() == eagers.stride()
        if leaves:
            cotangents = [torch.randn_like(y) for y in expected]
            gradients = [torch.autograd.grad(ys, leaves, cotangents) for ys in (actual, expected)]
            torch.testing.assert_close(*gradients, **CLOSE)
    return str(program.forward)


CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def tensors(*shapes, grad=True):
    return [(torch.randn(shape) / 2).requires_grad_(grad) for shape in shapes]


BETWEEN = {
    "norm": lambda y: F.batch_norm(y, None, None, training=True).tanh(),
    "group norm": lambda y: F.group_norm(y, 2),
    "layer norm": lambda y: F.layer_norm(y.permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2),
    "gate": lambda y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "shuffle": lambda y: y.view(2, 2, 4, 6, 6).transpose(1, 2).contiguous().view(2, 8, 6, 6),
    "flat view": lambda y: y.view(2, -1).cumsum(1).view(2, 8, 6, 6) / 16,
    "strided view": lambda y: y.as_strided((2, 8, 5, 5), (288, 36, 6, 1), 7),
    "expanded": lambda y: y[:, :1].expand(2, 8, 6, 6).cumsum(1),
    "halves": lambda y: torch.cat(y.chunk(2, 1)[::-1], 1),
    "written": lambda y: y[:, 2:4].mul_(2).repeat(1, 4, 1, 1) + y,
    "padded": lambda y: F.pad(F.pad(y, (1, 0, 0, 2)), (1, 1, 1, 1), "reflect"),
    "upsampled": lambda y: F.interpolate(F.interpolate(y, scale_factor=2), (7, 9), mode="bilinear"),
    "pooled": lambda y: F.avg_pool2d(F.max_pool2d(y, 3, 1, 1), 2),
    "attended": lambda y: (y.flatten(2) @ (y.flatten(2).mT @ y.flatten(2)).softmax(-1)).view_as(y),
    "transposed": lambda y: y.mT.sin(),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_work_between_convolutions(name):
    def function(x, first, bias, second):
        middle = BETWEEN[name](F.conv2d(x, first, bias, padding=1))
        return (F.conv2d(middle, second),)

    inputs = tensors((2, 5, 6, 6), (8, 5, 3, 3), (8,), (7, 8, 1, 1))
    assert compare(function, *inputs).count("cpu_convolution(") == 2


@pytest.mark.parametrize("last", [(), (0,), (1,)])
def test_results_and_gradients_have_eagers_strides(last):
    def function(x, weight):
        y = F.conv2d(x, weight)
        return y, y.relu()[:, 1:], y.sin().flatten(1)

    inputs = tensors((2, 5, 6, 7), (8, 5, 3, 3))
    for position in last:
        moved = inputs[position].detach().contiguous(memory_format=torch.channels_last)
        inputs[position] = moved.requires_grad_()
    assert "cpu_convolution(" in compare(function, *inputs)


@pytest.mark.parametrize(
    ("call", "shapes", "options"),
    [
        (F.conv1d, [(2, 6, 20), (8, 3, 4), (8,)], {"stride": 2, "padding": 3, "groups": 2}),
        (F.conv1d, [(6, 20), (6, 1, 3), (6,)], {"dilation": 2, "groups": 6}),
        (F.conv2d, [(2, 4, 7, 7), (5, 4, 3, 3), (5,)], {"padding": "same"}),
        (F.conv_transpose1d, [(2, 6, 9), (6, 5, 4), (5,)], {"stride": 3, "output_padding": 2}),
        (F.conv_transpose2d, [(2, 6, 4, 5), (6, 4, 2, 2), (8,)], {"stride": 3, "groups": 2}),
        (F.conv_transpose2d, [(1, 6, 4, 5), (6, 4, 3, 3)], {"dilation": 3}),
        (F.conv_transpose2d, [(2, 6, 4, 5), (6, 4, 4, 4)], {"stride": 2, "padding": 1}),
    ],
)
def test_kinds_of_convolution(call, shapes, options):
    text = compare(lambda *operands: (call(*operands, **options).tanh(),), *tensors(*shapes))
    assert "torch.convolution" not in text and "aten.convolution" not in text


def test_output_padding_beyond_the_stride():
    def function(x, weight):
        return (F.conv_transpose2d(x, weight, dilation=3, output_padding=2),)

    compare(function, *tensors((1, 6, 4, 5), (6, 4, 3, 3)))
