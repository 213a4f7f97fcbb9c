"""Products of the same few rows, which become one line."""

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.convolving import calls, compare, forward_text
from tests.cpu.processors import using_threads

DEPTH = 192


def whole(*shape, dtype=torch.float32):
    """Sums of these are exact."""
    return torch.randint(-1, 2, shape).to(dtype)


def merged(jitted):
    return len(calls(forward_text(jitted), "cpu_sibling_mm"))


def check(function, *inputs, **options):
    return merged(compare(function, *inputs, close={"rtol": 0, "atol": 0}, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows, has_bias", [(1, False), (1, True), (3, True), (4, False)])
@pytest.mark.parametrize(
    "widths, count", [((67, 130), 1), ((801, 64, 65), 1), ((64, 70, 99, 64), 1), ([65] * 5, 2)]
)
def test_any_widths(dtype, rows, has_bias, widths, count):
    layers = [(whole(n, DEPTH, dtype=dtype), whole(n, dtype=dtype))[: 1 + has_bias] for n in widths]

    def project(x):
        return tuple(F.linear(x, *layer).abs() for layer in layers)

    with using_threads(3):
        assert check(project, whole(rows, DEPTH, dtype=dtype)) == count


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 2])
def test_quantized_weights(bits, rows):
    layers = torch.nn.ModuleList(torch.nn.Linear(DEPTH, n) for n in (200, 67, 64))
    layers = thunder_like.quantize(layers, bits).requires_grad_(False)
    jitted = compare(lambda x: tuple(layer(x) for layer in layers), torch.randn(rows, DEPTH))
    assert merged(jitted) == 1 and "cpu_quantized_mm" not in forward_text(jitted)


def test_slices_of_one_weight_and_a_frozen_one():
    weights = torch.nn.Parameter(whole(3, 80, DEPTH + 8), requires_grad=False)

    def project(x):
        return x @ weights[2, :, 8:].T, x @ weights[0, 9:, :-8].T

    assert check(project, whole(2, DEPTH)) == check(project, whole(2, DEPTH), freeze=True) == 1


def later(x, first, second):
    y = x @ first.T
    return y, x @ (second + y[0, :1]).T


def written(x, first, second):
    y = x @ first.T
    second.neg_()
    z = x @ second.T
    second.neg_()
    return y, z


def other_rows(x, first, second):
    return x @ first.T, -x @ second.T


def other_strides(x, first, second):
    return x @ first.T, x @ second[::2].T


def one_bias(x, first, second):
    return x @ first.T, F.linear(x, second, first[:, 0])


@pytest.mark.parametrize("function", [later, written, other_rows, other_strides, one_bias])
def test_products_that_stay_apart(function):
    assert not check(function, whole(1, DEPTH), whole(128, DEPTH), whole(128, DEPTH))


def test_many_rows_and_training_have_none():
    def project(x, first, second):
        return x @ first.T, x @ second.T

    weights = whole(2, 64, DEPTH)
    assert not check(project, whole(5, DEPTH), *weights)
    assert not check(project, whole(1, DEPTH).requires_grad_(), *weights)
