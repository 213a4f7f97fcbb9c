"""A sweep as a matrix product whose left rows are read in place, one tap after another.

The columns are result channels, in panels as wide as a tile. The depth is the summed channels of
every tap, in runs that are contiguous in the source. A block of the packed weight stays in the
second-level cache while the rows of one window pass by.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution.epilogue import Writer
from thunder_like.executors.cpu.convolution.geometry import Layout, Slices, Sweep, flattened
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    in_vectors,
    look_up,
)
from thunder_like.executors.cpu.convolution.steps import Step
from thunder_like.executors.cpu.convolution.weights import panel_format
from thunder_like.executors.cpu.convolution.windows import Staging, Window, Windows, window_size
from thunder_like.executors.cpu.native import Kernel, Table, Target, Value, compile_kernel
from thunder_like.executors.cpu.native.emitter import Variable
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.executors.cpu.toolkit.division import Number, balanced, even_part, parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.tiles import (
    LINE_WORDS,
    UNROLL,
    Sums,
    Tile,
    multiplies_pairs,
    usual_tile,
)

_BLOCK_DEPTH = 512
_BLOCK_WORDS = 48 << 10
_WINDOW_PIXELS = 288
_STAGED_WORDS = 40 << 10
_TASKS_PER_THREAD = 4
_SMALLEST_TASK = 1 << 17  # in multiplications


class _Blocks(NamedTuple):
    panel_table: Number  # rows of: offset in a source pixel, first channel, channel count
    run_table: Number  # rows of: offset from a pixel's first tap, words
    block_table: Number  # rows of: first run, last run + 1, first word of the depth
    panels: Number
    blocks: Number
    depth: Number
    workers: Number
    block_depth: Number  # the most
    splits: Number  # of the panels, among the tasks of one window
    block_panels: Number
    source_start: Number
    staged_words: Number  # for each tap in depth, or zero if the source is read in place
    thread_words: Number


def plan_direct(sweep: Sweep, curve: str, target: Target, threads: int) -> Step:
    pairs = can_pair(sweep, target)
    tile = usual_tile(target, pairs)
    form = panel_format(sweep, tile)
    sweep = flattened(_in_words(sweep) if pairs else sweep)
    source = sweep.source
    in_place = source.dtype == torch.float32 and source.has_adjacent_channels
    staged = bool(sweep.taps) and (sweep.needs_padding or not in_place)
    panels = _panels(sweep, tile)
    lines, width, splits = _split(sweep, tile, len(panels), staged, threads)
    staging = Staging.of(sweep, width)
    windows = Windows.over(sweep, lines, width, staging if staged else None)
    slices, staged_words = Slices.of(sweep), staging.words(lines) if staged else 0
    strides = source.strides[2] * slices.gap, *source.strides[3:]
    layer, line, pixel = (staged_words, staging.staged_line, source.shape[1]) if staged else strides
    blocks = _blocks(sweep, layer, line, pixel)
    depths = [sum(words for _, words in block) for block in blocks]
    block_panels = even_part(
        parts(len(panels), splits), _BLOCK_WORDS // (max(*depths, 1) * tile.columns)
    )
    runs = list(itertools.accumulate(map(len, blocks), initial=0))
    block_rows = zip(runs, runs[1:], itertools.accumulate(depths, initial=0), strict=False)
    partial_tiles = parts(lines * width, tile.rows) * block_panels if len(blocks) > 1 else 0
    words = 2 * windows.table_words + slices.taps * staged_words
    words += partial_tiles * tile.rows * tile.columns
    record = _Blocks(
        panel_table=Table(itertools.chain(*panels)),
        run_table=Table(itertools.chain(*itertools.chain(*blocks))),
        block_table=Table(itertools.chain(*block_rows)),
        panels=len(panels),
        blocks=len(blocks),
        depth=sum(depths),
        block_depth=max(depths),
        workers=min(threads, windows.total * splits),
        splits=splits,
        block_panels=block_panels,
        source_start=sweep.down.origin * line + sweep.across.origin * pixel,
        staged_words=staged_words,
        thread_words=words,
    )
    launch = _kernel(tile, source.dtype, sweep.result.dtype, curve)
    numbers = *windows, *staging, *slices, *(staging.staged(slices) if staged else slices), *record
    return Step(launch, record.workers, form, words, numbers)


def can_pair(sweep: Sweep, target: Target) -> bool:
    source = sweep.source
    volume, channel, *strides = source.strides
    even = not any(number % 2 for number in (sweep.filter.summed, volume, *strides))
    return source.dtype == torch.bfloat16 and multiplies_pairs(target) and channel == 1 and even


def _in_words(sweep: Sweep) -> Sweep:
    """The same sweep, with each pair of bfloat16 channels as one float32: see Note [Words]."""
    (images, channels, *sizes), (volume, _, *inner), _ = sweep.source
    strides = volume // 2, 1, *(stride // 2 for stride in inner)
    source = Layout((images, channels // 2, *sizes), strides, torch.float32)
    summed = sweep.filter.summed // 2
    return sweep._replace(source=source, filter=sweep.filter._replace(summed=summed))


def _panels(sweep: Sweep, tile: Tile) -> list[tuple[int, int, int]]:
    groups, summed, results = sweep.filter[:3]
    return [
        (group * summed, group * results + n, min(tile.columns, results - n))
        for group in range(groups)
        for n in range(0, results, tile.columns)
    ]


def _split(
    sweep: Sweep, tile: Tile, panels: int, staged: bool, threads: int
) -> tuple[int, int, int]:
    """The lines and the width of a window, and how many tasks share its panels."""
    pixels, depth = sweep.pixels, max(len(sweep.taps) * sweep.filter.summed, 4)
    work = pixels * depth * sweep.result.shape[1]
    wanted = max(min(threads * _TASKS_PER_THREAD, work // _SMALLEST_TASK), 1)
    weight_stays = depth * panels * tile.columns <= _BLOCK_WORDS
    most = 4 * _WINDOW_PIXELS if weight_stays else _WINDOW_PIXELS
    if staged:
        copies = len(sweep.deep.taps) * sweep.down.step * sweep.across.step
        fitting = _STAGED_WORDS // (sweep.source.shape[1] * copies)
        most = min(most, max(fitting, _WINDOW_PIXELS // (6 if weight_stays else 3)))
    if weight_stays or panels < wanted or sweep.filter.groups > 1:
        most = min(most, max(parts(pixels, wanted), 2 * tile.rows))
    lines, width = window_size(sweep, most, tile.rows)
    windows = Windows.over(sweep, lines, width, None).total
    splits = balanced(parts(wanted, windows), windows, threads) if wanted > 1 else 1
    return lines, width, min(splits, panels)


def _blocks(sweep: Sweep, layer: int, line: int, pixel: int) -> list[list[tuple[int, int]]]:
    """The runs of each block of the depth, as (offset, words). Slices' taps are `layer` apart."""
    summed = sweep.filter.summed
    runs: list[tuple[int, int]] = []
    for deep, down, across, _ in sweep.taps:
        offset = deep // sweep.deep.gap * layer + down * line + across * pixel
        if runs and sum(runs[-1]) == offset:
            runs[-1] = runs[-1][0], runs[-1][1] + summed
        else:
            runs.append((offset, summed))
    blocks: list[list[tuple[int, int]]] = [[]]
    for offset, words in runs:
        piece = even_part(words, _BLOCK_DEPTH, 16)
        for start in range(0, words, piece):
            length = min(piece, words - start)
            if sum(taken for _, taken in blocks[-1]) + length > _BLOCK_DEPTH:
                blocks.append([])
            blocks[-1].append((offset + start, length))
    return blocks


