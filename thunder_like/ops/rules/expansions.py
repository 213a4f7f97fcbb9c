"""Operators that are recorded as the simpler ones that they are made of, so that they fuse."""

from typing import Any

import torch
import torch.nn.functional as F

from thunder_like.ir import Unsupported
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.layouts import looks_channels_last
from thunder_like.ops.recording import unwrap
from thunder_like.ops.registry import SUBSTITUTES, aten, bind, expansion


def _regrouped(x: torch.Tensor, groups: Any, order: tuple[int, ...], shape: Any) -> Any:
    """Split the last dimensions into `groups`, reorder those, and copy them into `shape`."""
    if x.numel() == 0 or x.device.type != "cpu":
        return NotImplemented
    leading = x.shape[: x.ndim - len(shape)]
    dims = [*range(len(leading)), *(len(leading) + dim for dim in order)]
    result = x.reshape(*leading, *groups).permute(dims).reshape(*leading, *shape)
    proxy = unwrap(x)
    if not looks_channels_last(proxy.shape, proxy.strides):
        return result.clone(memory_format=torch.contiguous_format)
    return result.clone(memory_format=torch.channels_last) if x.ndim == 4 else NotImplemented


@expansion(aten.pixel_shuffle.default)
def _pixel_shuffle(x: torch.Tensor, factor: int) -> Any:
    if x.ndim < 3 or factor <= 0 or x.shape[-3] % factor**2:
        return NotImplemented
    channels, height, width = x.shape[-3] // factor**2, *x.shape[-2:]
    groups = channels, factor, factor, height, width
    return _regrouped(x, groups, (0, 3, 1, 4, 2), (channels, height * factor, width * factor))


@expansion(aten.pixel_unshuffle.default)
def _pixel_unshuffle(x: torch.Tensor, factor: int) -> Any:
    if x.ndim < 3 or factor <= 0 or x.shape[-2] % factor or x.shape[-1] % factor:
        return NotImplemented
    channels, height, width = x.shape[-3], x.shape[-2] // factor, x.shape[-1] // factor
    groups = channels, height, factor, width, factor
    return _regrouped(x, groups, (0, 2, 4, 1, 3), (channels * factor**2, height, width))


@expansion(aten.channel_shuffle.default)
def _channel_shuffle(x: torch.Tensor, groups: int) -> Any:
    if x.ndim < 3 or groups <= 0 or x.shape[1] % groups:
        return NotImplemented
    split = groups, x.shape[1] // groups, *x.shape[2:]
    return _regrouped(x, split, (1, 0, *range(2, x.ndim)), x.shape[1:])


def _one_hot(input: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
    """Torch skips its check of the classes for tensors without data. Looking them up checks."""
    is_counted = type(num_classes) is int and num_classes == -1
    if input.dtype != torch.int64 or not (is_counted or num_classes > 0):
        return F.one_hot(input, num_classes)
    count: Any = input.max().item() + 1 if is_counted else num_classes
    classes = torch.arange(count, device=input.device)
    input = classes.index_select(0, input.reshape(-1)).view(input.shape)
    return (input.unsqueeze(-1) == classes).long() if is_counted else F.one_hot(input, count)


SUBSTITUTES[F.one_hot] = _one_hot


def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: Any = False) -> torch.Tensor:
    """Torch writes through `as_strided`, which a trace cannot undo."""
    is_cube = x.ndim == 2 or (x.ndim > 2 and all(size == x.shape[0] for size in x.shape))
    wraps = wrap and x.ndim == 2 and x.shape[0] > x.shape[1] + 1
    if not is_cube or isinstance(fill_value, torch.Tensor) or (wraps and not x.is_contiguous()):
        return x.fill_diagonal_(fill_value, wrap)
    diagonal = x.view(-1)[:: x.shape[1] + 1] if wraps else x
    while diagonal.ndim > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    return x


SUBSTITUTES[torch.Tensor.fill_diagonal_] = _fill_diagonal


