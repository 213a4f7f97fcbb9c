"""A convolution and its gradients: picks a method and plans it.

Results are channels-last. Operands may have any strides, but are read quickest in that layout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from thunder_like.executors.cpu.convolution.compacting import compacting_tile, plan_compacting
from thunder_like.executors.cpu.convolution.direct import plan_direct
from thunder_like.executors.cpu.convolution.epilogue import Epilogue
from thunder_like.executors.cpu.convolution.geometry import (
    Layout,
    Settings,
    Sweep,
    backward_sweeps,
    channels_last,
    forward_sweep,
    result_shape,
)
from thunder_like.executors.cpu.convolution.sliding import plan_sliding, plan_sliding_gradient
from thunder_like.executors.cpu.convolution.sparse import plan_sparse
from thunder_like.executors.cpu.convolution.sparse_gradient import plan_sparse_gradient
from thunder_like.executors.cpu.convolution.sparsity import sparse_tile
from thunder_like.executors.cpu.convolution.steps import Method
from thunder_like.executors.cpu.convolution.strips import (
    describe_strips,
    gradient_suits_strips,
    suits_strips,
)
from thunder_like.executors.cpu.convolution.weight_gradient import plan_weight_gradient
from thunder_like.executors.cpu.convolution.weights import FrozenWeight, Weight
from thunder_like.executors.cpu.convolution.winograd import plan_winograd, suits_winograd
from thunder_like.executors.cpu.convolution.winograd_gradient import plan_winograd_gradient
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Target
from thunder_like.launch.plan import Buffer, Plan

# Each takes over if the one before declines, and is not made until then. The last never declines.
Methods = list[Callable[[], Method]]

# With this many result channels, compacting pairs is as quick as Winograd's method, whose packed
# weight is eight times as large.
_WIDE_CHANNELS = 256


def plan_convolution(
    machine: Machine,
    source: Buffer,
    filters: Weight,
    settings: Any,
    *sizes: tuple[int, ...],
    curve: str = "",
    **epilogue: Any,
) -> Plan:
    """`settings` and `epilogue` are the fields of `Settings` and `Epilogue`.

    With `sizes` it is transposed: it gives the gradient of an input of those spatial sizes.
    """
    settings, backward, target = Settings(*settings), bool(sizes), machine.target
    result = channels_last(result_shape(source, filters, settings, *sizes), source.dtype)
    described = Layout.of(source), Layout.of(filters), Layout.of(result), settings.for_volumes()
    methods: list[Methods]
    sweeps = backward_sweeps(*described) if backward else [forward_sweep(*described)]
    if suits_strips(*described, backward, target) and not _takes_winograd(
        sweeps[0], settings, target
    ):
        strips = describe_strips(*described, backward, target, machine.threads)
        methods = [[functools.partial(plan_sliding, strips, curve, target)]]
    else:
        rest = settings, backward, curve, isinstance(filters, FrozenWeight), machine
        methods = [_for_sweep(sweep, *rest) for sweep in sweeps]
    return _in_turn(methods, result, (source, filters, result, Epilogue(**epilogue)))


def plan_gradient_of_weight(
    machine: Machine, gradient: Buffer, x: Buffer, settings: Any, shape: Any, strides: Any
) -> Plan:
    """`gradient` has adjacent channels. The result has the shape and the dense strides."""
    result = Buffer(tuple(shape), tuple(strides), x.dtype)
    first, second, third = map(Layout.of, (gradient, x, result))
    methods = _for_weight(first, second, third, Settings(*settings).for_volumes(), machine)
    return _in_turn([methods], result, (gradient, x, result))


def _in_turn(methods: list[Methods], result: Buffer, operands: tuple[Any, ...]) -> Plan:
    launches = [n for each in methods for n in each[0]()(*operands)]
    if all(len(each) == 1 for each in methods):
        return Plan(launches, result)
    others = [each[1:] or each for each in methods]
    return Plan(launches, result, otherwise=lambda: _in_turn(others, result, operands))


def _takes_winograd(sweep: Sweep, settings: Settings, target: Target) -> bool:
    return "winograd" in settings.shortcuts and suits_winograd(sweep, target)


def _for_sweep(
    sweep: Sweep, settings: Settings, backward: bool, curve: str, is_frozen: bool, machine: Machine
) -> Methods:
    target, threads = machine.target, machine.threads
    sure = functools.partial(plan_direct, sweep, curve, target, threads)
    is_rectified = "compacted" in settings.shortcuts and not backward
    tile = compacting_tile(sweep, target) if is_rectified else None
    rest: Methods = [sure]
    if tile:
        rest.insert(0, functools.partial(plan_compacting, sweep, curve, tile, machine))
        if is_frozen and tile.pairs and sweep.filter.results >= _WIDE_CHANNELS:
            return rest
    if _takes_winograd(sweep, settings, target):
        return [functools.partial(plan_winograd, sweep, curve, target, threads, is_frozen), sure]
    if "sparse" in settings.shortcuts and not backward and (tile := sparse_tile(sweep, machine)):
        return [functools.partial(plan_sparse, sweep, curve, tile, threads), *rest]
    return rest


def _for_weight(
    gradient: Layout, x: Layout, result: Layout, settings: Settings, machine: Machine
) -> Methods:
    sweep, dtype = forward_sweep(x, result, gradient, settings), x.dtype
    target, threads = machine.target, machine.threads
    sure = functools.partial(plan_weight_gradient, sweep, dtype, target, threads)
    if _takes_winograd(sweep, settings, target):
        return [functools.partial(plan_winograd_gradient, sweep, dtype, target, threads), sure]
    is_by_filters = result.strides[0] == math.prod(result.shape[1:])
    if "sparse" in settings.shortcuts and is_by_filters and (tile := sparse_tile(sweep, machine)):
        return [functools.partial(plan_sparse_gradient, sweep, tile, threads), sure]
    if not gradient_suits_strips(x, result, gradient, settings, target):
        return [sure]
    # Vectors lie along whichever operand has the channels to fill them.
    if gradient.shape[1] >= min(x.shape[1], target.lanes(4)):
        strips = describe_strips(x, result, gradient, settings, False, target, threads)
        return [functools.partial(plan_sliding_gradient, strips, target), sure]
    strips = describe_strips(gradient, result, x, settings, True, target, threads)
    return [functools.partial(_swapped, plan_sliding_gradient(strips, target)), sure]


def _swapped(method: Method) -> Method:
    return lambda first, second, sums: method(second, first, sums)
