"""What the kernels that skip zeros share.

Note [Skipping zeros]
About half of what a ReLU gives is zero. These kernels keep one row of sums in registers, and add
only those rows of a panel whose factor is not zero. That takes a load for every multiplication, so
the panel must stay in the first-level cache. A sample of the input decides on every call whether
it pays. Zero times infinity is not zero, so the panels' values are checked too. If either test
fails, the launch declines and the ordinary kernel runs.
"""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import declare_tensor, look_up
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Kernel, Table, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, Tile, multiplies_pairs
from thunder_like.launch.plan import Buffer, Launch
from thunder_like.launch.status import Status

DEPTH = 64  # of a panel: one bit of a mask for each row
CHANNEL_UNIT = 32
_DENSEST = 0.62
_SAMPLES, _SAMPLE_LANES = 256, 4
_FEWEST_PIXELS = 48
_LEAST_WORK = 1 << 24  # in multiplications


def sparse_tile(sweep: Sweep, machine: Machine) -> Tile | None:
    """The tile for a sweep that may gain from skipping zeros."""
    target = machine.target
    tile = Tile(target, 1, 4 * machine.multipliers)  # four vectors keep a multiplier busy
    is_paired = sweep.source.dtype == torch.bfloat16 and multiplies_pairs(target)
    return (
        tile if _has_quick_loads(tile, machine) and not is_paired and suits(sweep, tile) else None
    )


def suits(sweep: Sweep, tile: Tile) -> bool:
    """Whether it is large, and its channels fill whole vectors and panels."""
    matrix, pixels = sweep.filter, sweep.pixels
    return (
        sweep.source.has_adjacent_channels
        and matrix.groups == 1
        and matrix.summed % CHANNEL_UNIT == matrix.results % tile.columns == 0
        and matrix.summed >= DEPTH
        and pixels >= _FEWEST_PIXELS
        and pixels * len(sweep.taps) * matrix.summed * matrix.results >= _LEAST_WORK
    )


def _has_quick_loads(tile: Tile, machine: Machine) -> bool:
    """Whether there is a load for each multiplication, and a panel fits in the first cache."""
    fits = 4 * DEPTH * tile.columns <= machine.first_cache_bytes * 2 // 3
    return tile.target.is_x86 and tile.target.has_fma and fits


def blocks_of(sweep: Sweep, most: int) -> list[tuple[int, ...]]:
    """The tap's distances, the offset in the source, the channels, and the depth before them."""
    summed, strides = sweep.filter.summed, sweep.source.strides[2:]
    return [
        (*tap, at + sum(map(operator.mul, tap, strides)), min(most, summed - at), n * summed + at)
        for n, (*tap, _) in enumerate(sweep.taps)
        for at in range(0, summed, most)
    ]


def sampling(x: Buffer, target: Target) -> Launch:
    """It declines unless enough of the tensor seems to be zero."""
    return Launch(_sampling_kernel(x.dtype, target), (1, _offsets(x.shape, x.strides), x))


