"""Two-dimensional convolution and its gradients on real tensors: picks an algorithm and runs it.

Results are channels-last. Operands may have any strides, but are read quickest in that layout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.executors.cpu.convolution.direct import plan_direct
from thunder_like.executors.cpu.convolution.epilogue import Epilogue
from thunder_like.executors.cpu.convolution.geometry import (
    Layout,
    Pair,
    Settings,
    Sweep,
    backward_sweeps,
    forward_sweep,
    result_shape,
)
from thunder_like.executors.cpu.convolution.records import planner
from thunder_like.executors.cpu.convolution.sliding import plan_sliding, plan_sliding_gradient
from thunder_like.executors.cpu.convolution.sparse import plan_sparse
from thunder_like.executors.cpu.convolution.sparse_gradient import plan_sparse_gradient
from thunder_like.executors.cpu.convolution.sparsity import sparse_tile
from thunder_like.executors.cpu.convolution.steps import Step
from thunder_like.executors.cpu.convolution.strips import (
    describe_strips,
    gradient_suits_strips,
    suits_strips,
)
from thunder_like.executors.cpu.convolution.weight_gradient import plan_weight_gradient
from thunder_like.executors.cpu.convolution.weights import Weight, as_tensor
from thunder_like.executors.cpu.convolution.winograd import plan_winograd, suits_winograd
from thunder_like.executors.cpu.convolution.winograd_gradient import plan_winograd_gradient
from thunder_like.executors.cpu.native import Target, current_target
from thunder_like.executors.cpu.native.recipes import Fresh, Recipe
from thunder_like.ir import BoundSymbol, NumberProxy

Planned = Callable[..., torch.Tensor]
Run = Callable[..., None]  # fills in a result
Described = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and strides

_PLAIN = Epilogue()


def convolve(
    x: torch.Tensor, weight: Weight, settings: Any, *sizes: Pair, curve: str = "", **epilogue: Any
) -> torch.Tensor:
    """`settings` and `epilogue` are the fields of `Settings` and `Epilogue`.

    With `sizes` it is transposed: it gives the gradient of an input of that height and width.
    """
    planned: Planned = _planned_for(x.dtype, x, weight, settings, sizes, curve)
    return planned(x, weight, **epilogue)


def _planned_for(dtype: torch.dtype, x: Any, weight: Any, *options: Any) -> Any:
    operands = (x.shape, x.stride()), (weight.shape, as_tensor(weight).stride())
    return _plan_convolution(*operands, dtype, *options, *_machine())


@functools.cache
def _with_recipe(dtype: torch.dtype) -> Planned:
    function = functools.partial(convolve)
    function.recipe = functools.partial(_recipe, dtype)  # type: ignore[attr-defined]
    return function


def _recipe(
    dtype: torch.dtype,
    x: Any,
    weight: Any,
    settings: Any,
    *sizes: Pair,
    curve: str = "",
    **epilogue: Any,
) -> Recipe | None:
    planned = _planned_for(dtype, x, weight, settings, sizes, curve)
    return planned.recipe(x, weight, **epilogue) if hasattr(planned, "recipe") else None


def weight_gradient(
    gradient: torch.Tensor, x: torch.Tensor, settings: Any, *layout: tuple[int, ...]
) -> torch.Tensor:
    """`gradient` has adjacent channels. `layout` is the result's shape and its dense strides."""
    operands = (gradient.shape, gradient.stride()), (x.shape, x.stride()), layout, x.dtype
    return _plan_weight_gradient(*operands, settings, *_machine())(gradient, x)


def function_for(line: BoundSymbol) -> Planned:
    """What runs a line of `convolve` or `weight_gradient`. Static layouts are planned only once."""
    first, second, settings, *rest = line.args
    if any(isinstance(proxy, NumberProxy) for proxy in line.uses):
        return _with_recipe(first.dtype) if line.symbol.function is convolve else weight_gradient
    operands, dtype = ((first.shape, first.strides), (second.shape, second.strides)), first.dtype
    if line.symbol.function is weight_gradient:
        return _plan_weight_gradient(*operands, tuple(rest), dtype, settings, *_machine())
    curve = line.kwargs.get("curve", "")
    return _plan_convolution(*operands, dtype, settings, tuple(rest), curve, *_machine())


def _machine() -> tuple[Target, int]:
    return current_target(), torch.get_num_threads()


