"""Describes a convolution with few channels in each group as strips of neighbouring pixels.

Note [Strips]
A matrix product needs many channels to fill its tile. Here the registers hold a vector of channels
for each pixel of a short strip instead, and each source pixel is loaded once for all the taps that
slide over it. Which result takes which source pixel through which tap is built into the kernel, so
strides, dilations and both directions cost nothing. A vector spans several groups if they are
narrow: each lane is then given its own group's source channel by a shuffle.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thunder_like.executors.cpu.convolution.geometry import Filter, Layout, Settings, filter_of
from thunder_like.executors.cpu.native import Table, Target
from thunder_like.executors.cpu.toolkit.division import Number, even_part, parts

MOST_TAPS = 32  # along one axis
_NARROW = 8  # channels in a group
_FEW_PRODUCTS = 160  # vectors for each tap of a group
_MOST_PREFETCHED = 256
_BLOCK_WORDS = 16 << 10
_SMALLEST_TASK = 1 << 13  # in multiplications of vectors


class Pattern(NamedTuple):
    """What is built into a kernel."""

    pixels: int
    rows: int  # of taps, down and in depth
    taps: int
    uses: tuple[tuple[int, tuple[tuple[int, int], ...]], ...]  # source column: (pixel, tap), ...
    lanes: int
    group_lanes: int  # of one group
    shuffles: int  # the source channels of a group, or 0 if a vector lies within one group
    new_rows: int  # of the source, for each line of the result
    new_elements: int  # in each of those, for each vector of a strip


class Walk(NamedTuple):
    """The sizes of a walk over all strips, which is split by strips and by blocks of vectors."""

    strips: Number
    line_strips: Number
    splits: Number
    height: Number  # the lines of all slices
    width: Number
    image_stride: Number
    pixel_stride: Number
    source_width: Number
    source_image: Number
    source_line: Number
    source_pixel: Number
    source_advance: Number  # in columns, from one strip to the next
    line_table: Number  # rows of: the start of a line's entries in `row_table`, and its offset
    row_table: Number  # a spare row, then: offset of a source line, offset in a vector's weights
    vector_table: Number  # rows of: first result channel, first source channel
    vectors: Number
    block_vectors: Number
    vector_words: Number
    summed: Number
    zeros: Number  # a pixel that stands in for padding


@dataclass(frozen=True)
class Places:
    """The weight as [vector][row of taps][summed channel][tap][lane]. Equal ones lie alike."""

    filter: Filter
    taps: tuple[tuple[int, ...], ...]  # their offsets, along each axis
    lanes: int
    lane_offsets: Table = field(compare=False)
    step_offsets: Table = field(compare=False)

    @property
    def vectors(self) -> int:
        return len(self.lane_offsets.entries) // self.lanes

    @property
    def steps(self) -> int:
        return len(self.step_offsets.entries)


class Strips(NamedTuple):
    pattern: Pattern
    walk: Walk
    places: Places

    @property
    def tasks(self) -> int:
        tasks: int = self.walk.splits * parts(self.walk.vectors, self.walk.block_vectors)
        return tasks


def suits_strips(
    source: Layout,
    weight: Layout,
    result: Layout,
    settings: Settings,
    backward: bool,
    target: Target,
) -> bool:
    """A matrix product is quicker once its tile is two vectors wide, or if no taps overlap."""
    results = filter_of(weight, settings.groups, backward).results
    is_plain = settings.stride[2] == 1 and results >= _NARROW
    slides = _slides(weight, settings) and (settings.groups > 1 or is_plain)
    is_quicker = has_narrow_groups(weight, settings.groups) or (
        slides and results < 2 * target.lanes(4)
    )
    return is_quicker and _is_possible(source, weight, result)


def gradient_suits_strips(
    x: Layout, weight: Layout, gradient: Layout, settings: Settings, target: Target
) -> bool:
    """A matrix product packs both operands, which only a large weight repays."""
    products = weight.shape[0] // settings.groups * weight.shape[1]
    slides = _slides(weight, settings) and products <= _FEW_PRODUCTS * target.lanes(4)
    return (has_narrow_groups(weight, settings.groups) or slides) and _is_possible(
        x, weight, gradient
    )


def has_narrow_groups(weight: Any, groups: Any) -> bool:
    return bool(groups > 1 and min(weight.shape[0] // groups, weight.shape[1]) <= _NARROW)


def _slides(weight: Layout, settings: Settings) -> bool:
    return weight.shape[4] > settings.stride[2]


def _is_possible(source: Layout, weight: Layout, result: Layout) -> bool:
    is_adjacent = source.has_adjacent_channels and result.has_adjacent_channels
    return is_adjacent and max(weight.shape[2:]) <= MOST_TAPS


def describe_strips(
    source: Layout,
    weight: Layout,
    result: Layout,
    settings: Settings,
    backward: bool,
    target: Target,
    threads: int,
) -> Strips:
    """Source and result have adjacent channels. In a `backward` they are the two gradients."""
    matrix, (images, *_, width) = filter_of(weight, settings.groups, backward), result.shape
    deep, down, across = (_reader(weight, settings, axis, backward) for axis in range(3))
    lines = [*itertools.product(*map(range, result.shape[2:4]))]
    height, step = len(lines), settings.stride[2]
    pixels = _strip_pixels(width, step if backward else 1)
    lanes, advance = _vector_lanes(matrix, target), pixels // step if backward else pixels * step
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(pixels):
        for column, tap in across(pixel):
            uses.setdefault(column, []).append((pixel, tap))
    pattern = Pattern(
        pixels,
        weight.shape[2] * weight.shape[3],
        weight.shape[4],
        tuple((column, tuple(uses[column])) for column in sorted(uses)),
        lanes,
        min(matrix.results, lanes),
        matrix.summed if matrix.results < lanes else 0,
        1 if backward else min(settings.stride[1], weight.shape[3]),
        min(parts(advance * lanes * matrix.summed, matrix.results), _MOST_PREFETCHED),
    )

    row_words = matrix.summed * pattern.taps * lanes
    slices, downs = (
        [
            [(n * source.strides[dim], tap * words) for n, tap in read(at) if 0 <= n < size]
            for at in range(result.shape[dim])
        ]
        for dim, size, read, words in (
            (2, source.shape[2], deep, weight.shape[3] * row_words),
            (3, source.shape[3], down, row_words),
        )
    )
    rows = [[(a + c, b + d) for a, b in slices[z] for c, d in downs[y]] for z, y in lines]
    offsets = [z * result.strides[2] + y * result.strides[3] for z, y in lines]
    first_rows = itertools.accumulate(map(len, rows), initial=1)
    starts = _vector_starts(matrix, lanes)
    places = _places(matrix, weight, backward, starts, lanes)
    strips = images * height * parts(width, pixels)
    work = strips * pixels * len(starts) * places.steps // (step if backward else 1)
    block_vectors = even_part(len(starts), _BLOCK_WORDS // (places.steps * lanes))
    shares = max(min(threads, work // _SMALLEST_TASK), 1)
    walk = Walk(
        strips=strips,
        line_strips=parts(width, pixels),
        splits=1 if parts(len(starts), block_vectors) % shares == 0 else min(shares, strips),
        height=height,
        width=width,
        image_stride=result.strides[0],
        pixel_stride=result.strides[4],
        source_width=source.shape[4],
        source_image=source.strides[0],
        source_line=source.strides[3],
        source_pixel=source.strides[4],
        source_advance=advance,
        line_table=Table(itertools.chain(*zip(first_rows, [*offsets, 0], strict=True))),
        row_table=Table(itertools.chain((0, 0), *itertools.chain(*rows))),
        vector_table=Table(n for at in starts for n in (at, at // matrix.results * matrix.summed)),
        vectors=len(starts),
        block_vectors=block_vectors,
        vector_words=places.steps * lanes,
        summed=matrix.summed,
        zeros=Table([0] * max(source.shape[1], result.shape[1])),
    )
    return Strips(pattern, walk, places)


def _vector_lanes(matrix: Filter, target: Target) -> int:
    """A vector is within one group, or is made of whole ones."""
    widest, results = target.lanes(4), matrix.results
    spans_groups = widest % results == 0 and matrix.summed <= _NARROW
    channels = results * matrix.groups if spans_groups else results
    return min(widest, 1 << channels.bit_length() - 1)


def _reader(
    weight: Layout, settings: Settings, axis: int, backward: bool
) -> Callable[[int], list[tuple[int, int]]]:
    """A function from a position in the result to those in the source, each with its tap.

    A backward counts taps from the other end, and so often shares the forward's kernel.
    """
    step, pad, gap = (values[axis] for values in settings[:3])
    moves = range(-pad, weight.shape[2 + axis] * gap - pad, gap)
    shifts = list(enumerate(moves[::-1] if backward else moves))
    if backward:
        return lambda n: [((n - by) // step, tap) for tap, by in shifts if (n - by) % step == 0]
    return lambda n: [(n * step + by, tap) for tap, by in shifts]


def _strip_pixels(width: int, period: int) -> int:
    """Eight sums keep the multipliers busy, and one fewer nearly does."""
    lengths = [max(most // period, 1) * period for most in (8, 7)]
    return min(lengths, key=lambda pixels: parts(width, pixels) * (pixels + 1))


def _vector_starts(matrix: Filter, lanes: int) -> list[int]:
    """A last vector that would stick out is moved back, and repeats some work."""
    channels = matrix.groups * matrix.results
    run = channels if matrix.results < lanes else matrix.results
    inside = [min(start, run - lanes) for start in range(0, run, lanes)]
    return [first + start for first in range(0, channels, run) for start in inside]


def _places(
    matrix: Filter, weight: Layout, backward: bool, starts: list[int], lanes: int
) -> Places:
    channels = (divmod(start + lane, matrix.results) for start in starts for lane in range(lanes))
    lane_offsets = Table(g * matrix.group_stride + n * matrix.result_stride for g, n in channels)
    deep, down, across = (
        tuple(n * stride for n in range(size))[:: -1 if backward else 1]
        for size, stride in zip(weight.shape[2:], weight.strides[2:], strict=True)
    )
    summed = [n * matrix.summed_stride for n in range(matrix.summed)]
    step_offsets = Table(map(sum, itertools.product(deep, down, summed, across)))
    return Places(matrix, (deep, down, across), lanes, lane_offsets, step_offsets)
