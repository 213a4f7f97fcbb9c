"""A convolution that skips the zeros of its input: see Note [Skipping zeros]."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution import sparsity
from thunder_like.executors.cpu.convolution.epilogue import Writer
from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import declare, declare_tensor, look_up
from thunder_like.executors.cpu.convolution.sparsity import (
    CHANNEL_UNIT,
    DEPTH,
    Pixel,
    Pixels,
    pixel_at,
)
from thunder_like.executors.cpu.convolution.steps import Method, Step
from thunder_like.executors.cpu.convolution.weights import panel_format
from thunder_like.executors.cpu.native import Kernel, Table, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, balanced, even_part, parts
from thunder_like.executors.cpu.toolkit.tiles import Tile, usual_tile

_WINDOW_PIXELS = 128
_MOST_PANELS = 8  # whose partial sums a task keeps
_ROWS_AHEAD = 4
_TASKS_PER_THREAD = 8


class _Record(NamedTuple):
    block_table: Number  # see `blocks_of`
    blocks: Number
    depth: Number
    panels: Number
    splits: Number  # of the panels, for each window
    window: Number  # in pixels
    tasks: Number
    thread_words: Number


def plan_sparse(sweep: Sweep, curve: str, tile: Tile, threads: int) -> Method:
    pixels, panels = Pixels.of(sweep), sweep.filter.results // tile.columns
    blocks, window = sparsity.blocks_of(sweep, DEPTH), even_part(pixels.total, _WINDOW_PIXELS)
    windows = parts(pixels.total, window)
    splits = min(balanced(parts(panels, _MOST_PANELS), windows, threads), panels)
    tasks = min(windows * splits, threads * _TASKS_PER_THREAD)
    words = window * (DEPTH + parts(panels, splits) * tile.columns)
    table, depth = Table(itertools.chain(*blocks)), len(sweep.taps) * sweep.filter.summed
    record = _Record(table, len(blocks), depth, panels, splits, window, tasks, words)
    # In the panels of the methods that take over, so that a frozen weight has one copy for all.
    form = panel_format(sweep, usual_tile(tile.target), is_skipped=True)
    numbers = *pixels, *Slices.of(sweep), *record
    step = Step(_kernel(tile, sweep.source.dtype, curve), tasks, form, words, numbers)
    return lambda x, *rest: [sparsity.sampling(x, tile.target), *step(x, *rest)]


@functools.cache
def _kernel(tile: Tile, dtype: torch.dtype, curve: str) -> Callable[..., None]:
    return compile_kernel(_Builder(tile, dtype, curve).build(), dynamic=True)


class _Builder:
    def __init__(self, tile: Tile, dtype: torch.dtype, curve: str) -> None:
        self.kernel = kernel = Kernel(tile.target)
        self.tile, self.source = tile, declare_tensor(kernel, dtype)
        self.packed, scratch = kernel.pointer("float"), kernel.pointer("float")
        self.writer = Writer(kernel, dtype, curve)
        self.pixels, self.slices = declare(kernel, Pixels), declare(kernel, Slices)
        self.record = declare(kernel, _Record)
        self.factors = scratch + kernel.thread * self.record.thread_words
        self.partial = self.factors + self.record.window * DEPTH
        self.masks = kernel.local("i64", _WINDOW_PIXELS)
        self.table = kernel.local("i64", 2 * _WINDOW_PIXELS * len(Pixel._fields))

    def build(self) -> Kernel:
        kernel, record, total = self.kernel, self.record, self.pixels.total
        pieces = parts(total, record.window) * record.splits
        with kernel.loop(
            pieces * kernel.first // record.tasks, pieces * kernel.last // record.tasks
        ) as piece:
            start, split = piece // record.splits * record.window, piece % record.splits
            count = kernel.minimum(record.window, total - start)
            first, last = (record.panels * n // record.splits for n in (split, split + 1))
            ends_window = (split + 1).equals(record.splits)
            self.pixels.tabulate(kernel, self.slices, start, 2 * record.window, self.table)
            with kernel.loop(0, record.blocks) as block:
                self._gather(block, count)
                with kernel.loop(first, last) as panel:
                    self._multiply(block, count, (first, panel, last), ends_window)
        return kernel

    def _gather(self, block: Value, count: Value) -> None:
        """Copy a block of each pixel's channels, and note which are not zero."""
        kernel, lanes = self.kernel, self.tile.lanes
        *tap, offset, channels, _ = look_up(self.record.block_table, block, 6)
        with kernel.loop(0, count) as row:
            pixel, mask = pixel_at(self.table, row), kernel.variable(0)
            stop = kernel.select(self.pixels.is_inside(self.slices, pixel, tap), channels, 0)
            with kernel.loop(0, stop, CHANNEL_UNIT) as start:
                for at in (start + n for n in range(0, CHANNEL_UNIT, lanes)):
                    values = self.source.load(pixel.source + offset, at, lanes)
                    kernel.store(self.factors + row * DEPTH + at, values)
                    mask.set(mask.get() | kernel.bits(values.differs(0.0)) << at)
            kernel.store(self.masks + row, mask.get())

    def _multiply(
        self, block: Value, count: Value, panels: tuple[Value, ...], ends_window: Value
    ) -> None:
        """Meanwhile the next panel arrives, and after the last one the next block of the source."""
        kernel, tile, record, columns = self.kernel, self.tile, self.record, self.tile.columns
        first, panel, last = panels
        is_last, ends_block = (block + 1).equals(record.blocks), (panel + 1).equals(last)
        *_, depth = look_up(record.block_table, block, 6)
        *_, offset, _, next_depth = look_up(
            record.block_table, kernel.select(is_last, 0, block + 1), 6
        )
        width = usual_tile(tile.target).columns
        pieces = [record.depth * start for start in range(0, columns, width)]
        weights = self.packed + (panel * record.depth * columns + depth * width)
        restart = self.packed + (first * record.depth * columns + next_depth * width)
        next_weights = kernel.select(ends_block, restart, weights + record.depth * columns)
        next_rows = kernel.select(is_last & ends_window, record.window, 0)
        with kernel.loop(0, count) as row:
            with kernel.when(row < DEPTH):
                for piece in pieces:
                    sparsity.prefetch(next_weights + (piece + row * width), width)
            with kernel.when(ends_block):
                later = pixel_at(self.table, next_rows + row)
                sparsity.prefetch(self.source.at(later.source, offset), DEPTH)
            with kernel.when(is_last):
                ahead = pixel_at(self.table, row + _ROWS_AHEAD).result
                self.writer.prefetch([ahead], panel * columns, columns)
            mask, factors = kernel.load(self.masks + row), self.factors + row * DEPTH
            found = sparsity.multiply(tile, mask, factors, 1, [weights + n for n in pieces])
            sums = [*map(kernel.variable, found)]
            partial = self.partial + ((panel - first) * count + row) * columns
            with kernel.when(block > 0):
                for total, earlier in zip(sums, tile.load(partial, 0)[0], strict=True):
                    total.set(total.get() + earlier)
            values = [[total.get() for total in sums]]
            with kernel.when(is_last) as otherwise:
                channels = [panel * columns + start for start in range(0, columns, tile.lanes)]
                self.writer.write([pixel_at(self.table, row).result], channels, values)
                otherwise()
                tile.store(partial, 0, values)
