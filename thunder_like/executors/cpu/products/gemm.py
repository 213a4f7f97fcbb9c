"""Generates the general matrix product, `out = left @ right + addends`.

Each worker takes a run of blocks of the result. For a block it packs a slab of `right` that fits
the second-level cache, and sweeps it with one strip of `left` after another. A strip is a tile's
rows: it stays in the first-level cache, and is read in place if its rows are contiguous.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import Kernel, Value, compile_kernel
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.executors.cpu.products.coded import CodedMatrix, Coding
from thunder_like.executors.cpu.products.packing import along, pack, pack_strips, strip_words
from thunder_like.executors.cpu.toolkit.matrices import (
    Arguments,
    Dtypes,
    Matrix,
    along_row,
    is_unit,
)
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, UNROLL, Tile

STRIPS_PACKED_TOGETHER = 48  # each step lies in another page, so it should bring many rows


@dataclass(frozen=True)
class Variant:
    """What the code depends on. A unit axis is the one that is contiguous, if any is."""

    tile: Tile
    dtypes: Dtypes
    left_unit_axis: int | None
    right_unit_axis: int | None
    transposed: bool  # it computes `right.T @ left.T`, and the other fields and sizes describe that
    addends: int  # the first may be null, so that layers with and without a bias share their code
    packs_left: bool
    packs_right: bool
    coding: Coding | None = None  # then the tensors and their strides end with the weight's others


class Sizes(NamedTuple):
    """Depths count words: see Note [Words]."""

    workers: Any
    batches: Any
    rows: Any
    columns: Any
    depth: Any
    last_depth: Any  # of the last batch, when the batches are parts of one long sum
    block_rows: Any
    block_columns: Any
    slab_depth: Any
    part_depth: Any  # see `SUM_DEPTH`
    strips_offset: Any  # these three place the buffers in each worker's scratch memory
    sums_offset: Any
    scratch_words: Any


@functools.cache
def gemm_kernel(variant: Variant) -> Callable[..., None]:
    """`launch(workers, numbers, scratch, out, *addends, left, right)`.

    `numbers` holds the sizes, and then each tensor's batch, row and column stride.
    """
    return compile_kernel(write_gemm(variant))


def write_gemm(variant: Variant) -> Kernel:
    return _Writer(variant).write()


class _Writer:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.tile = variant, variant.tile
        kernel = self.kernel = Kernel(variant.tile.target)
        kernel.hides_counters = True  # it compiles a third sooner, and runs as fast
        arguments = Arguments(kernel)
        scratch = kernel.pointer("float")
        self.sizes = Sizes(*(arguments.number() for _ in Sizes._fields))
        results = [
            arguments.batch(variant.dtypes.out, int(not variant.transposed))
            for _ in range(1 + variant.addends)
        ]
        order = -1 if variant.transposed else 1
        unit_axes = (variant.left_unit_axis, variant.right_unit_axis)[::order]
        self.operands = results + [*map(arguments.batch, variant.dtypes[1:], unit_axes)][::order]
        if variant.coding:
            codes = self.operands.pop()
            weight = CodedMatrix.declare(arguments, codes.first, variant.coding)
            self.operands.append(replace(codes, first=weight))
        self.has_addend = results[1].first.pointer.differs(0)
        nothing = kernel.local(results[1].first.pointer.pointee, self.tile.columns)
        self.no_addend = Matrix(nothing, variant.dtypes.out, 0)
        for column in range(0, self.tile.columns, self.tile.lanes):
            self.no_addend.store(0, column, kernel.constant(-0.0, "float", self.tile.lanes))
        self.slab = scratch + kernel.first * self.sizes.scratch_words
        self.strips = self.slab + self.sizes.strips_offset
        self.sums = self.slab + self.sizes.sums_offset

    def write(self) -> Kernel:
        kernel, sizes = self.kernel, self.sizes
        down = (sizes.rows + sizes.block_rows - 1) // sizes.block_rows
        across = (sizes.columns + sizes.block_columns - 1) // sizes.block_columns
        blocks = sizes.batches * down * across
        with shared_loop(kernel, sizes.workers, blocks) as block:
            batch = block // (down * across)
            top = block // across % down * sizes.block_rows
            start = block % across * sizes.block_columns
            *results, left, right = (operand.at(batch) for operand in self.operands)
            self.height = kernel.minimum(sizes.rows - top, sizes.block_rows)
            self.width = kernel.minimum(sizes.columns - start, sizes.block_columns)
            self.depth = kernel.select(
                batch.equals(sizes.batches - 1), sizes.last_depth, sizes.depth
            )
            self.results = [result.starting_at(top, start) for result in results]
            self._block(left.starting_at(top, 0), right.starting_at(0, start))
        return kernel

    def _block(self, left: Matrix, right: Matrix) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(0, self.depth, self.sizes.slab_depth) as done:
            self.steps = kernel.minimum(self.depth - done, self.sizes.slab_depth)
            self.is_first, self.is_last = done.equals(0), (done + self.steps).equals(self.depth)
            position = done * (1 + tile.pairs)
            panel_at = self._slab(right.starting_at(position, 0))
            together = tile.rows * STRIPS_PACKED_TOGETHER
            with kernel.loop(0, self.height, together) as top:
                count = kernel.minimum(self.height - top, together)
                self._strips(left.starting_at(top, position), top, count, panel_at)
        if self.variant.transposed:
            self._finish_transposed()

    def _slab(self, right: Matrix) -> Callable[[Value], tuple[Value, Value | int]]:
        """Pack, and return a function from a column to its panel and that panel's step."""
        kernel, tile = self.kernel, self.tile
        if self.variant.packs_right:
            pack(kernel, self.slab, right, self.steps, self.width, tile.columns, tile.pairs)
            return lambda column: (self.slab + column * self.steps, tile.columns)
        whole = self.width - self.width % tile.columns
        with kernel.when(whole < self.width):
            edge = right.starting_at(0, whole)
            pack(kernel, self.slab, edge, self.steps, self.width - whole, tile.columns)
        return lambda column: (
            kernel.select(column < whole, right.at(0, column), self.slab),
            kernel.select(column < whole, right.row_stride, kernel.constant(tile.columns)),
        )

    def _strips(self, left: Matrix, top: Value, count: Value, panel_at: Callable[..., Any]) -> None:
        kernel, tile = self.kernel, self.tile
        is_widened = self.variant.packs_left and is_unit(left.column_stride)
        if self.variant.packs_left and not is_widened:
            pack_strips(kernel, self.strips, left.transposed, self.steps, count, tile)
        with kernel.loop(0, count, tile.rows) as row:
            height = kernel.minimum(count - row, tile.rows)
            if not self.variant.packs_left:
                strip = self._strip_in_place(left.starting_at(row, 0), height)
            elif is_widened:
                strip = self._widened_strip(left.starting_at(row, 0), height)
            else:
                first = self.strips + row // tile.rows * strip_words(tile, self.steps)
                strip = _Strip([first + n for n in range(tile.rows)], tile.rows)
            with kernel.loop(0, self.width, tile.columns) as column:
                panel, panel_step = panel_at(column)
                self._tile(strip, panel, panel_step, top + row, column, height)

    def _strip_in_place(self, left: Matrix, height: Value) -> _Strip:
        kernel = self.kernel
        rows = self.tile.row_pointers(left.pointer, left.row_stride, height)
        if not is_unit(left.column_stride):
            return _Strip([row.pointing_to("float") for row in rows], left.column_stride)
        turns = LINE_WORDS // UNROLL

        def fetch_following(step: Value) -> None:
            """The rounds that use one cache line of each row take turns at the next rows."""
            first = left.at(step // UNROLL & (turns - 1), 0).pointing_to("float") + step
            for row in range(len(rows), 2 * len(rows), turns):
                kernel.prefetch(
                    first.pointing_to(left.pointer.pointee) + left.row_stride * row, level=2
                )

        return _Strip([row.pointing_to("float") for row in rows], 1, fetch_following)

    def _widened_strip(self, left: Matrix, height: Value) -> _Strip:
        kernel, tile = self.kernel, self.tile
        strip = Matrix(self.strips, torch.float32, self.sizes.slab_depth)
        with kernel.loop(0, height) as row:

            def widen(step: Value, lanes: int) -> None:
                kernel.prefetch(left.at(row + tile.rows, step * (1 + tile.pairs)), level=2)
                strip.store(row, step, along(left.transposed, step, row, lanes, tile.pairs))

            along_row(kernel, self.steps, widen)
        return _Strip(tile.row_pointers(self.strips, strip.row_stride, height), 1)

    def _tile(
        self,
        strip: _Strip,
        panel: Value,
        panel_step: Value | int,
        row: Value,
        column: Value,
        height: Value,
    ) -> None:
        kernel, tile = self.kernel, self.tile
        finishes = not self.variant.transposed
        stride = self.sizes.block_columns
        place = self.sums + row * stride + column
        if finishes:
            # Between slabs, the sums wait outside the second-level cache, one tile after another.
            is_kept = ~(self.is_first & self.is_last)
            kept = self.sums + (row * stride + column * tile.rows)
            place, stride = kernel.select(is_kept, kept, self.sums), kernel.index(tile.columns)
            with kernel.when(is_kept), kernel.loop(0, stride * tile.rows, LINE_WORDS) as word:
                kernel.prefetch(place + word, write=True)
            out = self.results[0]
            with kernel.when(self.is_last), kernel.loop(row, row + height) as line:
                for start in range(0, tile.columns, LINE_WORDS):
                    kernel.prefetch(out.at(line, column + start + LINE_WORDS - 1), write=True)
        with kernel.loop(0, self.steps, self.sizes.part_depth) as done:
            rows = [pointer + done * strip.step for pointer in strip.rows]
            steps, fetch = (
                kernel.minimum(self.steps - done, self.sizes.part_depth),
                strip.each_round,
            )
            kernel.hides_counters = False  # the innermost loop is worth optimising
            sums = tile.multiply(
                tile.zeros(kernel), rows, strip.step, panel + done * panel_step, panel_step, steps,
                fetch and (lambda step: fetch(done + step)),
            )  # fmt: skip
            kernel.hides_counters = True
            tile.accumulate(place, stride, sums, ~self.is_first | (done > 0))
        if finishes:
            with kernel.when(self.is_last):
                results = [result.starting_at(row, column) for result in self.results]
                width = kernel.minimum(self.width - column, tile.columns)
                self._finish(Matrix(place, torch.float32, stride), results, height, width)

    def _finish(self, sums: Matrix, results: list[Matrix], height: Value, width: Value) -> None:
        """An absent addend has strides of zero, so one row stands in for all."""
        out, first, *others = results
        pointer = self.kernel.select(self.has_addend, first.pointer, self.no_addend.pointer)
        self.tile.finish(sums, [out, replace(first, pointer=pointer), *others], height, width)

    def _finish_transposed(self) -> None:
        kernel, columns = self.kernel, self.tile.columns
        sums = Matrix(self.sums, torch.float32, 1, self.sizes.block_columns)
        with kernel.loop(0, self.height, columns) as top:
            count = kernel.minimum(self.height - top, columns)
            pack(kernel, self.slab, sums.starting_at(0, top), self.width, count, columns)
            results = [result.transposed.starting_at(0, top) for result in self.results]
            self._finish(Matrix(self.slab, torch.float32, columns), results, self.width, count)


class _Strip(NamedTuple):
    rows: list[Value]
    step: Value | int
    each_round: Callable[[Value], None] | None = None
