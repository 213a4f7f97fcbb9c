"""Decides which attention lines run on our kernels, and plans them."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.executors.cpu.native import Target, current_target, empty_strided, using_target
from thunder_like.executors.cpu.products import flash
from thunder_like.executors.cpu.products.layouts import Layout, planned
from thunder_like.executors.cpu.products.matrices import ELEMENTS
from thunder_like.executors.cpu.products.planning import has_matrix_unit
from thunder_like.executors.cpu.products.resources import parts, round_up, scratch, workers_for
from thunder_like.executors.cpu.products.tiles import LINE_WORDS, choose_tile, multiplies_pairs
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import bounds, same
from thunder_like.ir.strides import dimension_order, strides_in_order
from thunder_like.ops.attention import attention_backward
from thunder_like.ops.registry import named_arguments


def implement_attention(line: BoundSymbol) -> Symbol | None:
    target, is_backward = current_target(), line.symbol is attention_backward
    arguments = named_arguments(line)
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    by_rows = [query, key, value, arguments["out"] if is_backward else line.output[0]]
    if not _suits_our_kernels(by_rows, mask, target):
        return None
    results = tuple((x.dtype, dimension_order(x.strides)) for x in line.outputs)
    settings = target, results, mask and mask.dtype, arguments["is_causal"], arguments["scale"]
    plan, count = planned(plan_attention, settings, line.inputs), 6 if is_backward else 3

    def run(*args: Any, attn_mask: torch.Tensor | None = None, scale: Any = None) -> Any:
        return plan(*args[:count]) if attn_mask is None else plan(*args[:count], attn_mask)

    name = "cpu_attention_backward" if is_backward else "cpu_attention"
    return Symbol(name, run, line.symbol.infer, tags=Tag.EXACT_LAYOUT)


def _suits_our_kernels(
    by_rows: list[TensorProxy], mask: TensorProxy | None, target: Target
) -> bool:
    query, key, *_ = by_rows
    if query.device.type != "cpu" or query.dtype not in ELEMENTS:
        return False
    if _prefers_library(query.dtype, target):
        return False
    if mask is not None and not same(mask.shape[-1], key.shape[2]):
        return False
    return all(
        same(x.strides[-1], 1) and all(bounds(size)[0] > 0 for size in x.shape)
        for x in by_rows + ([mask] if mask else [])
    )


def _prefers_library(dtype: torch.dtype, target: Target) -> bool:
    """Our kernels widen everything to float32."""
    return has_matrix_unit(target, dtype) or (dtype == torch.bfloat16 and multiplies_pairs(target))


def plan_attention(
    target: Target,
    results: tuple[tuple[torch.dtype, tuple[int, ...]], ...],
    mask_dtype: torch.dtype | None,
    is_causal: bool,
    scale: float | None,
    *layouts: Layout,
) -> Callable[..., Any]:
    """`results` has the dtype and the order of dimensions of each result."""
    is_backward = len(results) == 3
    if is_backward and layouts[0].strides[-1] != 1:
        dense = Layout(layouts[0].shape, strides_in_order(layouts[0].shape, range(4)))
        plan = plan_attention(target, results, mask_dtype, is_causal, scale, dense, *layouts[1:])
        return lambda gradient, *rest: plan(gradient.contiguous(), *rest)
    query, key = layouts[is_backward:][:2]
    shapes = (query.shape, key.shape, key.shape) if is_backward else (query.shape, query.shape[:3])
    outputs = [
        (shape, strides_in_order(shape, order), dtype)
        for shape, (dtype, order) in zip(shapes, results, strict=True)
    ]
    variant = _variant(target, results[0][0], mask_dtype, is_backward, query, key)
    sizes = _sizes(variant, query, key, is_causal)
    tensors = [Layout(shape, strides) for shape, strides, _ in outputs] + list(layouts)
    numbers = (*sizes, *itertools.chain(*map(_four_strides, tensors)))
    factor = 1 / math.sqrt(sizes.features) if scale is None else float(scale)
    workers, words = sizes.workers, sizes.workers * sizes.scratch_words
    with using_target(target):
        launch = flash.attention_kernel(variant)

    def run(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        made = tuple([empty_strided(*output) for output in outputs])
        launch(workers, scratch(words), factor, *made, *operands, *numbers)
        return made

    return run


def _four_strides(layout: Layout) -> tuple[int, ...]:
    """The logarithms lack the last dimension, and a mask may lack the first two."""
    if len(layout.shape) == 3:
        return (*layout.strides, 1)
    return layout.expanded(range(4))


def _variant(
    target: Target,
    dtype: torch.dtype,
    mask_dtype: torch.dtype | None,
    is_backward: bool,
    query: Layout,
    key: Layout,
) -> flash.Variant:
    """Few sizes have a say, so that sequences of any length share their code."""
    *_, queries, features = query.shape
    rows = 1 if queries == 1 and not is_backward else flash.BLOCK
    score_tile = choose_tile(target, rows, 32 if key.shape[2] <= 256 and rows > 1 else 64)
    return flash.Variant(
        score_tile, choose_tile(target, rows, features), dtype, mask_dtype, is_backward
    )


def _sizes(variant: flash.Variant, query: Layout, key: Layout, is_causal: bool) -> flash.Sizes:
    batches, heads, queries, features = query.shape
    _, shared_heads, keys, _ = key.shape
    tasks = batches * (shared_heads if variant.is_backward else heads * parts(queries, flash.BLOCK))
    workers = min(tasks, workers_for(2 * batches * heads * max(queries, 8) * keys * features))
    # Rows have room for the zeros after them, and an odd number of cache lines spreads them out.
    padded_keys = (
        round_up(round_up(keys, variant.score_tile.columns), 2 * LINE_WORDS) + 3 * LINE_WORDS
    )
    padded_features = round_up(features, variant.feature_tile.columns)
    words = flash.scratch_words(variant.is_backward, padded_keys, padded_features)
    return flash.Sizes(
        workers, batches, heads, heads // shared_heads, queries, keys, features, int(is_causal),
        padded_keys, padded_features, words,
    )  # fmt: skip
