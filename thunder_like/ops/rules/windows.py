"""Pooling as sums and maxima of shifted views, for targets that fuse it with its neighbours."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Names, Shape, Size, Symbol, TensorProxy, Trace, building
from thunder_like.ir.numbers import maximum
from thunder_like.ir.proxies import map_leaves, tensors_in
from thunder_like.ops import prims
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.lowering import lower_to_prims
from thunder_like.ops.registry import named_arguments
from thunder_like.ops.rules.convolution import per_dimension
from thunder_like.ops.terms import Term, call, formula

# The taps, the stride and the padding, for the height and for the width.
Windows = Sequence[tuple[int, int, int]]

_MOST_TAPS = 25
# The place of a maximum in its window is one byte: the row times this, plus the column.
_PLACES = 16


def windows_of(line: BoundSymbol) -> Windows | None:
    """Those of a two-dimensional pooling or its backward, if the symbols below can do it."""
    named = named_arguments(line)
    size, x = named["kernel_size"], named["self"]
    settings = [per_dimension(v, 2) for v in (size, named["stride"] or size, named["padding"])]
    windows: Any = tuple(zip(*settings, strict=True))
    dilation = per_dimension(named.get("dilation", 1), 2)
    if any(type(n) is not int for n in itertools.chain(*windows, dilation)) or dilation != (1, 1):
        return None
    is_small = math.prod(settings[0]) <= _MOST_TAPS
    is_small &= all(taps + stride <= _PLACES for taps, stride, _ in windows)
    return windows if is_small and x.dtype in FLOATS and x.ndim == 4 else None


def _symbol(*dtypes: torch.dtype | None) -> Callable[[Callable[..., Any]], Symbol]:
    """Its last two arguments are its results' shape and strides. It runs as its prims do."""

    def infer(x: TensorProxy, *rest: Any) -> Any:
        results = tuple(x.fresh(rest[-2], dtype, rest[-1]) for dtype in dtypes)
        return results if len(results) > 1 else results[0]

    def define(rule: Callable[..., Any]) -> Symbol:
        symbol = Symbol(f"prims.{rule.__name__}", lambda *args: _run(symbol, *args), infer)
        formula(symbol)(rule)
        return symbol

    return define


def _run(symbol: Symbol, *args: Any) -> Any:
    names = Names()

    def stand_in(x: Any) -> Any:
        is_tensor = isinstance(x, torch.Tensor)
        return TensorProxy(x.shape, x.dtype, x.device, name=names.like("x")) if is_tensor else x

    proxies = map_leaves(stand_in, args)
    with building(names) as built:
        output = symbol(*proxies)
    trace = lower_to_prims(Trace("pooling", [*tensors_in(proxies)], built.lines, output, names))
    return trace(*filter(torch.is_tensor, args))


def _taps(x: Term, windows: Windows, shape: Shape, filling: float) -> Iterator[tuple[int, Term]]:
    """For each place in the window, the element that each result has there."""
    for dim, (taps, stride, padding) in enumerate(windows, 2):
        reach = (shape[dim] - 1) * stride + taps
        x = x.pad(dim, padding, maximum(reach - padding - x.shape[dim], 0), filling)
    for row, column in itertools.product(range(windows[0][0]), range(windows[1][0])):
        tap = x.slice(2, row, shape[2], windows[0][1]).slice(3, column, shape[3], windows[1][1])
        yield row * _PLACES + column, tap.wide()


def _steps(length: Size, dim: int, like: Term) -> Any:
    return call(prims.iota, length, like.device).to(torch.int32).along(dim, 4)


def _covering(
    results: Sequence[Term], windows: Windows, shape: Shape
) -> Iterator[tuple[Term, Term, list[Term]]]:
    """For each window that may cover an element: the element's row and column in that window,
    which may lie beyond it, and the window's results, or zeros if there is no such window."""
    batch, channels, height, width = results[0].shape
    (_, down, _), (_, across, _) = windows
    repeated = [
        x.shaped((batch, channels, height, 1, width, 1))
        .spread((batch, channels, height, down, width, across))
        .shaped((batch, channels, height * down, width * across))
        for x in results
    ]
    for shifts in itertools.product(*(range(0, taps, stride) for taps, stride, _ in windows)):
        places, views = [], repeated
        for dim, shift, (_, stride, padding) in zip((2, 3), shifts, windows, strict=True):
            after = maximum(padding + shape[dim] - shift - views[0].shape[dim], 0)
            views = [x.pad(dim, shift, after, 0).slice(dim, padding, shape[dim], 1) for x in views]
            padded = _steps(shape[dim], dim, results[0]) + padding
            places.append(padded - padded.quotient(stride) * stride + shift)
        yield places[0], places[1], views


@_symbol(None, torch.uint8)
def max_pool(x: Term, windows: Windows, shape: Shape, strides: Shape) -> Any:
    """As in eager, the first of equal values wins, and so does the last NaN."""
    row, column = (
        (padding - _steps(shape[dim], dim, x) * stride).maximum(0)
        for dim, (_, stride, padding) in enumerate(windows, 2)
    )
    (_, best), *others = _taps(x, windows, shape, -math.inf)
    winner = row * _PLACES + column
    for place, tap in others:
        wins = (tap > best) | tap.ne(tap)
        best, winner = wins.where(tap, best), wins.where(place, winner)
    return best, winner.spread(shape)


@_symbol(None)
def max_pool_backward(
    grad: Term, winners: Term, windows: Windows, shape: Shape, strides: Shape
) -> Any:
    parts = [
        winner.to(torch.int32).eq(row * _PLACES + column).where(share.wide(), 0)
        for row, column, (share, winner) in _covering([grad, winners], windows, shape)
    ]
    return functools.reduce(operator.add, parts)


def _divisor(like: Term, windows: Windows, sizes: Shape, shape: Shape, counting: Any) -> Any:
    """`counting` is the divisor itself, or whether the padding counts."""
    if not isinstance(counting, bool):
        return counting
    counts = []
    for dim, (taps, stride, padding) in enumerate(windows, 2):
        start, margin = _steps(shape[dim], dim, like) * stride - padding, padding * counting
        counts.append((start + taps).minimum(sizes[dim] + margin) - start.maximum(-margin))
    return (counts[0] * counts[1]).to(like.dtype)


@_symbol(None)
def average_pool(x: Term, windows: Windows, counting: Any, shape: Shape, strides: Shape) -> Any:
    total = functools.reduce(operator.add, [tap for _, tap in _taps(x, windows, shape, 0)])
    return total / _divisor(total, windows, x.shape, shape, counting)


@_symbol(None)
def average_pool_backward(
    grad: Term, windows: Windows, counting: Any, shape: Shape, strides: Shape
) -> Any:
    shares = grad.wide() / _divisor(grad.wide(), windows, shape, grad.shape, counting)
    parts = [
        ((row < windows[0][0]) & (column < windows[1][0])).where(share, 0)
        for row, column, (share,) in _covering([shares], windows, shape)
    ]
    return functools.reduce(operator.add, parts)
