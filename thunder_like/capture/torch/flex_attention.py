"""`flex_attention`, whose functions are written for one score and are traced for all at once.

They are given indices that broadcast against each other, which gives the same as long as they only
compute element by element and look things up. If the score function just adds to the score, what
it adds becomes the mask of an ordinary attention, for which executors have kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thunder_like import torch_internals
from thunder_like.capture.handlers import handles_once_imported
from thunder_like.capture.pure import plain
from thunder_like.capture.python.attributes import get_attribute
from thunder_like.capture.recording.torch_calls import call_torch
from thunder_like.capture.torch.whole_calls import as_a_whole, call_without_effects, proxy_of
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_tensor
from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Unsupported
from thunder_like.ir.dataflow import descendants
from thunder_like.ir.strides import dimension_order
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.recording import unwrap
from thunder_like.ops.registry import SUBSTITUTES
from thunder_like.transforms.simplify import reads_values

_HIDING = (aten.masked_fill.Scalar, aten.scalar_tensor.default, structure.filled)


@handles_once_imported("torch.nn.attention.flex_attention", "flex_attention")
def _flex_attention(
    tracer: Tracer, query: Any, key: Any, value: Any, score_mod: Any = None, block_mask: Any = None,
    scale: Any = None, enable_gqa: Any = False, return_lse: Any = False, kernel_options: Any = None,
    *, return_aux: Any = None,
) -> Any:  # fmt: skip
    with as_a_whole(tracer, "flex_attention"):
        if return_lse is not False or return_aux is not None:
            raise Unsupported("it returns statistics")
        if torch_internals.is_any_autocast_enabled():
            raise Unsupported("autocast is on")
        if not all(map(is_tensor, (query, key, value))):
            raise Unsupported("it is not given tensors")
        operands = [proxy_of(tracer, x) for x in (query, key, value)]
        _check(bool(plain(tracer, enable_gqa)), *operands)
        scale = None if scale is None else plain(tracer, scale)
        zero, *indices = call_torch(tracer, _indices, (query, key), {})
        mask = bias = None
        if block_mask is not None:
            lengths = tracer.sequences.items(get_attribute(tracer, block_mask, "seq_lengths"))
            if [*lengths] != [x.shape[2] for x in operands[:2]]:
                raise Unsupported("its block mask is for other lengths")
            mask = _apply(tracer, get_attribute(tracer, block_mask, "mask_mod"), indices)[0]
            if proxy_of(tracer, mask).dtype != torch.bool:
                raise Unsupported("its mask is not of bools")
        if score_mod is not None:
            bias, lines = _apply(tracer, score_mod, [zero, *indices])
            if not _only_adds(lines, proxy_of(tracer, zero), proxy_of(tracer, bias)):
                scores = call_torch(tracer, _scores, (query, key, scale), {})
                scores = _apply(tracer, score_mod, [scores, *indices])[0]
                return call_torch(tracer, _weigh, (query, value, scores, mask), {})
        return call_torch(tracer, _attend, (query, key, value, scale, bias, mask), {})


def _check(is_grouped: bool, query: TensorProxy, key: TensorProxy, value: TensorProxy) -> None:
    kinds = {(x.ndim, x.dtype, x.device) for x in (query, key, value)}
    is_alike = len(kinds) == 1 and query.ndim == 4 and query.dtype in FLOATS
    if not (
        is_alike
        and all(x.numel > 0 for x in (query, key, value))
        and key.shape[:3] == value.shape[:3]
        and query.shape[::3] == key.shape[::3]
        and (query.shape[1] % key.shape[1] == 0 if is_grouped else query.shape[1] == key.shape[1])
    ):
        raise Unsupported("its operands differ in batch size, or do not fit each other")


def _apply(tracer: Tracer, function: Any, args: Sequence[Any]) -> tuple[Any, list[BoundSymbol]]:
    """The result, and the lines that compute it."""
    built = tracer.builder
    spread = {proxy_of(tracer, x) for x in args}
    start, evaluations = len(built.lines), built.evaluations
    result = call_without_effects(tracer, function, args)
    if not is_tensor(result) or built.evaluations != evaluations:
        raise Unsupported("one of its functions reads a value, or does not return a tensor")
    output, lines = proxy_of(tracer, result), built.lines[start:]
    for line in lines:
        if line.has(Tag.RANDOM | Tag.EFFECT):
            raise Unsupported("one of its functions has effects")
        if spread.isdisjoint(line.inputs) or not (reads_values(line) or line.output.ndim):
            continue
        if not _is_elementwise(line, spread):
            raise Unsupported(f"one of its functions uses {line.symbol} on a score or an index")
        spread.update(line.outputs)
    if output.ndim and output not in spread:
        raise Unsupported("one of its functions does not return a scalar")
    return result, lines


def _is_elementwise(line: BoundSymbol, spread: set[TensorProxy]) -> bool:
    operands = line.inputs
    if line.symbol is aten.index.Tensor:
        table, *operands = operands
        is_mask = any(x.dtype in (torch.bool, torch.uint8) for x in operands)
        if table in spread or is_mask or len(operands) != table.ndim:
            return False
    elif not (line.has(Tag.POINTWISE) or line.symbol.name.endswith("_like")):
        return False
    return all(x in spread or x.ndim == 0 for x in operands)


def _only_adds(lines: Sequence[BoundSymbol], score: TensorProxy, result: TensorProxy) -> bool:
    """Whether each element is the score plus something that does not depend on it."""
    dependent = descendants(filter(reads_values, lines), [score])
    shifted = {score}  # minus infinity counts too
    for line in lines:
        symbol, args = line.symbol, line.args
        varying = [x for x in line.inputs if x in dependent]
        if symbol in _HIDING and any(type(x) is float and x == -math.inf for x in args):
            is_shifted = not line.inputs or (args[0] in shifted and args[1] not in dependent)
        elif symbol is aten.where.self:
            is_shifted = args[0] not in dependent and shifted.issuperset(args[1:])
        elif symbol in (aten.add.Tensor, aten.sub.Tensor) and not line.kwargs:
            is_positive = symbol is aten.add.Tensor or args[0] in dependent
            is_shifted = len(varying) == 1 and varying[0] in shifted and is_positive
        else:
            continue
        if is_shifted:
            shifted.add(line.output)
    return result in shifted and result.dtype == score.dtype


def _indices(query: torch.Tensor, key: torch.Tensor) -> list[torch.Tensor]:
    """A score of zero, and the batch, head, query and key of each score."""
    indices = [
        torch.arange(size, device=query.device).view([size if n == dim else 1 for n in range(4)])
        for dim, size in enumerate((*query.shape[:3], key.shape[2]))
    ]
    dtype = torch.promote_types(query.dtype, torch.float32)
    return [torch.zeros(1, 1, 1, 1, dtype=dtype, device=query.device), *indices]


def _for_each_head(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def _scores(query: torch.Tensor, key: torch.Tensor, scale: float | None) -> torch.Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(dtype) @ _for_each_head(key, query).to(dtype).transpose(2, 3)
    return scores * (1 / math.sqrt(query.shape[3]) if scale is None else scale)


def _weigh(query: torch.Tensor, value: torch.Tensor, scores: torch.Tensor, mask: Any) -> Any:
    scores = scores if mask is None else torch.where(mask, scores, -math.inf)
    scores = scores.expand(*query.shape[:3], value.shape[2])
    weights = aten._safe_softmax.default.operator(scores, -1).to(query.dtype)
    return _laid_out_like(weights @ _for_each_head(value, query), query)


def _attend(query: Any, key: Any, value: Any, scale: Any, bias: Any, mask: Any) -> Any:
    if bias is not None:
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    if mask is not None:
        mask = mask.expand(*(mask.shape[:2] or (1, 1)), query.shape[2], key.shape[2])
    options = {"scale": scale, "enable_gqa": bool(query.shape[1] != key.shape[1])}
    attend = SUBSTITUTES[F.scaled_dot_product_attention]
    return _laid_out_like(attend(query, key, value, mask, **options), query)


def _laid_out_like(result: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    order = [*dimension_order(unwrap(query).strides[:3]), 3]
    return result.permute(order).contiguous().permute([*map(order.index, range(4))])
