"""Plans and generates the packing of a whole right operand, and products that read its panels.

A product's kernel takes one panel after another, and sweeps each with the strips of a block of
`left`. Meanwhile the next panel arrives. Depths count words: see Note [Words].
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Kernel, Value, compile_kernel
from thunder_like.executors.cpu.planning import shared_out
from thunder_like.executors.cpu.products.packing import pack
from thunder_like.executors.cpu.toolkit.activations import ACTIVATIONS
from thunder_like.executors.cpu.toolkit.division import even_part, parts, round_up
from thunder_like.executors.cpu.toolkit.matrices import Arguments, Matrix
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, SUM_DEPTH, UNROLL, Tile
from thunder_like.launch.plan import Buffer, Plan

_FEWEST_STRIPS = 8  # with fewer, fetching a panel takes longer than using it
_PIECE_DEPTH = 768  # deeper panels would leave the cache no room for the next one, or for `left`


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
    stays = is_reused and 8 * columns * depth <= machine.cache_bytes
    sharers = (
        (workers, 1)
        if stays and rows % (workers * tile.rows) == 0
        else _sharers(workers, parts(rows, tile.rows), panels.shape[0])
    )
    words = block_rows * round_up(parts(columns, sharers[1]), tile.columns) * (piece < depth)
    strides = [n for x in (*addends, left) for n in x.broadcast_strides(2)]
    numbers = (*sharers, rows, columns, depth, block_rows, piece, words, columns, 1, *strides)
    result = Buffer((rows, columns), (columns, 1), left.dtype)
    kernel, workers = _product_kernel(tile, len(addends), activation), sharers[0] * sharers[1]
    return Plan([shared_out(kernel, workers, numbers, words, result, *operands)], result)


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
    kernel = Kernel(tile.target)
    arguments, scratch = Arguments(kernel), kernel.pointer("float")
    down, across, rows, columns, depth, block_rows, piece, words = (
        arguments.number() for _ in range(8)
    )
    *results, left = (arguments.batch(_dtype(tile), 1, rank=2).at() for _ in range(2 + addends))
    panels, only_sums = kernel.pointer("float"), kernel.local("float", tile.rows * tile.columns)

    def sweep(top: Value, bottom: Value, start: Value, column: Value, ahead: Value) -> None:
        """Each strip also fetches its part of what is `ahead`, a little in every round."""
        stop, width = (
            kernel.minimum(start + piece, depth),
            kernel.minimum(last - column, tile.columns),
        )
        pace = parts(tile.columns, parts(bottom - top, tile.rows))
        kept = scratch + kernel.first * words + (column - first) * block_rows
        with kernel.loop(top, bottom, tile.rows) as row:
            height = kernel.minimum(bottom - row, tile.rows)
            sums = kernel.select(words > 0, kept + (row - top) * tile.columns, only_sums)
            wanted = ahead + pace * ((row - top) // tile.rows * (stop - start) - start)
            with kernel.loop(start, stop, SUM_DEPTH) as done:

                def fetch(step: Value) -> None:
                    for offset in range(0, UNROLL * tile.columns // 2, LINE_WORDS):
                        kernel.prefetch(wanted + (done + step) * pace + offset, level=2)

                strip = tile.row_pointers(
                    left.at(row, done * (1 + tile.pairs)), left.row_stride, height
                )
                part = tile.multiply(
                    tile.zeros(kernel), [x.pointing_to("float") for x in strip], 1,
                    panels + column * depth + done * tile.columns, tile.columns,
                    kernel.minimum(stop - done, SUM_DEPTH), fetch,
                )  # fmt: skip
                tile.accumulate(sums, tile.columns, part, done > 0)
            with kernel.when(stop.equals(depth)):
                places = [x.starting_at(row, column) for x in results]
                finished = Matrix(sums, torch.float32, tile.columns)
                tile.finish(finished, places, height, width, ACTIVATIONS.get(activation))

    with kernel.loop(kernel.first, kernel.last) as worker:
        first_row, last_row = _share(worker // across, down, rows, tile.rows)
        first, last = _share(worker % across, across, columns, tile.columns)
        with (
            kernel.loop(first_row, last_row, block_rows) as top,
            kernel.loop(0, depth, piece) as start,
            kernel.loop(first, last, tile.columns) as column,
        ):
            beside = (column + tile.columns) * depth + start * tile.columns
            again = (
                first * depth
                + kernel.select(start + piece < depth, start + piece, 0) * tile.columns
            )
            ahead = panels + kernel.select(column + tile.columns < last, beside, again)
            sweep(top, kernel.minimum(top + block_rows, last_row), start, column, ahead)
    return compile_kernel(kernel)