@functools.cache
def _kernel(
    tile: Tile, source_dtype: torch.dtype, dtype: torch.dtype, curve: str
) -> Callable[..., None]:
    return compile_kernel(_Builder(tile, source_dtype, dtype, curve).build())


class _Builder:
    def __init__(
        self, tile: Tile, source_dtype: torch.dtype, dtype: torch.dtype, curve: str
    ) -> None:
        self.kernel = kernel = Kernel(tile.target)
        self.tile = tile
        self.source = declare_tensor(kernel, source_dtype)
        self.packed, scratch = kernel.pointer("float"), kernel.pointer("float")
        self.writer = Writer(kernel, dtype, curve)
        self.windows, self.staging = declare(kernel, Windows), declare(kernel, Staging)
        self.slices, self.slices_as_read = declare(kernel, Slices), declare(kernel, Slices)
        self.record = declare(kernel, _Blocks)
        scratch += kernel.thread * self.record.thread_words
        self.sources = scratch.pointing_to("i64")
        self.results = (scratch + self.windows.table_words).pointing_to("i64")
        self.staged = scratch + self.windows.table_words * 2
        self.partial = self.staged + self.slices.taps * self.record.staged_words
        self.finished = kernel.local("float", tile.rows * tile.columns)

    def build(self) -> Kernel:
        kernel, record = self.kernel, self.record
        self.base = kernel.variable(self.source.pointer.pointing_to("float") + record.source_start)
        opened, pixels = kernel.variable(-1), kernel.variable(0)
        with shared_loop(kernel, record.workers, self.windows.total * record.splits) as task:
            number, split = task // record.splits, task % record.splits
            with kernel.when(number.differs(opened.get())):
                opened.set(number)
                pixels.set(self._open(self.windows.at(kernel, number)))
            first, last = (record.panels * n // record.splits for n in (split, split + 1))
            with (
                kernel.loop(first, last, record.block_panels) as start,
                kernel.loop(0, record.blocks) as block,
            ):
                stop = kernel.minimum(start + record.block_panels, last)
                self._expect(pixels.get(), start, stop % record.panels, block)
                self._multiply_block(self.base.get(), pixels.get(), start, stop, block)
        return kernel

    def _open(self, window: Window) -> Value:
        """Get a window ready, and return the count of its pixels."""
        kernel, words = self.kernel, self.record.staged_words
        with kernel.when(words > 0):
            staged = Matrix(self.staged, torch.float32, words)
            self.base.set(self.staging.copy(kernel, self.source, self.slices, window, staged))
        tables = self.sources, self.results
        return self.windows.tabulate(kernel, self.slices_as_read, window, *tables)

    def _expect(self, pixels: Value, start: Value, then: Value, block: Value) -> None:
        """Find the next block of the weight. After the last one, the panels from `then` follow."""
        kernel, record = self.kernel, self.record
        is_last = (block + 1).equals(record.blocks)
        *_, depth = look_up(record.block_table, kernel.select(is_last, 0, block + 1), 3)
        panels = kernel.select(is_last, then - start, 0)
        self.to_fetch = self.packed + (panels * record.depth + depth) * self.tile.columns
        self.pace = parts(self.tile.columns, parts(pixels, self.tile.rows))

    def _multiply_block(
        self, base: Value, pixels: Value, start: Value, stop: Value, block: Value
    ) -> None:
        kernel, tile, record = self.kernel, self.tile, self.record
        partial = kernel.variable(self.partial)
        with kernel.loop(0, pixels, tile.rows) as row, kernel.loop(start, stop) as panel:
            offset, channel, count = look_up(record.panel_table, panel, 3)
            is_last = (block + 1).equals(record.blocks)
            with kernel.when(is_last):
                self.writer.prefetch(
                    self._offsets(self.results, row + tile.rows), channel, tile.columns
                )
            sums = self._multiply_panel(base + offset, row, panel, count, block)
            with kernel.when(block > 0):
                earlier = tile.load(partial.get(), tile.columns)
                for variable, value in zip(sums, itertools.chain(*earlier), strict=True):
                    variable.set(variable.get() + value)
            values = [variable.get() for variable in sums]
            by_row = [values[n : n + tile.vectors] for n in range(0, len(values), tile.vectors)]
            with kernel.when(is_last) as otherwise:
                self._finish(by_row, row, channel, count)
                otherwise()
                tile.store(partial.get(), tile.columns, by_row)
            partial.set(partial.get() + tile.rows * tile.columns)

    def _offsets(self, table: Value, row: Value) -> list[Value]:
        return [self.kernel.load(table + row + n) for n in range(self.tile.rows)]

    def _multiply_panel(
        self, base: Value, row: Value, panel: Value, count: Value, block: Value
    ) -> list[Variable]:
        """A narrower tile takes the last panel if that has whole vectors to spare."""
        kernel, tile = self.kernel, self.tile
        sums = [kernel.variable(zero) for zero in itertools.chain(*tile.zeros(kernel))]
        first, last, depth = look_up(self.record.block_table, block, 3)
        weights = kernel.variable(self.packed + (panel * self.record.depth + depth) * tile.columns)
        share = row // tile.rows * self.pace * self.record.block_depth
        to_fetch = kernel.variable(
            self.to_fetch + (panel * self.record.depth * tile.columns + share)
        )
        needed = parts(count, tile.lanes)
        for vectors in range(tile.vectors, 0, -1):
            narrow = replace(tile, vectors=vectors)
            used = [sums[n : n + vectors] for n in range(0, len(sums), tile.vectors)]
            with kernel.when(needed.equals(vectors)):
                rows = [base + offset for offset in self._offsets(self.sources, row)]
                with kernel.loop(first, last) as run:
                    offset, words = look_up(self.record.run_table, run, 2)
                    before = [[variable.get() for variable in each] for each in used]
                    left = [pointer + offset for pointer in rows]
                    fetch = functools.partial(self._fetch, base + offset, row, to_fetch.get())
                    after = narrow.multiply(
                        before, left, 1, weights.get(), tile.columns, words, fetch
                    )
                    for variable, value in zip(
                        itertools.chain(*used), itertools.chain(*after), strict=True
                    ):
                        variable.set(value)
                    weights.set(weights.get() + words * tile.columns)
                    to_fetch.set(to_fetch.get() + words * self.pace)
        return sums

    def _fetch(self, run: Value, row: Value, weights: Value, step: Value) -> None:
        """The next tile's rows take turns, and this tile's share of the next block arrives."""
        kernel, tile, turns = self.kernel, self.tile, LINE_WORDS // UNROLL
        each = parts(tile.rows, turns)
        table = self.sources + (row + tile.rows + (step // UNROLL & turns - 1) * each)
        for n in range(each):
            kernel.prefetch(run + (kernel.load(table + n) + step))
        for start in range(0, tile.columns // 2, LINE_WORDS):
            kernel.prefetch(weights + (step * self.pace + start), level=2)

    def _finish(self, sums: Sums, row: Value, channel: Value, count: Value) -> None:
        kernel, tile, writer = self.kernel, self.tile, self.writer
        pixels = self._offsets(self.results, row)

        def write(at: Value, lanes: int) -> None:
            starts = range(0, tile.rows * tile.columns, tile.columns)
            values = [[kernel.load(self.finished + start + at, lanes)] for start in starts]
            writer.write(pixels, [channel + at], values)

        with kernel.when(count.equals(tile.columns)) as otherwise:
            starts = [channel + start for start in range(0, tile.columns, tile.lanes)]
            writer.write(pixels, starts, sums)
            otherwise()
            tile.store(self.finished, tile.columns, sums)
            in_vectors(kernel, count, write)
