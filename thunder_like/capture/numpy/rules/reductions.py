"""Reductions, scans, sorting and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thunder_like.capture.numpy.probing import Probe, refusal
from thunder_like.capture.numpy.rules.table import WRITING, cast, rule

Tensor = torch.Tensor
Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _reduce(function: Reduction, x: Tensor, axis: Any, keepdims: Any) -> Tensor:
    axes = range(x.ndim) if axis is None else axis if type(axis) is tuple else [axis]
    if not (axes and x.ndim):  # to torch, no dimensions are all of them
        return function(x[None], [0], False)
    return function(x, sorted(int(dim) % x.ndim for dim in axes), bool(keepdims))


def _product(x: Tensor, dims: list[int], keepdims: bool) -> Tensor:
    for dim in reversed(dims):
        x = x.prod(dim, keepdims, dtype=x.dtype)
    return x


def _median(x: Tensor, dims: list[int], keepdims: bool) -> Tensor:
    ordered = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1).sort(0).values
    count = ordered.shape[0]
    middle = ordered[(count - 1) // 2 : count // 2 + 1].mean(0)
    middle = torch.where(ordered[-1].isnan(), ordered[-1], middle)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return middle.reshape(shape) if keepdims else middle


def _ignoring_nan(function: Reduction, neutral: float, x: Tensor, *where: Any) -> Tensor:
    if not x.is_floating_point():
        return function(x, *where)
    found = function(torch.where(x == x, x, neutral), *where)
    return torch.where((x == x).any(*where), found, math.nan)


# These compute in the dtype of their result, and the first group takes that as an argument.
_ACCUMULATING: dict[str, Reduction] = {
    "sum .sum": lambda x, dims, keepdims: x.sum(dims, keepdims, dtype=x.dtype),
    "prod .prod": _product,
    "mean .mean": torch.mean,
    "nansum": lambda x, dims, keepdims: torch.where(x == x, x, 0).sum(
        dims, keepdims, dtype=x.dtype
    ),
    "nanmean": lambda x, dims, keepdims: (
        torch.where(x == x, x, 0).sum(dims, keepdims) / (x == x).sum(dims, keepdims, dtype=x.dtype)
    ),
}
_SELECTING: dict[str, Reduction] = {
    "max amax .max": torch.amax,
    "min amin .min": torch.amin,
    "any .any": torch.any,
    "all .all": torch.all,
    "ptp": lambda x, dims, keepdims: x.amax(dims, keepdims) - x.amin(dims, keepdims),
    "nanmax": functools.partial(_ignoring_nan, torch.amax, -math.inf),
    "nanmin": functools.partial(_ignoring_nan, torch.amin, math.inf),
    "median": _median,
    "average": torch.mean,
}


def _accumulating(function: Reduction) -> Any:
    def reduce(
        probe: Probe, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
    ) -> Tensor:
        if "nan" in probe.name and dtype is not None:
            raise refusal("a NaN would be converted before it is left out")
        return _reduce(function, cast(a, probe.dtype), axis, keepdims)

    return reduce


def _selecting(function: Reduction) -> Any:
    return lambda probe, a, axis=None, *, keepdims=False: _reduce(
        function, cast(a, probe.dtype), axis, keepdims
    )


def _spread(function: Any) -> Any:
    def spread(
        probe: Probe, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False
    ) -> Tensor:
        def reduce(x: Tensor, dims: list[int], keepdim: bool) -> Any:
            return function(x, dims, correction=ddof, keepdim=keepdim)

        return _reduce(reduce, cast(a, probe.dtype), axis, keepdims)

    return spread


def _place(function: Any) -> Any:
    def place(probe: Probe, a: Tensor, axis: Any = None, *, keepdims: Any = False) -> Any:
        return function(a.byte() if a.dtype == torch.bool else a, axis, bool(keepdims))

    return place


def _scan(function: Any) -> Any:
    def scan(probe: Probe, a: Any, axis: Any = None, dtype: Any = None) -> Any:
        x = cast(a, probe.dtype)
        return function(x.reshape(-1) if axis is None else x, axis or 0, dtype=x.dtype)

    return scan


for _names, _function in _ACCUMULATING.items():
    rule(_names)(_accumulating(_function))
for _names, _function in _SELECTING.items():
    rule(_names)(_selecting(_function))
for _kind, _pair in ((_spread, "var std"), (_place, "argmax argmin"), (_scan, "cumsum cumprod")):
    for _name in _pair.split():
        rule(f"{_name} .{_name}")(_kind(getattr(torch, _name)))


@rule("count_nonzero")
def _count_nonzero(probe: Probe, a: Tensor, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    return _reduce(torch.sum, a != 0, axis, keepdims)


@rule("", np.linalg.norm)
def _norm(probe: Probe, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Tensor:
    x = cast(x, probe.dtype)
    is_vector = x.ndim == 1 or not (axis is None or type(axis) is tuple)
    if ord is None or ord == "fro" or (is_vector and ord == 2):
        return _reduce(torch.sum, x * x, axis, keepdims).sqrt()
    if not (is_vector and ord in (1, math.inf)):
        raise refusal(f"the norm of order {ord} is not traced")
    return _reduce(torch.sum if ord == 1 else torch.amax, x.abs(), axis, keepdims)


@rule("sort")
def _sort(probe: Probe, a: Tensor, axis: Any = -1, kind: Any = None) -> Tensor:
    return (a.reshape(-1) if axis is None else a).sort(dim=axis or 0, stable=True).values


@rule(".sort", group=WRITING)
def _sort_in_place(probe: Probe, a: Tensor, axis: Any = -1, kind: Any = None) -> None:
    a.copy_(_sort(probe, a, axis))


@rule("argsort .argsort")
def _argsort(
    probe: Probe, a: Tensor, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Tensor:
    if not (stable or kind in ("stable", "mergesort")):
        raise refusal("only NumPy knows the order of ties in a sort that is not stable")
    return (a.reshape(-1) if axis is None else a).sort(dim=axis or 0, stable=True).indices


@rule("dot .dot")
def _dot(probe: Probe, a: Any, b: Any) -> Tensor:
    x, y = cast(a, probe.dtype), cast(b, probe.dtype)
    if not (x.ndim and y.ndim):
        return x * y
    return x @ y if y.ndim <= 2 else torch.tensordot(x, y, ([-1], [-2]))


@rule("inner")
def _inner(probe: Probe, a: Any, b: Any) -> Tensor:
    return torch.inner(cast(a, probe.dtype), cast(b, probe.dtype))


@rule("outer")
def _outer(probe: Probe, a: Any, b: Any) -> Tensor:
    return cast(a, probe.dtype).reshape(-1, 1) * cast(b, probe.dtype).reshape(-1)


@rule("tensordot")
def _tensordot(probe: Probe, a: Any, b: Any, axes: Any = 2) -> Tensor:
    dims = axes if type(axes) is int else [[x] if type(x) is int else list(x) for x in axes]
    return torch.tensordot(cast(a, probe.dtype), cast(b, probe.dtype), dims)


@rule("einsum")
def _einsum(probe: Probe, subscripts: str, *operands: Any, optimize: Any = False) -> Tensor:
    tensors = [cast(x, probe.dtype) for x in operands]
    return torch.einsum(subscripts, *tensors).to(probe.dtype)


@rule("cross")
def _cross(probe: Probe, a: Any, b: Any) -> Any:
    return torch.linalg.cross(*torch.broadcast_tensors(cast(a, probe.dtype), cast(b, probe.dtype)))


@rule("convolve")
def _convolve(probe: Probe, a: Any, v: Any, mode: str = "full") -> Tensor:
    signal, window = cast(a, probe.dtype), cast(v, probe.dtype)
    if window.shape[0] > signal.shape[0]:
        signal, window = window, signal
    width = window.shape[0]
    ends = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}
    windows, inside = (
        torch.nn.functional.pad(x, ends[mode]).unfold(0, width, 1)
        for x in (signal, torch.ones_like(signal, dtype=torch.bool))
    )
    # The padding must not turn an infinite weight into a NaN.
    return torch.where(inside, windows * window.flip(0), 0).sum(1, dtype=probe.dtype)


@rule("trace .trace")
def _trace(probe: Probe, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return cast(a, probe.dtype).diagonal(offset, axis1, axis2).sum(-1)
