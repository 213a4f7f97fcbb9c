"""Copies blocks of matrices into the order and the number format that tiles read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from thunder_like.executors.cpu.native import Kernel, Target, Value
from thunder_like.executors.cpu.toolkit.division import Number, round_up
from thunder_like.executors.cpu.toolkit.matrices import Matrix, is_unit
from thunder_like.executors.cpu.toolkit.tiles import (
    LINE_WORDS,
    Tile,
    paired,
    rounded_in_turn,
    rounded_pairs,
)

_STRIP_LANES = 8  # no tile is higher
_ROWS_AHEAD = 8  # the processor's own prefetcher does not follow long strides


def pack(
    kernel: Kernel,
    panels: Value,
    source: Matrix,
    steps: Value,
    width: Value,
    panel_width: int,
    pairs: bool = False,
) -> None:
    """Copy `steps` by `width` words of `source` to panels, and pad the last one with zeros.

    Word (step, j) goes to `panels[(j // panel_width * steps + step) * panel_width + j % ...]`.
    A panel is whole vectors wide. With `pairs`, a step is two rows of `source`: see Note [Words].
    """
    lanes = kernel.target.lanes(4)
    packer = _Packer(kernel, panels, source, steps, panel_width, pairs)
    whole_panels = width - width % panel_width
    if (
        is_unit(source.column_stride)
        and source.dtype == torch.float32
        and _has_masks(kernel.target)
    ):
        packer.copy(whole_panels, lanes)
        packer.copy_with_masks(whole_panels, width, lanes)
        return
    with kernel.when(whole_panels < width), kernel.loop(0, steps) as step:
        kernel.store(packer.place(step, whole_panels), kernel.constant(0, "float", panel_width))
    done_steps = done_width = kernel.constant(0)
    if is_unit(source.column_stride):
        done_steps, done_width = steps, width & -lanes
        packer.copy(whole_panels, lanes)
        with kernel.loop(whole_panels, done_width, lanes) as column:
            packer.down(column, lambda step: packer.across(step, column, lanes))
    elif is_unit(source.row_stride):
        done_steps, done_width = steps & -lanes, width & -lanes
        packer.transpose(done_steps, done_width, lanes)
    with kernel.loop(kernel.select(done_steps < steps, 0, done_width), width) as column:
        first = kernel.select(column < done_width, done_steps, 0)
        packer.down(column, lambda step: packer.across(step, column, 1), first)


def strip_words(tile: Tile, steps: Number) -> Number:
    """With room to spare, and an odd number of cache lines, so that strips share no cache set."""
    return round_up(steps * tile.rows + _STRIP_LANES, LINE_WORDS) | LINE_WORDS


def pack_strips(
    kernel: Kernel, strips: Value, source: Matrix, steps: Value, height: Value, tile: Tile
) -> None:
    """Like `pack`, for panels as wide as a tile is high, which lie `strip_words` apart.

    A whole vector is moved for each step of a strip, and the next step overwrites the excess.
    """
    packer = _Packer(kernel, strips, source, steps, tile.rows, tile.pairs)
    stride, whole = strip_words(tile, steps), kernel.constant(0)
    if is_unit(source.column_stride):
        whole = kernel.maximum(height - (_STRIP_LANES - tile.rows), 0) // tile.rows
        with kernel.loop(0, steps) as step:
            with kernel.loop(0, height, 64 // source.dtype.itemsize) as row:
                for half in range(1 + tile.pairs):
                    kernel.prefetch(source.at((step + _ROWS_AHEAD) * (1 + tile.pairs) + half, row))
            with kernel.loop(0, whole) as strip:
                words = packer.across(step, strip * tile.rows, _STRIP_LANES)
                place = strips + strip * stride + step * tile.rows
                kernel.store(place, words)
    with kernel.loop(whole * tile.rows, round_up(height, tile.rows)) as row:
        place = strips + row // tile.rows * stride + row % tile.rows
        taken = kernel.minimum(row, height - 1)  # the last row stands in for those beyond it
        with kernel.loop(0, steps) as step:
            kernel.store(place + step * tile.rows, packer.across(step, taken, 1))


def along(source: Matrix, step: Value, column: Value, lanes: int, pairs: bool) -> Value:
    """The words of neighbouring steps in one column."""
    kernel = step.function
    if not pairs:
        return source.load(step, column, lanes)
    if source.dtype == torch.bfloat16:
        return kernel.load(source.at(step * 2, column).pointing_to("float"), lanes)
    halves = [source.load(step * 2 + start, column, lanes) for start in (0, lanes)]
    if lanes == 1:
        return rounded_pairs(*halves)
    return kernel.bitcast(rounded_in_turn(*halves), "float")


def _has_masks(target: Target) -> bool:
    return "avx2" in target.features


@dataclass(frozen=True)
class _Packer:
    kernel: Kernel
    panels: Value
    source: Matrix
    steps: Value
    panel_width: int
    pairs: bool

    def place(self, step: Value | int, column: Value) -> Value:
        inside = column % self.panel_width
        return self.panels + (column - inside) * self.steps + inside + step * self.panel_width

    def across(self, step: Value, column: Value, lanes: int) -> Value:
        """The words of one step in neighbouring columns."""
        if not self.pairs:
            return self.source.load(step, column, lanes)
        rows = step * 2, step * 2 + 1
        if self.source.dtype != torch.bfloat16:
            return rounded_pairs(*(self.source.load(row, column, lanes) for row in rows))
        return paired(*(self.kernel.load(self.source.at(row, column), lanes) for row in rows))

    def down(self, column: Value, words: Callable[[Value], Value], first: Value | int = 0) -> None:
        place = self.place(0, column)
        with self.kernel.loop(first, self.steps) as step:
            self.kernel.store(place + step * self.panel_width, words(step))

    def copy_with_masks(self, whole_panels: Value, width: Value, lanes: int) -> None:
        """The last panel, if it is not full."""
        kernel = self.kernel
        stop = kernel.select(whole_panels < width, whole_panels + self.panel_width, whole_panels)
        with kernel.loop(whole_panels, stop, lanes) as column:
            mask = kernel.first_lanes(width - column, lanes)
            self.down(column, lambda step: kernel.load(self.source.at(step, column), lanes, mask))

    def copy(self, whole_panels: Value, lanes: int) -> None:
        kernel, rows_per_step = self.kernel, 1 + self.pairs
        with kernel.loop(0, self.steps) as step:
            row = self.panels + step * self.panel_width
            with kernel.loop(0, whole_panels, self.panel_width) as start:
                for offset in range(0, self.panel_width, lanes):
                    for half in range(rows_per_step if offset % 16 == 0 else 0):
                        ahead = (step + _ROWS_AHEAD) * rows_per_step + half
                        kernel.prefetch(self.source.at(ahead, start + offset))
                    words = self.across(step, start + offset, lanes)
                    kernel.store(row + start * self.steps + offset, words)

    def transpose(self, steps: Value, width: Value, lanes: int) -> None:
        kernel = self.kernel
        with kernel.loop(0, width, lanes) as column:
            first = self.place(0, column)
            with kernel.loop(0, steps, lanes) as step:
                square = []
                for lane in range(lanes):
                    kernel.prefetch(self.source.at(step * (1 + self.pairs), column + lanes + lane))
                    square.append(along(self.source, step, column + lane, lanes, self.pairs))
                for lane, words in enumerate(kernel.transpose(square)):
                    kernel.store(first + (step + lane) * self.panel_width, words)
