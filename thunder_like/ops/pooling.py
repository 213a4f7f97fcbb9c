"""Shape rules for two-dimensional pooling, which eager's one-dimensional pooling calls too."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import Shape, Size, TensorProxy
from thunder_like.ops.convolution import per_dimension
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.layouts import suggested_strides
from thunder_like.ops.registry import aten, shape_rule

Sizes = Sequence[Size]


def _is_ordinary(x: TensorProxy) -> bool:
    return x.ndim in (3, 4) and x.dtype in FLOATS and all(size > 0 for size in x.shape)


def _resized(x: TensorProxy, sizes: Sizes, dtype: torch.dtype | None = None) -> TensorProxy:
    """A tensor with another height and width, in the memory format that eager sees in `x`."""
    shape = (*x.shape[:-2], *sizes)
    return x.fresh(shape, dtype, suggested_strides(x, shape))


def _pooled_sizes(
    x: TensorProxy, window: Sizes, stride: Sizes, padding: Any, dilation: Any, ceil_mode: bool
) -> Shape:
    settings = [per_dimension(v, 2) for v in (window, stride or window, padding, dilation)]
    sizes = []
    for size, taps, step, pad, gap in zip(x.shape[-2:], *settings, strict=True):
        if min(taps, step, gap) <= 0 or not 0 <= pad <= taps // 2:
            raise RuntimeError("a window, stride, dilation or padding is out of range")
        room = size + 2 * pad - gap * (taps - 1) - 1
        count = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= size + pad:
            count -= 1  # the last window must start inside the image
        if count <= 0:
            raise RuntimeError("the output would be empty")
        sizes.append(count)
    return tuple(sizes)


@shape_rule(aten.max_pool2d_with_indices.default)
def _max_pool(
    x: TensorProxy,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    if not _is_ordinary(x):
        return NotImplemented
    sizes = _pooled_sizes(x, kernel_size, stride, padding, dilation, ceil_mode)
    return _resized(x, sizes), _resized(x, sizes, torch.int64)


@shape_rule(aten.avg_pool2d.default)
def _average_pool(
    x: TensorProxy,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if not _is_ordinary(x):
        return NotImplemented
    if divisor_override == 0:
        raise RuntimeError("the divisor must not be zero")
    return _resized(x, _pooled_sizes(x, kernel_size, stride, padding, 1, ceil_mode))


@shape_rule(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool(x: TensorProxy, output_size: Sizes) -> Any:
    if not _is_ordinary(x) or len(output_size) != 2 or min(output_size) <= 0:
        return NotImplemented
    return _resized(x, output_size)


@shape_rule(aten.adaptive_max_pool2d.default)
def _adaptive_max_pool(x: TensorProxy, output_size: Sizes) -> Any:
    if not _is_ordinary(x) or len(output_size) != 2 or min(output_size) <= 0:
        return NotImplemented
    return _resized(x, output_size), _resized(x, output_size, torch.int64)


@shape_rule(
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten.adaptive_max_pool2d_backward.default,
)
def _pool_backward(gradient: TensorProxy, x: TensorProxy, *settings: Any) -> Any:
    return _resized(x, x.shape[-2:]) if _is_ordinary(x) else NotImplemented
