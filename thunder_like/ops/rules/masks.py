"""Gives a GPU's attention the plainest form of its mask.

Libraries that know they are being compiled build a mask even where they would otherwise pass none,
or `is_causal`. With it, the kernel does twice the work, or torch finds no fused kernel at all.
"""

from typing import Any

import torch
import torch.nn.functional as F

from thunder_like import torch_internals
from thunder_like.ir import builder
from thunder_like.ir.numbers import same
from thunder_like.ops.recording import constants, unwrap
from thunder_like.ops.registry import SUBSTITUTES

attend = F.scaled_dot_product_attention


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0,
    is_causal: bool = False, **options: Any,
) -> Any:  # fmt: skip
    may_change_kernel = not (builder().draws_like_eager and dropout_p)
    if may_change_kernel and is_causal is False and _is_ordinary(query, key, attn_mask):
        attn_mask, is_causal = _simplified(attn_mask, query.shape[-2], key.shape[-2])
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)


SUBSTITUTES[attend] = _attention


def _is_ordinary(*operands: Any) -> bool:
    """Whether torch would accept the mask, so that leaving it out hides no error."""
    if not all(isinstance(x, torch.Tensor) and x.ndim >= 2 for x in operands):
        return False
    query, key, mask = map(unwrap, operands)
    scores = (*query.shape[:-1], key.shape[-2])
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return (
        query.device.type == "cuda"
        and mask.device == query.device
        and mask.dtype in (torch.bool, query.dtype)
        and mask.ndim <= query.ndim
        and not operands[2].requires_grad
        and all(same(own, 1) or same(own, wanted) for own, wanted in pairs)
    )


def _simplified(mask: torch.Tensor, queries: Any, keys: Any) -> tuple[torch.Tensor | None, bool]:
    """The mask to pass, and whether attention is causal."""
    proxy = unwrap(mask)
    if not proxy.variables and (values := constants.evaluate([proxy], for_speed=True)):
        with torch_internals.compiler_context():
            (given,) = values
            seen, hidden = (
                (given, ~given) if given.dtype == torch.bool else (given == 0, given == -torch.inf)
            )
            if seen.all():
                return None, False
            if same((unwrap(queries), unwrap(keys)), proxy.shape[-2:]) and same(*proxy.shape[-2:]):
                is_past = torch.ones(proxy.shape[-2:], dtype=torch.bool, device=proxy.device).tril()
                if torch.where(is_past, seen, hidden).all():
                    return None, True
    if same(proxy.strides[-1], 0) and not same(proxy.shape[-1], 1):  # fused kernels refuse that
        stored = tuple(slice(0, 1) if same(step, 0) else slice(None) for step in proxy.strides[:-1])
        mask = mask[stored].contiguous().expand(mask.shape)
    return mask, False
