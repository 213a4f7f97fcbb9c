"""The single operators that `nn.Transformer` layers become in inference, as their parts.

Those with a mask stay whole: they treat a fully masked row in a way of their own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_like.ops.registry import aten, expansion


def _attend(inputs: tuple[Tensor, Tensor, Tensor], heads: int, *weights: Tensor) -> Tensor:
    weight, bias, output_weight, output_bias = weights
    if inputs[0] is inputs[1] is inputs[2]:
        projected: Any = F.linear(inputs[0], weight, bias).chunk(3, -1)
    else:
        projected = map(F.linear, inputs, weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    mixed = F.scaled_dot_product_attention(query, key, value)
    return F.linear(mixed.transpose(1, 2).flatten(2), output_weight, output_bias)


def _is_plain(x: Tensor, mask: Tensor | None) -> bool:
    return mask is None and x.numel() != 0 and not torch.is_autocast_enabled(x.device.type)


@expansion(aten._native_multi_head_attention.default)
def _attention(query: Tensor, key: Tensor, value: Tensor, size: int, heads: int, *rest: Any) -> Any:
    weights, (mask, needs_weights) = rest[:4], (*rest[4:], *(None, True)[len(rest) - 4 :])[:2]
    if needs_weights or not _is_plain(query, mask):
        return NotImplemented
    return _attend((query, key, value), heads, *weights), None


@expansion(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, size: int, heads: int, *rest: Any) -> Any:
    use_gelu, norm_first, epsilon = rest[4:7]
    if not (_is_plain(x, rest[15] if len(rest) > 15 else None) and x.is_contiguous()):
        return NotImplemented

    def attend(y: Tensor) -> Tensor:
        return _attend((y, y, y), heads, *rest[:4])

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, *rest[11:13])
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *rest[13:15])

    for block, (weight, bias) in ((attend, rest[7:9]), (feed_forward, rest[9:11])):
        if norm_first:
            x = x + block(F.layer_norm(x, (size,), weight, bias, epsilon))
        else:
            x = F.layer_norm(x + block(x), (size,), weight, bias, epsilon)
    return x
