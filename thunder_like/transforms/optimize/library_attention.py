"""Hands attention that was spelt out in operators to the fused kernels that torch has for a GPU."""

import math
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Shape, TensorProxy, Trace
from thunder_like.ir.numbers import same
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import HALVES
from thunder_like.ops.rules import attention
from thunder_like.transforms.rewrite import Producers, rewrite

_FLASH = aten._scaled_dot_product_flash_attention.default
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_ALIGNMENT = 8  # elements, of every row that these kernels read
_WIDEST = 128


def is_wanted(queries: Shape, keys: Shape, like: TensorProxy, has_gradients: bool) -> bool:
    width = queries[3]
    fits = type(width) is int and width % _ALIGNMENT == 0 and width <= _WIDEST
    return fits and same(queries[1], keys[1]) and has_kernels(like.device)


def has_kernels(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_masking(keys: Any, has_masks: bool, fill: float | None, has_dropout: bool) -> bool:
    """If all of a query's scores are hugely negative, a softmax averages the values, and these
    kernels do not. So attention with an added mask, or a finite fill, is left as it is."""
    is_hiding = fill == -math.inf and type(keys) is int and keys % _ALIGNMENT == 0
    return not has_dropout and (is_hiding or not has_masks)


def use_library_attention(trace: Trace) -> Trace:
    """For a trace whose gradients are already known."""
    forwards: dict[TensorProxy, tuple[Any, ...]] = {}

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if not line.outputs or line.outputs[0].device.type != "cuda":
            return None
        if line.symbol is attention.general:
            out, forwards[line.output[1]] = _forward(line)
            return out, line.output[1]
        if line.symbol is attention.general_backward:
            return _backward(line.args[0], line.kwargs["scale"], *forwards[line.args[5]])
        return None

    is_needed = any(line.symbol is attention.general for line in trace.lines)
    return rewrite(trace, "With torch's attention", rule) if is_needed else trace


def aligned_for_attention(x: TensorProxy) -> TensorProxy:
    *outer, step = x.strides
    is_aligned = same(step, 1) and all(same(n % _ALIGNMENT, 0) for n in (*outer, x.offset))
    return x if is_aligned else structure.with_layout(x, x.fresh().strides)


def _forward(line: BoundSymbol) -> Any:
    """The result, and the operands and results of the kernel."""
    (query, key, value, hidden, _), options = line.args, line.kwargs
    operands, scale = [*map(aligned_for_attention, (query, key, value))], options["scale"]
    if hidden is None and query.dtype in HALVES:
        results = _FLASH(*operands, 0.0, False, scale=scale)
        return results[0], (operands, results)
    bias = None
    if hidden is not None:
        zeros = structure.filled(hidden.shape, hidden.fresh().strides, 0, query.dtype, query.device)
        bias = aten.masked_fill.Scalar(zeros, hidden, -math.inf)
        bias = aten.expand.default(bias, [*query.shape[:3], key.shape[2]])
    results = _EFFICIENT(*operands, bias, True, 0.0, False, scale=scale)
    out = results[0]
    if hidden is not None and not options["is_safe"]:  # the kernel gives zeros, and a softmax NaN
        out = aten.masked_fill.Scalar(out, aten.all.dim(hidden, -1, True), math.nan)
    return out, ([*operands, bias], results)


def _backward(grad: TensorProxy, scale: float, operands: Any, results: Any) -> Any:
    grad = aligned_for_attention(grad)
    if len(operands) == 3:
        assert _FLASH.gradient is not None
        return _FLASH.gradient((), [grad], results, *operands, 0.0, False, scale=scale)
    backward = aten._scaled_dot_product_efficient_attention_backward.default
    return backward(grad, *operands, *results, 0.0, [True] * 3 + [False], False, scale=scale)[:3]
