"""Plans and generates the packing of a whole right operand, and products that read its panels.

A product's kernel takes one panel after another, and sweeps each with the strips of a block of
`left`. Meanwhile the next panel arrives. Depths count words: see Note [Words].
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Kernel, Value, compile_kernel
from thunder_like.executors.cpu.native.sharing import taking
from thunder_like.executors.cpu.planning import shared_out
from thunder_like.executors.cpu.products.packing import pack
from thunder_like.executors.cpu.toolkit.activations import ACTIVATIONS
from thunder_like.executors.cpu.toolkit.division import even_part, parts, round_up
from thunder_like.executors.cpu.toolkit.matrices import Arguments, Matrix
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, SUM_DEPTH, UNROLL, Tile
from thunder_like.launch.plan import Buffer, Plan

_FEWEST_STRIPS = 8  # with fewer, fetching a panel takes longer than using it
_PIECE_DEPTH = 768  # deeper panels would leave the cache no room for the next one, or for `left`


class _Sizes(NamedTuple):
    down: Any  # how many workers share out the rows
    across: Any  # and the columns
    rows: Any
    columns: Any
    depth: Any
    block_rows: Any
    piece: Any  # of the depth. If it is not all, the scratch memory has a block's sums so far
    scratch_words: Any


def packed_shape(tile: Tile, depth: int, columns: int) -> tuple[int, int, int]:
    return parts(columns, tile.columns), depth // (1 + tile.pairs), tile.columns


def plan_packing(machine: Machine, tile: Tile, right: Buffer) -> Plan:
    panels, depth, _ = shape = packed_shape(tile, *right.shape)
    unit_axis = next((axis for axis in (1, 0) if right.strides[axis] == 1), None)
    workers = min(machine.threads_for(16 * panels * depth * tile.columns), panels)
    result = Buffer.contiguous(shape, torch.float32)
    numbers = (workers, depth, right.shape[1], *right.strides)
    kernel = _packing_kernel(tile, unit_axis)
    return Plan([shared_out(kernel, workers, numbers, 0, result, right)], result)


def plan_packed_product(
    machine: Machine,
    tile: Tile,
    columns: int,
    is_reused: bool,
    *operands: Buffer,
    activation: str = "",
) -> Plan:
    *addends, left, panels = operands
    rows, depth = left.shape[0], panels.shape[1]
    piece = even_part(depth, _PIECE_DEPTH, LINE_WORDS)
    strips = max(machine.cache_bytes // 8 // piece // tile.rows, _FEWEST_STRIPS)
    block_rows = even_part(rows, strips * tile.rows, tile.rows)
    workers = machine.threads_for(max(rows, 8) * columns * depth)
    # Neighbouring kernels share out rows too, so then no core has to wait for another's results.
    is_cached = is_reused and 8 * columns * depth <= machine.cache_bytes
    sharers = (
        (workers, 1)
        if is_cached and rows % (workers * tile.rows) == 0
        else _sharers(workers, parts(rows, tile.rows), panels.shape[0])
    )
    words = block_rows * round_up(parts(columns, sharers[1]), tile.columns) * (piece < depth)
    result = Buffer((rows, columns), (columns, 1), left.dtype)
    strides = [n for x in (result, *addends, left) for n in x.broadcast_strides(2)]
    numbers = (*_Sizes(*sharers, rows, columns, depth, block_rows, piece, words), *strides)
    kernel = _product_kernel(tile, len(addends), activation)
    tensors, workers = (result, *addends, left, panels), sharers[0] * sharers[1]
    return Plan([shared_out(kernel, workers, numbers, words, *tensors)], result)


def _sharers(workers: int, strips: int, panels: int) -> tuple[int, int]:
    """How many share out the strips, and how many the panels. Each has to fetch what it uses."""

    def cost(sharers: tuple[int, int]) -> int:
        return int((parts(strips, sharers[0]) + _FEWEST_STRIPS // 2) * parts(panels, sharers[1]))

    downs = range(1, min(workers, strips) + 1)
    return min([(down, min(workers // down, panels)) for down in downs], key=cost)


def _share(number: Value, sharers: Value, size: Value, unit: int) -> tuple[Value, Value]:
    """The part of `range(size)` that falls to the sharer of that number."""
    first, last = (n * parts(size, unit) // sharers * unit for n in (number, number + 1))
    return first, number.function.minimum(last, size)


def _dtype(tile: Tile) -> torch.dtype:
    return torch.bfloat16 if tile.pairs else torch.float32


@functools.cache
def _packing_kernel(tile: Tile, unit_axis: int | None) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    arguments, _, panels = Arguments(kernel), kernel.pointer("float"), kernel.pointer("float")
    workers, depth, columns = (arguments.number() for _ in range(3))
    right = arguments.batch(_dtype(tile), unit_axis, rank=2).at()
    with kernel.loop(kernel.first, kernel.last) as worker:
        first, last = _share(worker, workers, columns, tile.columns)
        source = right.starting_at(0, first)
        pack(kernel, panels + first * depth, source, depth, last - first, tile.columns, tile.pairs)
    return compile_kernel(kernel)


@functools.cache
def _product_kernel(tile: Tile, addends: int, activation: str) -> Callable[..., None]:
    return compile_kernel(_Writer(tile, addends, activation).write())


class _Writer:
    def __init__(self, tile: Tile, addends: int, activation: str) -> None:
        kernel = self.kernel = Kernel(tile.target)
        self.tile, self.activation = tile, ACTIVATIONS.get(activation)
        arguments, scratch = Arguments(kernel), kernel.pointer("float")
        self.sizes = _Sizes(*(arguments.number() for _ in _Sizes._fields))
        *self.results, self.left = (
            arguments.batch(_dtype(tile), 1, rank=2).at() for _ in range(2 + addends)
        )
        self.panels = kernel.pointer("float")
        self.kept_sums = scratch + kernel.first * self.sizes.scratch_words
        self.only_sums = kernel.local("float", tile.rows * tile.columns)

    def write(self) -> Kernel:
        """A task is one panel for one block of rows."""
        kernel, sizes, width = self.kernel, self.sizes, self.tile.columns

        def part_of(worker: Value) -> tuple[Value, ...]:
            rows = _share(worker // sizes.across, sizes.down, sizes.rows, self.tile.rows)
            first, last = _share(worker % sizes.across, sizes.across, sizes.columns, width)
            return *rows, first, parts(last - first, width)

        def tasks_of(worker: Value) -> Value:
            top, bottom, _, panels = part_of(worker)
            return parts(bottom - top, sizes.block_rows) * panels

        with taking(kernel, sizes.down * sizes.across, tasks_of) as (worker, first, last):
            top, bottom, left, panels = part_of(worker)
            with kernel.loop(first // panels, parts(last, panels)) as block:
                row = top + block * sizes.block_rows
                start = kernel.maximum(first - block * panels, 0)
                stop = kernel.minimum(last - block * panels, panels)
                columns = (left + n * width for n in (start, stop, stop % panels))
                self._block(row, kernel.minimum(row + sizes.block_rows, bottom), *columns)
        return kernel

    def _block(self, top: Value, bottom: Value, first: Value, last: Value, then: Value) -> None:
        """For the columns from `first` to `last`. Those from `then` are likely to be next."""
        kernel, sizes, width = self.kernel, self.sizes, self.tile.columns
        with (
            kernel.loop(0, sizes.depth, sizes.piece) as start,
            kernel.loop(first, last, width) as column,
        ):
            self.start, self.stop = start, kernel.minimum(start + sizes.piece, sizes.depth)
            afterwards = kernel.select(
                self.stop < sizes.depth, self._panel(self.stop, first), self._panel(0, then)
            )
            following = self._panel(start, column + width)
            ahead = kernel.select(column + width < last, following, afterwards)
            kept = self.kept_sums + (column - first) * sizes.block_rows
            self._sweep(top, bottom, column, kept, ahead)

    def _panel(self, step: Value | int, column: Value) -> Value:
        return self.panels + column * self.sizes.depth + self.kernel.index(step) * self.tile.columns

    def _sweep(self, top: Value, bottom: Value, column: Value, kept: Value, ahead: Value) -> None:
        """Each strip also fetches its part of the panel `ahead`: `pace` words for every step."""
        kernel, tile, sizes = self.kernel, self.tile, self.sizes
        self.pace = parts(tile.columns, parts(bottom - top, tile.rows))
        with kernel.loop(top, bottom, tile.rows) as row:
            height = kernel.minimum(bottom - row, tile.rows)
            sums = kernel.select(
                sizes.scratch_words > 0, kept + (row - top) * tile.columns, self.only_sums
            )
            before = (row - top) // tile.rows * (self.stop - self.start)
            self.to_fetch = ahead + self.pace * (before - self.start)
            self._add_up(row, column, height, sums)
            with kernel.when(self.stop.equals(sizes.depth)):
                places = [x.starting_at(row, column) for x in self.results]
                width = kernel.minimum(sizes.columns - column, tile.columns)
                finished = Matrix(sums, torch.float32, tile.columns)
                tile.finish(finished, places, height, width, self.activation)

    def _add_up(self, row: Value, column: Value, height: Value, sums: Value) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(self.start, self.stop, SUM_DEPTH) as done:

            def fetch(step: Value) -> None:
                for offset in range(0, UNROLL * tile.columns // 2, LINE_WORDS):
                    kernel.prefetch(self.to_fetch + (done + step) * self.pace + offset, level=2)

            first = self.left.at(row, done * (1 + tile.pairs))
            rows = tile.row_pointers(first, self.left.row_stride, height)
            rows, panel = [x.pointing_to("float") for x in rows], self._panel(done, column)
            steps = kernel.minimum(self.stop - done, SUM_DEPTH)
            part = tile.multiply(tile.zeros(kernel), rows, 1, panel, tile.columns, steps, fetch)
            tile.accumulate(sums, tile.columns, part, done > 0)