@functools.lru_cache(256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Table:
    images, channels, *sizes = shape
    draw, bounds = random.Random(0).randrange, (images, channels - _SAMPLE_LANES + 1, *sizes)
    return Table(
        sum(draw(size) * stride for size, stride in zip(bounds, strides, strict=True))
        for _ in range(_SAMPLES)
    )


@functools.cache
def _sampling_kernel(dtype: torch.dtype, target: Target) -> Callable[..., None]:
    kernel = Kernel(target)
    kernel.only_decides = kernel.is_brief = True
    offsets, source = kernel.integer(), declare_tensor(kernel, dtype)
    counts = kernel.variable(kernel.constant(0, "i32", _SAMPLE_LANES))
    with kernel.loop(0, _SAMPLES) as sample:
        values = source.load(look_up(offsets, sample)[0], 0, _SAMPLE_LANES)
        counts.set(counts.get() + kernel.cast("zext", values.differs(0.0), "i32"))
    nonzero = kernel.reduce(counts.get(), Value.__add__)
    kernel.fail_if(nonzero > int(_DENSEST * _SAMPLES * _SAMPLE_LANES), Status.TOO_DENSE)
    return compile_kernel(kernel)


def multiply(
    tile: Tile, mask: Value, factors: Value, stride: int, panels: Sequence[Value]
) -> list[Value]:
    """The sum of `factors[n * stride]` times row `n` of the panels, over the bits `n` of a mask."""
    kernel, width = mask.function, tile.columns // len(panels)
    left, sums = kernel.variable(mask), [kernel.variable(zero) for zero in tile.zeros(kernel)[0]]
    with kernel.when(mask.differs(0)), kernel.repeat() as leave_if:
        bits = left.get()
        n = kernel.call("llvm.cttz.i64", "i64", bits, kernel.constant(True, "i1"))
        factor = kernel.splat(kernel.load(factors + n * stride), tile.lanes)
        # Intel's processors split a multiplication in two if its address has an index.
        rows = [kernel.hidden(panel + n * width) for panel in panels]
        places = [row + start for row in rows for start in range(0, width, tile.lanes)]
        for place, total in zip(places, sums, strict=True):
            total.set(kernel.fma(factor, kernel.load(place, tile.lanes), total.get()))
        left.set(bits & bits - 1)
        leave_if(left.get().equals(0))
    return [total.get() for total in sums]


def prefetch(first: Value, count: int) -> None:
    for start in range(0, count, LINE_WORDS):
        first.function.prefetch(first + start, level=2)


class Pixel(NamedTuple):
    source: Value  # the offset of its first tap
    result: Value
    front: Value
    top: Value
    left: Value


class Pixels(NamedTuple):
    """The pixels of a result, numbered through the whole batch."""

    total: Number
    height: Number
    width: Number
    step_down: Number
    step_across: Number
    top: Number
    left: Number
    source_height: Number
    source_width: Number
    source_line: Number
    source_pixel: Number
    result_line: Number
    result_pixel: Number

    @staticmethod
    def of(sweep: Sweep) -> Pixels:
        source, result, *_, down, across = sweep
        sizes = sweep.pixels, down.length, across.length
        moves = down.step, across.step, down.origin, across.origin
        strides = *source.strides[3:], *result.strides[3:]
        return Pixels._make((*sizes, *moves, *source.shape[3:], *strides))

    def tabulate(
        self, kernel: Kernel, slices: Slices, first: Value, count: Value | int, table: Value
    ) -> None:
        """Write a `Pixel` for each of a run of them, which may go on past the last."""
        stop = first + count
        with kernel.loop(first // self.width, (stop - 1) // self.width + 1) as number:
            image, line, start = number // self.height, number % self.height, number * self.width
            front, top = slices.front(image), line * self.step_down + self.top
            source = slices.source(image)[0] + top * self.source_line
            result = slices.result(image) + line * self.result_line
            with kernel.loop(
                kernel.maximum(first - start, 0), kernel.minimum(stop - start, self.width)
            ) as column:
                left = column * self.step_across + self.left
                offsets = source + left * self.source_pixel, result + column * self.result_pixel
                for field, value in enumerate(Pixel(*offsets, front, top, left)):
                    kernel.store(
                        table + ((start + column - first) * len(Pixel._fields) + field), value
                    )

    def is_inside(self, slices: Slices, pixel: Pixel, tap: Sequence[Value]) -> Value:
        places = map(operator.add, (pixel.front, pixel.top, pixel.left), tap)
        sizes = slices.source_length, self.source_height, self.source_width
        deep, down, across = map(functools.partial(tap[0].function.compare, "ult"), places, sizes)
        return deep & down & across


def pixel_at(table: Value, row: Value) -> Pixel:
    width = len(Pixel._fields)
    return Pixel._make(table.function.load(table + (row * width + n)) for n in range(width))
