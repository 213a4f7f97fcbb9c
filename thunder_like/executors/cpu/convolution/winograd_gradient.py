"""The gradient of a weight of 3 by 3 taps, as 36 matrix products whose depth is the patches.

It is the transpose of the forward algorithm: see Note [Winograd]. For a large weight, the patches
are transformed in rounds that fit in the shared cache, and tasks divide the weight. For a small one
tasks divide the patches, which they transform themselves, and their sums are added in order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    fail_unless_finite,
)
from thunder_like.executors.cpu.convolution.steps import Method
from thunder_like.executors.cpu.convolution.winograd import Taps, plane_tile
from thunder_like.executors.cpu.convolution.winograd_transforms import (
    PATCH,
    PLANES,
    Patches,
    Planes,
    on_both_axes,
    planes_kernel,
    to_taps,
)
from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, even_part, parts, round_up
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, UNROLL, Tile
from thunder_like.launch.plan import Buffer, Launch, Scratch

_TASK_ROWS = 48  # a multiple of every tile's rows and every vector's lanes
_BLOCK_PATCHES = 128
_ROUND_WORDS = 2 << 20
_SMALL_WEIGHT = 128 * 128  # for each tap
_PRIVATE_PATCHES = 32
_SPLIT_PATCHES = 1024  # longer sums would round more


class _Product(NamedTuple):
    """A *piece* of its sums has one chunk of the rows and one panel of the columns."""

    tile: Tile
    rows: Planes
    columns: Planes
    taps: Taps

    @staticmethod
    def declare(kernel: Kernel, tile: Tile) -> _Product:
        rows, columns = declare(kernel, Planes), declare(kernel, Planes)
        return _Product(tile, rows, columns, declare(kernel, Taps))

    @property
    def numbers(self) -> tuple[Number, ...]:
        return *self.rows, *self.columns, *self.taps

    @property
    def panels(self) -> Number:
        return parts(self.taps.summed, self.tile.columns)

    @property
    def pieces(self) -> Number:
        return parts(self.taps.results, _TASK_ROWS) * self.panels

    def height(self, piece: Value) -> Value:
        filled = round_up(self.taps.results - piece // self.panels * _TASK_ROWS, self.tile.lanes)
        return piece.function.minimum(filled, _TASK_ROWS)

    def multiply(
        self, piece: Value, gradients: Value, inputs: Value, depth: Value, sums: Value, adds: Value
    ) -> None:
        """One block of patches."""
        kernel, (tile, rows, columns, _), height = piece.function, self, self.height(piece)
        left = gradients + piece // self.panels * rows.chunk_words
        right = inputs + piece % self.panels * columns.chunk_words
        with kernel.loop(0, PLANES) as plane, kernel.loop(0, height, tile.rows) as row:
            first = left + plane * rows.plane_words + row
            pointers = [first + n for n in range(tile.rows)]
            vectors, turn = right + plane * columns.plane_words, row // tile.rows
            next_rows = left + (plane + 1) * rows.plane_words + turn % 8 * (_TASK_ROWS // 2)
            next_columns = vectors + columns.plane_words + turn % UNROLL * tile.columns

            def fetch(step: Value) -> None:
                """Tiles take turns at the next plane."""
                for start in (0, LINE_WORDS):
                    kernel.prefetch(next_rows + step * _TASK_ROWS + start, level=2)
                kernel.prefetch(next_columns + step * tile.columns, level=2)

            tiled = tile.multiply(
                tile.zeros(kernel), pointers, _TASK_ROWS, vectors, tile.columns, depth, fetch
            )
            place = sums + plane * _sums_plane(tile) + row * tile.columns
            tile.accumulate(place, tile.columns, tiled, adds)

    def write(self, piece: Value, sums: Value, result: Value, adds: Value) -> None:
        chunk, panel = piece // self.panels, piece % self.panels
        with piece.function.loop(0, self.height(piece)) as row:
            own, channel = sums + row * self.tile.columns, chunk * _TASK_ROWS + row
            _write_row(self.tile, self.taps, result, own, channel, panel, adds)


def plan_winograd_gradient(
    sweep: Sweep, dtype: torch.dtype, target: Target, threads: int
) -> Method:
    """`sweep` is the forward one, with the two gradients in place of its result and weight.

    It declines if a result is not finite, and a direct sum must then redo them all.
    """
    taps, patches = Taps.of(sweep, 0, 0), Patches.of(sweep)
    tile, has_many = plane_tile(target, taps.summed), patches.total >= threads * _BLOCK_PATCHES
    is_small = has_many and taps.summed * taps.results <= _SMALL_WEIGHT
    most = max(_ROUND_WORDS // (PLANES * (taps.summed + taps.results)), _BLOCK_PATCHES)
    round_patches = even_part(patches.total, most)
    block = _PRIVATE_PATCHES if is_small else even_part(round_patches, _BLOCK_PATCHES)
    axes = (axis._replace(step=1, origin=0, taps=axis.taps[:1]) for axis in sweep.axes)
    in_place = Sweep(sweep.result, sweep.result, sweep.filter, *axes)
    slices = Slices.of(in_place), Slices.of(sweep)
    layouts = Planes.of(in_place, block, _TASK_ROWS), Planes.of(sweep, block, tile.columns)
    product, piece_words = _Product(tile, *layouts, taps), PLANES * _sums_plane(tile)

    def by_patches(gradient: Buffer, x: Buffer, result: Buffer) -> list[Launch]:
        splits = round_up(parts(patches.total, _SPLIT_PATCHES), threads)
        strides = result.elements_hint, *result.strides
        sums = Buffer((splits, *result.shape), strides, torch.float32)
        words = sum(n.block_words for n in layouts) + product.pieces * piece_words
        operands = gradient, x, sums, Scratch(words, is_per_thread=True)
        numbers = splits, words, *patches, *slices[0], *slices[1], *product.numbers
        return [
            Launch(_private_kernel(tile, dtype), (splits, *operands, *numbers)),
            Launch(_add_up, (sums, result)),
        ]

    def in_rounds(gradient: Buffer, x: Buffer, result: Buffer) -> list[Launch]:
        blocks, launches = parts(round_patches, block), []
        planes = [Buffer((blocks * n.block_words,), (1,), torch.float32) for n in layouts]
        sums = result if result.dtype == torch.float32 else replace(result, dtype=torch.float32)
        operands = *planes, sums, Scratch(piece_words, is_per_thread=True)
        for first in range(0, patches.total, round_patches):
            count = min(round_patches, patches.total - first)
            for n, (source, size) in enumerate([(gradient, PATCH), (x, 6)]):
                arguments = count, source, planes[n], first, *patches, *slices[n], *layouts[n]
                launches.append(Launch(planes_kernel(dtype, size, target), arguments))
            numbers = first, count, *product.numbers
            launches.append(Launch(_kernel(tile), (product.pieces, *operands, *numbers)))
        if sums is not result:
            launches.append(Launch(torch.Tensor.copy_, (result, sums)))
        return launches

    return by_patches if is_small else in_rounds


def _add_up(sums: torch.Tensor, result: torch.Tensor) -> None:
    result.copy_(sums.sum(0))


def _sums_plane(tile: Tile) -> int:
    return _TASK_ROWS * tile.columns + 16


@functools.cache
def _kernel(tile: Tile) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    gradients, inputs, result, scratch = (kernel.pointer("float") for _ in range(4))
    done, count, product = kernel.integer(), kernel.integer(), _Product.declare(kernel, tile)
    sums, (_, rows, columns, _) = scratch + kernel.thread * (PLANES * _sums_plane(tile)), product
    with kernel.loop(kernel.first, kernel.last) as piece:
        with kernel.loop(0, parts(count, rows.block_patches)) as block:
            left, right = gradients + block * rows.block_words, inputs + block * columns.block_words
            depth = kernel.minimum(rows.block_patches, count - block * rows.block_patches)
            product.multiply(piece, left, right, depth, sums, block > 0)
        product.write(piece, sums, result, done > 0)
    return compile_kernel(kernel, dynamic=True)


@functools.cache
def _private_kernel(tile: Tile, dtype: torch.dtype) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    gradient, x = declare_tensor(kernel, dtype), declare_tensor(kernel, dtype)
    results, scratch = kernel.pointer("float"), kernel.pointer("float")
    splits, thread_words, patches = kernel.integer(), kernel.integer(), declare(kernel, Patches)
    gradient_slices, slices = declare(kernel, Slices), declare(kernel, Slices)
    _, rows, columns, taps = product = _Product.declare(kernel, tile)
    left, piece_words = scratch + kernel.thread * thread_words, PLANES * _sums_plane(tile)
    right = left + rows.block_words
    sums = right + columns.block_words
    with kernel.loop(kernel.first, kernel.last) as split:
        first, last = (patches.total * n // splits for n in (split, split + 1))
        with kernel.loop(first, last, rows.block_patches) as start:
            depth = kernel.minimum(rows.block_patches, last - start)
            with kernel.loop(0, depth) as n:
                corner = patches.corner(start + n)
                rows.fill(kernel, gradient, gradient_slices, corner, left + n * _TASK_ROWS, PATCH)
                columns.fill(kernel, x, slices, corner, right + n * tile.columns)
            with kernel.loop(0, product.pieces) as piece:
                product.multiply(
                    piece, left, right, depth, sums + piece * piece_words, start > first
                )
        result = results + split * taps.summed * taps.results * 9
        with kernel.loop(0, product.pieces) as piece:
            product.write(piece, sums + piece * piece_words, result, kernel.constant(False, "i1"))
    return compile_kernel(kernel, dynamic=True)


def _write_row(
    tile: Tile, taps: Taps, result: Value, sums: Value, row: Value, panel: Value, adds: Value
) -> None:
    kernel, lanes = cast(Kernel, row.function), tile.lanes
    # The last vector of rows was moved back, and its first lanes repeat the vector before.
    overlap = kernel.maximum((row & -lanes) + lanes - taps.results, 0)
    probe = kernel.variable(kernel.constant(0, "float", lanes))
    square = kernel.local("float", 9 * lanes)
    width = kernel.minimum(tile.columns, taps.summed - panel * tile.columns)
    with kernel.loop(0, kernel.select((row & lanes - 1) < overlap, 0, width), lanes) as at:

        def read(column: Value, down: int) -> Value:
            return kernel.load(sums + at + (column + down * 6) * _sums_plane(tile), lanes)

        def write(down: Value, values: list[Value]) -> None:
            probe.set(kernel.fma(values[0] + values[1] + values[2], 0.0, probe.get()))
            for across, value in enumerate(values):
                kernel.store(square + (down * 3 + across) * lanes, value)

        on_both_axes(kernel, to_taps, 6, read, write)
        column = taps.offset(panel * tile.columns + at)
        first = result + (row - overlap) * taps.result_stride + column
        offsets = [
            taps.down_stride * down + taps.across_stride * across
            for down in range(3)
            for across in range(3)
        ]
        with kernel.loop(0, lanes) as lane:
            values = [kernel.load(square + lane + n * lanes) for n in range(9)]
            places = [first + lane * taps.summed_stride + offset for offset in offsets]
            with kernel.when(adds) as otherwise:
                for place, value in zip(places, values, strict=True):
                    kernel.store(place, kernel.load(place) + value)
                otherwise()
                for place, value in zip(places, values, strict=True):
                    kernel.store(place, value)
    fail_unless_finite(kernel, probe.get())
