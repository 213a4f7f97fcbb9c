"""Convolutional programs through the whole pipeline: layouts and routes."""

import copy
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.cpu.convolving import (
    CLOSE,
    backward_text,
    calls,
    compare,
    compare_call,
    forward_text,
    tensors,
)
from thunder_like.executors.cpu import CpuExecutor
from thunder_like.executors.cpu.convolution import routes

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
        return F.conv2d(middle, second)

    inputs = tensors((2, 5, 6, 6), (8, 5, 3, 3), (8,), (7, 8, 1, 1))
    assert len(calls(forward_text(compare(function, *inputs)), "cpu_convolution")) == 2


@pytest.mark.parametrize("last", [(), (0,), (1,)])
def test_results_and_gradients_have_eagers_strides(last):
    def function(x, weight):
        y = F.conv2d(x, weight)
        return y, y.relu()[:, 1:], y.sin().flatten(1)

    inputs = tensors((2, 5, 6, 7), (8, 5, 3, 3))
    for position in last:
        moved = inputs[position].detach().contiguous(memory_format=torch.channels_last)
        inputs[position] = moved.requires_grad_()
    assert calls(forward_text(compare(function, *inputs)), "cpu_convolution")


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
        (F.conv3d, [(4, 5, 6, 7), (6, 2, 3, 1, 2), (6,)], {"stride": (2, 1, 3), "groups": 2}),
        (
            F.conv_transpose3d,
            [(2, 6, 3, 4, 5), (6, 4, 1, 3, 3), (4,)],
            {"stride": (1, 2, 2), "output_padding": (0, 1, 1)},
        ),
    ],
)
def test_kinds_of_convolution(call, shapes, options):
    jitted = compare(lambda *operands: call(*operands, **options).tanh(), *tensors(*shapes))
    assert "aten.convolution" not in forward_text(jitted) + backward_text(jitted)
    assert calls(backward_text(jitted), "cpu_weight_gradient")


