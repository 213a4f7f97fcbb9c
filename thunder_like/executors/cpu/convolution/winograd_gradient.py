"""The gradient of a weight of 3 by 3 taps, as 36 matrix products whose depth is the patches.

It is the transpose of the forward algorithm: see Note [Winograd]. The patches are taken in rounds
whose transformed operands fit in the shared cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch

from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import (
    declare,
    fail_unless_finite,
)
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
from thunder_like.executors.cpu.toolkit.division import even_part, parts
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, UNROLL, Tile
from thunder_like.launch.plan import Buffer, Launch, Scratch

_TASK_ROWS = 48  # a multiple of every tile's rows and every vector's lanes
_BLOCK_PATCHES = 128
_ROUND_WORDS = 2 << 20


@dataclass(frozen=True)
class WinogradGradient:
    """Declines if a result is not finite, and a direct sum must then redo them all."""

    kernels: tuple[Callable[..., None], ...]
    tasks: int
    round_patches: int
    patches: Patches
    slices: tuple[Slices, Slices]
    operands: tuple[Planes, Planes]
    taps: Taps
    thread_words: int

    def __call__(self, gradient: Buffer, x: Buffer, result: Buffer) -> list[Launch]:
        *transforms, multiply = self.kernels
        total, (rows, columns) = self.patches.total, self.operands
        blocks = parts(self.round_patches, rows.block_patches)
        planes = [Buffer((blocks * n.block_words,), (1,), torch.float32) for n in self.operands]
        sums = result if result.dtype == torch.float32 else replace(result, dtype=torch.float32)
        operands, launches = (*planes, sums, Scratch(self.thread_words, is_per_thread=True)), []
        for first in range(0, total, self.round_patches):
            count = min(self.round_patches, total - first)
            launches += [
                Launch(transform, (count, source, target, first, *self.patches, *slices, *layout))
                for transform, source, target, slices, layout in zip(
                    transforms, (gradient, x), planes, self.slices, self.operands, strict=True
                )
            ]
            numbers = first, count, self.thread_words, *rows, *columns, *self.taps
            launches.append(Launch(multiply, (self.tasks, *operands, *numbers)))
        if sums is not result:
            launches.append(Launch(torch.Tensor.copy_, (result, sums)))
        return launches


def plan_winograd_gradient(sweep: Sweep, dtype: torch.dtype, target: Target) -> WinogradGradient:
    """`sweep` is the forward one, with the two gradients in place of its result and weight."""
    taps, patches = Taps.of(sweep, 0, 0), Patches.of(sweep)
    tile = plane_tile(target, taps.summed)
    most = max(_ROUND_WORDS // (PLANES * (taps.summed + taps.results)), _BLOCK_PATCHES)
    round_patches = even_part(patches.total, most)
    block = even_part(round_patches, _BLOCK_PATCHES)
    axes = (axis._replace(step=1, origin=0, taps=axis.taps[:1]) for axis in sweep.axes)
    in_place = Sweep(sweep.result, sweep.result, sweep.filter, *axes)
    slices = Slices.of(in_place), Slices.of(sweep)
    planes = Planes.of(in_place, block, _TASK_ROWS), Planes.of(sweep, block, tile.columns)
    kernels = planes_kernel(dtype, PATCH, target), planes_kernel(dtype, 6, target), _kernel(tile)
    tasks = parts(taps.results, _TASK_ROWS) * parts(taps.summed, tile.columns)
    words = PLANES * _sums_plane(tile)
    return WinogradGradient(kernels, tasks, round_patches, patches, slices, planes, taps, words)


def _sums_plane(tile: Tile) -> int:
    return _TASK_ROWS * tile.columns + 16


@functools.cache
def _kernel(tile: Tile) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    gradients, inputs, result, scratch = (kernel.pointer("float") for _ in range(4))
    done, count, thread_words = kernel.integer(), kernel.integer(), kernel.integer()
    rows, columns, taps = declare(kernel, Planes), declare(kernel, Planes), declare(kernel, Taps)
    sums, panels = scratch + kernel.thread * thread_words, parts(taps.summed, tile.columns)
    with kernel.loop(kernel.first, kernel.last) as task:
        chunk, panel = task // panels, task % panels
        filled = parts(taps.results - chunk * _TASK_ROWS, tile.lanes) * tile.lanes
        height = kernel.minimum(filled, _TASK_ROWS)
        with kernel.loop(0, parts(count, rows.block_patches)) as block:
            left = gradients + block * rows.block_words + chunk * rows.chunk_words
            right = inputs + block * columns.block_words + panel * columns.chunk_words
            depth = kernel.minimum(rows.block_patches, count - block * rows.block_patches)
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
                tile.accumulate(place, tile.columns, tiled, block > 0)
        with kernel.loop(0, height) as row:
            own, channel = sums + row * tile.columns, chunk * _TASK_ROWS + row
            _write_row(tile, taps, result, own, channel, panel, done > 0)
    return compile_kernel(kernel, dynamic=True)


def _write_row(
    tile: Tile, taps: Taps, result: Value, sums: Value, row: Value, panel: Value, adds: Value
) -> None:
    kernel, lanes = cast(Kernel, row.function), tile.lanes
    # The last vector of rows was moved back, and its first lanes repeat the vector before.
    overlap = kernel.maximum((row & -lanes) + lanes - taps.results, 0)
    probe, square = (
        kernel.variable(kernel.constant(0, "float", lanes)),
        kernel.local("float", 9 * lanes),
    )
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
