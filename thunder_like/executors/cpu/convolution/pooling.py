"""Pooling of channels-last images and volumes, in both directions.

Each pixel of a result combines a box of source pixels. In a backward those are the gradients
of the windows that cover the pixel, so no two threads add to the same place.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.convolution.geometry import Pair, channels_last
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

Sizes: TypeAlias = tuple[int, ...]  # one for each spatial dimension
Windows: TypeAlias = tuple[Sizes, Sizes, Sizes] | None  # size, stride and padding; None if adaptive
# An average's: a number, or whether to count "padded" windows or just what is "inside" the image.
Divisor: TypeAlias = int | str

_LANES = 32  # several vectors share the cost of the loops over a box
_TASK_ELEMENTS = 1 << 13


def plan_max_pool(
    machine: Machine, x: Buffer, windows: Windows, sizes: Sizes, with_positions: bool
) -> Plan:
    """Positions count pixels, like eager's indices, and are int32."""
    result = _result(x, sizes)
    positions = replace(result, dtype=torch.int32) if with_positions else None
    launch = _launch(x, result, positions, windows, None, False, machine.target)
    return Plan([launch], (result, positions))


def plan_max_pool_backward(
    machine: Machine, gradient: Buffer, positions: Buffer, windows: Windows, sizes: Sizes
) -> Plan:
    result = _result(gradient, sizes)
    return Plan([_launch(gradient, result, positions, windows, None, True, machine.target)], result)


def plan_average_pool(
    machine: Machine,
    x: Buffer,
    windows: Windows,
    sizes: Sizes,
    divisor: Divisor,
    backward: bool = False,
) -> Plan:
    result = _result(x, sizes)
    return Plan([_launch(x, result, None, windows, divisor, backward, machine.target)], result)


def _result(source: Buffer, sizes: Sizes) -> Buffer:
    return channels_last((*source.shape[:2], *sizes), source.dtype)


class _Record(NamedTuple):
    channels: Number
    task_lines: Number
    lines: Number


class _Axis(NamedTuple):
    source_size: Number
    size: Number
    spans: Number  # a table of the start and the stop of each result's box
    counts: Number  # a table of each window's factor of the divisor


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
    axes: list[int] = []
    for axis, lengths in enumerate(zip(shape[2:], sizes, strict=True)):
        size, count = lengths[::-1] if backward else lengths
        padded = _padded_spans(size, count, windows and [each[axis] for each in windows])
        inside = [(max(start, 0), min(stop, size)) for start, stop in padded]
        spans = Table(itertools.chain(*(_covering(inside, size) if backward else inside)))
        if isinstance(divisor, int):
            counts = Table([1 if axis else divisor] * count)
        else:
            counts = Table(b - a for a, b in (padded if divisor == "padded" else inside))
        axes += _Axis(*lengths, spans, counts)
    lines = shape[0] * math.prod(sizes[:-1])
    record = _Record(shape[1], parts(_TASK_ELEMENTS, shape[1] * sizes[-1]), lines)
    kernel = _kernel(source.dtype, len(sizes), divisor is None, backward, target)
    tasks = parts(lines, record.task_lines)
    return Launch(kernel, (tasks, source, result, positions, *record, *axes))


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
    dtype: torch.dtype, rank: int, is_max: bool, backward: bool, target: Target
) -> Callable[..., None]:
    builder = _Builder(dtype, rank, target)
    if is_max:
        return builder.compile(builder.gather_maxima if backward else builder.find_maxima)
    return builder.compile(builder.gather_averages if backward else builder.average)


class _Pixel(NamedTuple):
    """Some channels of one pixel of the result."""

    image: Value
    place: list[Value]
    offset: Value
    channel: Value
    lanes: int


