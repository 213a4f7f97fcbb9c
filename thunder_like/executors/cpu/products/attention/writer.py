"""What the attention kernels share.

Note [Queries across the lanes]
A worker copies the keys and values of one head, and takes its queries a *group* at a time: as many
as a tile has columns. Scores are kept by key and then by query, so the softmax runs down the lanes
with no work for each row. They exist for one *chunk* of keys, which stays in the first-level cache.

Note [The reach of a group]
Causality or the mask may hide all keys from some position on: that is the group's reach, and
nothing is computed beyond it. Eager multiplies hidden values by zero instead, so that a NaN behind
a mask shows. Therefore a mask shortens no reach where something is not finite.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import Kernel, Target, Value
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.executors.cpu.toolkit.division import parts, round_up
from thunder_like.executors.cpu.toolkit.matrices import (
    Arguments,
    Batch,
    Matrix,
    along_row,
    transposing,
)
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, Tile
from thunder_like.ops.rules import random

SLACK = 16  # rows after a buffer of keys, for the last strip or vector to run over
ROWS_AHEAD = 8
# Masks often use the lowest float for -inf, which hides a key as long as some other is visible.
_HIDDEN, _VISIBLE = -1e37, -1e30


@dataclass(frozen=True)
class Variant:
    target: Target
    dtype: torch.dtype
    features: int
    mask_dtype: torch.dtype | None  # bool replaces scores, and any other is added to them
    drops: bool
    # For each query: 2 keeps the shift of its scores and the logarithm of its sum, and 1 adds them.
    statistics: int

    @functools.cached_property
    def tile(self) -> Tile:
        """Its columns are a group of queries."""
        target = self.target
        if target.registers == 32:
            return Tile(target, 8, 2) if target.lanes(4) == 16 else Tile(target, 6, 4)
        return Tile(target, 6 if target.has_fma else 4, 2)

    @property
    def row_words(self) -> int:
        """An odd number of cache lines spreads the rows of a head over the whole cache."""
        return round_up(self.features, LINE_WORDS) | LINE_WORDS


class Sizes(NamedTuple):
    workers: Any
    batches: Any
    heads: Any
    sharers: Any  # how many heads use the same keys and values
    queries: Any
    keys: Any
    is_causal: Any
    is_safe: Any  # whether a query that sees no key gives zeros, instead of NaN
    scratch_words: Any


class Writer:
    """`launch(workers, numbers, scratch, *tensors, mask, seed, scale, fill, chance)`.

    `numbers` holds the sizes, and then four strides for each tensor and for the mask.
    """

    def __init__(self, variant: Variant, dtypes: list[torch.dtype]) -> None:
        kernel = self.kernel = Kernel(variant.target)
        kernel.hides_counters = True
        self.variant, self.tile, self.lanes = variant, variant.tile, variant.target.lanes(4)
        self.width = self.tile.columns
        arguments = Arguments(kernel)
        self.sizes = Sizes(*(arguments.number() for _ in Sizes._fields))
        self.free = kernel.pointer("float") + kernel.first * self.sizes.scratch_words
        self.tensors = [arguments.batch(dtype, 1, rank=4) for dtype in dtypes]
        self.masks = arguments.batch(variant.mask_dtype or torch.float32, 1, rank=4)
        self.seed = kernel.pointer("i32")
        self.scale, self.fill, self.chance = (
            kernel.cast("fptrunc", kernel.real(), "float") for _ in range(3)
        )

    def buffer(self, rows: Value | int, columns: int) -> Matrix:
        start, self.free = self.free, self.free + columns * rows
        return Matrix(start, torch.float32, columns)

    def tasks(self, count: Value) -> contextlib.AbstractContextManager[Value]:
        return shared_loop(self.kernel, self.sizes.workers, count)

    def head(self, tensor: Batch, number: Value, sharers: Value | int = 1) -> Matrix:
        """By the number of a head of queries, counted through all batches."""
        return tensor.at(number // self.sizes.heads, number % self.sizes.heads // sharers)

    def masked(self, scores: Value, mask: Value, fill: Value | int) -> Value:
        if self.variant.mask_dtype == torch.bool:
            return self.kernel.select(mask.differs(0), fill, scores)
        return scores + mask

    def divisor(self, total: Value) -> Value:
        return self.kernel.select(total.equals(0) & self.sizes.is_safe.differs(0), 1, total)

    def statistics(self, shift: Value, logarithm: Value) -> list[Value]:
        return [shift, logarithm] if self.variant.statistics == 2 else [shift + logarithm]


class GroupWriter(Writer):
    """See Note [Queries across the lanes]."""

    def __init__(self, variant: Variant, dtypes: list[torch.dtype]) -> None:
        super().__init__(variant, dtypes)
        kernel = self.kernel
        self.depth = variant.features  # the words in a key
        self.groups = (self.sizes.queries + (self.width - 1)) // self.width
        self.keys, self.values = self.head_buffer(), self.head_buffer()
        # For each group: how many keys the mask leaves alone, and its reach.
        self.survey = self.buffer(self.groups, LINE_WORDS).pointer.pointing_to("i64")
        self.surveyed = kernel.variable(kernel.constant(0, "ptr"))
        self.poison = kernel.variable(kernel.constant(0, "i32", self.lanes))

    def head_buffer(self) -> Matrix:
        return self.buffer(self.sizes.keys + SLACK, self.variant.row_words)

    def clear(self, buffer: Matrix, rows: Value | int) -> None:
        with self.kernel.loop(0, buffer.row_stride * rows, self.lanes) as start:
            buffer.store(0, start, self.kernel.constant(0, "float", self.lanes))

    def copy_rows(
        self, to: Matrix, source: Matrix, count: Value, change: Callable[[Value], Value]
    ) -> None:
        kernel, features = self.kernel, self.variant.features
        with kernel.loop(0, count) as row:

            def copy(start: Value, lanes: int) -> None:
                if lanes > 1:
                    kernel.prefetch(source.at(row + ROWS_AHEAD, start))
                to.store(row, start, change(source.load(row, start, lanes)))

            along_row(kernel, features, copy)

    def inspected(self, value: Value) -> Value:
        """Note whether it is finite: see Note [The reach of a group]."""
        if self.variant.mask_dtype:
            self.poison.set(self.poison.get() | self.kernel.bitcast(value * 0, "i32"))
        return value

    def copy_head(self, keys: Matrix, values: Matrix) -> None:
        """The keys take the scale with them."""
        count = self.sizes.keys
        self.poison.set(0)
        self.copy_rows(self.keys, keys, count, lambda x: self.inspected(x * self.scale))
        self.copy_rows(self.values, values, count, self.inspected)
        for buffer in (self.keys, self.values):
            self.clear(buffer.starting_at(count, 0), self.tile.rows)

    def start_head(self, batch: Value, head: Value) -> None:
        kernel, sizes = self.kernel, self.sizes
        self.first_query = (batch * sizes.heads + head) * sizes.queries
        self.mask = self.masks.at(batch, head)
        if self.variant.mask_dtype:
            with kernel.when(self.mask.pointer.differs(self.surveyed.get())):
                self.surveyed.set(self.mask.pointer)
                with kernel.loop(0, self.groups) as group:
                    self._survey(group)

    def _survey(self, group: Value) -> None:
        kernel, sizes, lanes = self.kernel, self.sizes, self.lanes
        plain, reach = kernel.variable(sizes.keys & -lanes), kernel.variable(1)

        def added(row: Value, key: Value | int, lanes: int) -> Value:
            return self.masked(
                kernel.constant(0, "float", lanes), self.mask.load(row, key, lanes), self.fill
            )

        top = group * self.width
        with kernel.loop(top, kernel.minimum(top + self.width, sizes.queries)) as row:
            with kernel.loop(0, plain.get(), lanes) as key:
                touched = kernel.any(self.mask.load(row, key, lanes).differs(0))
                plain.set(kernel.select(touched, kernel.minimum(plain.get(), key), plain.get()))
            limit = kernel.select(
                added(row, 0, 1) > _VISIBLE, kernel.constant(_HIDDEN, "float"), -math.inf
            )
            end = kernel.variable(sizes.keys)
            with kernel.repeat() as leave_if:
                start = end.get() - lanes
                leave_if((start < 0) | (end.get() <= reach.get()))
                leave_if(kernel.any(kernel.compare("ugt", added(row, start, lanes), limit)))
                end.set(start)
            reach.set(kernel.maximum(reach.get(), end.get()))
        kernel.store(self.survey + group * 2, plain.get())
        kernel.store(self.survey + group * 2 + 1, reach.get())

    def start_group(self, group: Value) -> None:
        self.group, self.top = group, group * self.width
        self.height = self.kernel.minimum(self.sizes.queries - self.top, self.width)

    def expect(self, *matrices: Matrix) -> None:
        """Rows that will be wanted soon. Each tile fetches one, so that no time is lost waiting."""
        self.expected, self.fetched = matrices, self.kernel.variable(0)

    def fetch_row(self) -> None:
        kernel, row = self.kernel, self.fetched.get()
        with kernel.when(row < self.width):
            self.fetched.set(row + 1)
            for matrix in self.expected:
                for start in range(0, self.variant.features, 64 // matrix.dtype.itemsize):
                    kernel.prefetch(matrix.at(row, start), level=2)

    def reach(self) -> Value:
        kernel, sizes = self.kernel, self.sizes
        reach = sizes.keys
        if self.variant.mask_dtype:
            is_finite = kernel.bitcast(
                kernel.reduce(self.poison.get(), operator.or_), "float"
            ).equals(0)
            reach = kernel.select(is_finite, kernel.load(self.survey + self.group * 2 + 1), reach)
        return kernel.select(
            sizes.is_causal.differs(0), kernel.minimum(reach, self.top + self.height), reach
        )

    def read_group(self, buffer: Matrix, source: Matrix, columns: int) -> None:
        """Each query's row becomes a lane. Lanes without a query are zero."""
        with self.kernel.when(self.height < self.width):
            self.clear(buffer, columns)
        transposing(self.kernel, source, self.height, columns, buffer.store)

    def write_group(self, result: Matrix, buffer: Matrix, rows: Value | int) -> None:
        transposing(self.kernel, buffer, rows, self.height, result.store)

    def vectors(self, buffer: Matrix, row: Value | int) -> list[Value]:
        return [buffer.load(row, start, self.lanes) for start in range(0, self.width, self.lanes)]

    def store_vectors(self, buffer: Matrix, row: Value | int, values: list[Value]) -> None:
        for vector, value in enumerate(values):
            buffer.store(row, vector * self.lanes, value)

    def multiply_to_scores(
        self, scores: Matrix, head: Matrix, group: Matrix, start: Value, count: Value
    ) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(0, count, tile.rows) as key:
            self.fetch_row()
            first = head.at(start + key, 0)
            rows = [first + n * head.row_stride for n in range(tile.rows)]
            sums = tile.multiply(tile.zeros(kernel), rows, 1, group.pointer, self.width, self.depth)
            tile.store(scores.at(key, 0), self.width, [[*map(self.scaled, row)] for row in sums])

    def scaled(self, scores: Value) -> Value:
        """They need nothing here, since `copy_head` has scaled the keys."""
        return scores

    def add_to_features(
        self, total: Matrix, head: Matrix, scores: Matrix, start: Value, count: Value
    ) -> None:
        """`total += head.T @ scores`, in tiles of two heights that share out the features."""
        kernel, features = self.kernel, self.variant.features
        low, taller = divmod(features, parts(features, self.tile.rows))
        for height, first, last in (
            (low + 1, 0, taller * (low + 1)),
            (low, taller * (low + 1), features),
        ):
            if first == last:
                continue
            tile = replace(self.tile, rows=height)
            with kernel.loop(first, last, height) as feature:
                self.fetch_row()
                corner, place = head.at(start, feature), total.at(feature, 0)
                rows = [corner + n for n in range(height)]
                sums = tile.multiply(
                    tile.zeros(kernel), rows, head.row_stride, scores.pointer, self.width, count
                )
                tile.add_to(place, self.width, sums)

    def apply_mask(self, scores: Matrix, start: Value, count: Value, fill: Value | int) -> None:
        kernel = self.kernel
        skipped = kernel.maximum(kernel.load(self.survey + self.group * 2) - start, 0)
        part = scores.starting_at(skipped, 0)

        def apply(key: Value, query: Value, mask: Value) -> None:
            part.store(key, query, self.masked(part.load(key, query, mask.lanes), mask, fill))

        with kernel.when(skipped < count):
            mask = self.mask.starting_at(self.top, start + skipped)
            transposing(kernel, mask, self.height, count - skipped, apply)

    def hide(self, scores: Matrix, start: Value, count: Value) -> None:
        kernel = self.kernel
        if self.variant.mask_dtype:
            self.apply_mask(scores, start, count, self.fill)
        first = kernel.select(
            self.sizes.is_causal.differs(0), kernel.maximum(self.top + 1 - start, 0), count
        )
        with kernel.loop(first, count) as key:
            later = start + key - self.top
            values = [
                kernel.select(
                    kernel.first_lanes(later - n * self.lanes, self.lanes), -math.inf, value
                )
                for n, value in enumerate(self.vectors(scores, key))
            ]
            self.store_vectors(scores, key, values)

    def dropout(self) -> Callable[[Value], list[Value]]:
        """A function from a key to the factors of its weights: see Note [Masks from a seed]."""
        kernel = self.kernel
        first, keys = (
            kernel.cast("trunc", x, "i32") for x in (self.first_query + self.top, self.sizes.keys)
        )
        counters = [
            (kernel.constant(range(start, start + self.lanes), "i32") + first) * keys
            for start in range(0, self.width, self.lanes)
        ]
        seed = [kernel.splat(kernel.load(self.seed + n), self.lanes) for n in range(2)]
        limit = kernel.cast(
            "fptosi", kernel.intrinsic("ceil", self.chance * 2**random.UNIFORM_BITS), "i32"
        )
        factor = 1 / self.chance
        return lambda key: [
            kernel.select(
                random.uniform(counter + kernel.cast("trunc", key, "i32"), *seed) < limit, factor, 0
            )
            for counter in counters
        ]


def shared_words(variant: Variant, queries: int, keys: int) -> int:
    """What `GroupWriter` takes of a worker's scratch memory."""
    return (
        2 * (keys + SLACK) * variant.row_words + parts(queries, variant.tile.columns) * LINE_WORDS
    )


_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number plus the exponent's bias
_POWER_OF_TWO = (0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)


def exponential(x: Value) -> Value:
    """For arguments that cannot overflow, in half the general function's time."""
    function, (c1, c2, c3, c4, c5) = x.function, _POWER_OF_TWO
    x = function.maximum(-88, x)  # from here on the exponent's bits are zero
    biased = function.fma(x, math.log2(math.e), _ROUNDER)
    rest = function.fma(x, math.log2(math.e), _ROUNDER - biased)
    square = rest * rest
    upper = function.fma(function.fma(rest, c5, c4), square, function.fma(rest, c3, c2))
    return function.fma(upper, square, function.fma(rest, c1, 1)) * function.bitcast(
        function.bitcast(biased, "i32") << 23, "float"
    )
