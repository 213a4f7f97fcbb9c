"""Two-dimensional convolution and its gradients on real tensors: picks an algorithm and runs it.

Results are channels-last. Operands may have any strides, but are read quickest in that layout.
"""

from __future__ import annotations

import contextlib
import functools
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
from thunder_like.executors.cpu.native import Target, current_target, empty_strided
from thunder_like.executors.cpu.native.recipes import Fresh, Recipe

Run = Callable[..., None]
Described = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and strides


def convolve(
    x: torch.Tensor, weight: Weight, settings: Any, curve: str = "", **epilogue: Any
) -> torch.Tensor:
    """`settings` and `epilogue` are the fields of `Settings` and `Epilogue`."""
    return _sweep(x, weight, settings, None, curve, Epilogue(**epilogue))


def convolve_transposed(
    x: torch.Tensor, weight: Weight, settings: Any, sizes: Pair, curve: str = "", **epilogue: Any
) -> torch.Tensor:
    """The gradient of an input whose height and width are `sizes`, from the result's, `x`."""
    return _sweep(x, weight, settings, sizes, curve, Epilogue(**epilogue))


def _sweep(
    x: torch.Tensor, weight: Weight, settings: Any, sizes: Pair | None, curve: str, finish: Epilogue
) -> torch.Tensor:
    operands = (x.shape, x.stride()), (weight.shape, as_tensor(weight).stride()), x.dtype
    machine = current_target(), torch.get_num_threads()
    layout, steps = _plan_sweeps(*operands, settings, sizes, curve, *machine)
    result = empty_strided(*layout)
    for step in steps:
        step(x, weight, result, finish)
    return result


def with_recipe(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """`convolve` or `convolve_transposed`, for proxies with static layouts: see Note [Recipes].

    A run that may have to be done again has no recipe.
    """
    x, weight, settings = args[:3]
    sizes = args[3] if args[3:] else None
    operands = (x.shape, x.strides), (weight.shape, weight.strides), x.dtype, settings, sizes
    machine = current_target(), torch.get_num_threads()
    layout, runs = _plan_sweeps(*operands, kwargs.get("curve", ""), *machine)
    steps = [run for run in runs if isinstance(run, Step)]

    def recipe(source: Any, filters: Any, *rest: Any, curve: str = "", **epilogue: Any) -> Recipe:
        result, finish = Fresh(*layout), Epilogue(**epilogue)
        launches = [
            each for step in steps for each in step.launches(source, filters, result, finish)
        ]
        return Recipe(launches, [result])

    planned: Any = functools.partial(function)
    planned.recipe = recipe
    return planned if steps == runs else function


def weight_gradient(
    gradient: torch.Tensor, x: torch.Tensor, settings: Any, *layout: tuple[int, ...]
) -> torch.Tensor:
    """`gradient` has adjacent channels. `layout` is the result's shape and its dense strides."""
    operands = (gradient.shape, gradient.stride()), (x.shape, x.stride()), layout, x.dtype
    step = _plan_weight_gradient(*operands, settings, current_target(), torch.get_num_threads())
    result = empty_strided(layout[0], layout[1], x.dtype)
    step(gradient, x, result)
    return result


@planner
def _plan_sweeps(
    source: Described,
    filters: Described,
    dtype: torch.dtype,
    settings: Any,
    sizes: Pair | None,
    curve: str,
    target: Target,
    threads: int,
) -> tuple[Layout, list[Run]]:
    x, weight = (Layout(tuple(shape), strides, dtype) for shape, strides in (source, filters))
    settings = Settings(*settings)
    if sizes is None:
        result = Layout.channels_last(result_shape(x, weight, settings), dtype)
    else:
        result = Layout.channels_last(
            (x.shape[0], weight.shape[1] * settings.groups, *sizes), dtype
        )
    operands, backward = (x, weight, result, settings), sizes is not None
    if suits_strips(*operands, backward, target):
        strips = describe_strips(*operands, backward, target, threads)
        return result, [plan_sliding(strips, curve, target)]
    sweeps = backward_sweeps(*operands) if backward else [forward_sweep(*operands)]
    return result, [_plan_sweep(sweep, curve, target, threads) for sweep in sweeps]


def _plan_sweep(sweep: Sweep, curve: str, target: Target, threads: int) -> Run:
    exact = functools.partial(plan_direct, sweep, curve, target, threads)
    if not suits_winograd(sweep, target):
        return exact()
    return _if_finite(plan_winograd(sweep, curve, target, threads), exact)


@planner
def _plan_weight_gradient(
    first: Described,
    second: Described,
    third: Described,
    dtype: torch.dtype,
    settings: Any,
    target: Target,
    threads: int,
) -> Run:
    gradient, x, result = (Layout(tuple(a), b, dtype) for a, b in (first, second, third))
    settings = Settings(*settings)
    sweep = forward_sweep(x, result, gradient, settings)
    exact = functools.partial(plan_weight_gradient, sweep, dtype, target, threads)
    if suits_winograd(sweep, target):
        return _if_finite(plan_winograd_gradient(sweep, dtype, target), exact)
    if not gradient_suits_strips(x, result, gradient, settings, target):
        return exact()
    # Vectors lie along whichever operand has the channels to fill them.
    if gradient.shape[1] >= min(x.shape[1], target.lanes(4)):
        strips = describe_strips(x, result, gradient, settings, False, target, threads)
        return _if_finite(plan_sliding_gradient(strips, target), exact)
    strips = describe_strips(gradient, result, x, settings, True, target, threads)
    swapped = plan_sliding_gradient(strips, target)
    return _if_finite(lambda first, second, sums: swapped(second, first, sums), exact)


def _if_finite(quick: Run, plan_exact: Callable[[], Run]) -> Run:
    """Infinities and NaNs must reach just the results that they reach in eager."""

    def step(*operands: Any) -> None:
        with contextlib.suppress(IndexError):
            return quick(*operands)
        return plan_exact()(*operands)

    return step
