"""Decides which convolutions and poolings run on our kernels, and puts those in their place."""

from typing import Any

import torch

from thunder_like.executors.cpu.convolution import symbols
from thunder_like.executors.cpu.convolution.noise import showing_noise
from thunder_like.executors.cpu.convolution.strips import MOST_TAPS, has_narrow_groups
from thunder_like.executors.cpu.native import Target
from thunder_like.executors.cpu.toolkit.tiles import has_matrix_unit, may_narrow
from thunder_like.ir import BoundSymbol, TensorProxy, Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.strides import channels_last_strides
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import named_arguments
from thunder_like.ops.rules.convolution import is_ordinary, per_dimension
from thunder_like.transforms.rewrite import Producers, rewrite

_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
_MAXIMA = {
    getattr(aten, name + suffix).default
    for name in ("max_pool2d_with_indices", "adaptive_max_pool2d")
    for suffix in ("", "_backward")
}
_POOLINGS = _MAXIMA | {
    getattr(aten, name + suffix).default
    for name in ("avg_pool2d", "_adaptive_avg_pool2d")
    for suffix in ("", "_backward")
}


def _operands(line: BoundSymbol) -> Any:
    """The input, the weight and the bias or its shape, and then the settings."""
    return line.args if line.symbol is _FORWARD else line.args[1:-1]


def _is_candidate(line: BoundSymbol) -> bool:
    if line.symbol not in (_FORWARD, _BACKWARD):
        return False
    x, weight, _, stride, _, _, transposed, output_padding, _ = _operands(line)
    if transposed and max(output_padding) >= min(stride):
        return False  # then the convolution that is its gradient may have a larger result
    return (
        x.device.type == "cpu"
        and x.dtype in SUMMED_AS_FLOAT32
        and x.ndim < 5
        and is_ordinary(x, weight)
    )


def _suits_our_kernels(line: BoundSymbol, target: Target) -> bool:
    """A matrix unit beats any vector code, but does little for narrow groups."""
    x, weight, *_, groups = _operands(line)
    if has_narrow_groups(weight, groups):
        return all(taps <= MOST_TAPS for taps in weight.shape[2:])
    return not (has_matrix_unit(target, x.dtype) or may_narrow(target, x.dtype, "conv"))


def prefers_channels_last(target: Target, line: BoundSymbol) -> bool:
    """In one dimension, torch's own kernels make their input contiguous."""
    return _is_candidate(line) and (line.args[0].ndim == 4 or _suits_our_kernels(line, target))


def use_our_kernels(trace: Trace, exact: bool, target: Target) -> Trace:
    """For a trace that is laid out."""
    if not any(_is_candidate(line) or _is_worth_moving(line, target) for line in trace.lines):
        return trace
    used = {*trace.consumers, *tensors_in(trace.output)}
    showing = showing_noise(trace)

    def shortcuts(line: BoundSymbol) -> tuple[str, ...]:
        if exact:
            return ()
        must_sum = line.symbol is _FORWARD and line.output in showing
        return ("sparse",) if must_sum else ("sparse", "winograd")

    def route(line: BoundSymbol, producers: Producers) -> Any:
        if line.symbol in _POOLINGS:
            return _pool(line, producers, used, target)
        if _is_candidate(line) and _suits_our_kernels(line, target):
            return (_forward if line.symbol is _FORWARD else _backward)(line, shortcuts(line))
        return None

    return rewrite(trace, "Convolutions on our kernels", route)


def _as_image(x: TensorProxy) -> Any:
    return x if x.ndim == 4 else aten.unsqueeze.default(x, 2)


def _with_rank(image: TensorProxy, rank: int) -> Any:
    return image if rank == 4 else aten.squeeze.dim(image, 2)


def _settings(line: BoundSymbol, shortcuts: tuple[str, ...]) -> tuple[tuple[Any, ...], bool]:
    """The fields of `Settings`, and whether it is transposed."""
    x, _, _, *lists, transposed, _, groups = _operands(line)
    pairs = [
        (neutral,) * (4 - x.ndim) + per_dimension(values, x.ndim - 2)
        for values, neutral in zip(lists, (1, 0, 1), strict=True)
    ]
    return (*pairs, groups, shortcuts), transposed


def _sweep(
    x: TensorProxy,
    weight: TensorProxy,
    settings: Any,
    backward: bool,
    like: TensorProxy,
    **rest: Any,
) -> Any:
    operands = _as_image(x), _as_image(weight), settings
    if backward:
        result = symbols.transposed_convolution(*operands, (1, *like.shape[2:])[-2:], **rest)
    else:
        result = symbols.convolution(*operands, **rest)
    return _with_rank(result, x.ndim)


def as_channel_vector(x: TensorProxy) -> TensorProxy:
    """In the form that epilogues read."""
    vector = structure.reshaped(structure.converted(x, torch.float32), (x.numel,))
    return structure.with_layout(vector, (1,))


def _forward(line: BoundSymbol, shortcuts: tuple[str, ...]) -> Any:
    x, weight, bias = line.args[:3]
    epilogue: dict[str, Any] = {"shift": as_channel_vector(bias)} if bias else {}
    return _sweep(x, weight, *_settings(line, shortcuts), line.output, **epilogue)


def _backward(line: BoundSymbol, shortcuts: tuple[str, ...]) -> Any:
    """The two directions are each other's gradients."""
    (gradient, x, weight), (settings, transposed) = line.args[:3], _settings(line, shortcuts)
    for_input, for_weight, for_bias = line.output
    if for_bias:
        for_bias = aten.sum.dim_IntList(gradient, [0, *range(2, x.ndim)])
    if for_weight:
        operands = (x, gradient) if transposed else (gradient, x)
        layout: Any = for_weight.shape, for_weight.strides
        if x.ndim == 3:
            layout = tuple((*values[:2], 1, values[2]) for values in layout)
        for_weight = symbols.weight_gradient(*map(_as_image, operands), settings, *layout)
        for_weight = _with_rank(for_weight, x.ndim)
    if for_input:
        for_input = _sweep(gradient, weight, settings, not transposed, x)
    return for_input, for_weight, for_bias


def _is_image(x: TensorProxy) -> bool:
    if x.ndim != 4 or x.device.type != "cpu" or not x.has_layout(channels_last_strides(x.shape)):
        return False
    return bool(x.numel > 0 and x.shape[2] * x.shape[3] < 2**31)


def _is_worth_moving(line: BoundSymbol, target: Target) -> bool:
    """Torch averages planes one number at a time, which costs more than two changes of layout."""
    if line.symbol not in (aten.avg_pool2d.default, aten.avg_pool2d_backward.default):
        return False
    x = line.args[0]
    if x.ndim != 4 or x.device.type != "cpu" or x.dtype not in SUMMED_AS_FLOAT32:
        return False
    has_work = x.numel > 0 and x.shape[2] * x.shape[3] < 2**31
    return bool(has_work and hint(x.shape[1]) >= target.lanes(4))


def _pool(line: BoundSymbol, producers: Producers, used: set[TensorProxy], target: Target) -> Any:
    given, source, result = named_arguments(line), line.args[0], line.outputs[0]
    if _is_worth_moving(line, target):
        source = structure.with_layout(source, channels_last_strides(source.shape))
    elif source.dtype not in SUMMED_AS_FLOAT32 or not all(map(_is_image, (source, *line.outputs))):
        return None
    windows, sizes = None, result.shape[2:]
    if "kernel_size" in given:
        lists = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
        windows = tuple(per_dimension(values, 2) for values in lists)
    if per_dimension(given.get("dilation", 1), 2) != (1, 1):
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