@planner
def _plan_convolution(
    source: Described,
    filters: Described,
    dtype: torch.dtype,
    settings: Any,
    sizes: tuple[Pair, ...],
    curve: str,
    target: Target,
    threads: int,
) -> Planned:
    x, weight = (Layout(tuple(shape), strides, dtype) for shape, strides in (source, filters))
    settings, backward = Settings(*settings), bool(sizes)
    result = Layout.channels_last(result_shape(x, weight, settings, *sizes), dtype)
    operands = x, weight, result, settings
    if suits_strips(*operands, backward, target):
        strips = describe_strips(*operands, backward, target, threads)
        return _in_turn([plan_sliding(strips, curve, target)], result)
    sweeps = backward_sweeps(*operands) if backward else [forward_sweep(*operands)]
    runs = [_plan_sweep(sweep, settings, backward, curve, target, threads) for sweep in sweeps]
    return _in_turn(runs, result)


def _in_turn(runs: list[Any], layout: Layout) -> Planned:
    """See Note [Recipes]. A run that may have to be done again has none."""
    allocate = Fresh(*layout).allocator

    def planned(x: Any, weight: Any, *settings: Any, curve: str = "", **epilogue: Any) -> Any:
        result, finish = allocate(), Epilogue(**epilogue) if epilogue else _PLAIN
        for run in runs:
            run(x, weight, result, finish)
        return result

    def recipe(x: Any, weight: Any, *settings: Any, curve: str = "", **epilogue: Any) -> Recipe:
        result, finish = Fresh(*layout), Epilogue(**epilogue)
        return Recipe(
            [n for run in runs for n in run.launches(x, weight, result, finish)], [result]
        )

    if all(isinstance(run, Step) for run in runs):
        planned.recipe = recipe  # type: ignore[attr-defined]
    return planned


def _plan_sweep(
    sweep: Sweep, settings: Settings, backward: bool, curve: str, target: Target, threads: int
) -> Run:
    exact = functools.partial(plan_direct, sweep, curve, target, threads)
    if "winograd" in settings.shortcuts and suits_winograd(sweep, target):
        return _or_else(plan_winograd(sweep, curve, target, threads), exact)
    if "sparse" in settings.shortcuts and not backward and (tile := sparse_tile(sweep, target)):
        return _or_else(plan_sparse(sweep, curve, tile, threads), exact)
    return exact()


@planner
def _plan_weight_gradient(
    first: Described,
    second: Described,
    third: Described,
    dtype: torch.dtype,
    settings: Any,
    target: Target,
    threads: int,
) -> Planned:
    gradient, x, result = (Layout(tuple(a), b, dtype) for a, b in (first, second, third))
    run = _choose_for_weight(gradient, x, result, Settings(*settings), target, threads)
    allocate = Fresh(*result).allocator

    def planned(gradient: torch.Tensor, x: torch.Tensor, *settings: Any) -> torch.Tensor:
        run(gradient, x, result := allocate())
        return result

    return planned


def _choose_for_weight(
    gradient: Layout, x: Layout, result: Layout, settings: Settings, target: Target, threads: int
) -> Run:
    sweep, dtype = forward_sweep(x, result, gradient, settings), x.dtype
    exact = functools.partial(plan_weight_gradient, sweep, dtype, target, threads)
    if "winograd" in settings.shortcuts and suits_winograd(sweep, target):
        return _or_else(plan_winograd_gradient(sweep, dtype, target), exact)
    is_by_filters = result.strides[0] == math.prod(result.shape[1:])
    if "sparse" in settings.shortcuts and is_by_filters and (tile := sparse_tile(sweep, target)):
        return _or_else(plan_sparse_gradient(sweep, tile, threads), exact)
    if not gradient_suits_strips(x, result, gradient, settings, target):
        return exact()
    # Vectors lie along whichever operand has the channels to fill them.
    if gradient.shape[1] >= min(x.shape[1], target.lanes(4)):
        strips = describe_strips(x, result, gradient, settings, False, target, threads)
        return _or_else(plan_sliding_gradient(strips, target), exact)
    strips = describe_strips(gradient, result, x, settings, True, target, threads)
    swapped = plan_sliding_gradient(strips, target)
    return _or_else(lambda first, second, sums: swapped(second, first, sums), exact)


def _or_else(quick: Run, plan_exact: Callable[[], Run]) -> Run:
    """A quick kernel gives up where infinities and NaNs would not spread as they do in eager."""
    exact = functools.cache(plan_exact)

    def step(*operands: Any) -> None:
        try:
            quick(*operands)
        except IndexError:
            exact()(*operands)

    return step
