"""Sweeps of 3 by 3 taps with a step of 1, as 36 matrix products: see Note [Winograd].

Transformed operands are four times larger or more, so the larger one never goes to memory: each
task transforms its own share of it, and only the smaller one is transformed ahead for all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution.epilogue import Epilogue, Writer
from thunder_like.executors.cpu.convolution.geometry import Sweep
from thunder_like.executors.cpu.convolution.records import (
    Number,
    accumulate,
    declare,
    declare_tensor,
    even_part,
    fail_unless_finite,
    parts,
    rounded_up,
    thread_scratch,
)
from thunder_like.executors.cpu.convolution.weights import Format, Weight, as_tensor, gather, packed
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
from thunder_like.executors.cpu.elements import widen
from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel, empty
from thunder_like.executors.cpu.products.matrices import Matrix
from thunder_like.executors.cpu.products.tiles import Tile, choose_tile, multiplies_pairs

_FEWEST_CHANNELS = 32
_PRIVATE_WORDS = 56 << 10
_TRANSFORM_COST = 20  # of one plane's element, in multiplications


def plane_tile(target: Target) -> Tile:
    """36 planes of a panel must fit in the cache, so the widest vectors get a narrower tile."""
    return Tile(target, 8, 2) if target.lanes(4) > 8 else choose_tile(target, 1 << 20, 1 << 20)


def suits_winograd(sweep: Sweep, target: Target) -> bool:
    """Whether it applies, rounds about as little as a direct sum, and saves a good part of the work."""
    matrix, (images, *_), lanes = sweep.filter, sweep.result.shape, target.lanes(4)
    if not (
        matrix.groups == 1
        and all(axis.step == 1 and axis.reach == len(axis.taps) == 3 for axis in sweep[3:])
        and (sweep.down.count, sweep.across.count) == tuple(sweep.result.shape[2:])
        and sweep.source.has_adjacent_channels
        and min(matrix.summed, matrix.results) >= _FEWEST_CHANNELS
        and matrix.summed % lanes == 0
    ):
        return False
    patches, products = Patches.of(sweep.result).total, matrix.summed * matrix.results
    transformed = patches * (matrix.summed + matrix.results) + products / 3
    cost = PLANES * (
        rounded_up(patches, plane_tile(target).rows) * products + transformed * _TRANSFORM_COST
    )
    direct = images * sweep.down.count * sweep.across.count * 9 * products
    paired = sweep.source.dtype == torch.bfloat16 and multiplies_pairs(target)
    return bool(cost < direct * (0.4 if paired else 0.8))


class Taps(NamedTuple):
    """A transformed weight: [panel][chunk][plane][summed channel][column]."""

    summed: Number
    results: Number
    summed_stride: Number
    result_stride: Number
    start: Number
    down_stride: Number
    across_stride: Number
    chunk: Number
    columns: Number

    @staticmethod
    def of(sweep: Sweep, chunk: int, columns: int) -> Taps:
        matrix, (down, across) = sweep.filter, ([tap for _, tap in axis.taps] for axis in sweep[3:])
        sizes = matrix.summed, matrix.results, matrix.summed_stride, matrix.result_stride
        strides = down[1] - down[0], across[1] - across[0]
        return Taps(*sizes, down[0] + across[0], *strides, chunk, columns)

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

    def fill(self, k: Kernel, weight: Matrix, number: Value, target: Value) -> None:
        """Transform one chunk of one panel. Vectors past the end move back, as in `Planes`."""
        lanes, first = k.target.lanes(4), number % self.chunks * self.chunk
        plane = self.plane_words
        with k.loop(0, self.columns, lanes) as at:
            channel = k.minimum(number // self.chunks * self.columns + at, self.results - lanes)
            columns = [(channel + lane) * self.result_stride for lane in range(lanes)]
            with k.loop(0, k.minimum(self.chunk, self.summed - first)) as step:
                origin = self.start + (first + step) * self.summed_stride

                def read(column: Value, row: int) -> Value:
                    offset = origin + column * self.across_stride + self.down_stride * row
                    return widen(gather(weight, offset, columns), weight.dtype)

                def write(row: Value, values: list[Value]) -> None:
                    place = target + step * self.columns + at + row * 6 * plane
                    for n, value in enumerate(values):
                        k.store(place + plane * n, value)

                on_both_axes(k, from_taps, 3, read, write)


class _Plan(NamedTuple):
    height: Number
    width: Number
    image_stride: Number
    line_stride: Number
    pixel_stride: Number
    task_panels: Number
    private_words: Number
    thread_words: Number


@dataclass(frozen=True)
class Winograd:
    """Raises IndexError if a result is not finite, and a direct sweep must then redo them all."""

    launch: Callable[..., None]
    tasks: int
    form: Format | None  # of the shared weight
    share_inputs: Callable[..., None] | None
    patches: Patches
    planes: Planes
    taps: Taps
    plan: _Plan

    def __call__(
        self, source: torch.Tensor, weight: Weight, result: torch.Tensor, epilogue: Epilogue
    ) -> None:
        patches, planes = self.patches, self.planes
        if self.share_inputs:
            blocks = parts(patches.total, planes.block_patches)
            inputs, taps = empty((blocks * planes.block_words,), torch.float32), as_tensor(weight)
            self.share_inputs(patches.total, source, inputs, 0, *patches, *planes)
        else:
            assert self.form
            inputs, taps = source, packed(weight, self.form)
        scratch, numbers = thread_scratch(self.plan.thread_words), (*patches, *planes, *self.taps)
        self.launch(self.tasks, inputs, taps, scratch, result, *epilogue, *numbers, *self.plan)


def plan_winograd(sweep: Sweep, curve: str, target: Target, threads: int) -> Winograd:
    tile, matrix, patches = plane_tile(target), sweep.filter, Patches.of(sweep.result)
    # Rounding errors grow with the length of a sum, and the transform to results magnifies them.
    chunk = 32 if matrix.summed < 128 else 64
    taps = Taps.of(sweep, chunk, tile.columns)
    shares_inputs = patches.total < matrix.results
    if shares_inputs:
        block, task_panels = even_part(patches.total, 132, tile.rows), 1
    else:
        most = max(_PRIVATE_WORDS // (PLANES * matrix.summed), 24)
        block = even_part(patches.total, min(most, parts(patches.total, threads)), tile.rows)
        splits = parts(threads, parts(patches.total, block))
        task_panels = parts(taps.panels, min(splits, taps.panels))
    planes = Planes.of(sweep.source, sweep.down.origin, sweep.across.origin, block, chunk)
    private = taps.chunk_words if shares_inputs else planes.block_words
    image, _, line, pixel = sweep.result.strides
    words = private + PLANES * (block * tile.columns + 16)
    plan = _Plan(*sweep.result.shape[2:], image, line, pixel, task_panels, private, words)
    tasks = parts(patches.total, block) * parts(taps.panels, task_panels)
    dtype = sweep.source.dtype
    launch = _kernel(tile, dtype, matrix.dtype, shares_inputs, curve)
    if shares_inputs:
        return Winograd(
            launch, tasks, None, planes_kernel(dtype, 6, target), patches, planes, taps, plan
        )
    count, transform = taps.panels * taps.chunks, _taps_kernel(matrix.dtype, target)
    form = Format(taps, count * taps.chunk_words, transform, count, taps)
    return Winograd(launch, tasks, form, None, patches, planes, taps, plan)


@functools.cache
def _taps_kernel(dtype: torch.dtype, target: Target) -> Callable[..., None]:
    k = Kernel()
    weight, planes, taps = declare_tensor(k, dtype), k.pointer("float"), declare(k, Taps)
    with k.loop(k.first, k.last) as number:
        taps.fill(k, weight, number, planes + number * taps.chunk_words)
    return compile_kernel(k)


@functools.cache
def _kernel(
    tile: Tile, dtype: torch.dtype, weight_dtype: torch.dtype, shares_inputs: bool, curve: str
) -> Callable[..., None]:
    k = Kernel()
    source = declare_tensor(k, torch.float32 if shares_inputs else dtype)
    weight = declare_tensor(k, weight_dtype if shares_inputs else torch.float32)
    scratch, writer = k.pointer("float"), Writer(k, dtype, curve)
    patches, planes, taps, plan = (declare(k, kind) for kind in (Patches, Planes, Taps, _Plan))
    private = scratch + k.thread * plan.thread_words
    sums, sums_plane = private + plan.private_words, planes.block_patches * tile.columns + 16
    blocks = parts(patches.total, planes.block_patches)
    with k.loop(k.first, k.last) as task:
        first = task % blocks * planes.block_patches
        count = k.minimum(planes.block_patches, patches.total - first)
        inputs = source.pointer + task % blocks * planes.block_words if shares_inputs else private
        if not shares_inputs:
            with k.loop(0, count) as row:
                planes.fill(k, source, patches.corner(first + row), private + row * planes.chunk)
        start = task // blocks * plan.task_panels
        with k.loop(start, k.minimum(start + plan.task_panels, taps.panels)) as panel:
            with k.loop(0, taps.chunks) as chunk:
                number = panel * taps.chunks + chunk
                right = private if shares_inputs else weight.pointer + number * taps.chunk_words
                if shares_inputs:
                    taps.fill(k, weight, number, private)
                left = inputs + chunk * planes.chunk_words
                depth = k.minimum(taps.chunk, taps.summed - chunk * taps.chunk)
                with k.loop(0, PLANES) as plane, k.loop(0, count, tile.rows) as row:
                    rows = left + plane * planes.plane_words + row * planes.chunk
                    pointers = tile.row_pointers(rows, planes.chunk, count - row)
                    columns = right + plane * taps.plane_words
                    ahead = (
                        rows + planes.chunk * (2 * tile.rows)
                        if shares_inputs
                        else columns + taps.plane_words + row // tile.rows % 4 * 16
                    )

                    def fetch(step: Value) -> None:
                        if shares_inputs:
                            k.prefetch(ahead + step * 6)
                            k.prefetch(ahead + step * 6 + 16)
                        else:
                            k.prefetch(ahead + step * tile.columns)

                    tiled = tile.multiply(
                        tile.zeros(k), pointers, 1, columns, tile.columns, depth, fetch
                    )
                    place = sums + plane * sums_plane + row * tile.columns
                    accumulate(tile, place, tile.columns, tiled, chunk > 0)
            with k.loop(0, count) as row:
                patch = sums + row * tile.columns
                _write_patch(
                    k, writer, plan, patches.corner(first + row), patch, sums_plane, panel, taps
                )
    return compile_kernel(k, dynamic=True)


def _write_patch(
    k: Kernel,
    writer: Writer,
    plan: _Plan,
    corner: tuple[Value, Value, Value],
    sums: Value,
    plane: Value,
    panel: Value,
    taps: Taps,
) -> None:
    """Results past an edge go to the last place inside it, where the right ones then follow."""
    (image, top, left), lanes = corner, k.target.lanes(4)
    columns = [
        k.minimum(left + n, plan.width - 1) * plan.pixel_stride for n in reversed(range(PATCH))
    ]
    probe = k.variable(k.constant(0, "float", lanes))
    with k.loop(0, k.minimum(taps.columns, taps.results - panel * taps.columns), lanes) as at:
        channel = k.minimum(panel * taps.columns + at, taps.results - lanes)

        def read(column: Value, row: int) -> Value:
            return k.load(sums + at + (column + row * 6) * plane, lanes)

        def write(row: Value, values: list[Value]) -> None:
            down = k.minimum(top + row, plan.height - 1)
            line = image * plan.image_stride + down * plan.line_stride
            probe.set(k.fma((values[0] + values[1]) + (values[2] + values[3]), 0.0, probe.get()))
            writer.write(
                [line + column for column in columns], [channel], [[n] for n in values[::-1]]
            )

        on_both_axes(k, to_results, 6, read, write)
    fail_unless_finite(k, probe.get())
