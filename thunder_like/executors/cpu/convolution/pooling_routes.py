"""Decides which poolings run on our kernels, and gives what stands for them."""

import itertools
import math
from typing import Any

import torch

from thunder_like.executors.cpu.convolution import symbols
from thunder_like.executors.cpu.native import Target
from thunder_like.ir import BoundSymbol, Symbol, TensorProxy
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import channels_last_strides
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import named_arguments
from thunder_like.ops.rules.convolution import per_dimension
from thunder_like.transforms.rewrite import Producers


def _in_both_directions(*names: str) -> dict[Symbol, int]:
    """The operators, each with the number of dimensions of a batch of its inputs."""
    return {
        getattr(aten, name.format(rank) + suffix).default: rank + 2
        for name, rank, suffix in itertools.product(names, (2, 3), ("", "_backward"))
    }


_MAXIMA = _in_both_directions("max_pool{}d_with_indices", "adaptive_max_pool{}d")
_AVERAGES = _in_both_directions("avg_pool{}d")
POOLINGS = _MAXIMA | _AVERAGES | _in_both_directions("_adaptive_avg_pool{}d")


def _can_pool(line: BoundSymbol) -> bool:
    x = line.args[0]
    if x.ndim != POOLINGS[line.symbol] or x.device.type != "cpu":
        return False
    return x.dtype in SUMMED_AS_FLOAT32 and all(
        each.numel > 0 and math.prod(each.shape[2:]) < 2**31 for each in (x, *line.outputs)
    )


def is_worth_moving(line: BoundSymbol, target: Target) -> bool:
    """Torch averages planes one number at a time, which costs more than two changes of layout."""
    if line.symbol not in _AVERAGES or not _can_pool(line):
        return False
    return bool(hint(line.args[0].shape[1]) >= target.lanes(4))


def route_pooling(
    line: BoundSymbol, producers: Producers, used: set[TensorProxy], target: Target
) -> Any:
    given, source, result = named_arguments(line), line.args[0], line.outputs[0]
    if is_worth_moving(line, target):
        source = structure.with_layout(source, channels_last_strides(source.shape))
    elif not _can_pool(line) or not all(
        x.has_layout(channels_last_strides(x.shape)) for x in (source, *line.outputs)
    ):
        return None
    windows, sizes = None, result.shape[2:]
    if "kernel_size" in given:
        lists = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
        windows = tuple(per_dimension(values, len(sizes)) for values in lists)
    if any(gap != 1 for gap in per_dimension(given.get("dilation", 1), len(sizes))):
        return None
    if line.symbol not in _MAXIMA:
        counted = "padded" if given.get("count_include_pad") else "inside"
        direction = {"backward": True} if "grad_output" in given else {}
        divisor = given.get("divisor_override") or counted
        return symbols.average_pool(source, windows, sizes, divisor, **direction)
    if "indices" not in given:
        maxima, positions = symbols.max_pool(source, windows, sizes, line.output[1] in used)
        unread = None if positions else structure.filled_like(line.output[1], 0)
        return maxima, unread or structure.converted(positions, torch.int64)
    widening = producers.get(given["indices"])
    is_widened = widening and widening.symbol is aten._to_copy.default
    origin = producers.get(widening.args[0]) if widening and is_widened else None
    if origin is None or origin.symbol is not symbols.max_pool or origin.args[1] != windows:
        return None
    return symbols.max_pool_backward(source, origin.output[1], windows, sizes)
