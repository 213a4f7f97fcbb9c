"""The weight's gradient: a matrix product whose depth is the pixels.

Rows are the channels of the result's gradient, and columns are the taps and channels of the input.
Where there are too few blocks of those for all threads, the pixels are split too, in a way that
depends only on the shapes and the thread count, and a second launch adds the parts in order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch

from thunder_like.executors.cpu.convolution.geometry import (
    Layout,
    Slices,
    Sweep,
    channels_last,
    flattened,
)
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    in_vectors,
    look_up,
)
from thunder_like.executors.cpu.convolution.windows import Staging, Windows, window_size
from thunder_like.executors.cpu.native import (
    Kernel,
    Table,
    Target,
    Value,
    compile_kernel,
)
from thunder_like.executors.cpu.toolkit.division import Number, even_part, parts, round_up
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.tiles import Tile, multiplies_pairs, paired, usual_tile
from thunder_like.launch.plan import Buffer, Launch, Scratch, WorkingBuffer

_ROW_PANEL = 48  # a multiple of every tile's rows and every vector's lanes
_BLOCK_ROWS, _BLOCK_COLUMNS, _WINDOW_PIXELS = 192, 192, 128
_PACKED_TOGETHER = 4
_TASKS_PER_THREAD = 4
_SMALLEST_TASK = 1 << 17  # in multiplications


class _Places(NamedTuple):
    """Where the sums go in the weight's gradient."""

    row_table: Number
    column_table: Number
    rows: Number  # of all groups
    columns: Number
    adjacent: Number  # whether column `n` is simply at offset `n`
    splits: Number


class _Blocks(NamedTuple):
    row_pieces: Number  # a table of where each piece starts in a pixel
    column_pieces: Number
    group_rows: Number
    group_stride: Number  # in a pixel of the input
    block_rows: Number
    block_columns: Number
    thread_words: Number


@dataclass(frozen=True)
class WeightGradient:
    """Takes a gradient and an input with adjacent channels, and fills in a weight's gradient."""

    padding: tuple[int, Staging, Slices] | None  # a padded copy of the input is made first
    target: Target
    launch: Callable[..., None]
    tasks: int
    thread_words: int
    places: _Places
    numbers: tuple[int, ...]
    add_parts: Callable[..., None] | None

    def __call__(self, gradient: Buffer, x: Buffer, result: Buffer) -> list[Launch]:
        places, launches = self.places, []
        if self.padding:
            lines, staging, slices = self.padding
            x, original = Buffer.contiguous((lines, staging.staged_line), x.dtype), x
            pad = _padding_kernel(x.dtype, self.target)
            launches.append(Launch(pad, (lines, original, x, *staging, *slices)))
        words = places.splits * places.rows * places.columns
        sums = WorkingBuffer(words) if self.add_parts else None
        operands = gradient, x, result, sums, Scratch(self.thread_words, is_per_thread=True)
        launches.append(Launch(self.launch, (self.tasks, *operands, *places, *self.numbers)))
        if self.add_parts:
            launches.append(Launch(self.add_parts, (places.rows, sums, result, *places)))
        return launches


def plan_weight_gradient(
    sweep: Sweep, dtype: torch.dtype, target: Target, threads: int
) -> WeightGradient:
    """`sweep` is the forward one, with the two gradients in place of its result and weight."""
    padding = None
    if sweep.needs_padding or not sweep.source.has_adjacent_channels:
        sweep, padding = _padded(sweep)
    sweep, matrix = flattened(sweep), sweep.filter
    pairs = dtype == torch.bfloat16 and multiplies_pairs(target)
    tile = usual_tile(target, pairs)
    runs = _runs(sweep)
    piece = min(tile.lanes, 8) if min(matrix.results, *map(len, runs)) >= 8 else 1
    column_pieces, columns = _pieces(runs, piece)
    own_rows = [(row, row * matrix.result_stride) for row in range(matrix.results)]
    row_pieces, group_rows = _pieces([own_rows], piece)
    rows = [
        group * matrix.group_stride + row for group in range(matrix.groups) for row in group_rows
    ]
    block_rows = even_part(len(group_rows), _BLOCK_ROWS, _ROW_PANEL)
    block_columns = even_part(len(columns), _BLOCK_COLUMNS, tile.columns)
    blocks = matrix.groups * parts(len(group_rows), block_rows) * parts(len(columns), block_columns)
    windows = Windows.over(sweep, *window_size(sweep, _WINDOW_PIXELS << pairs), None)
    splits = _splits(windows, len(rows) * len(columns), blocks, threads)
    depth = _most_steps(windows, pairs)
    words = 2 * windows.table_words + depth * (block_rows + block_columns)
    words += block_rows * (block_columns + 16)
    sizes = len(group_rows), matrix.summed, block_rows, block_columns, words
    record = _Blocks(Table(row_pieces), Table(column_pieces), *sizes)
    launch = _kernel(tile, piece, dtype, matrix.dtype)
    add_parts = _adding_kernel(matrix.dtype, target) if splits > 1 else None
    places = _places(rows, columns, splits)
    numbers = *windows, *Slices.of(sweep), *record, matrix.results
    return WeightGradient(
        padding, target, launch, blocks * splits, words, places, numbers, add_parts
    )


