"""The changes of basis of Winograd's F(4x4, 3x3), which needs 36 products where 144 would do.

Note [Winograd]
A patch of 4 by 4 results reads 6 by 6 inputs. Inputs and taps are taken as polynomials and
evaluated at six points along each axis, which gives 36 planes that multiply independently.
The points are 0, infinity, and plus and minus `_NEAR` and `_FAR`: these round about half as much
as the usual 1 and 2, and the matrices for inputs and results are exact in float32.
In a volume, the slices under the taps in depth count as so many more channels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.convolution.geometry import Slices, Sweep
from thunder_like.executors.cpu.convolution.records import at_address, declare, declare_tensor
from thunder_like.executors.cpu.native import Kernel, Table, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix

PLANES = 36
PATCH = 4
_NEAR, _FAR = 0.625, 1.5
_POINTS = _NEAR, _FAR
# One over the product of each point's distances to the others.
_AT_ZERO = 1 / (_NEAR * _FAR) ** 2
_AT_POINTS = [1 / (2 * p**2 * (p**2 - q**2)) for p, q in (_POINTS, _POINTS[::-1])]

Transform: TypeAlias = Callable[[Sequence[Value]], list[Value]]


def from_inputs(d: Sequence[Value]) -> list[Value]:
    fma = d[0].function.fma
    product, total = (_NEAR * _FAR) ** 2, -(_NEAR**2 + _FAR**2)
    ends = [fma(d[n], product, fma(d[n + 2], total, d[n + 4])) for n in (0, 1)]
    middle = []
    for point, other in (_POINTS, _POINTS[::-1]):
        even, odd = (fma(d[n], -(other**2), d[n + 2]) for n in (2, 1))
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [ends[0], *middle, ends[1]]


def from_taps(g: Sequence[Value]) -> list[Value]:
    fma, middle = g[0].function.fma, []
    for point, scale in zip(_POINTS, _AT_POINTS, strict=True):
        even = fma(g[2], point**2 * scale, g[0] * scale)
        middle += [fma(g[1], point * scale, even), fma(g[1], -point * scale, even)]
    return [g[0] * _AT_ZERO, *middle, g[2]]


def to_results(m: Sequence[Value]) -> list[Value]:
    fma = m[0].function.fma
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        fma(differences[0], _NEAR, differences[1] * _FAR),
        fma(sums[0], _NEAR**2, sums[1] * _FAR**2),
        fma(differences[0], _NEAR**3, fma(differences[1], _FAR**3, m[5])),
    ]


def from_results(y: Sequence[Value]) -> list[Value]:
    """The transpose of `to_results`."""
    fma, middle = y[0].function.fma, []
    for point in _POINTS:
        even, odd = fma(y[2], point**2, y[0]), fma(y[3], point**2, y[1])
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [y[0], *middle, y[3]]


def to_taps(m: Sequence[Value]) -> list[Value]:
    """The transpose of `from_taps`."""
    fma, (near, far) = m[0].function.fma, _AT_POINTS
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        fma(sums[0], near, fma(sums[1], far, m[0] * _AT_ZERO)),
        fma(differences[0], near * _NEAR, differences[1] * (far * _FAR)),
        fma(sums[0], near * _NEAR**2, fma(sums[1], far * _FAR**2, m[5])),
    ]


def on_both_axes(
    kernel: Kernel,
    transform: Transform,
    size: int,
    read: Callable[[Value, int], Value],
    write: Callable[[Value, list[Value]], None],
) -> None:
    """Transform a square of vectors, in loops that keep the code small and free of spills.

    `read(column, row)` gives one. `write(row, values)` takes the rows, from the last to the first.
    """
    lanes = kernel.target.lanes(4)
    halfway = kernel.local("float", PLANES * lanes)
    with kernel.loop(0, size) as column:
        values = transform([read(column, row) for row in range(size)])
        for n, value in enumerate(values):
            kernel.store(halfway + (column + n * size) * lanes, value)
    with kernel.loop(0, len(values)) as count:
        row = len(values) - 1 - count
        start = halfway + row * (size * lanes)
        write(row, transform([kernel.load(start + n * lanes, lanes) for n in range(size)]))


class Patches(NamedTuple):
    """The patches of a result, numbered through the whole batch."""

    total: Number
    down: Number
    across: Number

    @staticmethod
    def of(sweep: Sweep) -> Patches:
        down, across = (parts(size, PATCH) for size in sweep.result.shape[3:])
        return Patches(sweep.images * down * across, down, across)

    def corner(self, patch: Value) -> tuple[Value, Value, Value]:
        """The image, and the line and the column in it. The last patch stands in for later ones."""
        patch = patch.function.minimum(patch, self.total - 1)
        line = patch // self.across
        return line // self.down, line % self.down * PATCH, patch % self.across * PATCH


class Planes(NamedTuple):
    """A transformed tensor: [block of patches][chunk of channels][plane][patch][channel].

    If channels do not fill the last vector, it is moved back to overlap the one before.
    """

    channels: Number
    layers: Number  # the taps in depth, whose channels follow one another
    height: Number
    width: Number
    line_stride: Number
    pixel_stride: Number
    top: Number
    left: Number
    zeros: Number  # a pixel that stands in for padding
    block_patches: Number
    chunk: Number

    @staticmethod
    def of(sweep: Sweep, block_patches: int, chunk: int) -> Planes:
        """For the sweep's source."""
        (_, channels, _, height, width), (*_, line, pixel), _ = sweep.source
        sizes, zeros = (channels, len(sweep.deep.taps), height, width), Table([0] * channels)
        corner = sweep.down.origin, sweep.across.origin
        return Planes(*sizes, line, pixel, *corner, zeros, block_patches, chunk)

    @property
    def plane_words(self) -> Number:
        """An odd number of cache lines, so that the planes fall in different cache sets."""
        return self.block_patches * self.chunk + 15 & -16 | 16

    @property
    def chunk_words(self) -> Number:
        return self.plane_words * PLANES

    @property
    def block_words(self) -> Number:
        return parts(self.layers * self.channels, self.chunk) * self.chunk_words

    def fill(
        self,
        kernel: Kernel,
        source: Matrix,
        slices: Slices,
        corner: Sequence[Value],
        target: Value,
        size: int = 6,
    ) -> None:
        """Transform a patch of inputs, or of results' gradients if `size` is 4."""
        lanes, plane, chunk_words = kernel.target.lanes(4), self.plane_words, self.chunk_words
        place, filled = kernel.variable(target), kernel.variable(0)
        with kernel.loop(0, self.layers) as layer:
            pixels = self._pixels(kernel, source, slices.source(corner[0], layer), corner, size)
            with kernel.loop(0, self.channels, lanes) as at:
                channel = kernel.minimum(at, self.channels - lanes)

                def read(column: Value, row: int) -> Value:
                    pixel = at_address(source, kernel.load(pixels + (column * size + row)))
                    return pixel.load(0, channel, lanes)

                def write(row: Value, values: list[Value]) -> None:
                    first = place.get() + filled.get() + row * 6 * plane
                    for n, value in enumerate(values):
                        kernel.store(first + plane * n, value)

                on_both_axes(kernel, from_inputs if size == 6 else from_results, size, read, write)
                is_full = (filled.get() + lanes).equals(self.chunk)
                place.set(place.get() + kernel.select(is_full, chunk_words, 0))
                filled.set(kernel.select(is_full, 0, filled.get() + lanes))

    def _pixels(
        self,
        kernel: Kernel,
        source: Matrix,
        image: tuple[Value, Value],
        corner: Sequence[Value],
        size: int,
    ) -> Value:
        """A table of the addresses of a patch's pixels, column by column."""
        (offset, has_image), (_, top, left) = image, corner
        pixels, zeros = kernel.local("ptr", size * size), kernel.cast("inttoptr", self.zeros, "ptr")
        with kernel.loop(0, size) as column:
            across = left + self.left + column
            first = source.at(offset, across * self.pixel_stride)
            has_column = has_image & kernel.compare("ult", across, self.width)
            for row in range(size):
                down = top + self.top + row
                inside = has_column & kernel.compare("ult", down, self.height)
                pixel = kernel.select(inside, first + down * self.line_stride, zeros)
                kernel.store(pixels + (column * size + row), pixel)
        return pixels


@functools.cache
def planes_kernel(dtype: torch.dtype, size: int, target: Target) -> Callable[..., None]:
    """Transforms one patch in each task, counting from a first one."""
    kernel = Kernel(target)
    source, result, first = declare_tensor(kernel, dtype), kernel.pointer("float"), kernel.integer()
    patches, slices = declare(kernel, Patches), declare(kernel, Slices)
    planes = declare(kernel, Planes)
    with kernel.loop(kernel.first, kernel.last) as patch:
        block, row = patch // planes.block_patches, patch % planes.block_patches
        place = result + block * planes.block_words + row * planes.chunk
        planes.fill(kernel, source, slices, patches.corner(first + patch), place, size)
    return compile_kernel(kernel)
