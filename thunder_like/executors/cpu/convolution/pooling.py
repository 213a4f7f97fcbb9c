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
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.convolution.geometry import Layout, Pair
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    in_vectors,
    look_up,
)
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import (
    Kernel,
    Table,
    Target,
    Value,
    compile_kernel,
)
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.launch.plan import Buffer, Launch, Plan

Windows: TypeAlias = tuple[Pair, Pair, Pair] | None  # size, stride and padding; None if adaptive
# An average's: a number, or whether to count "padded" windows or just what is "inside" the image.
Divisor: TypeAlias = int | str

_LANES = 32  # several vectors share the cost of the loops over a rectangle
_TASK_ELEMENTS = 1 << 13


def plan_max_pool(
    machine: Machine, x: Buffer, windows: Windows, sizes: Pair, with_positions: bool
) -> Plan:
    """Positions count pixels, like eager's indices, and are int32."""
    result = _result(x, sizes)
    positions = replace(result, dtype=torch.int32) if with_positions else None
    launch = _launch(x, result, positions, windows, None, False, machine.target)
    return Plan([launch], (result, positions))


def plan_max_pool_backward(
    machine: Machine, gradient: Buffer, positions: Buffer, windows: Windows, sizes: Pair
) -> Plan:
    result = _result(gradient, sizes)
    return Plan([_launch(gradient, result, positions, windows, None, True, machine.target)], result)


def plan_average_pool(
    machine: Machine,
    x: Buffer,
    windows: Windows,
    sizes: Pair,
    divisor: Divisor,
    backward: bool = False,
) -> Plan:
    result = _result(x, sizes)
    return Plan([_launch(x, result, None, windows, divisor, backward, machine.target)], result)


def _result(source: Buffer, sizes: Pair) -> Buffer:
    return Layout.channels_last((*source.shape[:2], *sizes), source.dtype).buffer()


class _Record(NamedTuple):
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


def _launch(
    source: Buffer,
    result: Buffer,
    positions: Buffer | None,
    windows: Windows,
    divisor: Divisor | None,
    backward: bool,
    target: Target,
) -> Launch:
    shape, sizes = source.shape, result.shape[2:]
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
    lines, task_lines = shape[0] * sizes[0], math.ceil(_TASK_ELEMENTS / (shape[1] * sizes[1]))
    record = _Record._make((*shape[1:], *sizes, task_lines, lines, *spans, *counts))
    kernel = _kernel(source.dtype, divisor is None, backward, target)
    return Launch(kernel, (math.ceil(lines / task_lines), source, result, positions, *record))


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
        self.positions, self.record = kernel.pointer("i32"), declare(kernel, _Record)

    def compile(self, combine: Callable[[_Pixel], Value]) -> Callable[..., None]:
        kernel, record = self.kernel, self.record
        last = kernel.minimum(kernel.last * record.task_lines, record.lines)
        with kernel.loop(kernel.first * record.task_lines, last) as number:
            image, line = number // record.height, number % record.height
            with kernel.loop(0, record.width) as column:
                offset = (number * record.width + column) * record.channels

                def write(channel: Value, lanes: int) -> None:
                    pixel = _Pixel(image, line, column, offset + channel, channel, lanes)
                    self.result.store(pixel.offset, 0, combine(pixel))

                in_vectors(kernel, record.channels, write, _LANES)
        return compile_kernel(kernel)

    def _visit(self, pixel: _Pixel, body: Callable[[Value, Value, Value, Value], None]) -> None:
        """Emit `body(values, offset, line, column)` over the pixel's rectangle in the source."""
        kernel, record = self.kernel, self.record
        lines, columns = (
            look_up(record.down, pixel.line, 2),
            look_up(record.across, pixel.column, 2),
        )
        with kernel.loop(*lines) as line, kernel.loop(*columns) as column:
            number = (pixel.image * record.source_height + line) * record.source_width + column
            offset = number * record.channels + pixel.channel
            body(self.source.load(offset, 0, pixel.lanes), offset, line, column)

    def _position(self, line: Value, column: Value, width: Value) -> Value:
        return self.kernel.cast("trunc", line * width + column, "i32")

    def _divisor(self, line: Value, column: Value) -> Value:
        (down,), (across,) = (
            look_up(self.record.down_counts, line),
            look_up(self.record.across_counts, column),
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
        kernel, record = self.kernel, self.record
        corner = look_up(record.down, pixel.line, 2)[0], look_up(record.across, pixel.column, 2)[0]
        best = kernel.variable(kernel.constant(-math.inf, "float", pixel.lanes))
        where = kernel.variable(
            kernel.splat(self._position(*corner, record.source_width), pixel.lanes)
        )

        def compare(values: Value, offset: Value, line: Value, column: Value) -> None:
            wins = (values > best.get()) | values.differs(values)
            best.set(kernel.select(wins, values, best.get()))
            where.set(
                kernel.select(wins, self._position(line, column, record.source_width), where.get())
            )

        self._visit(pixel, compare)
        with kernel.when(self.positions.differs(0)):
            kernel.store(self.positions + pixel.offset, where.get())
        return best.get()

    def gather_maxima(self, pixel: _Pixel) -> Value:
        kernel, own = self.kernel, self._position(pixel.line, pixel.column, self.record.width)

        def term(values: Value, offset: Value, *place: Value) -> Value:
            return kernel.select(
                kernel.load(self.positions + offset, pixel.lanes).equals(own), values, 0.0
            )

        return self._sum(pixel, term)