def _places(rows: list[int], columns: list[int], splits: int) -> _Places:
    adjacent = columns == list(range(len(columns)))
    return _Places(Table(rows), Table(columns), len(rows), len(columns), adjacent, splits)


def _most_steps(windows: Windows, pairs: bool) -> Number:
    pixels = windows.window_lines * windows.window_width
    return round_up(parts(pixels, 1 + pairs), _PACKED_TOGETHER)


def _splits(windows: Windows, sums: int, blocks: int, threads: int) -> int:
    work = windows.lines * windows.width * sums
    wanted = min(threads * _TASKS_PER_THREAD, work // _SMALLEST_TASK) if threads > 1 else 1
    if blocks >= wanted or blocks % threads == 0:
        return 1
    splits: int = min(round_up(parts(wanted, blocks), min(threads, 2)), windows.total)
    return splits


def _padded(sweep: Sweep) -> tuple[Sweep, tuple[int, Staging, Slices]]:
    depth, height, width = (axis.extent(axis.length) for axis in sweep.axes)
    volumes, channels = sweep.source.shape[:2]
    layout = Layout.of(channels_last((volumes, channels, depth, height, width), sweep.source.dtype))
    inside = Sweep(layout, *sweep[1:3], *(axis._replace(origin=0) for axis in sweep.axes))
    every_slice = Slices.of(sweep)._replace(length=depth, step=1)
    return inside, (volumes * depth * height, Staging.of(sweep, sweep.across.length), every_slice)


def _runs(sweep: Sweep) -> list[list[tuple[int, int]]]:
    """The offsets in the input and in the weight of each column, in runs of adjacent inputs."""
    (_, _, layer, line, pixel), matrix = sweep.source.strides, sweep.filter
    runs: list[list[tuple[int, int]]] = []
    for deep, down, across, in_weight in sweep.taps:
        start = deep * layer + down * line + across * pixel
        if not runs or runs[-1][-1][0] + 1 != start:
            runs.append([])
        runs[-1] += [
            (start + n, in_weight + n * matrix.summed_stride) for n in range(matrix.summed)
        ]
    return runs


def _pieces(runs: list[list[tuple[int, int]]], piece: int) -> tuple[list[int], list[int]]:
    """Where each piece is read, and where each of its lanes belongs in the weight.

    A run's last piece overlaps the one before, and so a few sums are made and written twice.
    """
    starts, places = [], []
    for run in runs:
        for position in range(0, len(run), piece):
            taken = run[min(position, len(run) - piece) :][:piece]
            starts.append(taken[0][0])
            places += [place for _, place in taken]
    return starts, places


def _write_row(
    result: Matrix, places: _Places, row: Value, first: Value, count: Value, sums: Value
) -> None:
    kernel, (origin,) = cast(Kernel, row.function), look_up(places.row_table, row)
    with kernel.when(places.adjacent > 0) as otherwise:
        in_vectors(
            kernel, count, lambda at, n: result.store(origin, first + at, kernel.load(sums + at, n))
        )
        otherwise()
        with kernel.loop(0, count) as at:
            result.store(
                origin, look_up(places.column_table, first + at)[0], kernel.load(sums + at)
            )


@functools.cache
def _adding_kernel(dtype: torch.dtype, target: Target) -> Callable[..., None]:
    kernel = Kernel(target)
    sums = kernel.pointer("float")
    result = declare_tensor(kernel, dtype)
    places = declare(kernel, _Places)
    with kernel.loop(kernel.first, kernel.last) as row:
        total = sums + row * places.columns
        with kernel.loop(1, places.splits) as split:
            part = total + split * places.rows * places.columns

            def add(at: Value, lanes: int) -> None:
                kernel.store(
                    total + at, kernel.load(total + at, lanes) + kernel.load(part + at, lanes)
                )

            in_vectors(kernel, places.columns, add)
        _write_row(result, places, row, kernel.constant(0), places.columns, total)
    return compile_kernel(kernel, grain=4)


@functools.cache
def _padding_kernel(dtype: torch.dtype, target: Target) -> Callable[..., None]:
    kernel = Kernel(target)
    source, padded = declare_tensor(kernel, dtype), declare_tensor(kernel, dtype)
    staging, slices = declare(kernel, Staging), declare(kernel, Slices)
    with kernel.loop(kernel.first, kernel.last) as line:
        pixels, row = staging.staged_line // staging.channels, line * staging.staged_line
        copy = padded.starting_at(row, 0)
        staging.copy_line(kernel, source, slices, line, 0, staging.left, pixels, copy)
    return compile_kernel(kernel, grain=8)


@functools.cache
def _kernel(
    tile: Tile, piece: int, dtype: torch.dtype, result_dtype: torch.dtype
) -> Callable[..., None]:
    return compile_kernel(_Builder(tile, piece, dtype, result_dtype).build(), dynamic=True)


class _Operand(NamedTuple):
    """A task's share of the rows or of the columns, and where it is packed."""

    tensor: Matrix
    pixels: Value  # a table of offsets
    pieces: Value
    first: Value
    length: Value
    panels: Value
    panel_width: int


class _Builder:
    def __init__(self, tile: Tile, piece: int, dtype: torch.dtype, result: torch.dtype) -> None:
        self.kernel = kernel = Kernel(tile.target)
        self.tile, self.piece = tile, piece
        self.gradient, self.x = declare_tensor(kernel, dtype), declare_tensor(kernel, dtype)
        self.result, self.parts = declare_tensor(kernel, result), kernel.pointer("float")
        scratch, self.places = kernel.pointer("float"), declare(kernel, _Places)
        self.windows, self.slices = declare(kernel, Windows), declare(kernel, Slices)
        self.record, self.group_channels = declare(kernel, _Blocks), kernel.integer()
        scratch += kernel.thread * self.record.thread_words
        self.sources = scratch.pointing_to("i64")
        self.results = (scratch + self.windows.table_words).pointing_to("i64")
        self.most_steps = _most_steps(self.windows, tile.pairs)
        self.row_panels = scratch + self.windows.table_words * 2
        self.column_panels = self.row_panels + self.most_steps * self.record.block_rows
        self.sums = self.column_panels + self.most_steps * self.record.block_columns
        self.sums_stride = self.record.block_columns + 16

    def build(self) -> Kernel:
        kernel, record, places, total = self.kernel, self.record, self.places, self.windows.total
        down = parts(record.group_rows, record.block_rows)
        across = parts(places.columns, record.block_columns)
        blocks = places.rows // record.group_rows * down * across
        with kernel.loop(kernel.first, kernel.last) as task:
            split, block = task // blocks, task % blocks
            group = block // (down * across)
            row = block // across % down * record.block_rows
            column = block % across * record.block_columns
            rows = _Operand(
                tensor=self.gradient.starting_at(0, group * self.group_channels),
                pixels=self.results,
                pieces=record.row_pieces,
                first=row,
                length=kernel.minimum(record.block_rows, record.group_rows - row),
                panels=self.row_panels,
                panel_width=_ROW_PANEL,
            )
            columns = _Operand(
                tensor=self.x.starting_at(0, group * record.group_stride),
                pixels=self.sources,
                pieces=record.column_pieces,
                first=column,
                length=kernel.minimum(record.block_columns, places.columns - column),
                panels=self.column_panels,
                panel_width=self.tile.columns,
            )
            first, last = (total * n // places.splits for n in (split, split + 1))
            with kernel.loop(first, last) as number:
                pixels = self._tabulate(number)
                self._pack(rows, pixels)
                self._pack(columns, pixels)
                following = self._tabulate(kernel.minimum(number + 1, last - 1))
                self._multiply(rows, columns, pixels, following, number > first)
            self._write(split, group * record.group_rows + row, rows.length, column, columns.length)
        return kernel

    def _tabulate(self, number: Value) -> Value:
        window = self.windows.at(self.kernel, number)
        return self.windows.tabulate(self.kernel, self.slices, window, self.sources, self.results)

    def _pack(self, operand: _Operand, pixels: Value) -> None:
        """Whole tiles are filled, by repeating the last piece: stray values could be slow ones."""
        kernel, piece, width = self.kernel, self.piece, operand.panel_width
        per_step = 1 + self.tile.pairs
        covered = round_up(round_up(operand.length, self.tile.rows), self.tile.lanes)
        covered = kernel.minimum(covered, round_up(operand.length, width))
        last_piece = (operand.first + operand.length) // piece - 1
        with kernel.loop(0, parts(pixels, per_step), _PACKED_TOGETHER) as step:
            numbers = [step * per_step + n for n in range(_PACKED_TOGETHER * per_step)]
            offsets = [kernel.load(operand.pixels + number) for number in numbers]
            with (
                kernel.loop(0, covered, width) as panel,
                kernel.loop(0, kernel.minimum(width, covered - panel), piece) as at,
            ):
                number = kernel.minimum(
                    kernel.binary("udiv", operand.first + panel + at, piece), last_piece
                )
                source = operand.tensor.starting_at(0, *look_up(operand.pieces, number))
                if self.tile.pairs:
                    halves = [kernel.load(source.at(offset, 0), piece) for offset in offsets]
                    odd = zip(numbers[1::2], halves[1::2], strict=True)
                    highs = [kernel.select(number < pixels, half, 0) for number, half in odd]
                    words = list(map(paired, halves[::2], highs))
                else:
                    words = [source.load(offset, 0, piece) for offset in offsets]
                target = operand.panels + panel * self.most_steps + step * width + at
                for n, word in enumerate(words):
                    kernel.store(target + n * width, word)

    def _multiply(
        self, rows: _Operand, columns: _Operand, pixels: Value, following: Value, adds: Value
    ) -> None:
        kernel, tile = self.kernel, self.tile
        steps = parts(pixels, 1 + tile.pairs)
        tiles = parts(rows.length, tile.rows) * parts(columns.length, tile.columns)
        fetched, share = kernel.variable(0), parts(following, tiles)
        with (
            kernel.loop(0, rows.length, tile.rows) as row,
            kernel.loop(0, columns.length, tile.columns) as column,
        ):
            stop = kernel.minimum(fetched.get() + share, following)
            with kernel.loop(fetched.get(), stop) as pixel:
                self._prefetch(rows, pixel)
                self._prefetch(columns, pixel)
            fetched.set(stop)
            inside = row % _ROW_PANEL
            left = rows.panels + (row - inside) * self.most_steps + inside
            right = columns.panels + column * self.most_steps
            place = self.sums + row * self.sums_stride + column
            needed = kernel.minimum(parts(columns.length - column, tile.lanes), tile.vectors)
            for vectors in range(tile.vectors, 0, -1):
                with kernel.when(needed.equals(vectors)):
                    narrow = replace(tile, vectors=vectors)
                    pointers = [left + n for n in range(tile.rows)]
                    sums = narrow.multiply(
                        narrow.zeros(kernel), pointers, _ROW_PANEL, right, tile.columns, steps
                    )
                    narrow.accumulate(place, self.sums_stride, sums, adds)

    def _prefetch(self, operand: _Operand, pixel: Value) -> None:
        """The next window's pixels arrive while this one's are multiplied."""
        kernel = self.kernel
        (start,) = look_up(operand.pieces, kernel.binary("udiv", operand.first, self.piece))
        first = operand.tensor.at(kernel.load(operand.pixels + pixel), start)
        with kernel.loop(0, operand.length, 64 // operand.tensor.dtype.itemsize) as at:
            kernel.prefetch(first + at, level=2)

    def _write(self, split: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        kernel, places = self.kernel, self.places
        with kernel.loop(0, rows) as n:
            sums = self.sums + n * self.sums_stride
            with kernel.when(places.splits.equals(1)) as otherwise:
                _write_row(self.result, places, row + n, column, columns, sums)
                otherwise()
                part = self.parts + (split * places.rows + row + n) * places.columns + column
                in_vectors(
                    kernel,
                    columns,
                    lambda at, lanes: kernel.store(part + at, kernel.load(sums + at, lanes)),
                )
