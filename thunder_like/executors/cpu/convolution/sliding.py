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
    working_memory,
)
from thunder_like.executors.cpu.convolution.steps import Step
from thunder_like.executors.cpu.convolution.strips import MOST_TAPS, Pattern, Places, Strips, Walk
from thunder_like.executors.cpu.convolution.weights import Format
from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix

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


def plan_sliding_gradient(strips: Strips, target: Target) -> Callable[..., None]:
    """The function raises IndexError if a sum is not finite, which padding may have caused."""
    (pattern, walk, places), tasks, dtype = strips, strips.tasks, strips.places.filter.dtype
    launch = _gradient_kernel(pattern, dtype, target)
    moving, add_parts = _moving_plan(places), _moving_kernel(pattern.lanes, dtype, False, target)

    def run(factors: torch.Tensor, source: torch.Tensor, result: torch.Tensor) -> None:
        sums, _ = working_memory(walk.splits * walk.vectors * walk.vector_words, 0)
        launch(tasks, source, sums, factors, *walk)
        add_parts(moving.tasks, result, sums, *moving, walk.splits)

    return run


@functools.cache
def _moving_kernel(
    lanes: int, dtype: torch.dtype, packs: bool, target: Target
) -> Callable[..., None]:
    """Packs a weight, or else adds up copies of a packed one and unpacks their sum."""
    k = Kernel(target)
    weight, vectors = declare_tensor(k, dtype), k.pointer("float")
    lane_offsets, step_offsets, tasks, count, steps = declare(k, _Moving)
    probe = k.variable(k.constant(0, "float", lanes))
    with k.loop(count * k.first // tasks, count * k.last // tasks) as vector:
        rows = [weight.starting_at(offset, 0) for offset in look_up(lane_offsets, vector, lanes)]
        with k.loop(0, steps) as step:
            (offset,) = look_up(step_offsets, step)
            place = vectors + (vector * steps + step) * lanes
            if packs:
                for lane, row in enumerate(rows):
                    k.store(place + lane, row.load(offset, 0))
            else:
                total = k.variable(k.load(place, lanes))
                with k.loop(1, k.integer()) as copy:
                    total.set(total.get() + k.load(place + copy * count * steps * lanes, lanes))
                probe.set(k.fma(total.get(), 0.0, probe.get()))
                for lane, row in enumerate(rows):
                    row.store(offset, 0, k.extract(total.get(), lane))
    fail_unless_finite(k, probe.get())
    return compile_kernel(k)


class _Strip(NamedTuple):
    line: Value  # its offset in the result
    column: Value
    first_row: Value
    rows: Value
    upcoming: Value  # in the lowest source line, what a later strip will read


class _Walker:
    """Declares a `Walk` as a kernel's next arguments, and emits its loops."""

    def __init__(self, k: Kernel, pattern: Pattern, source: Matrix) -> None:
        self.k, self.pattern, self.source = k, pattern, source
        self.walk = declare(k, Walk)
        self.zeros = k.cast("inttoptr", self.walk.zeros, "ptr")
        self._columns = [column for column, _ in pattern.uses]
        self._columns += self._columns[-1:] * (-len(self._columns) % 4)
        self._pointers = k.stack("i64", MOST_TAPS * len(self._columns))

    @contextmanager
    def tasks(self) -> Iterator[tuple[Value, Value, Value]]:
        """Yields the number of a split, and the range of a block of vectors."""
        k, walk = self.k, self.walk
        blocks = parts(walk.vectors, walk.block_vectors)
        with k.loop(k.first, k.last) as task:
            first = task % blocks * walk.block_vectors
            yield task // blocks, first, k.minimum(first + walk.block_vectors, walk.vectors)

    @contextmanager
    def strips(self, split: Value) -> Iterator[_Strip]:
        k, walk = self.k, self.walk
        first, last = (walk.strips * n // walk.splits for n in (split, split + 1))
        with k.loop(first // walk.line_strips, parts(last, walk.line_strips)) as number:
            image, line = number // walk.height, number % walk.height
            (first_row,), (last_row,) = (look_up(walk.line_table, n) for n in (line, line + 1))
            lowest, _ = look_up(walk.row_table, last_row - 1, 2)
            start, offset = (
                number * walk.line_strips,
                image * walk.image_stride + line * walk.line_stride,
            )
            with k.loop(
                k.maximum(first - start, 0), k.minimum(last - start, walk.line_strips)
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
        k, walk, size = self.k, self.walk, self.source.dtype.itemsize
        columns = k.constant(self._columns) + origin
        inside = k.compare("ult", columns, walk.source_width)
        offsets = k.constant(self._columns) * (walk.source_pixel * size)
        first = self.source.at(image * walk.source_image, origin * walk.source_pixel)
        with k.loop(0, strip.rows) as row:
            line, _ = look_up(walk.row_table, strip.first_row + row, 2)
            addresses = offsets + k.cast("ptrtoint", first + line, "i64")
            k.store(
                self._pointers + row * len(self._columns), k.select(inside, addresses, walk.zeros)
            )

    def prefetch(self, strip: _Strip, vector: Value, result: Matrix, write: bool) -> None:
        """Vectors take turns to fetch a later strip's memory, in the order of its addresses."""
        k, walk, pattern, line = self.k, self.walk, self.pattern, 64 // result.dtype.itemsize
        for row in range(pattern.new_rows):
            start = strip.upcoming + (vector * pattern.new_elements - walk.source_line * row)
            for offset in range(0, pattern.new_elements, line):
                k.prefetch(start + offset, level=2)
        count = pattern.pixels * pattern.lanes
        start = result.at(strip.line, (strip.column + pattern.pixels) * walk.pixel_stride + _AHEAD)
        for offset in range(0, count, line):
            k.prefetch(start + (vector * count + offset), write=write, level=2)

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
        k, pattern = self.k, self.pattern
        step_words = pattern.taps * pattern.lanes
        with k.loop(0, strip.rows) as row:
            _, offset = look_up(self.walk.row_table, strip.first_row + row, 2)
            pointers = (self._pointers + row * len(self._columns)).pointing_to("ptr")
            for n in range(pattern.shuffles):
                body(weights + offset + n * step_words, self._uses(pointers, source_channel, n))
            if not pattern.shuffles:
                with k.loop(0, self.walk.summed) as channel:
                    body(
                        weights + offset + channel * step_words,
                        self._uses(pointers, source_channel + channel, 0),
                    )

    def _uses(self, pointers: Value, channel: Value, pick: int) -> Iterator[tuple[Value, int, int]]:
        k, (_, _, uses, lanes, group_lanes, shuffles, *_) = self.k, self.pattern
        picks = [lane // group_lanes * shuffles + pick for lane in range(lanes)]
        for position, (_, pairs) in enumerate(uses):
            pixel = at_address(self.source, k.load(pointers + position))
            if shuffles:
                values = k.shuffle(
                    pixel.load(0, channel, lanes // group_lanes * shuffles), None, picks
                )
            else:
                values = k.splat(pixel.load(0, channel), lanes)
            for result, tap in pairs:
                yield values, result, tap


@functools.cache
def _kernel(
    pattern: Pattern, dtype: torch.dtype, curve: str, target: Target
) -> Callable[..., None]:
    k = Kernel(target)
    source, weights, _ = declare_tensor(k, dtype), k.pointer("float"), k.pointer("float")
    writer, walker = Writer(k, dtype, curve), _Walker(k, pattern, source)
    walk, lanes = walker.walk, pattern.lanes
    with walker.tasks() as (split, first, last), walker.strips(split) as strip:
        # Pixels past the edge go to the last place inside it, where the right one then follows.
        columns = [
            k.minimum(strip.column + n, walk.width - 1) for n in reversed(range(pattern.pixels))
        ]
        pixels = [strip.line + column * walk.pixel_stride for column in columns]
        with k.loop(first, last) as vector:
            channel, source_channel = look_up(walk.vector_table, vector, 2)
            walker.prefetch(strip, vector, writer.result, write=True)
            sums = [k.variable(k.constant(0, "float", lanes)) for _ in pixels]

            def multiply(taps: Value, uses: Iterator[tuple[Value, int, int]]) -> None:
                factor = functools.cache(lambda tap: k.load(taps + tap * lanes, lanes))
                for values, pixel, tap in uses:
                    sums[pixel].set(k.fma(values, factor(tap), sums[pixel].get()))

            walker.slide(strip, weights + vector * walk.vector_words, source_channel, multiply)
            writer.write(pixels, [channel], [[total.get()] for total in reversed(sums)])
    return compile_kernel(k)


@functools.cache
def _gradient_kernel(pattern: Pattern, dtype: torch.dtype, target: Target) -> Callable[..., None]:
    k = Kernel(target)
    source, copies, tensor = declare_tensor(k, dtype), k.pointer("float"), declare_tensor(k, dtype)
    walker = _Walker(k, pattern, source)
    walk, lanes = walker.walk, pattern.lanes
    with walker.tasks() as (split, first, last):
        sums = copies + split * walk.vectors * walk.vector_words
        with k.loop(first * walk.vector_words, last * walk.vector_words, lanes) as at:
            k.store(sums + at, k.constant(0, "float", lanes))
        with walker.strips(split) as strip:
            columns = [strip.column + n for n in range(pattern.pixels)]
            pixels = [
                k.select(n < walk.width, tensor.at(strip.line, n * walk.pixel_stride), walker.zeros)
                for n in columns
            ]
            with k.loop(first, last) as vector:
                channel, source_channel = look_up(walk.vector_table, vector, 2)
                walker.prefetch(strip, vector, tensor, write=False)
                factors = [at_address(tensor, pixel).load(0, channel, lanes) for pixel in pixels]
                add = functools.partial(_add_products, factors)
                walker.slide(strip, sums + vector * walk.vector_words, source_channel, add)
    return compile_kernel(k)


def _add_products(
    factors: Sequence[Value], sums: Value, uses: Iterator[tuple[Value, int, int]]
) -> None:
    """A strip is summed on its own first, which rounds less and does not wait for memory."""
    k, lanes = sums.function, factors[0].lanes
    totals: dict[int, Value] = {}
    for values, pixel, tap in uses:
        factor = factors[pixel]
        totals[tap] = k.fma(values, factor, totals[tap]) if tap in totals else values * factor
    for tap, total in totals.items():
        k.store(sums + tap * lanes, k.load(sums + tap * lanes, lanes) + total)
