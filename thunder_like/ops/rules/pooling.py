"""Pooling. The shape rules are for two dimensions, which pooling in one dimension calls too."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thunder_like.ir import Shape, Size, TensorProxy
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.layouts import suggested_strides
from thunder_like.ops.registry import OPENED, OPENED_FOR_NUMBERS, SUBSTITUTES, aten, shape_rule
from thunder_like.ops.rules.convolution import per_dimension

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


_AVERAGE_OPTIONS = ("ceil_mode", "count_include_pad", "divisor_override")
_MAXIMUM_OPTIONS = ("dilation", "ceil_mode")


def _whole_windows(
    rank: int, input: torch.Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0,
    dilation: Any = 1, divisor_override: Any = None, **indifferent: Any,
) -> list[Any] | None:  # fmt: skip
    """The result's sizes, if a symbolic window spans each dimension that it does not leave be."""
    settings = [kernel_size, stride or kernel_size, padding, dilation]
    settings = [list(x) if isinstance(x, list | tuple) else [x] for x in settings]
    settings = [x * rank if len(x) == 1 else x for x in settings]
    if not (
        all(len(x) == rank and all(type(n) in (int, torch.SymInt) for n in x) for x in settings)
        and torch.SymInt in map(type, settings[0])
        and input.ndim - rank in (1, 2)
        and input.dtype in FLOATS
        and input.numel() != 0
        and divisor_override is None
    ):
        return None
    sizes = []
    for size, taps, step, pad, gap in zip(input.shape[-rank:], *settings, strict=True):
        is_left = rank == 2 and type(taps) is int and taps == 1 and step == 1
        if not (pad == 0 and gap == 1 and step > 0 and (is_left or taps == size)):
            return None
        sizes.append(size if is_left else 1)
    return sizes


def _pool(function: Any, rank: int, is_average: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Torch takes a window only as a constant. One as large as the input need not be given."""
    options = _AVERAGE_OPTIONS if is_average else _MAXIMUM_OPTIONS
    names = ("input", "kernel_size", "stride", "padding", *options)
    given = dict(zip(names, args, strict=False))
    fits = len(args) <= len(names) and set(names).difference(given).issuperset(kwargs)
    given |= kwargs
    if not fits or (sizes := _whole_windows(rank, **given)) is None:
        return function(*args, **kwargs)
    kind = "avg" if is_average else "max"
    return getattr(F, f"adaptive_{kind}_pool{rank}d")(given["input"], sizes)


def _max_pool1d(
    input: torch.Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    """Eager's own takes plain sizes, and has a kernel with a contiguous result for inference."""
    settings = kernel_size, stride, padding, dilation, ceil_mode
    if not input.is_cpu or input.dtype not in FLOATS or input.numel() == 0:
        return torch.max_pool1d(input, *settings)
    result, _ = torch.max_pool1d_with_indices(input, *settings)
    return result if result.requires_grad else result.contiguous()


for _rank, _maximum in enumerate([_max_pool1d, torch.max_pool2d, torch.max_pool3d], 1):
    _average = getattr(F, f"avg_pool{_rank}d")
    SUBSTITUTES[_average] = functools.partial(_pool, _average, _rank, True)
    SUBSTITUTES[getattr(torch, f"max_pool{_rank}d")] = functools.partial(
        _pool, _maximum, _rank, False
    )
OPENED.add(F.max_pool1d)
OPENED_FOR_NUMBERS.update([F.max_pool2d, F.max_pool3d])