@pytest.mark.parametrize("seed", range(12))
def test_random_layers_against_float64(seed):
    choose, rank, is_transposed = random.Random(seed).choice, (1, 3, 3)[seed % 3], seed % 2
    taps, stride, dilation = ([choose([1, 1, 2, 3]) for _ in range(rank)] for _ in range(3))
    options = {"padding": [choose([0, n // 2]) for n in taps], "groups": choose([1, 1, 2, 6])}
    if is_transposed:
        options["output_padding"] = [choose(range(step)) for step in stride]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = kind(6, 18, taps, stride, dilation=dilation, **options)
    model = nn.Sequential(layer, nn.GroupNorm(3, 18), nn.SiLU())
    jitted, exact = thunder_like.jit(model, fullgraph=True), copy.deepcopy(model).double()
    for batch in (2, 3, 5):
        (x,) = tensors((batch, 6, *[7, 8, 9][:rank]))
        y, wanted = jitted(x), exact(x.double())
        cotangent = torch.randn_like(y)
        actual = y, *torch.autograd.grad(y, (x, *model.parameters()), cotangent)
        expected = wanted, *torch.autograd.grad(wanted, (x, *exact.parameters()), cotangent)
        for found, value in zip(actual, expected, strict=True):
            assert (found - value).norm() <= 1e-5 * max(value.norm(), wanted.norm())
    assert thunder_like.cache_misses(jitted) == 2
    assert "aten.convolution" not in forward_text(jitted) + backward_text(jitted)


@pytest.mark.parametrize(
    ("shapes", "options", "channels"),
    [
        ([(2, 6, 9), (6, 1, 8)], {"stride": 4}, 4),
        ([(2, 6, 4, 5), (6, 3, 4, 6)], {"stride": 2, "padding": 1, "output_padding": 1}, 12),
        ([(2, 6, 3, 1, 4), (6, 2, 3, 2, 6)], {"stride": (1, 2, 3), "padding": (1, 0, 4)}, 12),
        ([(2, 6, 4, 5), (6, 3, 2, 2)], {"stride": 2, "output_padding": 1}, 3),
        ([(2, 6, 1, 1), (6, 3, 4, 3)], {"padding": (1, 0), "dilation": (1, 2)}, 3),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_phases_become_channels_where_those_are_few(shapes, options, channels, dynamic):
    rank = len(shapes[0]) - 2
    layer = getattr(nn, f"ConvTranspose{rank}d")(*shapes[1][:2], shapes[1][2:], **options)
    jitted = compare(layer, *tensors(shapes[0]), dynamic=dynamic)
    (call,) = calls(forward_text(jitted), "cpu_transposed_convolution")
    assert re.search(rf"f32\[\w+, {channels}, ", call)


@pytest.mark.parametrize("padding", [0, 1])
def test_the_gradient_of_a_picture_of_any_size(padding):
    layer = nn.Conv2d(3, 8, 4, 2, padding)
    jitted = thunder_like.jit(layer, fullgraph=True, dynamic=True)
    for height, width in [(8, 10), (9, 12), (12, 7)]:
        compare_call(jitted, layer, tensors((2, 3, height, width)))
    assert thunder_like.cache_misses(jitted) == 1


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_signal_is_padded_where_it_lies(mode):
    def function(x, weight):
        return F.conv1d(F.pad(F.conv1d(x, weight).tanh(), (3, 1), mode), weight)

    jitted = compare(function, *tensors((2, 8, 11), (8, 8, 3)))
    for text in (forward_text(jitted), backward_text(jitted)):
        assert len([call for call in calls(text, "prims.relayout") if "f32[2, " in call]) == 2


def test_output_padding_beyond_the_stride():
    def function(x, weight):
        return F.conv_transpose2d(x, weight, dilation=3, output_padding=2)

    compare(function, *tensors((1, 6, 4, 5), (6, 4, 3, 3)))


@pytest.mark.parametrize("settings", [{"stride": 2}, {"padding": 1}])
def test_a_window_of_one_that_skips_or_pads_is_not_a_product(settings):
    inputs = tensors((2, 8, 6, 6), (4, 8, 1, 1), grad=False)
    text = forward_text(compare(lambda x, w: F.conv2d(x, w, **settings), *inputs))
    assert calls(text, "cpu_convolution")


@pytest.mark.parametrize("dynamic", [False, True])
def test_planes_are_averaged_by_our_kernels(dynamic):
    def pool(x):
        return F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)

    jitted = compare(pool, *tensors((2, 19, 9, 12)), dynamic=dynamic)
    assert calls(forward_text(jitted), "cpu_average_pool")
    assert calls(backward_text(jitted), "cpu_average_pool")


def block(rank=2):
    convolution, norm, pool = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm", "AvgPool")
    )
    return nn.Sequential(
        convolution(5, 16, 3, padding=1),
        norm(16),
        nn.Tanh(),
        convolution(16, 16, 3, padding=1, groups=16),
        nn.GroupNorm(4, 16),
        pool(2),
        convolution(16, 4, 1),
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_images_move_only_at_the_edges(rank):
    model, (x,) = block(rank), tensors((2, 5, *[8] * rank))
    jitted = compare(model, x)
    for text in (forward_text(jitted), backward_text(jitted)):
        copies = [call for call in calls(text, "prims.relayout") if "f32[2, " in call]
        assert len(copies) == 2
    actual, expected = (
        torch.autograd.grad(f(x).sum(), model.parameters()) for f in (jitted, model)
    )
    torch.testing.assert_close(actual, expected, check_stride=True, **CLOSE)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_group_norms_that_torch_runs_get_a_layout_that_it_takes(rank):
    executor = CpuExecutor()
    executor.can_fuse = lambda line: False
    jitted = compare(block(rank), *tensors((2, 5, *[8] * rank)), executors=[executor])
    assert "cpu_convolution" in forward_text(jitted) and "cpu_fusion" not in forward_text(jitted)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_symbolic_batch_and_image_sizes(rank):
    model = block(rank)
    jitted = thunder_like.jit(model, fullgraph=True, dynamic=True)
    for shape in [(2, 5, 8, 10, 6), (3, 5, 12, 8, 4), (7, 5, 16, 14, 6)]:
        compare_call(jitted, model, tensors(shape[: rank + 2]))
    assert thunder_like.cache_misses(jitted) == 1
    assert len(calls(forward_text(jitted), "cpu_convolution")) == 3


@pytest.mark.parametrize("rank", [2, 3])
def test_a_matrix_unit_gets_wide_convolutions_channels_last(rank, monkeypatch):
    monkeypatch.setattr(routes, "has_matrix_unit", lambda target, dtype: True)
    text = forward_text(compare(block(rank), *tensors((2, 5, *[8] * rank))))
    assert len(calls(text, "cpu_convolution")) == 1
    assert [" strides [" in call for call in calls(text, "aten.convolution")] == [True, True]


def test_float64_is_left_to_torch():
    x, weight = (x.double() for x in tensors((3, 3, 3, 3), (3, 3, 3, 3)))
    assert calls(forward_text(compare(lambda x, w: F.conv2d(x, w), x, weight)), "aten.convolution")


IN_VOLUMES = {
    "padded": lambda y: F.pad(F.pad(y, (1, 0, 0, 1, 1, 1), "replicate"), (1,) * 6, "reflect"),
    "repeated": lambda y: F.interpolate(F.interpolate(y, scale_factor=2), (5, 7, 9)),
    "interpolated": lambda y: F.interpolate(y, (5, 7, 9), mode="trilinear"),
    "dilated maxima": lambda y: F.max_pool3d(y, 2, 1, dilation=2),
    "instance norm": F.instance_norm,
    "one volume": lambda y: F.avg_pool3d(F.max_pool3d(y[0], 2, 1), 2, 1)[None],
    "frames": lambda y: F.max_pool2d(y.transpose(1, 2).flatten(0, 1), 2).reshape(2, 8, 4, 3, 3),
}


@pytest.mark.parametrize("name", IN_VOLUMES)
def test_work_between_convolutions_of_volumes(name):
    def function(x, first, second):
        return F.conv3d(IN_VOLUMES[name](F.conv3d(x, first, padding=1)), second)

    inputs = tensors((2, 3, 4, 6, 6), (8, 3, 3, 3, 3), (7, 8, 1, 1, 1))
    assert len(calls(forward_text(compare(function, *inputs)), "cpu_convolution")) == 2


@pytest.mark.parametrize("convolve, rank", [(F.conv1d, 1), (F.conv3d, 3)])
def test_a_lone_convolution_that_only_mixes_channels_keeps_its_layout(convolve, rank):
    x, weight = tensors((2, 6, *[5] * rank), (6, 6, *[1] * rank))
    assert "aten.convolution" in forward_text(compare(convolve, x, weight))
    twice = compare(lambda x, weight: convolve(convolve(x, weight).sin(), weight), x, weight)
    assert "aten.convolution" not in forward_text(twice)
