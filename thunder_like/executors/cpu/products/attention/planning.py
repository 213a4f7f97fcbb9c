"""Decides which attention lines run on our kernels, and plans them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Target, compile_kernel
from thunder_like.executors.cpu.planning import Planner, planned, shared_out
from thunder_like.executors.cpu.products import dots
from thunder_like.executors.cpu.products.attention.backward import Backward
from thunder_like.executors.cpu.products.attention.decoding import Decoding
from thunder_like.executors.cpu.products.attention.forward import Forward
from thunder_like.executors.cpu.products.attention.paired import PairedForward
from thunder_like.executors.cpu.products.attention.writer import Sizes, Variant
from thunder_like.executors.cpu.toolkit.division import parts
from thunder_like.executors.cpu.toolkit.tiles import has_matrix_unit, may_narrow, multiplies_pairs
from thunder_like.ir import BoundSymbol, Shape, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import bounds, hint, same
from thunder_like.ir.strides import dimension_order, strides_in_order
from thunder_like.launch.plan import Buffer, Formula, Launch, Plan
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import named_arguments

_MOST_FEATURES = 512
_FEWEST_QUERIES = 8


Results = tuple[tuple[torch.dtype, tuple[int, ...]], ...]  # with the order of their dimensions


class _Settings(NamedTuple):
    results: Results
    statistics: int  # how many numbers a row keeps for the backward
    is_causal: bool
    is_safe: bool


def is_worth_fusing(
    machine: Machine, query: Shape, key: Shape, like: TensorProxy, has_gradients: bool
) -> bool:
    """The backward gives each head of keys to one thread, and wastes lanes on very few queries."""
    is_parallel = 2 * hint(key[0]) * hint(key[1]) >= machine.threads
    is_efficient = not has_gradients or (is_parallel and hint(query[2]) >= _FEWEST_QUERIES)
    return is_efficient and _suits_our_kernels(query, key, like, machine.target)


def _suits_our_kernels(query: Shape, key: Shape, like: TensorProxy, target: Target) -> bool:
    return (
        like.device.type == "cpu"
        and like.dtype in SUMMED_AS_FLOAT32
        and (hint(query[2]) <= dots.MOST_ROWS or not _prefers_library(like.dtype, target))
        and hint(query[3]) <= _MOST_FEATURES
        and all(bounds(size)[0] > 0 for size in (*query, *key))
    )


def _prefers_library(dtype: torch.dtype, target: Target) -> bool:
    """Our kernels use no matrix unit. That costs nothing only if queries are very few."""
    return has_matrix_unit(target, dtype) or may_narrow(target, dtype, "matmul")


def implement_flash(line: BoundSymbol, machine: Machine) -> Symbol | None:
    """Torch's own fused operator, or its backward."""
    arguments = named_arguments(line)
    query, key, mask = arguments["query"], arguments["key"], arguments["attn_mask"]
    if not _suits_our_kernels(query.shape, key.shape, query, machine.target):
        return None
    if not same(line.outputs[0].strides[-1], 1):  # as with a query whose rows overlap
        return None
    if mask and not same(mask.shape[-1], key.shape[2]):
        return None
    return _symbol(line, _plan_flash, machine, bool(arguments["is_causal"]))


def implement_general(line: BoundSymbol, machine: Machine) -> Symbol:
    """Such a line exists only where `is_worth_fusing`."""
    return _symbol(line, _plan_general, machine)


def _symbol(line: BoundSymbol, planner: Planner, machine: Machine, *settings: Any) -> Symbol:
    name = "cpu_attention" if len(line.outputs) == 2 else "cpu_attention_backward"
    results = tuple((x.dtype, dimension_order(x.strides)) for x in line.outputs)
    function = planned(name, planner, machine, line.args, line.kwargs, results, *settings)
    return Symbol(name, function, line.symbol.infer, tags=Tag.EXACT_LAYOUT)


