"""The kernels of this package as they appear in traces. Images are channels-last."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.executors.cpu.convolution import planning, pooling
from thunder_like.executors.cpu.convolution.geometry import Settings, result_shape
from thunder_like.executors.cpu.planning import Planner, planned_on_call
from thunder_like.ir import Shape, Size, Symbol, Tag, TensorProxy
from thunder_like.ir.strides import channels_last_strides

PLANNERS: dict[Symbol, Planner] = {}


def _kernel(planner: Planner) -> Callable[[Callable[..., Any]], Symbol]:
    def define(rule: Callable[..., Any]) -> Symbol:
        name = f"cpu_{rule.__name__}"
        symbol = Symbol(name, planned_on_call(name, planner), rule, tags=Tag.EXACT_LAYOUT)
        PLANNERS[symbol] = planner
        return symbol

    return define


def _image(like: TensorProxy, shape: Sequence[Size]) -> TensorProxy:
    return like.fresh(shape, strides=channels_last_strides(shape))


@_kernel(planning.plan_convolution)
def convolution(x: TensorProxy, weight: Any, settings: Any, **epilogue: Any) -> TensorProxy:
    return _image(x, result_shape(x, weight, Settings(*settings)))


@_kernel(planning.plan_convolution)
def transposed_convolution(
    x: TensorProxy, weight: Any, settings: Any, sizes: Shape, **epilogue: Any
) -> TensorProxy:
    return _image(x, result_shape(x, weight, Settings(*settings), sizes))


@_kernel(planning.plan_gradient_of_weight)
def weight_gradient(
    gradient: TensorProxy, x: TensorProxy, settings: Any, shape: Shape, strides: Shape
) -> TensorProxy:
    return x.fresh(shape, strides=strides)


@_kernel(pooling.plan_max_pool)
def max_pool(x: TensorProxy, windows: Any, sizes: Shape, with_positions: bool) -> Any:
    result = _image(x, (*x.shape[:2], *sizes))
    positions = result.fresh(dtype=torch.int32, strides=result.strides)
    return result, positions if with_positions else None


@_kernel(pooling.plan_max_pool_backward)
def max_pool_backward(gradient: TensorProxy, positions: Any, windows: Any, sizes: Shape) -> Any:
    return _image(gradient, (*gradient.shape[:2], *sizes))


@_kernel(pooling.plan_average_pool)
def average_pool(
    x: TensorProxy, windows: Any, sizes: Shape, divisor: Any, **direction: bool
) -> Any:
    return _image(x, (*x.shape[:2], *sizes))


WITH_EPILOGUE = frozenset({convolution, transposed_convolution})
