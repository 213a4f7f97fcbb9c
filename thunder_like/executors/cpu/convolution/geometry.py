"""Describes a convolution and its input gradient alike, as sweeps of taps over a source.

Note [Volumes]
Plans see every tensor as a batch of volumes, with a depth, a height and a width: an image has a
depth of 1, and a signal a height of 1 too. Kernels take each slice of a result as one image, whose
taps reach into several slices of the source.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.toolkit.division import Number
from thunder_like.ir.strides import channels_last_strides
from thunder_like.launch.plan import Buffer

Pair: TypeAlias = tuple[int, int]

_MOST_SINGLE_SWEEPS = 8  # along one axis


def in_three_dimensions(values: Sequence[int], neutral: int) -> tuple[int, ...]:
    """See Note [Volumes]."""
    return (neutral,) * (3 - len(values)) + tuple(values)


def channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Buffer:
    return Buffer(shape, channels_last_strides(shape), dtype)


class Layout(NamedTuple):
    """All that a plan knows of a tensor. It has five dimensions: see Note [Volumes]."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Any) -> Layout:
        shape = *x.shape[:2], *in_three_dimensions(x.shape[2:], 1)
        return Layout(shape, (*x.strides[:2], *in_three_dimensions(x.strides[2:], 0)), x.dtype)

    @property
    def has_adjacent_channels(self) -> bool:
        return self.shape[1] == 1 or self.strides[1] == 1


