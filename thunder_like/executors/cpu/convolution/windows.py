"""Splits a sweep into windows of pixels, and copies what a window reads into a thread's cache.

Note [Staging]
Kernels never test for borders. Where a sweep has padding, or its source is not float32 with
adjacent channels, each window first gets a private copy of its source that is. Lines are numbered
through the whole batch, so a window may span images. Each tap in depth has a copy of its own.
"""

from __future__ import annotations

from typing import NamedTuple

from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import in_vectors
from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix

_SPARE_OFFSETS = 16  # a table of offsets repeats its last entry, for whole tiles and prefetching
_SPARE_WORDS = 64  # vectors may run past the last staged channel


class Window(NamedTuple):
    line: Value
    lines: Value
    column: Value
    columns: Value


class Windows(NamedTuple):
    """The pixels of a result. `source_*` are the strides of where their first taps lie."""

    lines: Number
    height: Number
    width: Number
    window_lines: Number
    window_width: Number
    source_line: Number
    source_pixel: Number
    result_line: Number
    result_pixel: Number

    @staticmethod
    def over(sweep: Sweep, lines: int, width: int, staging: Staging | None) -> Windows:
        down, across = sweep.down, sweep.across
        line, pixel = sweep.source.strides[3:]
        if staging:
            line, pixel = staging.staged_line, staging.channels
        sizes = sweep.images * down.length, down.length, across.length, lines, width
        strides = line * down.step, pixel * across.step, down.result_stride, across.result_stride
        return Windows(*sizes, *strides)

    @property
    def total(self) -> Number:
        return parts(self.lines, self.window_lines) * parts(self.width, self.window_width)

    @property
    def table_words(self) -> Number:
        """The room that one table of offsets takes, in whole cache lines."""
        return (self.window_lines * self.window_width + _SPARE_OFFSETS + 7 & -8) * 2

    def at(self, kernel: Kernel, number: Value) -> Window:
        across = parts(self.width, self.window_width)
        line, column = number // across * self.window_lines, number % across * self.window_width
        lines = kernel.minimum(self.window_lines, self.lines - line)
        return Window(line, lines, column, kernel.minimum(self.window_width, self.width - column))

    def tabulate(
        self, kernel: Kernel, slices: Slices, window: Window, sources: Value, results: Value
    ) -> Value:
        """Write each pixel's offset in the source and in the result, and return their count."""
        with kernel.loop(0, window.lines) as line:
            image, down = (window.line + line) // self.height, (window.line + line) % self.height
            source = slices.source(image)[0] + down * self.source_line
            result = slices.result(image) + down * self.result_line
            row = line * window.columns - window.column
            with kernel.loop(window.column, window.column + window.columns) as across:
                kernel.store(sources + row + across, source + across * self.source_pixel)
                kernel.store(results + row + across, result + across * self.result_pixel)
        count = window.lines * window.columns
        for table in (sources, results):
            kernel.store(
                table + count, kernel.splat(kernel.load(table + (count - 1)), _SPARE_OFFSETS)
            )
        return count