@expansion(aten.glu.default)
def _glu(x: torch.Tensor, dim: int = -1) -> Any:
    if x.dtype not in FLOATS or x.numel() == 0 or not x.ndim or x.shape[dim] % 2:
        return NotImplemented
    values, gates = x.split_with_sizes([x.shape[dim] // 2] * 2, dim)
    return values * gates.sigmoid()


@expansion(aten.norm.ScalarOpt_dim)
def _norm(x: torch.Tensor, order: Any, dims: list[int], keepdim: bool = False) -> Any:
    ordinary = x.dtype in FLOATS and x.numel() != 0 and order in (1, 2)
    return torch.linalg.vector_norm(x, order, dims or None, keepdim) if ordinary else NotImplemented


@expansion(aten._weight_norm_interface.default)
def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> Any:
    others = [other for other in range(direction.ndim) if other != dim]
    plain = direction.dtype == length.dtype and direction.dtype in (torch.float32, torch.float64)
    if not (plain and others and dim in (0, direction.ndim - 1) and direction.is_contiguous()):
        return NotImplemented
    norm = torch.linalg.vector_norm(direction, 2, others, keepdim=True)
    return (direction * (length / norm), norm) if norm.shape == length.shape else NotImplemented


def _self_attention(x: torch.Tensor, heads: int, projections: Any, mask: Any, kind: Any) -> Any:
    """`mask` hides pairs of positions (kind 0), keys (1), or pairs for each sample and head (2)."""
    in_weight, in_bias, out_weight, out_bias = projections
    parts = F.linear(x, in_weight, in_bias).chunk(3, -1)
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is None:
        mixed = F.scaled_dot_product_attention(query, key, value)
    else:
        visible = ~(mask[:, None, None] if kind == 1 else mask).bool()
        mixed = F.scaled_dot_product_attention(query, key, value, visible)
        mixed = mixed.masked_fill(~visible.any(-1, keepdim=True), torch.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)


def _is_plain_attention(x: torch.Tensor, weight: torch.Tensor, mask: Any, kind: Any) -> bool:
    return (
        x.device.type == "cpu"
        and x.ndim == 3
        and x.numel() != 0
        and x.dtype == weight.dtype
        and (mask is None or (kind, mask.ndim) in ((0, 2), (1, 2), (2, 4)))
    )


@expansion(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls for inference."""
    projections, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    up, down, (mask, kind) = rest[11:13], rest[13:15], (*rest[15:], None, None)[:2]
    if not _is_plain_attention(x, projections[0], mask, kind):
        return NotImplemented
    blocks = (
        lambda x: _self_attention(x, heads, projections, mask, kind),
        lambda x: F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down),
    )
    for block, weight, bias in zip(blocks, norms[::2], norms[1::2], strict=True):
        if norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x


@expansion(aten._native_multi_head_attention.default)
def _multi_head_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, width: int, heads: int, *rest: Any
) -> Any:
    """What `nn.MultiheadAttention` calls for inference."""
    mask, need_weights, _, kind = rest[4:] + (None, True, True, None)[len(rest) - 4 :]
    ordinary = query is key is value and _is_plain_attention(query, rest[0], mask, kind)
    if need_weights or not ordinary:
        return NotImplemented
    return _self_attention(query, heads, rest[:4], mask, kind), None


@expansion(aten._fused_moving_avg_obs_fq_helper.default)
def _fake_quantize(*args: Any, **kwargs: Any) -> Any:
    """Its schema does not say that its first call gives the statistics a place for each channel."""
    given = dict(bind(aten._fused_moving_avg_obs_fq_helper.default.operator, args, kwargs))
    if given["per_row_fake_quant"] and given["running_min"].numel() == 0:
        raise Unsupported("an observer's statistics are resized")
    return NotImplemented


@expansion(aten._is_all_true.default)  # as `torch.distributions` validates
def _is_all_true(x: torch.Tensor) -> Any:
    return x.all() if x.dtype == torch.bool else NotImplemented