class _Builder:
    def __init__(self, dtype: torch.dtype, rank: int, target: Target) -> None:
        self.kernel = kernel = Kernel(target)
        self.source, self.result = declare_tensor(kernel, dtype), declare_tensor(kernel, dtype)
        self.positions, self.record = kernel.pointer("i32"), declare(kernel, _Record)
        self.axes = [declare(kernel, _Axis) for _ in range(rank)]
        self.source_sizes = [axis.source_size for axis in self.axes]

    def compile(self, combine: Callable[[_Pixel], Value]) -> Callable[..., None]:
        kernel, record, width = self.kernel, self.record, self.axes[-1].size
        last = kernel.minimum(kernel.last * record.task_lines, record.lines)
        with kernel.loop(kernel.first * record.task_lines, last) as number:
            image, line = number, list[Value]()
            for axis in reversed(self.axes[:-1]):
                image, line = image // axis.size, [image % axis.size, *line]
            with kernel.loop(0, width) as column:
                offset = (number * width + column) * record.channels

                def write(channel: Value, lanes: int) -> None:
                    pixel = _Pixel(image, [*line, column], offset + channel, channel, lanes)
                    self.result.store(pixel.offset, 0, combine(pixel))

                in_vectors(kernel, record.channels, write, _LANES)
        return compile_kernel(kernel)

    def _box(self, pixel: _Pixel) -> list[list[Value]]:
        return [look_up(axis.spans, n, 2) for axis, n in zip(self.axes, pixel.place, strict=True)]

    def _visit(self, pixel: _Pixel, body: Callable[[Value, Value, list[Value]], None]) -> None:
        """Emit `body(values, offset, place)` over the pixel's box in the source."""
        with contextlib.ExitStack() as loops:
            place = [loops.enter_context(self.kernel.loop(*span)) for span in self._box(pixel)]
            number = _number([pixel.image, *place], self.source_sizes)
            offset = number * self.record.channels + pixel.channel
            body(self.source.load(offset, 0, pixel.lanes), offset, place)

    def _position(self, place: list[Value], sizes: list[Value]) -> Value:
        return self.kernel.cast("trunc", _number(place, sizes[1:]), "i32")

    def _share(self, place: list[Value]) -> Value:
        counts = (look_up(axis.counts, n)[0] for axis, n in zip(self.axes, place, strict=True))
        return 1.0 / self.kernel.cast("sitofp", functools.reduce(operator.mul, counts), "float")

    def _sum(self, pixel: _Pixel, term: Callable[..., Value]) -> Value:
        total = self.kernel.variable(self.kernel.constant(0, "float", pixel.lanes))
        self._visit(pixel, lambda *visited: total.set(total.get() + term(*visited)))
        return total.get()

    def average(self, pixel: _Pixel) -> Value:
        return self._sum(pixel, lambda values, *_: values) * self._share(pixel.place)

    def gather_averages(self, pixel: _Pixel) -> Value:
        return self._sum(pixel, lambda values, _, place: values * self._share(place))

    def find_maxima(self, pixel: _Pixel) -> Value:
        """As in eager, the first of equal maxima wins, and the last NaN."""
        kernel = self.kernel
        corner = self._position([start for start, _ in self._box(pixel)], self.source_sizes)
        best = kernel.variable(kernel.constant(-math.inf, "float", pixel.lanes))
        where = kernel.variable(kernel.splat(corner, pixel.lanes))

        def compare(values: Value, offset: Value, place: list[Value]) -> None:
            wins = (values > best.get()) | values.differs(values)
            best.set(kernel.select(wins, values, best.get()))
            where.set(kernel.select(wins, self._position(place, self.source_sizes), where.get()))

        self._visit(pixel, compare)
        with kernel.when(self.positions.differs(0)):
            kernel.store(self.positions + pixel.offset, where.get())
        return best.get()

    def gather_maxima(self, pixel: _Pixel) -> Value:
        kernel, own = self.kernel, self._position(pixel.place, [axis.size for axis in self.axes])

        def term(values: Value, offset: Value, place: list[Value]) -> Value:
            return kernel.select(
                kernel.load(self.positions + offset, pixel.lanes).equals(own), values, 0.0
            )

        return self._sum(pixel, term)


def _number(place: Sequence[Value], inner_sizes: Sequence[Value]) -> Value:
    """How many places come before this one."""
    number = place[0]
    for index, size in zip(place[1:], inner_sizes, strict=True):
        number = number * size + index
    return number
