"""Attention as one operation: the one that torch has for a CPU, and a more general one."""

from typing import Any

import torch

from thunder_like.ir import Symbol, TensorProxy
from thunder_like.ir.strides import (
    broadcast_shapes,
    contiguous_strides,
    strides_in_order,
)
from thunder_like.ops.layouts import preserved_strides
from thunder_like.ops.registry import aten, shape_rule
from thunder_like.ops.rules import random

flash = aten._scaled_dot_product_flash_attention_for_cpu.default
flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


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


@shape_rule(flash)
def _flash(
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
    accumulated = torch.promote_types(query.dtype, torch.float32)
    return query.fresh(strides=preserved_strides(query)), _heads_inside(query, 3, accumulated)


@shape_rule(flash_backward)
def _flash_backward(
    gradient: TensorProxy, *operands: Any, **options: Any
) -> tuple[TensorProxy, ...]:
    return tuple(map(_heads_inside, operands[:3]))


def _run_general(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    seed: torch.Tensor | None,
    *,
    scale: float,
    fill: float,
    chance: float,
    is_safe: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    sharers = query.shape[1] // key.shape[1]
    key, value = (x.float().repeat_interleave(sharers, 1) for x in (key, value))
    scores = query.float() @ key.mT * scale
    if mask is not None:
        scores = scores.masked_fill(mask, fill) if mask.dtype == torch.bool else scores + mask
    shift = scores.detach().amax(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
    weights = (scores - shift).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1) if is_safe else total
    if seed is not None:
        kept = random.mask.function(seed, scores.shape, contiguous_strides(scores.shape), chance)
        weights = weights * (kept / chance)
    return (weights / total @ value).to(query.dtype), torch.cat([shift, total.log()], -1).detach()


def _infer_general(query: TensorProxy, *operands: Any, **options: Any) -> Any:
    return _heads_inside(query), query.fresh((*query.shape[:3], 2), torch.float32)


def _general_gradient(
    needs: Any, cotangents: Any, results: Any, *operands: Any, **options: Any
) -> Any:
    *tensors, mask, seed = operands
    wanted = 4 if mask in needs else 3
    return general_backward(cotangents[0], *tensors, *results, mask, seed, **options, wanted=wanted)


def _run_general_backward(
    gradient: torch.Tensor, *operands: Any, wanted: int, **options: Any
) -> Any:
    query, key, value, _, _, mask, seed = operands
    if wanted == 4:
        mask = mask.float().expand(*query.shape[:3], key.shape[2])
    tensors = [query, key, value, mask]
    tensors[:wanted] = [x.detach().requires_grad_() for x in tensors[:wanted]]
    with torch.enable_grad():
        out, _ = general.function(*tensors, seed, **options)
    return torch.autograd.grad(out, tensors[:wanted], gradient)


def _infer_general_backward(
    gradient: TensorProxy, query: TensorProxy, key: TensorProxy, *rest: Any, wanted: int, **_: Any
) -> Any:
    scores = query.fresh((*query.shape[:3], key.shape[2]), torch.float32)
    return (_heads_inside(query), _heads_inside(key), _heads_inside(key), scores)[:wanted]


# `dropout(softmax(query @ key.mT * scale + mask)) @ value`, in float32. A bool mask instead marks
# the scores that become `fill`. With a seed, weights are kept with the given chance. If `is_safe`,
# a query that sees no key gives zeros. The second result has two statistics for each query: its
# largest score, and the logarithm of the sum of its shifted exponentials.
general = Symbol("prims.attention", _run_general, _infer_general, gradient=_general_gradient)
# The first `wanted` of the gradients of the queries, the keys, the values and the scores.
general_backward = Symbol(
    "prims.attention_backward", _run_general_backward, _infer_general_backward
)
