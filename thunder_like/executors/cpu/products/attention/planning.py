"""Decides which attention lines run on our kernels, and plans them."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import (
    Target,
    compile_kernel,
    current_target,
    using_target,
)
from thunder_like.executors.cpu.native.recipes import Fresh
from thunder_like.executors.cpu.products.attention.backward import Backward
from thunder_like.executors.cpu.products.attention.decoding import Decoding
from thunder_like.executors.cpu.products.attention.forward import Forward
from thunder_like.executors.cpu.products.attention.writer import Sizes, Variant
from thunder_like.executors.cpu.products.layouts import Layout, planned
from thunder_like.executors.cpu.toolkit.division import parts
from thunder_like.executors.cpu.toolkit.resources import Threads, adapted, launching
from thunder_like.executors.cpu.toolkit.tiles import has_matrix_unit, may_narrow, multiplies_pairs
from thunder_like.ir import BoundSymbol, Shape, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import bounds, hint, same
from thunder_like.ir.strides import dimension_order, strides_in_order
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import named_arguments
from thunder_like.ops.rules import attention

_MOST_FEATURES = 512
_FEWEST_QUERIES = 8


class _Settings(NamedTuple):
    variant: Variant
    is_causal: bool
    is_safe: bool
    results: tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # with the order of their dimensions


def is_worth_fusing(query: Shape, key: Shape, like: TensorProxy, has_gradients: bool) -> bool:
    """The backward gives each head of keys to one thread, and wastes lanes on very few queries."""
    is_parallel = 2 * hint(key[0]) * hint(key[1]) >= torch.get_num_threads()
    is_efficient = not has_gradients or (is_parallel and hint(query[2]) >= _FEWEST_QUERIES)
    return is_efficient and _suits_our_kernels(query, key, like)


def _suits_our_kernels(query: Shape, key: Shape, like: TensorProxy) -> bool:
    return (
        like.device.type == "cpu"
        and like.dtype in SUMMED_AS_FLOAT32
        and not _prefers_library(like.dtype, current_target())
        and hint(query[3]) <= _MOST_FEATURES
        and all(bounds(size)[0] > 0 for size in (*query, *key))
    )


def _prefers_library(dtype: torch.dtype, target: Target) -> bool:
    """Our kernels widen everything to float32."""
    has_pairs = dtype == torch.bfloat16 and multiplies_pairs(target)
    return has_pairs or has_matrix_unit(target, dtype) or may_narrow(target, dtype, "matmul")


def implement_flash(line: BoundSymbol) -> Symbol | None:
    """Torch's own fused operator, or its backward."""
    arguments = named_arguments(line)
    query, key, mask = arguments["query"], arguments["key"], arguments["attn_mask"]
    if not _suits_our_kernels(query.shape, key.shape, query):
        return None
    if mask and not same(mask.shape[-1], key.shape[2]):
        return None
    count = 6 if line.symbol is attention.flash_backward else 3
    plan = _planned(line, line.args[:count], mask, False, 1, bool(arguments["is_causal"]), True)

    def run(plan: Any, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
        scale = 1 / math.sqrt(args[0].shape[3]) if scale is None else float(scale)
        return plan(*args[:count], attn_mask, None, scale, 0.0, 1.0)

    return _symbol(line, adapted(run, plan))


def implement_general(line: BoundSymbol) -> Symbol:
    """Such a line exists only where `is_worth_fusing`."""
    *tensors, mask, seed = line.args
    plan = _planned(line, tensors, mask, seed is not None, 2, False, line.kwargs["is_safe"])

    def run(plan: Any, *args: Any, scale: float, fill: float, chance: float, **fixed: Any) -> Any:
        return plan(*args, scale, fill, chance)

    return _symbol(line, adapted(run, plan))


def _symbol(line: BoundSymbol, run: Callable[..., Any]) -> Symbol:
    name = "cpu_attention" if len(line.outputs) == 2 else "cpu_attention_backward"
    return Symbol(name, run, line.symbol.infer, tags=Tag.EXACT_LAYOUT)


def _planned(
    line: BoundSymbol,
    tensors: Any,
    mask: TensorProxy | None,
    drops: bool,
    statistics: int,
    is_causal: bool,
    is_safe: bool,
) -> Callable[..., Any]:
    """A function of the tensors, the mask, the seed, the scale, the fill and the chance."""
    first = tensors[0]
    variant = Variant(
        current_target(),
        first.dtype,
        hint(first.shape[3]),
        mask.dtype if mask else None,
        drops,
        statistics,
    )
    results = tuple((x.dtype, dimension_order(x.strides)) for x in line.outputs)
    settings = _Settings(variant, is_causal, is_safe, results)
    return planned(_plan, (settings,), [*tensors, mask] if mask else tensors)


def _plan(threads: Threads, settings: _Settings, *layouts: Layout) -> Callable[..., Any]:
    for position, (shape, strides) in enumerate(layouts):
        if len(shape) != 3 and shape[-1] > 1 and strides[-1] != 1:
            return _plan_with_copy(threads, settings, layouts, position)
    is_backward = len(settings.results) > 2
    query, key = (x.shape for x in layouts[is_backward:][:2])
    variant = replace(settings.variant, features=query[3])
    settings = settings._replace(variant=variant)
    shapes = [query, key, key, query[:3] + key[2:3]]
    if not is_backward:
        shapes = [query, query[:3] + (2,) * (variant.statistics - 1)]
    results: list[Any] = [
        Fresh(shape, strides_in_order(shape, order), dtype)
        for shape, (dtype, order) in zip(shapes, settings.results, strict=False)
    ]
    results += [None] * (len(results) == 3)
    writer, sizes = _writer_and_sizes(threads, settings, query, key)
    absent = Layout((), ())
    tensors = [*(Layout(x.shape, x.strides) if x else absent for x in results), *layouts, absent]
    numbers = (*sizes, *itertools.chain(*map(_four_strides, tensors)))
    return launching(_kernel(writer, variant), sizes.workers, numbers, sizes.scratch_words, results)


def _plan_with_copy(
    threads: Threads, settings: _Settings, layouts: Any, position: int
) -> Callable[..., Any]:
    """Kernels read along rows."""
    shape = layouts[position].shape
    dense = Layout(shape, strides_in_order(shape, range(len(shape))))
    plan = _plan(threads, settings, *layouts[:position], dense, *layouts[position + 1 :])
    return lambda *xs: plan(*xs[:position], xs[position].contiguous(), *xs[position + 1 :])


def _four_strides(layout: Layout) -> tuple[int, ...]:
    """Torch's statistics lack the last dimension, and a mask may lack the first two."""
    if len(layout.shape) == 3:
        return (*layout.strides, 1)
    return layout.expanded(range(4))


def _writer_and_sizes(
    threads: Threads, settings: _Settings, query: tuple[int, ...], key: tuple[int, ...]
) -> tuple[Any, Sizes]:
    (batches, heads, queries, features), (_, shared_heads, keys, _) = query, key
    variant, width = settings.variant, settings.variant.tile.columns
    writer: Any
    if len(settings.results) > 2:
        writer, tasks = Backward, batches * shared_heads
    elif 4 * queries <= width and not variant.drops:
        writer, tasks = Decoding, batches * heads
    else:
        writer, tasks = Forward, batches * heads * parts(queries, width)
    workers = min(tasks, threads.for_work(2 * batches * heads * max(queries, 8) * keys * features))
    return writer, Sizes(
        workers, batches, heads, heads // shared_heads, queries, keys, settings.is_causal,
        settings.is_safe, writer.scratch_words(variant, queries, keys),
    )  # fmt: skip


@functools.cache
def _kernel(writer: Any, variant: Variant) -> Callable[..., None]:
    with using_target(variant.target):
        return compile_kernel(writer(variant).write())