class Settings(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    # Those of "sparse", "compacted", "winograd" and "library" that it may take.
    shortcuts: tuple[str, ...] = ()

    def for_volumes(self) -> Settings:
        stride, padding, dilation = map(in_three_dimensions, self[:3], (1, 0, 1))
        return self._replace(stride=stride, padding=padding, dilation=dilation)


class Axis(NamedTuple):
    """Result position `n` sums the source at `origin + n * step + distance` over the taps."""

    length: int
    step: int
    origin: int
    taps: tuple[Pair, ...]  # (distance, offset in the weight), by rising distance from 0
    result_start: int  # as an offset
    result_stride: int

    @property
    def reach(self) -> int:
        return self.taps[-1][0] + 1 if self.taps else 1

    @property
    def gap(self) -> int:
        """The taps are evenly spaced."""
        return self.taps[1][0] if len(self.taps) > 1 else 1

    def extent(self, count: int) -> int:
        """How much of the source `count` neighbouring results read."""
        return (count - 1) * self.step + self.reach

    def stays_within(self, size: int) -> bool:
        return self.origin >= 0 and self.origin + self.extent(self.length) <= size


class Filter(NamedTuple):
    """A weight, as a matrix from summed channels to result channels for each group and tap."""

    groups: int
    summed: int  # channels in each group
    results: int
    group_stride: int
    summed_stride: int
    result_stride: int
    dtype: torch.dtype


class Sweep(NamedTuple):
    source: Layout
    result: Layout
    filter: Filter
    deep: Axis
    down: Axis
    across: Axis

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.deep, self.down, self.across

    @property
    def taps(self) -> list[tuple[int, int, int, int]]:
        """The distance along each axis, and the offset in the weight."""
        each = itertools.product(*(axis.taps for axis in self.axes))
        return [(deep, down, across, a + b + c) for (deep, a), (down, b), (across, c) in each]

    @property
    def images(self) -> int:
        return self.source.shape[0] * self.deep.length

    @property
    def pixels(self) -> int:
        return self.images * self.down.length * self.across.length

    @property
    def needs_padding(self) -> bool:
        return not all(map(Axis.stays_within, self.axes, self.source.shape[2:]))


class Slices(NamedTuple):
    """Where a sweep's images lie, which are numbered through the batch: see Note [Volumes]."""

    length: Number  # of the result
    source_length: Number
    step: Number
    origin: Number
    taps: Number
    gap: Number
    source_volume: Number  # strides
    source_slice: Number
    result_volume: Number
    result_slice: Number
    result_start: Number

    @staticmethod
    def of(sweep: Sweep) -> Slices:
        source, deep = sweep.source, sweep.deep
        walk = deep.length, source.shape[2], deep.step, deep.origin, len(deep.taps), deep.gap
        strides = source.strides[0], source.strides[2], sweep.result.strides[0], deep.result_stride
        return Slices(*walk, *strides, sum(axis.result_start for axis in sweep.axes))

    def front(self, image: Number) -> Number:
        """The slice of the source under the first tap. It may lie outside."""
        return image % self.length * self.step + self.origin

    def source(self, image: Number, tap: Number = 0) -> tuple[Number, Number]:
        """The offset of the slice under a tap, and whether there is one."""
        deep = self.front(image) + self.gap * tap
        offset = image // self.length * self.source_volume + deep * self.source_slice
        return offset, deep.function.compare("ult", deep, self.source_length)

    def result(self, image: Number) -> Number:
        within = image % self.length * self.result_slice
        return self.result_start + image // self.length * self.result_volume + within


def result_shape(x: Any, weight: Any, settings: Settings, given: Any = None) -> tuple[int, ...]:
    """Of layouts or proxies. A transposed convolution's spatial sizes are `given`."""
    if given:
        return x.shape[0], weight.shape[1] * settings.groups, *given
    sizes = zip(x.shape[2:], weight.shape[2:], *settings[:3], strict=True)
    spatial = [
        (n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in sizes
    ]
    return x.shape[0], weight.shape[0], *spatial


def filter_of(weight: Layout, groups: int, backward: bool) -> Filter:
    """In a backward, it is the weight's first dimension that is summed."""
    first, second = weight.shape[0] // groups, weight.shape[1]
    outer, inner = weight.strides[:2]
    if backward:
        return Filter(groups, first, second, first * outer, outer, inner, weight.dtype)
    return Filter(groups, second, first, first * outer, inner, outer, weight.dtype)


def forward_sweep(x: Layout, weight: Layout, result: Layout, settings: Settings) -> Sweep:
    axes = []
    for dim, step, pad, gap in zip((2, 3, 4), *settings[:3], strict=True):
        taps = tuple((tap * gap, tap * weight.strides[dim]) for tap in range(weight.shape[dim]))
        axes.append(Axis(result.shape[dim], step, -pad, taps, 0, result.strides[dim]))
    return Sweep(x, result, filter_of(weight, settings.groups, False), *axes)


def backward_sweeps(
    gradient: Layout, weight: Layout, result: Layout, settings: Settings
) -> list[Sweep]:
    """The input's gradient. Positions that differ by a multiple of the stride share a sweep."""
    axes: list[list[Axis]] = [[], [], []]
    for dim, step, pad, gap in zip((2, 3, 4), *settings[:3], strict=True):
        size, stride = result.shape[dim], result.strides[dim]
        if gradient.shape[dim] == 1 and size <= _MOST_SINGLE_SWEEPS:
            step = size + pad  # any stride would do, and this one leaves out the taps that miss
        for phase in range(min(step, size)):
            found = sorted(
                ((phase + pad - tap * gap) // step, tap * weight.strides[dim])
                for tap in range(weight.shape[dim])
                if (phase + pad - tap * gap) % step == 0
            )
            origin = found[0][0] if found else 0
            taps = tuple((place - origin, offset) for place, offset in found)
            count = len(range(phase, size, step))
            axes[dim - 2].append(Axis(count, 1, origin, taps, phase * stride, step * stride))
    backward = filter_of(weight, settings.groups, True)
    return [Sweep(gradient, result, backward, *each) for each in itertools.product(*axes)]


def flattened(sweep: Sweep) -> Sweep:
    """A sweep with one tap and no padding, as one long line of pixels where strides allow it."""
    source, axes = sweep.source, sweep.axes
    if len(sweep.taps) != 1 or sweep.needs_padding or any(axis.origin for axis in axes):
        return sweep
    sizes = [source.shape[0], *(axis.length for axis in axes)]
    strides = [n * axis.step for n, axis in zip(source.strides[2:], axes, strict=True)]
    in_result = [sweep.result.strides[0], *(axis.result_stride for axis in axes)]
    if _is_even(sizes, [source.strides[0], *strides]) and _is_even(sizes, in_result):
        sizes = [1, 1, 1, sweep.pixels]
    shape = sizes[0], source.shape[1], *sizes[1:]
    source = Layout(shape, (*source.strides[:2], *strides), source.dtype)
    walks = (axis._replace(length=n, step=1) for axis, n in zip(axes, sizes[1:], strict=True))
    return Sweep(source, sweep.result, sweep.filter, *walks)


def _is_even(sizes: list[int], strides: list[int]) -> bool:
    return all(
        size == 1 or stride == math.prod(sizes[after:]) * strides[-1]
        for after, (size, stride) in enumerate(zip(sizes, strides, strict=True), 1)
    )
