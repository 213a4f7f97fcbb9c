"""Two-dimensional pooling of channels-last images, in both directions.

Each pixel of a result combines a rectangle of source pixels. In a backward those are the gradients
of the windows that cover the pixel, so no two threads add to the same place.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.convolution.geometry import Layout, Pair
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    in_vectors,
    look_up,
    planner,
)
from thunder_like.executors.cpu.native import (
    Kernel,
    Target,
    Value,
    compile_kernel,
    current_target,
    empty_strided,
)
from thunder_like.executors.cpu.native.recipes import Table
from thunder_like.executors.cpu.toolkit.division import Number, parts

Windows: TypeAlias = tuple[Pair, Pair, Pair] | None  # size, stride and padding; None if adaptive
# An average's: a number, or whether to count "padded" windows or just what is "inside" the image.
Divisor: TypeAlias = int | str

_LANES = 32  # several vectors share the cost of the loops over a rectangle
_TASK_ELEMENTS = 1 << 13


def max_pool(
    x: torch.Tensor, windows: Windows, sizes: Pair, with_positions: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Positions count pixels, like eager's indices, and are int32."""
    layout, run = _plan(x.shape, x.dtype, windows, sizes, None, False, current_target())
    positions = empty_strided(*layout[:2], torch.int32) if with_positions else None
    return run(x, positions), positions


def max_pool_backward(
    gradient: torch.Tensor, positions: torch.Tensor, windows: Windows, sizes: Pair
) -> torch.Tensor:
    _, run = _plan(gradient.shape, gradient.dtype, windows, sizes, None, True, current_target())
    return run(gradient, positions)


def average_pool(
    x: torch.Tensor, windows: Windows, sizes: Pair, divisor: Divisor, backward: bool = False
) -> torch.Tensor:
    _, run = _plan(x.shape, x.dtype, windows, sizes, divisor, backward, current_target())
    return run(x, None)


class _Plan(NamedTuple):
    channels: Number
    source_height: Number
    source_width: Number
    height: Number
    width: Number
    task_lines: Number
    lines: Number
    down: Number  # tables of the start and the stop of each result's rectangle
    across: Number
    down_counts: Number  # tables of each window's factor of the divisor
    across_counts: Number


