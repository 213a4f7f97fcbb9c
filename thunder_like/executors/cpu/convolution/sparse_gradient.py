"""A weight's gradient that skips the zeros of the input: see Note [Skipping zeros].

Here a panel is the result's gradient at some pixels, and each channel of a tap has a row of sums.
Splits of the pixels keep their sums as [split][panel][row][column], and a second launch adds those
in order and transposes them.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution import sparsity
from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    look_up,
)
from thunder_like.executors.cpu.convolution.sparsity import (
    CHANNEL_UNIT,
    DEPTH,
    Pixel,
    Pixels,
    pixel_at,
)
from thunder_like.executors.cpu.convolution.steps import Method
from thunder_like.executors.cpu.native import Kernel, Table, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, even_part, parts
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, Tile
from thunder_like.launch.plan import Buffer, Launch, WorkingBuffer
from thunder_like.launch.status import Status

_BLOCK_ROWS, _BLOCK_PANELS = 256, 4
_TASKS_PER_THREAD = 4
_SQUARE = 8  # the side of what is transposed at once


class _Record(NamedTuple):
    block_table: Number  # see `blocks_of`
    blocks: Number
    rows: Number
    panels: Number
    panel_splits: Number
    pixel_splits: Number
    row_table: Number  # the row for each offset in one filter of the weight


def plan_sparse_gradient(sweep: Sweep, tile: Tile, threads: int) -> Method:
    """`sweep` is the forward one, with the two gradients in place of its result and weight."""
    pixels, matrix, dtype = Pixels.of(sweep), sweep.filter, sweep.source.dtype
    blocks = sparsity.blocks_of(sweep, even_part(matrix.summed, _BLOCK_ROWS, CHANNEL_UNIT))
    panels, steps = matrix.results // tile.columns, parts(pixels.total, DEPTH)
    panel_splits = parts(panels, _BLOCK_PANELS)
    pieces, wanted = len(blocks) * panel_splits, threads * _TASKS_PER_THREAD
    pixel_splits = 1 if threads == 1 or pieces % threads == 0 else min(parts(wanted, pieces), steps)
    places = [at + n * matrix.summed_stride for *_, at in sweep.taps for n in range(matrix.summed)]
    rows = Table(sorted(range(len(places)), key=places.__getitem__))
    table = Table(itertools.chain(*blocks))
    record = _Record(table, len(blocks), len(places), panels, panel_splits, pixel_splits, rows)
    numbers = *pixels, *Slices.of(sweep), *record
    multiply, finish = _kernel(tile, dtype), _finishing_kernel(tile, dtype)

    def launches(gradient: Buffer, x: Buffer, result: Buffer) -> list[Launch]:
        sums = WorkingBuffer(pixel_splits * len(places) * matrix.results)
        return [
            sparsity.sampling(x, tile.target),
            Launch(multiply, (pieces * pixel_splits, gradient, x, sums, *numbers)),
            Launch(finish, (panels * record.rows // CHANNEL_UNIT, sums, result, *record)),
        ]

    return launches


@functools.cache
def _kernel(tile: Tile, dtype: torch.dtype) -> Callable[..., None]:
    return compile_kernel(_Builder(tile, dtype).build(), dynamic=True)


class _Builder:
    def __init__(self, tile: Tile, dtype: torch.dtype) -> None:
        self.kernel = kernel = Kernel(tile.target)
        self.tile = tile
        self.gradient = declare_tensor(kernel, dtype)
        self.x = declare_tensor(kernel, dtype)
        self.sums = kernel.pointer("float")
        self.pixels, self.slices = declare(kernel, Pixels), declare(kernel, Slices)
        self.record = declare(kernel, _Record)
        self.table = kernel.local("i64", 2 * DEPTH * len(Pixel._fields))
        # [channel // 16][pixel][channel % 16]
        self.factors = kernel.local("float", _BLOCK_ROWS * DEPTH)
        self.masks = kernel.local("i32", 2 * _BLOCK_ROWS)  # the low halves, then the high ones
        self.panel = kernel.local("float", DEPTH * tile.columns)
        self.probe = kernel.variable(kernel.constant(0, "i32", tile.lanes))

    def build(self) -> Kernel:
        kernel, record, total = self.kernel, self.record, self.pixels.total
        with kernel.loop(kernel.first, kernel.last) as task:
            block = look_up(record.block_table, task % record.blocks, 6)
            rest = task // record.blocks
            part, split = rest % record.panel_splits, rest // record.panel_splits
            first, last = (record.panels * n // record.panel_splits for n in (part, part + 1))
            begin, end = (total * n // record.pixel_splits for n in (split, split + 1))
            step = parts(end - begin, parts(end - begin, DEPTH))
            with kernel.loop(begin, end, step) as start:
                count = kernel.minimum(end - start, step)
                self.pixels.tabulate(kernel, self.slices, start, 2 * count, self.table)
                self._gather(block, count)
                with kernel.loop(first, last) as panel:
                    self._pack(panel, count)
                    row = (split * record.panels + panel) * record.rows + block[-1]
                    self._multiply(block, count, (first, panel, last), row, start > begin)
        kernel.fail_if(kernel.any(self.probe.get().differs(0)), Status.NOT_FINITE)
        return kernel

    def _gather(self, block: list[Value], count: Value) -> None:
        """Copy a block of each pixel's channels, and note in which pixels each is not zero."""
        kernel, lanes, (*tap, offset, channels, _) = self.kernel, self.tile.lanes, block
        starts = range(0, CHANNEL_UNIT, lanes)
        with kernel.loop(0, 2) as half, kernel.loop(0, channels, CHANNEL_UNIT) as channel:
            masks = [kernel.variable(kernel.constant(0, "i32", lanes)) for _ in starts]
            with kernel.loop(half * 32, kernel.minimum(half * 32 + 32, count)) as row:
                pixel = pixel_at(self.table, row)
                bit = kernel.cast("trunc", kernel.constant(1) << (row & 31), "i32")
                with kernel.when(self.pixels.is_inside(self.slices, pixel, tap)):
                    for start, mask in zip(starts, masks, strict=True):
                        values = self.x.load(pixel.source + offset, channel + start, lanes)
                        line, inside = divmod(start, LINE_WORDS)
                        place = channel * DEPTH + (row + line * DEPTH) * LINE_WORDS + inside
                        kernel.store(self.factors + place, values)
                        mask.set(mask.get() | kernel.select(values.differs(0.0), bit, 0))
            for start, mask in zip(starts, masks, strict=True):
                kernel.store(self.masks + (half * _BLOCK_ROWS + channel + start), mask.get())

    def _pack(self, panel: Value, count: Value) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(0, count) as row:
            first = pixel_at(self.table, row).result + panel * tile.columns
            starts = range(0, tile.columns, tile.lanes)
            values = [self.gradient.load(first, start, tile.lanes) for start in starts]
            tile.store(self.panel + row * tile.columns, 0, [values])
            flaws = [kernel.bitcast(value - value, "i32") for value in values]
            self.probe.set(functools.reduce(operator.or_, flaws, self.probe.get()))

    def _multiply(
        self,
        block: list[Value],
        count: Value,
        panels: tuple[Value, ...],
        origin: Value,
        adds: Value,
    ) -> None:
        """Meanwhile the next panel arrives, and after the last one the next pixels too."""
        kernel, tile = self.kernel, self.tile
        (*_, offset, channels, _), (first, panel, last) = block, panels
        ends = (panel + 1).equals(last)
        following = kernel.select(ends, first, panel + 1) * tile.columns
        with kernel.loop(0, channels) as row:
            with kernel.when(row < count):
                pixel = pixel_at(self.table, row + kernel.select(ends, count, 0))
                sparsity.prefetch(self.gradient.at(pixel.result, following), tile.columns)
                with kernel.loop(0, kernel.select(ends, channels, 0), CHANNEL_UNIT) as channel:
                    sparsity.prefetch(self.x.at(pixel.source + offset, channel), CHANNEL_UNIT)
            halves = [kernel.load(self.masks + (row + start)) for start in (0, _BLOCK_ROWS)]
            low, high = (kernel.cast("zext", half, "i64") for half in halves)
            factors = self.factors + ((row & -LINE_WORDS) * DEPTH + (row & LINE_WORDS - 1))
            totals = sparsity.multiply(tile, low | high << 32, factors, LINE_WORDS, [self.panel])
            tile.accumulate(self.sums + (origin + row) * tile.columns, 0, [totals], adds)


@functools.cache
def _finishing_kernel(tile: Tile, dtype: torch.dtype) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    sums = kernel.pointer("float")
    result = declare_tensor(kernel, dtype)
    record = declare(kernel, _Record)
    units, split_words = record.rows // CHANNEL_UNIT, record.panels * record.rows * tile.columns
    with (
        kernel.loop(kernel.first, kernel.last) as task,
        kernel.loop(0, tile.columns, _SQUARE) as column,
    ):
        panel, first = task // units, task % units * CHANNEL_UNIT
        with kernel.loop(first, first + CHANNEL_UNIT, _SQUARE) as offset:
            rows = look_up(record.row_table, offset // _SQUARE, _SQUARE)
            places = [sums + (panel * record.rows + row) * tile.columns + column for row in rows]
            totals = [kernel.variable(kernel.load(place, _SQUARE)) for place in places]
            with kernel.loop(split_words, record.pixel_splits * split_words, split_words) as split:
                for total, place in zip(totals, places, strict=True):
                    total.set(total.get() + kernel.load(place + split, _SQUARE))
            for n, values in enumerate(kernel.transpose([total.get() for total in totals])):
                result.store((panel * tile.columns + column + n) * record.rows, offset, values)
    return compile_kernel(kernel, grain=4)
