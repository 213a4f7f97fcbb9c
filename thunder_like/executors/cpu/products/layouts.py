"""Note [Plans use real sizes]

A plan picks kernels and block sizes from plain ints. A line with static layouts is planned once,
when it is compiled. One with symbolic sizes looks its plan up on every call, by the layouts that
its tensors then have. Kernels take their sizes at run time, so a new plan rarely needs new code.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.ir import TensorProxy
from thunder_like.ir.numbers import hint

_KEPT_PLANS = 512


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def expanded(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides after broadcasting. Those of dimensions of size 1 are 0."""
        own = [0 if size == 1 else stride for size, stride in zip(*self, strict=True)]
        return (0,) * (len(shape) - len(own)) + tuple(own)


def planned(
    planner: Callable[..., Callable[..., Any]], settings: tuple[Any, ...], inputs: list[TensorProxy]
) -> Callable[..., Any]:
    """What `planner(*settings, *layouts)` gives: a function whose arguments start with `inputs`."""
    hints = [(tuple(map(hint, x.shape)), tuple(map(hint, x.strides))) for x in inputs]
    settings = (planner, torch.get_num_threads(), settings)
    expected = _plan(settings, *hints)
    if not any(tensor.variables for tensor in inputs):
        return expected
    count = len(inputs)
    return lambda *args: _plan(settings, *[(x.shape, x.stride()) for x in args[:count]])(*args)


@functools.lru_cache(_KEPT_PLANS)
def _plan(key: tuple[Any, ...], *layouts: Any) -> Callable[..., Any]:
    planner, _, settings = key
    plan: Callable[..., Any] = planner(*settings, *[Layout(tuple(a), b) for a, b in layouts])
    return plan
