"""Convolution and pooling in the channels-last layout."""

from dataclasses import replace

from thunder_like.executors.base import Context
from thunder_like.executors.cpu.convolution import symbols
from thunder_like.executors.cpu.convolution.alone import without_relayouts
from thunder_like.executors.cpu.convolution.functions import function_for
from thunder_like.executors.cpu.convolution.fusion import fuse_epilogues, with_frozen_weights
from thunder_like.executors.cpu.convolution.routes import (
    is_worth_moving,
    prefers_channels_last,
    use_our_kernels,
)
from thunder_like.ir import BoundSymbol, Symbol, Trace
from thunder_like.transforms.optimize.freeze import fold_constants
from thunder_like.transforms.optimize.layout import prefer_channels_last


def after_grad(trace: Trace, context: Context) -> Trace:
    if not context.frozen and (alone := without_relayouts(trace)):
        return alone
    laid_out = prefer_channels_last(trace, prefers_channels_last)
    if laid_out is trace and not any(map(is_worth_moving, trace.lines)):
        return fold_constants(trace, context.frozen)
    trace = fuse_epilogues(use_our_kernels(laid_out, context.exact), context)
    return with_frozen_weights(fold_constants(trace, context.frozen), context.frozen)


def implement(line: BoundSymbol) -> Symbol | None:
    if line.symbol in symbols.CONVOLUTIONS:
        return replace(line.symbol, function=function_for(line))
    return line.symbol if line.symbol in symbols.POOLINGS else None
