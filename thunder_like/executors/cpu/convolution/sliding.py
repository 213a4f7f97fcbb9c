"""Kernels for depthwise and other narrow convolutions and their gradients: see Note [Strips]."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution.epilogue import Writer
from thunder_like.executors.cpu.convolution.records import (
    at_address,
    declare,
    declare_tensor,
    fail_unless_finite,
    look_up,
)
from thunder_like.executors.cpu.convolution.steps import Method, Step
from thunder_like.executors.cpu.convolution.strips import Pattern, Places, Strips, Walk
from thunder_like.executors.cpu.convolution.weights import Format
from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.launch.plan import Buffer, Launch, WorkingBuffer

_AHEAD = 256  # elements past the next strip
_MOVED_WORDS = 1 << 12  # by one task of the kernels that rearrange weights


class _Moving(NamedTuple):
    lane_offsets: Number
    step_offsets: Number
    tasks: Number
    vectors: Number
    steps: Number


def _moving_plan(places: Places) -> _Moving:
    tasks = parts(places.vectors * places.steps * places.lanes, _MOVED_WORDS)
    return _Moving(places.lane_offsets, places.step_offsets, tasks, places.vectors, places.steps)


def plan_sliding(strips: Strips, curve: str, target: Target) -> Step:
    (pattern, walk, places), dtype = strips, strips.places.filter.dtype
    moving, pack = _moving_plan(places), _moving_kernel(pattern.lanes, dtype, True, target)
    form = Format(places, walk.vectors * walk.vector_words, pack, moving.tasks, moving)
    return Step(_kernel(pattern, dtype, curve, target), strips.tasks, form, 0, walk)


def plan_sliding_gradient(strips: Strips, target: Target) -> Method:
    """It declines if a sum is not finite, which padding may have caused."""
    (pattern, walk, places), tasks, dtype = strips, strips.tasks, strips.places.filter.dtype
    launch = _gradient_kernel(pattern, dtype, target)
    moving, add_parts = _moving_plan(places), _moving_kernel(pattern.lanes, dtype, False, target)

    def launches(factors: Buffer, source: Buffer, result: Buffer) -> list[Launch]:
        sums = WorkingBuffer(walk.splits * walk.vectors * walk.vector_words)
        return [
            Launch(launch, (tasks, source, sums, factors, *walk)),
            Launch(add_parts, (moving.tasks, result, sums, *moving, walk.splits)),
        ]

    return launches


@functools.cache
def _moving_kernel(
    lanes: int, dtype: torch.dtype, packs: bool, target: Target
) -> Callable[..., None]:
    """Packs a weight, or else adds up copies of a packed one and unpacks their sum."""
    kernel = Kernel(target)
    weight, vectors = declare_tensor(kernel, dtype), kernel.pointer("float")
    lane_offsets, step_offsets, tasks, count, steps = declare(kernel, _Moving)
    probe = kernel.variable(kernel.constant(0, "float", lanes))
    with kernel.loop(count * kernel.first // tasks, count * kernel.last // tasks) as vector:
        rows = [weight.starting_at(offset, 0) for offset in look_up(lane_offsets, vector, lanes)]
        with kernel.loop(0, steps) as step:
            (offset,) = look_up(step_offsets, step)
            place = vectors + (vector * steps + step) * lanes
            if packs:
                for lane, row in enumerate(rows):
                    kernel.store(place + lane, row.load(offset, 0))
            else:
                total = kernel.variable(kernel.load(place, lanes))
                copies = kernel.integer()  # a last argument, which packing does not take
                with kernel.loop(1, copies) as copy:
                    total.set(
                        total.get() + kernel.load(place + copy * count * steps * lanes, lanes)
                    )
                probe.set(kernel.fma(total.get(), 0.0, probe.get()))
                for lane, row in enumerate(rows):
                    row.store(offset, 0, kernel.extract(total.get(), lane))
    fail_unless_finite(kernel, probe.get())
    return compile_kernel(kernel)


class _Strip(NamedTuple):
    line: Value  # its offset in the result
    column: Value
    first_row: Value
    rows: Value
    upcoming: Value  # in the lowest source line, what a later strip will read


class _Walker:
    """Declares a `Walk` as a kernel's next arguments, and emits its loops."""

    def __init__(self, kernel: Kernel, pattern: Pattern, source: Matrix) -> None:
        self.kernel, self.pattern, self.source = kernel, pattern, source
        self.walk = declare(kernel, Walk)
        self.zeros = kernel.cast("inttoptr", self.walk.zeros, "ptr")
        self._columns = [column for column, _ in pattern.uses]
        self._columns += self._columns[-1:] * (-len(self._columns) % 4)
        self._pointers = kernel.local("i64", pattern.rows * len(self._columns))

    @contextmanager
    def tasks(self) -> Iterator[tuple[Value, Value, Value]]:
        """Yields the number of a split, and the range of a block of vectors."""
        kernel, walk = self.kernel, self.walk
        blocks = parts(walk.vectors, walk.block_vectors)
        with kernel.loop(kernel.first, kernel.last) as task:
            first = task % blocks * walk.block_vectors
            yield task // blocks, first, kernel.minimum(first + walk.block_vectors, walk.vectors)

    @contextmanager
    def strips(self, split: Value) -> Iterator[_Strip]:
        kernel, walk = self.kernel, self.walk
        first, last = (walk.strips * n // walk.splits for n in (split, split + 1))
        with kernel.loop(first // walk.line_strips, parts(last, walk.line_strips)) as number:
            image, line = number // walk.height, number % walk.height
            (first_row, within), (last_row, _) = (
                look_up(walk.line_table, n, 2) for n in (line, line + 1)
            )
            lowest, _ = look_up(walk.row_table, last_row - 1, 2)
            start, offset = number * walk.line_strips, image * walk.image_stride + within
            with kernel.loop(
                kernel.maximum(first - start, 0), kernel.minimum(last - start, walk.line_strips)
            ) as n:
                origin = n * walk.source_advance
                ahead = (origin + 2 * len(self._columns)) * walk.source_pixel + _AHEAD
                upcoming = self.source.at(image * walk.source_image + lowest, ahead)
                strip = _Strip(
                    offset, n * self.pattern.pixels, first_row, last_row - first_row, upcoming
                )
                self._point_at_sources(strip, image, origin)
                yield strip

    def _point_at_sources(self, strip: _Strip, image: Value, origin: Value) -> None:
        kernel, walk, size = self.kernel, self.walk, self.source.dtype.itemsize
        columns = kernel.constant(self._columns) + origin
        inside = kernel.compare("ult", columns, walk.source_width)
        offsets = kernel.constant(self._columns) * (walk.source_pixel * size)
        first = self.source.at(image * walk.source_image, origin * walk.source_pixel)
        with kernel.loop(0, strip.rows) as row:
            line, _ = look_up(walk.row_table, strip.first_row + row, 2)
            addresses = offsets + kernel.cast("ptrtoint", first + line, "i64")
            kernel.store(
                self._pointers + row * len(self._columns),
                kernel.select(inside, addresses, walk.zeros),
            )

    def prefetch(self, strip: _Strip, vector: Value, result: Matrix, write: bool) -> None:
        """Vectors take turns to fetch a later strip's memory, in the order of its addresses."""
        kernel, walk, pattern = self.kernel, self.walk, self.pattern
        line = 64 // result.dtype.itemsize
        for row in range(pattern.new_rows):
            start = strip.upcoming + (vector * pattern.new_elements - walk.source_line * row)
            for offset in range(0, pattern.new_elements, line):
                kernel.prefetch(start + offset, level=2)
        count = pattern.pixels * pattern.lanes
        start = result.at(strip.line, (strip.column + pattern.pixels) * walk.pixel_stride + _AHEAD)
        for offset in range(0, count, line):
            kernel.prefetch(start + (vector * count + offset), write=write, level=2)

    def slide(
        self,
        strip: _Strip,
        weights: Value,
        source_channel: Value,
        body: Callable[[Value, Iterator[tuple[Value, int, int]]], None],
    ) -> None:
        """Emit `body(weights, uses)` for each row of taps and summed channel.

        The uses are (source vector, pixel, tap), and load their vectors as they are iterated.
        """
        kernel, pattern = self.kernel, self.pattern
        step_words = pattern.taps * pattern.lanes
        with kernel.loop(0, strip.rows) as row:
            _, offset = look_up(self.walk.row_table, strip.first_row + row, 2)
            pointers = (self._pointers + row * len(self._columns)).pointing_to("ptr")
            for n in range(pattern.shuffles):
                body(weights + offset + n * step_words, self._uses(pointers, source_channel, n))
            if not pattern.shuffles:
                with kernel.loop(0, self.walk.summed) as channel:
                    body(
                        weights + offset + channel * step_words,
                        self._uses(pointers, source_channel + channel, 0),
                    )

    def _uses(self, pointers: Value, channel: Value, pick: int) -> Iterator[tuple[Value, int, int]]:
        kernel, pattern = self.kernel, self.pattern
        lanes, group_lanes, shuffles = pattern.lanes, pattern.group_lanes, pattern.shuffles
        picks = [lane // group_lanes * shuffles + pick for lane in range(lanes)]
        for position, (_, pairs) in enumerate(pattern.uses):
            pixel = at_address(self.source, kernel.load(pointers + position))
            if shuffles:
                values = kernel.shuffle(
                    pixel.load(0, channel, lanes // group_lanes * shuffles), None, picks
                )
            else:
                values = kernel.splat(pixel.load(0, channel), lanes)
            for result, tap in pairs:
                yield values, result, tap


@functools.cache
def _kernel(
    pattern: Pattern, dtype: torch.dtype, curve: str, target: Target
) -> Callable[..., None]:
    kernel = Kernel(target)
    source, weights = declare_tensor(kernel, dtype), kernel.pointer("float")
    kernel.pointer("float")  # the scratch that every `Step` passes, which this one does not need
    writer, walker = Writer(kernel, dtype, curve), _Walker(kernel, pattern, source)
    walk, lanes = walker.walk, pattern.lanes
    with walker.tasks() as (split, first, last), walker.strips(split) as strip:
        # Pixels past the edge go to the last place inside it, where the right one then follows.
        columns = [
            kernel.minimum(strip.column + n, walk.width - 1)
            for n in reversed(range(pattern.pixels))
        ]
        pixels = [strip.line + column * walk.pixel_stride for column in columns]
        with kernel.loop(first, last) as vector:
            channel, source_channel = look_up(walk.vector_table, vector, 2)
            walker.prefetch(strip, vector, writer.result, write=True)
            sums = [kernel.variable(kernel.constant(0, "float", lanes)) for _ in pixels]

            def multiply(taps: Value, uses: Iterator[tuple[Value, int, int]]) -> None:
                factor = functools.cache(lambda tap: kernel.load(taps + tap * lanes, lanes))
                for values, pixel, tap in uses:
                    sums[pixel].set(kernel.fma(values, factor(tap), sums[pixel].get()))

            walker.slide(strip, weights + vector * walk.vector_words, source_channel, multiply)
            writer.write(pixels, [channel], [[total.get()] for total in reversed(sums)])
    return compile_kernel(kernel)


@functools.cache
def _gradient_kernel(pattern: Pattern, dtype: torch.dtype, target: Target) -> Callable[..., None]:
    kernel = Kernel(target)
    source = declare_tensor(kernel, dtype)
    copies = kernel.pointer("float")
    tensor = declare_tensor(kernel, dtype)
    walker = _Walker(kernel, pattern, source)
    walk, lanes = walker.walk, pattern.lanes
    with walker.tasks() as (split, first, last):
        sums = copies + split * walk.vectors * walk.vector_words
        with kernel.loop(first * walk.vector_words, last * walk.vector_words, lanes) as at:
            kernel.store(sums + at, kernel.constant(0, "float", lanes))
        with walker.strips(split) as strip:
            columns = [strip.column + n for n in range(pattern.pixels)]
            pixels = [
                kernel.select(
                    n < walk.width, tensor.at(strip.line, n * walk.pixel_stride), walker.zeros
                )
                for n in columns
            ]
            with kernel.loop(first, last) as vector:
                channel, source_channel = look_up(walk.vector_table, vector, 2)
                walker.prefetch(strip, vector, tensor, write=False)
                factors = [at_address(tensor, pixel).load(0, channel, lanes) for pixel in pixels]
                add = functools.partial(_add_products, factors)
                walker.slide(strip, sums + vector * walk.vector_words, source_channel, add)
    return compile_kernel(kernel)


def _add_products(
    factors: Sequence[Value], sums: Value, uses: Iterator[tuple[Value, int, int]]
) -> None:
    """A strip is summed on its own first, which rounds less and does not wait for memory."""
    kernel, lanes = sums.function, factors[0].lanes
    totals: dict[int, Value] = {}
    for values, pixel, tap in uses:
        factor = factors[pixel]
        totals[tap] = kernel.fma(values, factor, totals[tap]) if tap in totals else values * factor
    for tap, total in totals.items():
        kernel.store(sums + tap * lanes, kernel.load(sums + tap * lanes, lanes) + total)