class Staging(NamedTuple):
    """See Note [Staging]."""

    channels: Number
    height: Number
    width: Number
    channel_stride: Number
    line_stride: Number
    pixel_stride: Number
    top: Number
    left: Number
    step_down: Number
    step_across: Number
    reach_down: Number
    reach_across: Number
    result_height: Number
    staged_line: Number  # a stride

    @staticmethod
    def of(sweep: Sweep, window_width: int) -> Staging:
        source, down, across = sweep.source, sweep.down, sweep.across
        _, channel, _, line, pixel = source.strides
        strides = 1 if source.has_adjacent_channels else channel, line, pixel
        moves = down.origin, across.origin, down.step, across.step, down.reach, across.reach
        staged_line = across.extent(window_width) * source.shape[1]
        sizes = source.shape[1], *source.shape[3:]
        return Staging._make((*sizes, *strides, *moves, down.length, staged_line))

    @property
    def staged_height(self) -> Number:
        return (self.result_height - 1) * self.step_down + self.reach_down

    def staged(self, slices: Slices) -> Slices:
        """Where the images would lie, if one copy had them all."""
        image = self.staged_height * self.staged_line
        return slices._replace(
            step=1, origin=0, source_slice=image, source_volume=slices.length * image
        )

    def words(self, lines: int) -> int:
        """Room for any window of that many lines, in whole cache lines."""
        crossings = parts(lines - 1, self.result_height) if self.result_height % lines else 0
        extra = crossings * max(self.reach_down - self.step_down, 0)
        staged_lines = (lines - 1) * self.step_down + self.reach_down + extra
        words: int = staged_lines * self.staged_line + _SPARE_WORDS + 15 & -16
        return words

    def copy(
        self, kernel: Kernel, source: Matrix, slices: Slices, window: Window, staged: Matrix
    ) -> Value:
        """Stage a window, and return the pointer that the offsets of `Windows` count from.

        `staged` has a row for each tap in depth.
        """
        first, last = (
            line // self.result_height * self.staged_height
            + line % self.result_height * self.step_down
            for line in (window.line, window.line + window.lines - 1)
        )
        start = window.column * self.step_across
        pixels = (window.columns - 1) * self.step_across + self.reach_across
        with kernel.loop(0, slices.taps) as tap, kernel.loop(first, last + self.reach_down) as line:
            target = Matrix(staged.at(tap, (line - first) * self.staged_line), staged.dtype, 1)
            self.copy_line(kernel, source, slices, line, tap, start + self.left, pixels, target)
        return staged.at(0, -first * self.staged_line - start * self.channels)

    def copy_line(
        self,
        kernel: Kernel,
        source: Matrix,
        slices: Slices,
        line: Value,
        tap: Value | int,
        left: Value,
        pixels: Value,
        target: Matrix,
    ) -> None:
        image, has_image = slices.source(line // self.staged_height, tap)
        down = line % self.staged_height + self.top
        start = kernel.minimum(kernel.maximum(-left, 0), pixels)
        stop = kernel.maximum(kernel.minimum(self.width - left, pixels), start)
        stop = kernel.select(has_image & kernel.compare("ult", down, self.height), stop, start)
        with kernel.loop(0, 2) as side:
            begin, end = kernel.select(side > 0, stop, 0), kernel.select(side > 0, pixels, start)

            def clear(at: Value, lanes: int) -> None:
                target.store(begin * self.channels, at, kernel.constant(0, "float", lanes))

            in_vectors(kernel, (end - begin) * self.channels, clear)
        source = source.starting_at(image + down * self.line_stride, left * self.pixel_stride)
        with kernel.when(self.channel_stride.equals(1)) as otherwise:
            whole = self.pixel_stride.equals(self.channels)
            run = kernel.select(whole, kernel.maximum(stop - start, 1), 1)
            with kernel.loop(start, stop, run) as pixel:
                read, write = pixel * self.pixel_stride, pixel * self.channels

                def move(at: Value, lanes: int) -> None:
                    target.store(write, at, source.load(read, at, lanes))

                in_vectors(kernel, run * self.channels, move)
            otherwise()
            with kernel.loop(0, self.channels) as channel, kernel.loop(start, stop) as pixel:
                value = source.load(pixel * self.pixel_stride, channel * self.channel_stride)
                target.store(pixel * self.channels, channel, value)


def window_size(sweep: Sweep, most: int, unit: int = 1) -> tuple[int, int]:
    """The lines and the width of windows of at most about `most` pixels.

    It aims at equal windows whose pixels are nearly a multiple of `unit`.
    """
    lines, width = sweep.images * sweep.down.length, sweep.across.length
    fewest_lines = min(lines, 2 * sweep.down.reach - 1)  # or most of a staged copy is overlap
    if width * fewest_lines > most and width > 8 * unit:
        pieces = parts(width, max(most // fewest_lines, 8 * unit))
        width = min(parts(parts(width, pieces), unit) * unit, width)
    tallest = parts(lines, parts(lines, max(most // width, 1)))

    def cost(height: int) -> float:
        covered: float = parts(lines, height) * (parts(height * width, unit) + 0.5)
        return covered

    return min(range(tallest, max(tallest - unit, tallest // 2), -1), key=cost), width
