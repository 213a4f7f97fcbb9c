"""Operations that the compiler itself adds to traces."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import Shape, Size, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ir.strides import contiguous_strides, is_dense, last_offset, view_strides
from thunder_like.ops import prims
from thunder_like.ops.registry import aten
from thunder_like.ops.views import VIEW


class _KeepHistory(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, cotangent


# What a write under `no_grad` leaves: new values, whose gradient still goes to the old tensor.
keep_history = Symbol(
    "prims.keep_history",
    _KeepHistory.apply,
    lambda value, old: value.aliased(),
    gradient=lambda needs, cotangent, output, value, old: (None, cotangent),
    tags=Tag.EXACT_LAYOUT,
)

# Keeps a line whose results are unused, because the program may count on its error.
keep = Symbol("prims.keep", lambda *tensors: None, lambda *tensors: None, tags=Tag.EFFECT)

# `x.data`: writing through it does not advance the version counter of `x`.
data = Symbol("prims.data", lambda x: x.data, TensorProxy.aliased, tags=VIEW)

prims.relayout.gradient = lambda needs, cotangent, *rest: (cotangent,)


def _run_filled(shape: Any, strides: Any, value: Any, dtype: Any, device: Any) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(value)


filled = Symbol(
    "prims.filled",
    _run_filled,
    lambda shape, strides, value, dtype, device: TensorProxy(shape, dtype, device, strides),
    lambda shape, strides, value, dtype, device: prims.full(shape, value, dtype, device),
    tags=Tag.CHEAP | Tag.EXACT_LAYOUT,
)


def filled_like(x: TensorProxy, value: Any) -> TensorProxy:
    """Unlike `aten.full_like`, it does not keep `x` alive."""
    result: TensorProxy = filled(x.shape, x.strides, value, x.dtype, x.device)
    return result


def constant(value: torch.Tensor) -> TensorProxy:
    """A tensor that the trace holds. It is shared between calls, so it must never be written."""

    def infer() -> TensorProxy:
        return TensorProxy(value.shape, value.dtype, value.device, value.stride())

    symbol = Symbol("constant", lambda: value, infer, tags=Tag.CONSTANT | Tag.EXACT_LAYOUT)
    result: TensorProxy = symbol()
    return result


def with_layout(x: TensorProxy, strides: Shape) -> TensorProxy:
    result: TensorProxy = x if x.has_layout(strides) else prims.relayout(x, strides)
    return result


def copy_span(x: torch.Tensor) -> torch.Tensor:
    last = last_offset(x.shape, x.stride())
    span = x.as_strided((last + 1 if x.numel() else 0,), (1,))
    return span.clone().as_strided(x.shape, x.stride())


_copy_span = Symbol(
    "prims.copy_span", copy_span, lambda x: x.fresh(strides=x.strides), tags=Tag.EXACT_LAYOUT
)


def exact_copy(x: TensorProxy) -> TensorProxy:
    """A copy with the same strides, even if they leave gaps or overlap."""
    copy: TensorProxy = (
        prims.relayout(x, x.strides) if is_dense(x.shape, x.strides) else _copy_span(x)
    )
    return copy


def reshaped(x: TensorProxy, shape: Sequence[Size]) -> TensorProxy:
    """A view if the strides allow one, and otherwise a view of a copy."""
    if same(x.shape, shape):
        return x
    if view_strides(x.shape, x.strides, tuple(shape)) is None:
        x = prims.relayout(x, contiguous_strides(x.shape))
    result: TensorProxy = aten.view.default(x, list(shape))
    return result


def converted(x: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    result: TensorProxy = x if x.dtype == dtype else aten._to_copy.default(x, dtype=dtype)
    return result