@planner
def _plan(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    windows: Windows,
    sizes: Pair,
    divisor: Divisor | None,
    backward: bool,
    target: Target,
) -> tuple[Layout, Callable[..., torch.Tensor]]:
    spans, counts = [], []
    for axis, lengths in enumerate(zip(shape[2:], sizes, strict=True)):
        size, count = lengths[::-1] if backward else lengths
        padded = _padded_spans(size, count, windows and [each[axis] for each in windows])
        inside = [(max(start, 0), min(stop, size)) for start, stop in padded]
        spans.append(Table(itertools.chain(*(_covering(inside, size) if backward else inside))))
        if isinstance(divisor, int):
            counts.append(Table([1 if axis else divisor] * count))
        else:
            counts.append(Table(b - a for a, b in (padded if divisor == "padded" else inside)))
    layout = Layout.channels_last((*shape[:2], *sizes), dtype)
    lines, task_lines = shape[0] * sizes[0], math.ceil(_TASK_ELEMENTS / (shape[1] * sizes[1]))
    plan = _Plan._make((*shape[1:], *sizes, task_lines, lines, *spans, *counts))
    launch, tasks = _kernel(dtype, divisor is None, backward, target), math.ceil(lines / task_lines)

    def run(source: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
        result = empty_strided(*layout)
        launch(tasks, source, result, positions, *plan)
        return result

    return layout, run


def _padded_spans(size: int, count: int, window: list[int] | None) -> list[Pair]:
    if window is None:
        return [(n * size // count, parts((n + 1) * size, count)) for n in range(count)]
    taps, step, pad = window
    return [(n * step - pad, min(n * step - pad + taps, size + pad)) for n in range(count)]


def _covering(spans: list[Pair], size: int) -> list[Pair]:
    """For each position, the range of the spans that it is in."""
    starts, stops = zip(*spans, strict=True)
    return [(bisect.bisect(stops, n), bisect.bisect(starts, n)) for n in range(size)]


@functools.cache
def _kernel(
    dtype: torch.dtype, is_max: bool, backward: bool, target: Target
) -> Callable[..., None]:
    builder = _Builder(dtype, target)
    if is_max:
        return builder.compile(builder.gather_maxima if backward else builder.find_maxima)
    return builder.compile(builder.gather_averages if backward else builder.average)


class _Pixel(NamedTuple):
    """Some channels of one pixel of the result."""

    image: Value
    line: Value
    column: Value
    offset: Value
    channel: Value
    lanes: int


class _Builder:
    def __init__(self, dtype: torch.dtype, target: Target) -> None:
        self.kernel = kernel = Kernel(target)
        self.source, self.result = declare_tensor(kernel, dtype), declare_tensor(kernel, dtype)
        self.positions, self.plan = kernel.pointer("i32"), declare(kernel, _Plan)

    def compile(self, combine: Callable[[_Pixel], Value]) -> Callable[..., None]:
        kernel, plan = self.kernel, self.plan
        last = kernel.minimum(kernel.last * plan.task_lines, plan.lines)
        with kernel.loop(kernel.first * plan.task_lines, last) as number:
            image, line = number // plan.height, number % plan.height
            with kernel.loop(0, plan.width) as column:
                offset = (number * plan.width + column) * plan.channels

                def write(channel: Value, lanes: int) -> None:
                    pixel = _Pixel(image, line, column, offset + channel, channel, lanes)
                    self.result.store(pixel.offset, 0, combine(pixel))

                in_vectors(kernel, plan.channels, write, _LANES)
        return compile_kernel(kernel)

    def _visit(self, pixel: _Pixel, body: Callable[[Value, Value, Value, Value], None]) -> None:
        """Emit `body(values, offset, line, column)` over the pixel's rectangle in the source."""
        kernel, plan = self.kernel, self.plan
        lines, columns = look_up(plan.down, pixel.line, 2), look_up(plan.across, pixel.column, 2)
        with kernel.loop(*lines) as line, kernel.loop(*columns) as column:
            number = (pixel.image * plan.source_height + line) * plan.source_width + column
            offset = number * plan.channels + pixel.channel
            body(self.source.load(offset, 0, pixel.lanes), offset, line, column)

    def _position(self, line: Value, column: Value, width: Value) -> Value:
        return self.kernel.cast("trunc", line * width + column, "i32")

    def _divisor(self, line: Value, column: Value) -> Value:
        (down,), (across,) = (
            look_up(self.plan.down_counts, line),
            look_up(self.plan.across_counts, column),
        )
        return self.kernel.cast("sitofp", down * across, "float")

    def _sum(self, pixel: _Pixel, term: Callable[..., Value]) -> Value:
        total = self.kernel.variable(self.kernel.constant(0, "float", pixel.lanes))
        self._visit(pixel, lambda *place: total.set(total.get() + term(*place)))
        return total.get()

    def average(self, pixel: _Pixel) -> Value:
        total = self._sum(pixel, lambda values, *place: values)
        return total * (1.0 / self._divisor(pixel.line, pixel.column))

    def gather_averages(self, pixel: _Pixel) -> Value:
        return self._sum(pixel, lambda values, _, *place: values * (1.0 / self._divisor(*place)))

    def find_maxima(self, pixel: _Pixel) -> Value:
        """As in eager, the first of equal maxima wins, and the last NaN."""
        kernel, plan = self.kernel, self.plan
        corner = look_up(plan.down, pixel.line, 2)[0], look_up(plan.across, pixel.column, 2)[0]
        best = kernel.variable(kernel.constant(-math.inf, "float", pixel.lanes))
        where = kernel.variable(
            kernel.splat(self._position(*corner, plan.source_width), pixel.lanes)
        )

        def compare(values: Value, offset: Value, line: Value, column: Value) -> None:
            wins = (values > best.get()) | values.differs(values)
            best.set(kernel.select(wins, values, best.get()))
            where.set(
                kernel.select(wins, self._position(line, column, plan.source_width), where.get())
            )

        self._visit(pixel, compare)
        with kernel.when(self.positions.differs(0)):
            kernel.store(self.positions + pixel.offset, where.get())
        return best.get()

    def gather_maxima(self, pixel: _Pixel) -> Value:
        kernel, own = self.kernel, self._position(pixel.line, pixel.column, self.plan.width)

        def term(values: Value, offset: Value, *place: Value) -> Value:
            return kernel.select(
                kernel.load(self.positions + offset, pixel.lanes).equals(own), values, 0.0
            )

        return self._sum(pixel, term)
