"""One compilation serves every size and number that an operator does not have to tell apart."""

import copy
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import compiled_lines, leaf
from tests.ops.comparing import assert_call_like_eager, eager_error
from thunder_like.torch_internals import NEEDS_PYTHON_COMPOSITES


def attend(query, key, value, keys, values):
    keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    by_hand = (query @ keys.mT / math.sqrt(query.shape[-1])).softmax(-1) @ values
    return F.scaled_dot_product_attention(query, keys, values), by_hand, keys, values


def adamw(parameter, gradient, mean, variance, rate, step):
    parameter.mul_(1 - rate * 0.01)
    mean.lerp_(gradient, 0.1)
    variance.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    denominator = (variance.sqrt() / (1 - 0.999**step) ** 0.5).add_(1e-8)
    parameter.addcdiv_(mean, denominator, value=-rate / (1 - 0.9**step))


def write_row(cache, row, position):
    cache[:, position] = row
    return cache[:, : position + 1].sum(1)


def losses(x, classes, y):
    smoothed = F.cross_entropy(x, classes, label_smoothing=0.1)
    return smoothed + F.mse_loss(x, y) + F.binary_cross_entropy_with_logits(x, y)


def resample(x):
    x = F.pad(F.interpolate(x, scale_factor=2), (1, 1, 1, 1), "circular")
    return F.interpolate(x, x.shape[2:][::-1], mode="bilinear")


# Each function, and its arguments for a number from 2 up.
CASES = {
    "reshape": (
        lambda x: x.reshape(x.shape[0], 2, 1, -1, 3).flatten(1).t().reshape(-1) * 2,
        lambda n: [leaf(n, 12)],
    ),
    "arange": (lambda x, n: x + torch.arange(n, n + len(x)), lambda n: [leaf(n), 5 * n]),
    "slicing": (
        lambda x, n: (x[1:-1] * x[n], x[:n].sin(), x[::2, -1] * 2, x[None, ..., -n] * 2),
        lambda n: [leaf(2 * n + 3, 9 + n), n],
    ),
    "cat": (
        lambda x, y: torch.cat([x, y], 1).sin(),
        lambda n: [leaf(n, 2 + n), leaf(n, 11 - n)],
    ),
    "losses": (losses, lambda n: [leaf(n, 9), torch.randint(9, (n,)), torch.rand(n, 9)]),
    "numbers": (
        lambda x, a: (a - x, x.add(x, alpha=a), torch.where(x > a, x, a), x * int(a + 2)),
        lambda n: [leaf(3, 4), n / 3],
    ),
    "tensor of numbers": (
        lambda x, n, a: (
            torch.tensor([[n], [len(x)]]),
            torch.tensor((a, 1)),
            x * torch.as_tensor(a),
        ),
        lambda n: [leaf(n), n + 1, n / 3],
    ),
    "attention": (
        attend,
        lambda n: [leaf(2, 3, length, 8) for length in (1, 1, 1, n, n)],
    ),
    "cache": (write_row, lambda n: [torch.randn(2, 12, 4), torch.randn(2, 4), n]),
    "adamw": (adamw, lambda n: [*(torch.rand(5, 6) for _ in range(4)), 0.1 / n, n]),
    "resampling": (resample, lambda n: [leaf(n, 2, n + 1, 4)]),
}


@pytest.mark.parametrize("name", CASES)
def test_one_compilation_serves_every_call(name):
    function, arguments = CASES[name]
    compiled = thunder_like.jit(function, dynamic=True, fullgraph=True)
    for n in (4, 2, 3, 9):
        assert_call_like_eager(compiled, function, arguments(n))
    assert thunder_like.cache_misses(compiled) == 1


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4),
    ).to(memory_format=torch.channels_last)  # fmt: skip


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (convolutional, [(batch, 3, 12, 12) for batch in (2, 3, 20, 5)]),
        (
            lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0),
            [(length, batch, 16) for length, batch in ((5, 2), (4, 4), (9, 2), (2, 7))],
        ),
    ],
    ids=["convolutional", "encoder"],
)
def test_a_model_compiles_once_more_and_never_again(build, shapes):
    model = build()
    twin = copy.deepcopy(model)
    compiled = thunder_like.jit(twin, fullgraph=True)
    for shape in shapes:
        assert_call_like_eager(compiled, model, [leaf(*shape)])
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert thunder_like.cache_misses(compiled) == 2


def test_sizes_0_and_1_get_compilations_of_their_own():
    def function(x):
        return (x - x.sum(0)).squeeze(0).t()

    compiled = thunder_like.jit(function, dynamic=True, fullgraph=True)
    for size in (3, 1, 0, 5, 1, 0):
        assert_call_like_eager(compiled, function, [leaf(size, 4)])
    assert thunder_like.cache_misses(compiled) == 3


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (torch.uint8, (3, 200, 300, -300, 7)),
        (torch.int64, (3, 2**40, 2**63, 2**70)),
        (torch.float16, (0.5, 1e39, math.inf, math.nan, 2.0)),
    ],
)
def test_a_number_that_overflows_is_treated_as_in_eager(dtype, numbers):
    x = torch.arange(5).to(dtype)
    for function in (lambda x, n: torch.full_like(x, n) * x, lambda x, n: (x + n) * x):
        compiled = thunder_like.jit(function, dynamic=True)
        for number in numbers:
            if error := eager_error(function, (x, number)):
                assert eager_error(compiled, (x, number)) is error
            else:
                assert_call_like_eager(compiled, function, (x, number))
        assert_call_like_eager(compiled, function, (x, numbers[0]))
        assert compiled_lines(compiled)


def test_what_torch_cannot_do_with_symbolic_sizes_is_still_one_trace():
    cell = nn.GRUCell(4, 3)
    compiled = thunder_like.jit(cell, dynamic=True, fullgraph=True)
    for batch in (2, 5, 2):
        assert_call_like_eager(compiled, cell, [leaf(batch, 4)])


@pytest.mark.skipif(NEEDS_PYTHON_COMPOSITES, reason="this torch's symbolic matmul imports sympy")
def test_common_models_import_neither_sympy_nor_dynamo():
    script = """
import sys, torch, thunder_like
from torch import nn
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Upsample(scale_factor=2), nn.MaxPool2d(2),
    nn.Flatten(2), nn.Linear(16, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
)
model = thunder_like.jit(model, executors=["torch"], fullgraph=True)
for batch in (2, 3, 4):
    model(torch.randn(batch, 3, 6, 6)).sum().backward()
print(thunder_like.cache_misses(model), "sympy" in sys.modules, "torch._dynamo" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["2", "False", "False"], result.stderr
