"""Shape rules for convolutions."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import Shape, Size, TensorProxy
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import channels_last_strides, contiguous_strides
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.layouts import looks_channels_last
from thunder_like.ops.registry import aten, shape_rule


def per_dimension(values: Size | Sequence[Size], count: int) -> Shape:
    """One value for each spatial dimension, where a single one stands for all."""
    given = tuple(values) if isinstance(values, Sequence) else (values,)
    if len(given) not in (1, count):
        raise RuntimeError(f"expected 1 or {count} values, not {given}")
    return given * (count // len(given))


def _with_height(x: TensorProxy) -> TensorProxy:
    strides = (*x.strides[:2], x.shape[2] * x.strides[2], x.strides[2])
    return x.fresh((*x.shape[:2], 1, x.shape[2]), strides=strides)


def _wants_channels_last(x: TensorProxy, weight: TensorProxy, *settings: Any) -> bool:
    """Eager's answer depends on the library that it picks, so it is asked in case of doubt."""
    if x.ndim == 3:  # eager makes the input contiguous and gives both operands a height of 1
        x, weight = _with_height(x if x.is_contiguous else x.fresh()), _with_height(weight)
        stride, padding, dilation, transposed, output_padding, groups = settings
        settings = (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *output_padding)
        settings = (*settings, groups)
    if not any(looks_channels_last(t.shape, t.strides) for t in (x, weight)):
        return False
    examples = [
        torch.empty_strided(
            [*map(hint, t.shape)], [*map(hint, t.strides)], dtype=t.dtype, device=t.device
        )
        for t in (x, weight)
    ]
    plain = [[*map(hint, value)] if isinstance(value, tuple) else hint(value) for value in settings]
    return torch_internals.convolution_memory_format(*examples, *plain) != torch.contiguous_format


def _settings(
    x: TensorProxy,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> tuple[Any, ...]:
    each = [per_dimension(v, x.ndim - 2) for v in (stride, padding, dilation, output_padding)]
    return *each[:3], transposed, each[3], groups


def is_ordinary(x: TensorProxy, weight: TensorProxy) -> bool:
    return (
        x.ndim == weight.ndim
        and x.ndim in (3, 4, 5)
        and x.dtype == weight.dtype
        and x.dtype in FLOATS
        and x.device == weight.device
        and all(size > 0 for size in (*x.shape, *weight.shape))
    )


@shape_rule(aten.convolution.default, run=torch.convolution)
def _convolution(x: TensorProxy, weight: TensorProxy, bias: TensorProxy | None, *rest: Any) -> Any:
    if not is_ordinary(x, weight):
        return NotImplemented
    settings = _settings(x, *rest)
    stride, padding, dilation, transposed, output_padding, groups = settings
    if any(n <= 0 for n in (groups, *stride, *dilation)) or any(
        n < 0 for n in (*padding, *output_padding)
    ):
        raise RuntimeError("a stride, dilation, padding or group count is out of range")
    incoming, outgoing = weight.shape[1] * groups, weight.shape[0]
    if transposed:
        incoming, outgoing = outgoing, incoming
    if weight.shape[0] % groups != 0 or x.shape[1] != incoming:
        raise RuntimeError("the input's channels do not match the weight's")
    if bias is not None and (
        bias.shape != (outgoing,) or bias.dtype != x.dtype or bias.device != x.device
    ):
        raise RuntimeError("the bias does not match the weight")
    shape = [x.shape[0], outgoing]
    for size, taps, step, pad, gap, extra in zip(
        x.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding, strict=True
    ):
        reach = gap * (taps - 1) + 1
        if not transposed:
            shape.append((size + 2 * pad - reach) // step + 1)
        elif extra < step or extra < gap:
            shape.append((size - 1) * step - 2 * pad + reach + extra)
        else:
            raise RuntimeError("output padding must be smaller than the stride or the dilation")
        if shape[-1] <= 0:
            raise RuntimeError("the output would be empty")
    last = _wants_channels_last(x, weight, *settings)
    return x.fresh(shape, strides=(channels_last_strides if last else contiguous_strides)(shape))


@shape_rule(aten.convolution_backward.default)
def _convolution_backward(
    gradient: TensorProxy, x: TensorProxy, weight: TensorProxy, bias_sizes: Any, *rest: Any
) -> Any:
    if not is_ordinary(x, weight):
        return NotImplemented
    *settings, wanted = rest
    last = _wants_channels_last(x, weight, *_settings(x, *settings))
    layout = channels_last_strides if last else contiguous_strides
    results = [t.fresh(strides=layout(t.shape)) for t in (x, weight)]
    results.append(weight.fresh(gradient.shape[1:2]))
    return tuple(result if keep else None for result, keep in zip(results, wanted, strict=True))
