"""Sweeps of 3 by 3 taps with a step of 1, as 36 matrix products: see Note [Winograd].

Transformed operands are four times larger or more, so the larger one never goes to memory: each
task transforms its own share of it, and only the smaller one is transformed ahead for all.
A frozen weight is the exception: it is transformed once, since reading that is quicker.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution.epilogue import Epilogue, Writer
from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    fail_unless_finite,
)
from thunder_like.executors.cpu.convolution.weights import Format, Weight, gather, packed, unpacked
from thunder_like.executors.cpu.convolution.winograd_transforms import (
    PATCH,
    PLANES,
    Patches,
    Planes,
    from_taps,
    on_both_axes,
    planes_kernel,
    to_results,
)
from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, even_part, parts, round_up
from thunder_like.executors.cpu.toolkit.elements import widen
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.tiles import (
    LINE_WORDS,
    UNROLL,
    Tile,
    multiplies_pairs,
    usual_tile,
)
from thunder_like.launch.plan import Buffer, Launch, Scratch, WorkingBuffer

_FEWEST_SUMMED, _FEWEST_RESULTS = 32, 16
# Rounding errors grow with the length of a sum, and the transform to results magnifies them.
_CHUNK = 64
_PRIVATE_WORDS = 56 << 10
_SHARED_PATCHES = 132
_TRANSFORM_COST = 20  # of one plane's element, in multiplications


def plane_tile(target: Target, columns: int) -> Tile:
    """36 planes of a panel must fit in the cache, so the widest vectors get a narrower tile."""
    if (lanes := target.lanes(4)) > 8:
        return Tile(target, 8, min(parts(columns, lanes), 2))
    return usual_tile(target)


def suits_winograd(sweep: Sweep, target: Target) -> bool:
    """Whether it applies, rounds about as little as a direct sum, and saves much of the work."""
    groups, channels, results = sweep.filter[:3]
    summed, lanes = channels * len(sweep.deep.taps), target.lanes(4)
    if not (
        groups == 1
        and all(axis.step == 1 and axis.reach == len(axis.taps) == 3 for axis in sweep.axes[1:])
        and (sweep.down.length, sweep.across.length) == tuple(sweep.result.shape[3:])
        and sweep.source.has_adjacent_channels
        and summed >= _FEWEST_SUMMED
        and results >= _FEWEST_RESULTS
        and channels % lanes == 0
    ):
        return False
    patches, products = Patches.of(sweep).total, summed * results
    transformed = patches * (summed + results) + products / 3
    rows = plane_tile(target, results).rows
    cost = PLANES * (round_up(patches, rows) * products + transformed * _TRANSFORM_COST)
    direct = sweep.pixels * 9 * products
    paired = sweep.source.dtype == torch.bfloat16 and multiplies_pairs(target)
    return bool(cost < direct * (0.5 if paired else 0.8))


class Taps(NamedTuple):
    """A transformed weight: [panel][chunk][plane][summed channel][column]."""

    summed: Number  # the channels of all taps in depth
    channels: Number
    results: Number
    summed_stride: Number
    result_stride: Number
    start: Number
    deep_stride: Number
    down_stride: Number
    across_stride: Number
    chunk: Number
    columns: Number

    @staticmethod
    def of(sweep: Sweep, chunk: int, columns: int) -> Taps:
        matrix, offsets = sweep.filter, [[tap for _, tap in axis.taps] for axis in sweep.axes]
        sizes = matrix.summed * len(offsets[0]), matrix.summed, matrix.results
        strides = [(each[-1] - each[0]) // max(len(each) - 1, 1) for each in offsets]
        start = sweep.taps[0][-1]
        return Taps._make((*sizes, *matrix[4:6], start, *strides, chunk, columns))

    @property
    def plane_words(self) -> Number:
        return self.chunk * self.columns + 16

    @property
    def chunk_words(self) -> Number:
        return self.plane_words * PLANES

    @property
    def chunks(self) -> Number:
        return parts(self.summed, self.chunk)

    @property
    def panels(self) -> Number:
        return parts(self.results, self.columns)

    def offset(self, step: Value) -> Value:
        """Of the first tap, at a step of the sum."""
        layer, channel = step // self.channels, step % self.channels
        offset: Value = self.start + layer * self.deep_stride + channel * self.summed_stride
        return offset

    def origin(self, weight: Matrix, number: Value) -> Matrix:
        """The middle taps of one chunk of one panel, by summed channel and column."""
        panel, chunk = number // self.chunks, number % self.chunks
        middle = self.offset(chunk * self.chunk) + self.down_stride + self.across_stride
        taps = Matrix(weight.pointer + middle, weight.dtype, self.summed_stride, self.result_stride)
        return taps.starting_at(0, panel * self.columns)

    def fill(self, kernel: Kernel, weight: Matrix, number: Value, target: Value) -> None:
        """Transform one chunk of one panel. Vectors past the end move back, as in `Planes`."""
        lanes, first = kernel.target.lanes(4), number % self.chunks * self.chunk
        plane = self.plane_words
        with kernel.loop(0, self.columns, lanes) as at:
            channel = kernel.minimum(
                number // self.chunks * self.columns + at, self.results - lanes
            )
            columns = [(channel + lane) * self.result_stride for lane in range(lanes)]
            with kernel.loop(0, kernel.minimum(self.chunk, self.summed - first)) as step:
                origin = self.offset(first + step)

                def read(column: Value, row: int) -> Value:
                    offset = origin + column * self.across_stride + self.down_stride * row
                    return widen(gather(weight, offset, columns), weight.dtype)

                def write(row: Value, values: list[Value]) -> None:
                    place = target + step * self.columns + at + row * 6 * plane
                    for n, value in enumerate(values):
                        kernel.store(place + plane * n, value)

                on_both_axes(kernel, from_taps, 3, read, write)


class _Record(NamedTuple):
    height: Number
    width: Number
    line_stride: Number
    pixel_stride: Number
    splits: Number  # of the panels, for each block of patches
    private_words: Number
    thread_words: Number


@dataclass(frozen=True)
class Winograd:
    """Declines if a result is not finite, and a direct sweep must then redo them all."""

    launch: Callable[..., None]
    form: Format | None  # of the shared weight
    share_inputs: Callable[..., None] | None
    patches: Patches
    slices: Slices
    planes: Planes
    taps: Taps
    record: _Record

    def __call__(
        self, source: Buffer, weight: Weight, result: Buffer, epilogue: Epilogue
    ) -> list[Launch]:
        planes, record = self.planes, self.record
        blocks = parts(self.patches.total, planes.block_patches)
        geometry = *self.patches, *self.slices, *planes
        if self.share_inputs:
            inputs: Buffer = WorkingBuffer(blocks * planes.block_words)
            sharing = blocks * planes.block_patches, source, inputs, 0, *geometry
            ahead = [Launch(self.share_inputs, sharing)]
        else:
            inputs, ahead = source, []
        taps, packing = packed(weight, self.form) if self.form else (unpacked(weight), [])
        operands = inputs, taps, Scratch(record.thread_words, is_per_thread=True), result, *epilogue
        numbers = *geometry, *self.taps, *record
        return [
            *ahead,
            *packing,
            Launch(self.launch, (blocks * record.splits, *operands, *numbers)),
        ]


def plan_winograd(
    sweep: Sweep, curve: str, target: Target, threads: int, is_frozen: bool
) -> Winograd:
    matrix, patches, slices = sweep.filter, Patches.of(sweep), Slices.of(sweep)
    tile = plane_tile(target, matrix.results)
    taps, shares_inputs = Taps.of(sweep, _CHUNK, tile.columns), patches.total < matrix.results
    if shares_inputs:
        block, splits = even_part(patches.total, _SHARED_PATCHES, tile.rows), taps.panels
    else:
        most = max(_PRIVATE_WORDS // (PLANES * round_up(taps.summed, _CHUNK)), 24)
        block = even_part(patches.total, min(most, parts(patches.total, threads)), tile.rows)
        splits = min(parts(threads, parts(patches.total, block)), taps.panels)
    planes = Planes.of(sweep, block, _CHUNK)
    private = taps.chunk_words if shares_inputs else planes.block_words
    (*_, height, width), (*_, line, pixel), _ = sweep.result
    words = private + PLANES * (block * tile.columns + 16)
    record = _Record(height, width, line, pixel, splits, private, words)
    shares_taps = is_frozen or not shares_inputs
    launch = _kernel(tile, matrix.dtype, shares_inputs, shares_taps, curve)
    share = planes_kernel(matrix.dtype, 6, target) if shares_inputs else None
    if not shares_taps:
        return Winograd(launch, None, share, patches, slices, planes, taps, record)
    count, transform = taps.panels * taps.chunks, _taps_kernel(matrix.dtype, target)
    form = Format(taps, count * taps.chunk_words, transform, count, taps)
    return Winograd(launch, form, share, patches, slices, planes, taps, record)


@functools.cache
def _taps_kernel(dtype: torch.dtype, target: Target) -> Callable[..., None]:
    kernel = Kernel(target)
    weight = declare_tensor(kernel, dtype)
    planes = kernel.pointer("float")
    taps = declare(kernel, Taps)
    with kernel.loop(kernel.first, kernel.last) as number:
        taps.fill(kernel, weight, number, planes + number * taps.chunk_words)
    return compile_kernel(kernel)


@functools.cache
def _kernel(
    tile: Tile, dtype: torch.dtype, shares_inputs: bool, shares_taps: bool, curve: str
) -> Callable[..., None]:
    return compile_kernel(
        _Builder(tile, dtype, shares_inputs, shares_taps, curve).build(), dynamic=True
    )


class _Builder:
    def __init__(
        self, tile: Tile, dtype: torch.dtype, shares_inputs: bool, shares_taps: bool, curve: str
    ) -> None:
        self.kernel = kernel = Kernel(tile.target)
        self.tile, self.shares_inputs, self.shares_taps = tile, shares_inputs, shares_taps
        self.source = declare_tensor(kernel, torch.float32 if shares_inputs else dtype)
        self.weight = declare_tensor(kernel, torch.float32 if shares_taps else dtype)
        scratch, self.writer = kernel.pointer("float"), Writer(kernel, dtype, curve)
        self.patches, self.slices = declare(kernel, Patches), declare(kernel, Slices)
        self.planes = declare(kernel, Planes)._replace(chunk=_CHUNK)
        self.taps, self.record = declare(kernel, Taps), declare(kernel, _Record)
        self.private = scratch + kernel.thread * self.record.thread_words
        self.sums = self.private + self.record.private_words
        self.sums_plane = self.planes.block_patches * tile.columns + 16

    def build(self) -> Kernel:
        kernel, record, planes, taps = self.kernel, self.record, self.planes, self.taps
        with kernel.loop(kernel.first, kernel.last) as task:
            block, split = task // record.splits, task % record.splits
            first = block * planes.block_patches
            count = kernel.minimum(planes.block_patches, self.patches.total - first)
            if self.shares_inputs:
                inputs = self.source.pointer + block * planes.block_words
            else:
                inputs = self.private
                with kernel.loop(0, round_up(count, self.tile.rows)) as row:
                    corner = self.patches.corner(first + row)
                    planes.fill(kernel, self.source, self.slices, corner, inputs + row * _CHUNK)
            with kernel.loop(
                *(taps.panels * n // record.splits for n in (split, split + 1))
            ) as panel:
                with kernel.loop(0, taps.chunks) as chunk:
                    self._multiply(inputs + chunk * planes.chunk_words, first, count, panel, chunk)
                with kernel.loop(0, count) as row:
                    self._write_patch(first + row, self.sums + row * self.tile.columns, panel)
        return kernel

    def _multiply(
        self, left: Value, first: Value, count: Value, panel: Value, chunk: Value
    ) -> None:
        kernel, tile, taps = self.kernel, self.tile, self.taps
        number = panel * taps.chunks + chunk
        if self.shares_taps:
            right = self.weight.pointer + number * taps.chunk_words
        else:
            right = self.private
            taps.fill(kernel, self.weight, number, right)
        depth = kernel.minimum(taps.summed - chunk * _CHUNK, _CHUNK)
        share, following = parts(count, taps.chunks * PLANES), taps.origin(self.weight, number + 1)
        with kernel.loop(0, PLANES) as plane:
            start = (chunk * PLANES + plane) * share
            with kernel.loop(start, kernel.minimum(start + share, count)) as row:
                self._prefetch_patch(first + row, panel)
            if not self.shares_taps:
                self._prefetch_taps(following, plane)
            columns = right + plane * taps.plane_words
            with kernel.loop(0, count, tile.rows) as row:
                rows = left + plane * self.planes.plane_words + row * _CHUNK
                pointers = [rows + n * _CHUNK for n in range(tile.rows)]
                fetch = functools.partial(self._prefetch_shared, rows, columns, row // tile.rows)
                sums = tile.multiply(
                    tile.zeros(kernel), pointers, 1, columns, tile.columns, depth, fetch
                )
                place = self.sums + plane * self.sums_plane + row * tile.columns
                tile.accumulate(place, tile.columns, sums, chunk > 0)

    def _prefetch_shared(self, rows: Value, columns: Value, turn: Value, step: Value) -> None:
        """The shared operand comes from far: fetch two tiles ahead, or the next plane."""
        kernel, tile = self.kernel, self.tile
        if self.shares_inputs:
            for start in (0, LINE_WORDS):
                kernel.prefetch(rows + (step + 2 * _CHUNK) * tile.rows + start)
        if self.shares_taps:
            # The tiles of a plane share out the next one. With shared inputs there may be just two.
            steps = 2 if self.shares_inputs else 1
            ahead = columns + self.taps.plane_words + turn * steps % UNROLL * tile.columns
            for start in range(0, steps * tile.columns, LINE_WORDS):
                kernel.prefetch(ahead + step * tile.columns + start)

    def _prefetch_taps(self, following: Matrix, plane: Value) -> None:
        with self.kernel.loop(plane * 2, self.kernel.minimum(plane * 2 + 2, _CHUNK)) as step:
            for column in range(self.tile.columns):
                self.kernel.prefetch(following.at(step, column), level=2)

    def _prefetch_patch(self, patch: Value, panel: Value) -> None:
        """The results' places arrive while tiles multiply."""
        kernel, record = self.kernel, self.record
        image, top, left = self.patches.corner(patch)
        corner = self.slices.result(image) + left * record.pixel_stride
        with kernel.loop(top, kernel.minimum(top + PATCH, record.height)) as line:
            start = corner + line * record.line_stride
            pixels = [start + record.pixel_stride * n for n in range(PATCH)]
            self.writer.prefetch(pixels, panel * self.tile.columns, self.tile.columns)

    def _write_patch(self, patch: Value, sums: Value, panel: Value) -> None:
        """Results past an edge go to the last place inside it, where the right ones follow."""
        kernel, record, taps, lanes = self.kernel, self.record, self.taps, self.tile.lanes
        image, top, left = self.patches.corner(patch)
        columns = [
            kernel.minimum(left + n, record.width - 1) * record.pixel_stride for n in range(PATCH)
        ]
        probe = kernel.variable(kernel.constant(0, "float", lanes))
        start = self.slices.result(image)
        with kernel.loop(
            0, kernel.minimum(taps.columns, taps.results - panel * taps.columns), lanes
        ) as at:
            channel = kernel.minimum(panel * taps.columns + at, taps.results - lanes)

            def read(column: Value, row: int) -> Value:
                return kernel.load(sums + at + (column + row * 6) * self.sums_plane, lanes)

            def write(row: Value, values: list[Value]) -> None:
                down = kernel.minimum(top + row, record.height - 1)
                line = start + down * record.line_stride
                total = (values[0] + values[1]) + (values[2] + values[3])
                probe.set(kernel.fma(total, 0.0, probe.get()))
                pixels = [line + column for column in reversed(columns)]
                self.writer.write(pixels, [channel], [[value] for value in reversed(values)])

            on_both_axes(kernel, to_results, 6, read, write)
        fail_unless_finite(kernel, probe.get())
