"""Interpolation, and padding with a tensor's own elements."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thunder_like import torch_internals
from thunder_like.ir import Size, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import apply, hint, same
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.layouts import suggested_strides
from thunder_like.ops.registry import OPENED, SUBSTITUTES, aten, shape_rule
from thunder_like.ops.symbolic import from_torch, to_torch
from thunder_like.ops.terms import Term, formula

_FUNCTIONS = torch_internals.OPERATOR_NAMESPACES["torch._C._nn"]
# For each mode of `interpolate` and number of spatial dimensions: the operator's name.
_INTERPOLATIONS = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("bicubic", 2): "upsample_bicubic2d",
    ("trilinear", 3): "upsample_trilinear3d",
}


def _with_backward(name: str) -> tuple[Symbol, Symbol]:
    return getattr(aten, name).default, getattr(aten, f"{name}_backward").default


def _resized(rank: int, x: TensorProxy, sizes: Sequence[Size], *settings: Any) -> Any:
    shape = (*x.shape[:2], *sizes)
    if x.dtype not in FLOATS or not x.ndim == len(shape) == rank + 2:
        return NotImplemented
    if not all(size > 0 for size in (*x.shape, *sizes)):
        return NotImplemented
    return x.fresh(shape, strides=suggested_strides(x, shape))


def _infer_resizing_backward(
    keeps_format: bool, grad: TensorProxy, sizes: Any, shape: Sequence[Size], *settings: Any
) -> Any:
    if grad.dtype not in FLOATS or grad.shape != (*shape[:2], *sizes) or grad.numel == 0:
        return NotImplemented
    return grad.fresh(
        shape, strides=suggested_strides(grad, tuple(shape)) if keeps_format else None
    )


def _factors(small: Sequence[Size], large: Sequence[Size], scales: Sequence[Any]) -> Any:
    """How often each element is repeated along each dimension, if all are repeated alike."""
    factors = [hint(after) // hint(before) for before, after in zip(small, large, strict=True)]
    whole = same([size * factor for size, factor in zip(small, factors, strict=True)], large)
    agreed = all(s is None or same(s, f) for s, f in zip(scales, factors, strict=False))
    return factors if whole and agreed and all(map(_divides_exactly, factors)) else None


def _divides_exactly(factor: int) -> bool:
    """Eager multiplies positions by a float32 reciprocal, which falls short for 41 and others."""
    return ctypes.c_float(factor * ctypes.c_float(1 / factor).value).value >= 1


def _interleaved(sizes: Sequence[Size], others: Sequence[Size]) -> list[Size]:
    return [size for pair in zip(sizes, others, strict=True) for size in pair]


def _nearest(x: Term, sizes: Sequence[Size], *scales: Any) -> Any:
    leading, small = x.shape[:2], x.shape[2:]
    if (factors := _factors(small, sizes, scales)) is None:
        return NotImplemented
    x = x.shaped((*leading, *_interleaved(small, [1] * len(small))))
    return x.spread((*leading, *_interleaved(small, factors))).reshape((*leading, *sizes))


def _nearest_backward(
    grad: Term, sizes: Sequence[Size], shape: Sequence[Size], *scales: Any
) -> Any:
    if (factors := _factors(shape[2:], sizes, scales)) is None:
        return NotImplemented
    blocks = grad.wide().shaped((*shape[:2], *_interleaved(shape[2:], factors)))
    return blocks.total(range(3, blocks.ndim, 2), keepdim=False)


for (_mode, _rank), _name in _INTERPOLATIONS.items():
    _forward, _backward = _with_backward(_name)
    _keeps_format = _mode == "trilinear" or (_rank == 2 and _mode != "bicubic")
    shape_rule(_forward, tags=Tag.CHEAP)(functools.partial(_resized, _rank))
    shape_rule(_backward)(functools.partial(_infer_resizing_backward, _keeps_format))
    if _mode.startswith("nearest"):
        formula(_forward)(_nearest)
        formula(_backward)(_nearest_backward)


def _scaled_size(size: Any, scale: float) -> Any:
    size = from_torch(size)
    whole = scale == math.floor(scale)
    return to_torch(size * int(scale) if whole else apply("math.floor", size * scale))


def _upsample(
    name: str, /, input: torch.Tensor, output_size: Any, *settings: Any, **options: Any
) -> Any:
    """The form that `interpolate` calls, without the C++ step that asks for concrete sizes."""
    x, sizes, function, rank = input, output_size, getattr(_FUNCTIONS, name), input.ndim - 2
    is_that_form = len(settings) == (1 if "nearest" in name else 2) and not options
    if not is_that_form or (sizes is None) == (settings[-1] is None):
        return function(x, sizes, *settings, **options)
    given = settings[-1] if sizes is None else sizes
    kinds = (int, float, torch.SymInt, torch.SymFloat) if sizes is None else (int, torch.SymInt)
    is_list = isinstance(given, list | tuple) and all(type(number) in kinds for number in given)
    if not (is_list and len(given) == rank and f"{rank}d" in name):
        return function(x, sizes, *settings)
    scales: list[Any] = [None] * rank
    if sizes is None:
        scales = [float(from_torch(scale)) for scale in given]
        sizes = [*map(_scaled_size, x.shape[2:], scales)]
    return getattr(torch.ops.aten, name).default(x, sizes, *settings[:-1], *scales)


for _name in (name for name in dir(_FUNCTIONS) if name.lstrip("_").startswith("upsample_")):
    SUBSTITUTES[getattr(_FUNCTIONS, _name)] = functools.partial(_upsample, _name)
OPENED.update(
    value for name, value in vars(F).items() if name.startswith(("interpolate", "upsample"))
)


def _infer_border(rank: int, mirrored: bool, x: TensorProxy, padding: Sequence[Size]) -> Any:
    if len(padding) != 2 * rank or x.ndim != rank + 2 or any(width < 0 for width in padding):
        return NotImplemented
    widths = list(zip(x.shape[2:], padding[-2::-2], padding[::-2], strict=True))
    if mirrored and any(before >= size or after >= size for size, before, after in widths):
        raise RuntimeError("the padding must be narrower than the tensor")
    return _resized(rank, x, [sum(parts) for parts in widths])


def _infer_border_backward(grad: TensorProxy, x: TensorProxy, padding: Sequence[Size]) -> Any:
    ordinary = x.ndim == len(padding) // 2 + 2 and grad.dtype == x.dtype
    return x.fresh(strides=suggested_strides(x)) if ordinary else NotImplemented


for _rank in (1, 2, 3):
    for _kind in ("reflection", "replication"):
        _forward, _backward = _with_backward(f"{_kind}_pad{_rank}d")
        shape_rule(_forward)(functools.partial(_infer_border, _rank, _kind == "reflection"))
        shape_rule(_backward)(_infer_border_backward)