def _plan_flash(
    machine: Machine, results: Results, is_causal: bool, *args: Any, **kwargs: Any
) -> Plan:
    tensors, scale = args[: 3 if len(results) == 2 else 6], kwargs.get("scale")
    scale = 1 / math.sqrt(tensors[0].shape[3]) if scale is None else scale
    settings = _Settings(results, 1, is_causal, is_safe=True)
    return _plan(machine, settings, tensors, kwargs.get("attn_mask"), None, scale, 0.0, 1.0)


def _plan_general(machine: Machine, results: Results, *args: Any, **kwargs: Any) -> Plan:
    *tensors, mask, seed = args
    settings = _Settings(results, 2, False, kwargs["is_safe"])
    numbers = (kwargs[name] for name in ("scale", "fill", "chance"))
    return _plan(machine, settings, tensors, mask, seed, *numbers)


def _plan(
    machine: Machine, settings: _Settings, tensors: Any, mask: Any, seed: Any, *numbers: Any
) -> Plan:
    """The numbers are the scale, what masked scores become, and the chance to keep a weight."""
    given = [*tensors, mask]
    operands = [x and _along_rows(x) for x in given]
    pairs = zip(operands, given, strict=True)
    copies = [Launch(torch.Tensor.copy_, (new, old)) for new, old in pairs if new is not old]
    is_backward = len(settings.results) > 2
    query, key = (x.shape for x in tensors[is_backward:][:2])
    kinds = tensors[0].dtype, query[3], mask and mask.dtype, seed is not None, settings.statistics
    variant = Variant(machine.target, *kinds)
    shapes = [query, key, key, query[:3] + key[2:3]]
    if not is_backward:
        shapes = [query, query[:3] + (2,) * (variant.statistics - 1)]
    results = [
        Buffer(shape, strides_in_order(shape, order), dtype)
        for shape, (dtype, order) in zip(shapes, settings.results, strict=False)
    ]
    buffers = [*results, *[None] * (len(results) == 3), *operands]
    writer, sizes = _writer_and_sizes(machine, settings, variant, query, key)
    table = (*sizes, *itertools.chain(*map(_four_strides, buffers)))
    floats = [Formula(f"float({x.text})") if isinstance(x, Formula) else float(x) for x in numbers]
    kernel, words = _kernel(writer, variant), sizes.scratch_words
    launch = shared_out(kernel, sizes.workers, table, words, *buffers, seed, *floats)
    return Plan([*copies, launch], results)


def _along_rows(x: Buffer) -> Buffer:
    """In a layout that kernels can read."""
    fits = len(x.shape) == 3 or x.shape[-1] <= 1 or x.strides[-1] == 1
    return x if fits else Buffer.contiguous(x.shape, x.dtype)


def _four_strides(x: Buffer | None) -> tuple[int, ...]:
    """Torch's statistics lack the last dimension, and a mask may lack the first two."""
    if x is None:
        return (0,) * 4
    return (*x.strides, 1) if len(x.shape) == 3 else x.broadcast_strides(4)


def _writer_and_sizes(
    machine: Machine, settings: _Settings, variant: Variant, query: Any, key: Any
) -> tuple[Any, Sizes]:
    (batches, heads, queries, features), (_, shared_heads, keys, _) = query, key
    width = variant.tile.columns
    writer: Any
    if len(settings.results) > 2:
        writer, tasks = Backward, batches * shared_heads
    elif 4 * queries <= width and not variant.drops:
        writer, tasks = Decoding, batches * heads
    else:
        is_paired = variant.dtype == torch.bfloat16 and features % 2 == 0
        writer = PairedForward if is_paired and multiplies_pairs(machine.target) else Forward
        tasks = batches * heads * parts(queries, width)
    work = 2 * batches * heads * max(queries, 8) * keys * features
    workers = min(tasks, machine.threads_for(work))
    return writer, Sizes(
        workers, batches, heads, heads // shared_heads, queries, keys, settings.is_causal,
        settings.is_safe, writer.scratch_words(variant, queries, keys),
    )  # fmt: skip


@functools.cache
def _kernel(writer: Any, variant: Variant) -> Callable[..., None]:
    return compile_kernel(writer(variant).write())
