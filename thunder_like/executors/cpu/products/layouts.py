"""Note [Plans use real sizes]

A plan picks kernels and block sizes from plain ints. A line with static layouts is planned once,
when it is compiled. One with symbolic sizes looks its plan up on every call, by the layouts that
its tensors then have. Kernels take their sizes at run time, so a new plan rarely needs new code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.toolkit.resources import Threads
from thunder_like.ir import TensorProxy
from thunder_like.ir.numbers import hint

_KEPT_PLANS = 512


class Layout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    def expanded(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides after broadcasting. Those of dimensions of size 1 are 0."""
        own = [0 if size == 1 else stride for size, stride in zip(*self, strict=True)]
        return (0,) * (len(shape) - len(own)) + tuple(own)


def planned(
    planner: Callable[..., Any], settings: tuple[Any, ...], inputs: list[TensorProxy]
) -> Callable[..., Any]:
    """Call `planner(threads, *settings, *layouts)` for a function that takes `inputs` first."""
    hints = [(tuple(map(hint, x.shape)), tuple(map(hint, x.strides))) for x in inputs]
    threads, count = torch.get_num_threads(), len(inputs)
    key = (planner, Threads(threads), *settings)
    in_sequence = (planner, Threads(threads, are_waiting=True), *settings)

    def look_up(*args: Any) -> Any:
        return _plan(key, *[(x.shape, x.stride()) for x in args[:count]])(*args)

    def recipe(*args: Any) -> Any:
        plan = _plan(in_sequence, *[(x.shape, x.stride()) for x in args[:count]])
        return plan.recipe(*args) if hasattr(plan, "recipe") else None

    expected = _plan(key, *hints)
    function: Any = look_up if any(x.variables for x in inputs) else functools.partial(expected)
    if hasattr(expected, "recipe"):
        function.recipe = recipe
    return function


@functools.lru_cache(_KEPT_PLANS)
def _plan(key: tuple[Any, ...], *layouts: Any) -> Any:
    planner, *settings = key
    return planner(*settings, *[Layout(tuple(shape), strides) for shape, strides in layouts])
