"""A small program for each family of kernels.

Anything that jumps, such as a ReLU, is given exact inputs, so that rounding cannot change its side.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from thunder_like.quantization import quantize


class Family(NamedTuple):
    name: str
    kernel: str  # how its line begins in a trace, if the CPU executor takes it
    function: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]  # of its arguments
    dtype: torch.dtype = torch.float32
    is_trained: bool = True
    is_timed: bool = False
    layer: Callable[[], nn.Module] | None = None  # makes an argument that comes before the others


def _pointwise(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x * y + 1) + x.sin() * y.sigmoid() + x.tanh()


def _mathematics(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """In double precision these are calls of a library."""
    return (x.abs() + 1).log() + y.sigmoid() ** x.cos() + x.erf().exp()


def _norms(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight).softmax(-1) + x.mean(0)


def _indexing(table: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    rows = functional.embedding((x > 0).sum(-1), table)
    return torch.cat([rows * x, x.flip(0)], 1).t().exp()


def _quantized(bits: int) -> Family:
    """One row reads the weight in place, and many unpack it."""

    def function(layer: nn.Module, row: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return layer(row) + layer(rows)

    def layer() -> nn.Module:
        return quantize(nn.Linear(256, 130), bits).requires_grad_(False)

    name, shapes = f"product, {bits}-bit", [(1, 256), (40, 256)]
    return Family(name, "cpu_quantized_mm", function, shapes, is_trained=False, layer=layer)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    is_causal = query.shape[2] > 1
    return functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)


def _recurrence(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    for _ in range(4):
        x = (x @ weight / 16).tanh()
    return x


def _normalized_convolution(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result = functional.conv2d(x, weight, padding=1)
    return functional.batch_norm(result, None, None, training=True)


def _convolution_of_zeros(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.conv2d(x.relu(), weight)


def _convolution_of_few_zeros(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The first channels are all zeros."""
    return functional.conv2d((x + torch.linspace(-8, 24, 96).view(-1, 1, 1).to(x)).relu(), weight)


def _pooling(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return functional.avg_pool2d(functional.max_pool2d(x, 3, 2), 2)


def _convolution(**settings: Any) -> Callable[..., torch.Tensor]:
    return functools.partial(functional.conv2d, **settings)


_FUSION, _CONVOLUTION = "cpu_fusion", "cpu_convolution"
_LAYER = [(70, 250), (130, 250), (130,)]
FAMILIES = [
    Family("pointwise", _FUSION, _pointwise, [(256, 1001), (1001,)], is_timed=True),
    Family("pointwise, bfloat16", _FUSION, _pointwise, [(9, 37)] * 2, torch.bfloat16, False),
    Family("pointwise, float16", _FUSION, _pointwise, [(9, 37)] * 2, torch.float16, False),
    Family("pointwise, float64", _FUSION, _mathematics, [(9, 37)] * 2, torch.float64, False),
    Family("reductions", _FUSION, _norms, [(256, 770), (770,)], is_timed=True),
    Family("indexing", _FUSION, _indexing, [(20, 19), (33, 19)]),
    Family("product", "cpu_addmm", functional.linear, _LAYER, is_timed=True),
    Family("product, bfloat16", "cpu_addmm", functional.linear, _LAYER, torch.bfloat16, False),
    Family(
        "product of one row", "cpu_mm", functional.linear, [(1, 500), (700, 500)], is_trained=False
    ),
    _quantized(8),
    _quantized(4),
    Family("attention", "cpu_attention", _attention, [(2, 2, 130, 32)] * 3, is_timed=True),
    Family(
        "attention of one row", "cpu_attention", _attention, [(1, 4, 1, 32), *[(1, 4, 70, 32)] * 2],
        is_trained=False,
    ),
    Family("sequence", "cpu_sequence", _recurrence, [(16, 128), (128, 128)], is_trained=False),
    Family("convolution", _CONVOLUTION, _convolution(stride=2), [(2, 72, 17, 17), (80, 72, 3, 3)]),
    Family(
        "convolution, depthwise", _CONVOLUTION, _convolution(groups=24),
        [(2, 24, 17, 17), (24, 1, 3, 3)],
    ),
    Family(
        "convolution, Winograd", _CONVOLUTION, _normalized_convolution,
        [(2, 64, 16, 16), (64, 64, 3, 3)], is_timed=True,
    ),
    Family(
        "convolution, sparse", _CONVOLUTION, _convolution_of_zeros,
        [(4, 256, 14, 14), (256, 256, 1, 1)],
    ),
    *(
        Family(
            f"compacting{suffix}", _CONVOLUTION, _convolution_of_few_zeros,
            [(4, 96, 14, 14), (128, 96, 2, 2)], dtype, False,
        )
        for suffix, dtype in [("", torch.float32), (", bfloat16", torch.bfloat16)]
    ),
    Family("pooling", "cpu_max_pool", _pooling, [(2, 24, 17, 17)]),
]  # fmt: skip
