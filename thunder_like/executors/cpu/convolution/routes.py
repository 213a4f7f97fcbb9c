"""Decides which convolutions run on our kernels, and puts those and poolings in their place."""

import functools
import math
import operator
from typing import Any

import torch

from thunder_like.executors.base import Context
from thunder_like.executors.cpu import onednn
from thunder_like.executors.cpu.convolution import choosing, symbols
from thunder_like.executors.cpu.convolution.geometry import Settings
from thunder_like.executors.cpu.convolution.noise import showing_noise
from thunder_like.executors.cpu.convolution.phases import by_phases, suits_phases
from thunder_like.executors.cpu.convolution.pooling_routes import (
    POOLINGS,
    is_worth_moving,
    route_pooling,
)
from thunder_like.executors.cpu.convolution.strips import MOST_TAPS, has_narrow_groups
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Target
from thunder_like.executors.cpu.toolkit.tiles import has_matrix_unit, may_narrow, multiplies_pairs
from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same, variables_in
from thunder_like.ir.proxies import leaves, tensors_in
from thunder_like.ir.strides import channels_last_strides
from thunder_like.launch import tuning
from thunder_like.ops import aten, prims, structure
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.rules.convolution import is_ordinary, per_dimension
from thunder_like.transforms.optimize.layout import prefer_channels_last
from thunder_like.transforms.rewrite import Producers, rewrite

_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
_COPIES = {aten._to_copy.default, aten.clone.default, aten.cat.default, prims.relayout}
_FEWEST_USES_OF_A_COPY = 512  # of each of its values


def _operands(line: BoundSymbol) -> Any:
    """The input, the weight and the bias or its shape, and then the settings."""
    return line.args if line.symbol is _FORWARD else line.args[1:-1]


def _is_candidate(line: BoundSymbol) -> bool:
    if line.symbol not in (_FORWARD, _BACKWARD):
        return False
    x, weight, _, stride, _, _, transposed, output_padding, _ = _operands(line)
    if not (x.device.type == "cpu" and x.dtype in SUMMED_AS_FLOAT32 and is_ordinary(x, weight)):
        return False
    # With more, the convolution that is its gradient would have a larger result.
    extra, steps = (per_dimension(values, x.ndim - 2) for values in (output_padding, stride))
    return not transposed or all(map(operator.lt, extra, steps))


def _suits_our_kernels(line: BoundSymbol, target: Target) -> bool:
    """A matrix unit beats any vector code, but does little for narrow groups."""
    x, weight, *_, groups = _operands(line)
    if has_narrow_groups(weight, groups):
        return all(taps <= MOST_TAPS for taps in weight.shape[2:])
    return not (has_matrix_unit(target, x.dtype) or may_narrow(target, x.dtype, "conv"))


def _suits_packing(line: BoundSymbol, target: Target) -> bool:
    """Whether `library.py` can take one that does not suit our kernels."""
    x, _, _, *settings, transposed, _, groups = _operands(line)
    is_plain = line.symbol is _FORWARD and x.ndim > 3 and not transposed
    is_static = not variables_in(leaves((settings, groups)))
    return is_plain and is_static and target.is_x86 and onednn.takes(x.dtype)


def _is_one_plain_product(trace: Trace) -> bool:
    """Whether its only layer for our kernels just mixes a contiguous signal's or volume's channels.

    To torch that is one matrix product, which takes less time than changing the layout twice.
    """
    layers = [_operands(line) for line in trace.lines if _is_candidate(line)]
    if len({tuple(layer[:2]) for layer in layers}) != 1:
        return False
    x, weight, _, stride, _, _, transposed, _, groups = layers[0]
    is_pointwise = not transposed and all(same(n, 1) for n in (*weight.shape[2:], *stride, groups))
    has_pooling = any(line.symbol in POOLINGS for line in trace.lines)
    return x.ndim != 4 and x.is_contiguous and is_pointwise and not has_pooling


def lay_out_channels(trace: Trace, target: Target) -> Trace:
    def is_chosen(line: BoundSymbol) -> bool:
        """In one dimension, torch's own kernels make their input contiguous."""
        return _is_candidate(line) and (line.args[0].ndim > 3 or _suits_our_kernels(line, target))

    return trace if _is_one_plain_product(trace) else prefer_channels_last(trace, is_chosen)


def _is_packed(line: BoundSymbol, context: Context, target: Target) -> bool:
    return bool(context.frozen) and _suits_packing(line, target)


def _kind(
    line: BoundSymbol, context: Context, target: Target, shortcuts: tuple[str, ...] = ()
) -> choosing.Kind | None:
    """None if the rule decides."""
    settings, transposed = _settings(line, shortcuts)
    if context.exact or transposed or not tuning.is_allowed():
        return None
    weight, is_packed = _operands(line)[1], _is_packed(line, context, target)
    return choosing.kind_of(weight, Settings(*settings), is_packed, target)


