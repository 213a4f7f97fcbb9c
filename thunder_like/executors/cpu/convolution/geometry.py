"""Describes a convolution and its input gradient alike, as sweeps of taps over a source."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, TypeAlias

import torch

from thunder_like.launch.plan import Buffer

Pair: TypeAlias = tuple[int, int]


class Layout(NamedTuple):
    """All that a plan knows of a tensor with four dimensions."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
        _, channels, height, width = shape
        return Layout(shape, (height * width * channels, 1, width * channels, channels), dtype)

    def buffer(self) -> Buffer:
        return Buffer(self.shape, self.strides, self.dtype)

    @property
    def has_adjacent_channels(self) -> bool:
        return self.shape[1] == 1 or self.strides[1] == 1


class Settings(NamedTuple):
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    shortcuts: tuple[str, ...] = ()  # those of "sparse" and "winograd" that it may take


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
    down: Axis
    across: Axis

    @property
    def taps(self) -> list[tuple[int, int, int]]:
        """The distances down and across, and the offset in the weight."""
        pairs = itertools.product(self.down.taps, self.across.taps)
        return [(down, across, first + second) for (down, first), (across, second) in pairs]

    @property
    def needs_padding(self) -> bool:
        height, width = self.source.shape[2:]
        return not (self.down.stays_within(height) and self.across.stays_within(width))


def result_shape(x: Any, weight: Any, settings: Settings, given: Any = None) -> tuple[int, ...]:
    """Of layouts or proxies. A transposed convolution's height and width are `given`."""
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
    for dim, step, pad, gap in zip((2, 3), *settings[:3], strict=True):
        taps = tuple((tap * gap, tap * weight.strides[dim]) for tap in range(weight.shape[dim]))
        axes.append(Axis(result.shape[dim], step, -pad, taps, 0, result.strides[dim]))
    return Sweep(x, result, filter_of(weight, settings.groups, False), *axes)


def backward_sweeps(
    gradient: Layout, weight: Layout, result: Layout, settings: Settings
) -> list[Sweep]:
    """The input's gradient. Positions that differ by a multiple of the stride share a sweep."""
    axes: list[list[Axis]] = [[], []]
    for dim, step, pad, gap in zip((2, 3), *settings[:3], strict=True):
        size, stride = result.shape[dim], result.strides[dim]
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
    return [Sweep(gradient, result, backward, *pair) for pair in itertools.product(*axes)]


def flattened(sweep: Sweep) -> Sweep:
    """A sweep with one tap and no padding, as one long line of pixels where strides allow it."""
    source, result, _, down, across = sweep
    if len(sweep.taps) != 1 or sweep.needs_padding or down.origin or across.origin:
        return sweep
    images, channels = source.shape[:2]
    image, channel, line, pixel = source.strides
    line, pixel = line * down.step, pixel * across.step
    sizes = images, down.length, across.length
    in_result = result.strides[0], down.result_stride, across.result_stride
    if _is_even(sizes, (image, line, pixel)) and _is_even(sizes, in_result):
        sizes = 1, 1, images * down.length * across.length
    source = Layout((sizes[0], channels, *sizes[1:]), (image, channel, line, pixel), source.dtype)
    down, across = down._replace(length=sizes[1], step=1), across._replace(length=sizes[2], step=1)
    return sweep._replace(source=source, down=down, across=across)


def _is_even(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    (images, height, width), (image, line, pixel) = sizes, strides
    return (height == 1 or line == width * pixel) and (
        images == 1 or image == height * width * pixel
    )
