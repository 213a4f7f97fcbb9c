"""Shape rules for the CPU's fused attention, which `scaled_dot_product_attention` calls."""

from typing import Any

import torch

from thunder_like.ir import TensorProxy
from thunder_like.ir.strides import broadcast_shapes, is_dense, iteration_order, strides_in_order
from thunder_like.ops.registry import aten, shape_rule

attention = aten._scaled_dot_product_flash_attention_for_cpu.default
attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _heads_inside(x: TensorProxy, rank: int = 4, dtype: torch.dtype | None = None) -> TensorProxy:
    """A tensor indexed by (batch, head, position, ...) and stored by (batch, position, head)."""
    shape = x.shape[:rank]
    return x.fresh(shape, dtype, strides_in_order(shape, (0, 2, 1, 3)[:rank]))


def _check(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, mask: TensorProxy | None
) -> None:
    if not query.dtype.is_floating_point or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("queries, keys and values must have one floating-point dtype")
    batch, heads, length, width = query.shape
    if key.shape != value.shape or (key.shape[0], key.shape[3]) != (batch, width):
        raise RuntimeError("the shapes of the queries, keys and values do not match")
    if heads % key.shape[1] != 0:
        raise RuntimeError("the key heads must divide the query heads")
    if mask is None:
        return
    if mask.dtype not in (query.dtype, torch.float32) or mask.ndim not in (2, 4):
        raise RuntimeError("the mask has the wrong dtype or rank")
    scores = (batch, heads, length, key.shape[2])
    if broadcast_shapes(mask.shape, scores) != scores:
        raise RuntimeError(f"a mask of shape {mask.shape} does not expand to {scores}")


@shape_rule(attention)
def _attention(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: TensorProxy | None = None,
    scale: Any = None,
) -> tuple[TensorProxy, TensorProxy]:
    if dropout_p != 0:
        raise RuntimeError("fused attention has no dropout on a CPU")
    _check(query, key, value, attn_mask)
    strides = query.strides
    if not is_dense(query.shape, strides):
        strides = strides_in_order(query.shape, iteration_order(query.shape, [strides]))
    accumulated = torch.promote_types(query.dtype, torch.float32)
    return query.fresh(strides=strides), _heads_inside(query, 3, accumulated)


@shape_rule(attention_backward)
def _attention_backward(
    gradient: TensorProxy, *operands: Any, **options: Any
) -> tuple[TensorProxy, ...]:
    return tuple(map(_heads_inside, operands[:3]))