def begin_races(trace: Trace, context: Context, machine: Machine) -> None:
    """Begin the kernels that will be timed."""
    kinds = {_kind(line, context, machine.target) for line in trace.lines if _is_candidate(line)}
    for kind in filter(None, kinds):
        choosing.begin(machine, kind)


def use_our_kernels(trace: Trace, context: Context, machine: Machine) -> Trace:
    """For a trace that is laid out."""
    target, measured = machine.target, functools.cache(functools.partial(choosing.is_ours, machine))
    if not any(_is_candidate(line) or is_worth_moving(line, target) for line in trace.lines):
        return trace
    used = {*trace.consumers, *tensors_in(trace.output)}
    showing, rectified = showing_noise(trace), _rectified(trace)
    is_left = _is_one_plain_product(trace)

    def shortcuts(line: BoundSymbol) -> tuple[str, ...]:
        if context.exact:
            return ()
        is_forward = line.symbol is _FORWARD
        allowed = {
            "sparse": True,
            "compacted": is_forward and line.args[0] in rectified,
            "winograd": not (is_forward and line.output in showing),
        }
        return tuple(filter(allowed.get, allowed))

    def route(line: BoundSymbol, producers: Producers) -> Any:
        if line.symbol in POOLINGS:
            return route_pooling(line, producers, used, target)
        if is_left or not _is_candidate(line):
            return None
        allowed = shortcuts(line)
        kind = _kind(line, context, target, allowed)
        if not (measured(kind) if kind else _suits_our_kernels(line, target)):
            return _forward(line, ("library",)) if _is_packed(line, context, target) else None
        if line.symbol is _BACKWARD:
            return _backward(line, allowed)
        return _forward(line, allowed, _gains_by_a_channel(line, target))

    return rewrite(trace, "Convolutions on our kernels", route)


def _rectified(trace: Trace) -> set[TensorProxy]:
    """The tensors whose values come from a ReLU, or from a clamp that starts at zero."""
    found: set[TensorProxy] = set()
    for line in trace.lines:
        if line.symbol in (aten.hardtanh.default, aten.clamp.default):
            is_rectified = any(type(low) in (int, float) and low == 0 for low in line.args[1:2])
        elif line.has(Tag.VIEW) or line.symbol in _COPIES:
            is_rectified = found.issuperset(line.inputs)
        else:
            is_rectified = line.symbol is aten.relu.default
        if is_rectified:
            found.update(line.outputs)
    return found


def _settings(line: BoundSymbol, shortcuts: tuple[str, ...]) -> tuple[tuple[Any, ...], bool]:
    """The fields of `Settings`, and whether it is transposed."""
    x, _, _, *lists, transposed, _, groups = _operands(line)
    return (*(per_dimension(n, x.ndim - 2) for n in lists), groups, shortcuts), transposed


def _sweep(
    x: TensorProxy,
    weight: TensorProxy,
    settings: Any,
    backward: bool,
    like: TensorProxy,
    **rest: Any,
) -> Any:
    if backward and suits_phases(x, weight, Settings(*settings), like.shape[2:]):
        return by_phases(x, weight, Settings(*settings), like.shape[2:], **rest)
    if backward:
        return symbols.transposed_convolution(x, weight, settings, like.shape[2:], **rest)
    return symbols.convolution(x, weight, settings, **rest)


def as_channel_vector(x: TensorProxy) -> TensorProxy:
    """In the form that epilogues read."""
    vector = structure.reshaped(structure.converted(x, torch.float32), (x.numel,))
    return structure.with_layout(vector, (1,))


def _gains_by_a_channel(line: BoundSymbol, target: Target) -> bool:
    """Only an even number of channels can be multiplied in pairs, and photographs have three."""
    x, weight, _, stride, _, _, transposed, _, groups = line.args
    if x.dtype != torch.bfloat16 or not multiplies_pairs(target) or transposed or weight.variables:
        return False
    results, channels, *taps = map(hint, weight.shape)
    is_odd = same(groups, 1) and channels % 2 == 1 and channels > 1
    steps = math.prod(map(hint, per_dimension(stride, len(taps))))
    return is_odd and results * math.prod(taps) >= _FEWEST_USES_OF_A_COPY * steps


def _forward(line: BoundSymbol, shortcuts: tuple[str, ...], adds_channel: bool = False) -> Any:
    x, weight, bias = line.args[:3]
    if adds_channel:
        x, weight = (
            aten.constant_pad_nd.default(n, [0, 0] * (x.ndim - 2) + [0, 1]) for n in (x, weight)
        )
        x = structure.with_layout(x, channels_last_strides(x.shape))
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
        layout = for_weight.shape, for_weight.strides
        for_weight = symbols.weight_gradient(*operands, settings, *layout)
    if for_input:
        for_input = _sweep(gradient, weight, settings, not transposed, x)
    return for_input, for_weight, for_bias
