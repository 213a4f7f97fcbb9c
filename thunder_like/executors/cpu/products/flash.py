"""Generates attention and its gradient, without ever storing a whole matrix of scores.

A worker packs the keys and values of one head, and takes the queries a block at a time. A block's
scores stay in scratch memory between the two products, so the softmax sees whole rows.

Note [The reach of a query]
Causality, or a run of -inf at the end of its row of the mask, hides all keys from some position on:
that is the query's reach, and no tile is computed beyond it. Reaches are raised so that they never
fall within a block, which lets a strip's last row speak for the strip. Eager adds the mask instead,
so that a NaN behind it shows. Therefore a mask shortens no reach where something is not finite.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import Kernel, Value, compile_kernel
from thunder_like.executors.cpu.products.matrices import ELEMENTS, Batch, Matrix, along_row
from thunder_like.executors.cpu.products.packing import pack
from thunder_like.executors.cpu.products.tiles import Tile

BLOCK = 48  # queries; a multiple of every tile's rows


@dataclass(frozen=True)
class Variant:
    score_tile: Tile  # its columns are keys
    feature_tile: Tile  # its columns are the features of a head
    dtype: torch.dtype
    mask_dtype: torch.dtype | None
    is_backward: bool


class Sizes(NamedTuple):
    workers: Any
    batches: Any
    heads: Any
    group: Any  # how many heads share their keys and values
    queries: Any
    keys: Any
    features: Any
    is_causal: Any
    padded_keys: Any
    padded_features: Any
    scratch_words: Any


def scratch_words(is_backward: bool, padded_keys: int, padded_features: int) -> int:
    """Enough for the buffers that the writers below take."""
    heads, scores, blocks = (5, 2, 3) if is_backward else (2, 1, 2)
    return (heads * padded_keys + blocks * BLOCK) * padded_features + scores * BLOCK * padded_keys


@functools.cache
def attention_kernel(variant: Variant) -> Callable[..., None]:
    """`launch(workers, scratch, scale, *results, *operands, *sizes, *strides)`.

    The tensors come in the operator's order, with the mask last if there is one. Each has four
    strides, the logarithms of the sums too.
    """
    return compile_kernel((_Backward if variant.is_backward else _Forward)(variant).write())


class _Writer:
    """What both directions do."""

    def __init__(self, variant: Variant, dtypes: list[torch.dtype]) -> None:
        k = self.k = Kernel()
        self.variant, self.lanes = variant, k.target.lanes(4)
        scratch, self.scale = k.pointer("float"), k.cast("fptrunc", k.real(), "float")
        dtypes = dtypes + ([variant.mask_dtype] if variant.mask_dtype else [])
        pointers = [k.pointer(ELEMENTS[dtype]) for dtype in dtypes]
        self.sizes = Sizes(*(k.integer() for _ in Sizes._fields))
        self.tensors = [Batch.declare(*pair, 1, 4) for pair in zip(pointers, dtypes, strict=True)]
        self.masks = self.tensors.pop() if variant.mask_dtype else None
        self.free = scratch + k.first * self.sizes.scratch_words
        self.reaches = k.stack("i64", BLOCK)
        self.poison = k.variable(k.constant(0, "float"))  # NaN if a key or value is not finite

    def buffer(self, rows: Value | int, columns: Value) -> Matrix:
        start, self.free = self.free, self.free + columns * rows
        return Matrix(start, torch.float32, columns)

    def head_buffer(self) -> Matrix:
        return self.buffer(self.sizes.padded_keys, self.sizes.padded_features)

    def tasks(self, count: Value) -> contextlib.AbstractContextManager[Value]:
        k, workers = self.k, self.sizes.workers
        return k.loop(k.first * count // workers, k.last * count // workers)

    def pack_across_keys(self, panels: Matrix, source: Matrix) -> None:
        sizes, columns = self.sizes, self.variant.score_tile.columns
        pack(self.k, panels.pointer, source.transposed, sizes.features, sizes.keys, columns)
        self._inspect(panels, (sizes.keys + (columns - 1)) // columns * columns * sizes.features)

    def pack_across_features(self, panels: Matrix, source: Matrix) -> None:
        sizes, columns = self.sizes, self.variant.feature_tile.columns
        pack(self.k, panels.pointer, source, sizes.keys, sizes.features, columns)
        self._inspect(panels, sizes.keys * sizes.padded_features)

    def _inspect(self, panels: Matrix, words: Value) -> None:
        k, lanes = self.k, self.lanes
        if self.masks is not None:
            flags = k.variable(k.constant(0, "i32", lanes))
            with k.loop(0, words, lanes) as start:
                flags.set(flags.get() | k.bitcast(panels.load(0, start, lanes) * 0, "i32"))
            found = k.bitcast(k.reduce(flags.get(), operator.or_), "float")
            self.poison.set(self.poison.get() + found)

    def start_block(self, batch: Value, head: Value, top: Value) -> None:
        self.top, self.height = top, self.k.minimum(self.sizes.queries - top, BLOCK)
        self.mask = self.masks and self.masks.at(batch, head).starting_at(top, 0)

    def copy_rows(self, to: Matrix, source: Matrix, count: Value, factor: Any) -> None:
        """`factor(row)` scales a row."""
        with self.k.loop(0, count) as row:
            scale = factor(row)

            def copy(start: Value, lanes: int) -> None:
                to.store(row, start, source.load(row, start, lanes) * scale)

            along_row(self.k, self.sizes.features, copy)

    def find_reaches(self, poison: Callable[[Value], Value]) -> None:
        k, sizes, lanes = self.k, self.sizes, self.lanes
        least = k.variable(1)
        with k.loop(0, self.height) as row:
            causal = k.minimum(self.top + row + 1, sizes.keys)
            reach = k.variable(k.select(sizes.is_causal.differs(0), causal, sizes.keys))
            if self.mask is not None:
                with k.when(poison(row).equals(0)), k.repeat() as leave_if:
                    start = reach.get() - lanes
                    leave_if((start < 0) | (reach.get() <= least.get()))
                    leave_if(k.any(self.mask.load(row, start, lanes).differs(-math.inf)))
                    reach.set(start)
            least.set(k.maximum(least.get(), reach.get()))
            k.store(self.reaches + row, least.get())

    def reach(self, row: Value) -> Value:
        return self.k.load(self.reaches + row)

    @contextlib.contextmanager
    def strips(self, tile: Tile, left: Matrix) -> Iterator[tuple[Value, list[Value], Value]]:
        """Loop over a block's strips: the first row, pointers to the rows, and the reach."""
        k = self.k
        with k.loop(0, self.height, tile.rows) as row:
            count = k.minimum(self.height - row, tile.rows)
            rows = tile.row_pointers(left.at(row, 0), left.row_stride, count)
            yield row, rows, self.reach(row + count - 1)

    def multiply_to_scores(self, scores: Matrix, left: Matrix, panels: Matrix) -> None:
        k, tile, depth = self.k, self.variant.score_tile, self.sizes.features
        with (
            k.loop(0, self.reach(self.height - 1), tile.columns) as key,
            self.strips(tile, left) as (row, rows, reach),
            k.when(key < reach),
        ):
            panel = panels.pointer + key * depth
            sums = tile.multiply(tile.zeros(k), rows, 1, panel, tile.columns, depth)
            tile.store(scores.at(row, key), scores.row_stride, sums)

    def multiply_to_features(self, out: Matrix, scores: Matrix, panels: Matrix) -> None:
        k, tile = self.k, self.variant.feature_tile
        with (
            k.loop(0, self.sizes.features, tile.columns) as feature,
            self.strips(tile, scores) as (row, rows, reach),
        ):
            panel = panels.pointer + feature * self.sizes.keys
            sums = tile.multiply(tile.zeros(k), rows, 1, panel, tile.columns, reach)
            tile.store(out.at(row, feature), out.row_stride, sums)

    def mask_row(self, scores: Matrix, row: Value) -> Value:
        """Add the mask, and end the row with -inf up to a whole vector. Returns that length."""
        k, mask, reach = self.k, self.mask, self.reach(row)
        if mask is not None:

            def add(key: Value, lanes: int) -> None:
                scores.store(row, key, scores.load(row, key, lanes) + mask.load(row, key, lanes))

            along_row(k, reach, add)
        last = (reach - 1) & -self.lanes
        inside = k.first_lanes(reach - last, self.lanes)
        scores.store(row, last, k.select(inside, scores.load(row, last, self.lanes), -math.inf))
        return last + self.lanes

    def clear_row(self, scores: Matrix, row: Value, start: Value) -> None:
        """Tiles read a row as far as any other in the block, rounded up to a strip of keys."""
        stop = self.reach(self.height - 1) + self.variant.feature_tile.rows
        with self.k.loop(start, stop, self.lanes) as key:
            scores.store(row, key, self.k.constant(0, "float", self.lanes))


class _Forward(_Writer):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, [variant.dtype, torch.float32] + [variant.dtype] * 3)
        sizes = self.sizes
        self.keys, self.values = self.head_buffer(), self.head_buffer()
        self.queries, self.out = (self.buffer(BLOCK, sizes.padded_features) for _ in range(2))
        self.scores = self.buffer(BLOCK, sizes.padded_keys)
        self.sums = self.k.stack("float", BLOCK)

    def write(self) -> Kernel:
        k, sizes = self.k, self.sizes
        outs, logarithms, queries, keys, values = self.tensors
        blocks = (sizes.queries + (BLOCK - 1)) // BLOCK
        packed = k.variable(-1)
        with self.tasks(sizes.batches * sizes.heads * blocks) as task:
            batch, head = task // blocks // sizes.heads, task // blocks % sizes.heads
            shared = task // blocks // sizes.group
            with k.when(shared.differs(packed.get())):
                packed.set(shared)
                self.poison.set(0)
                self.pack_across_keys(self.keys, keys.at(batch, head // sizes.group))
                self.pack_across_features(self.values, values.at(batch, head // sizes.group))
            # Early and late blocks alternate, so that a part of a causal head is a fair share.
            turn = task % blocks
            top = k.select((turn & 1).equals(0), turn >> 1, blocks - 1 - (turn >> 1)) * BLOCK
            self.start_block(batch, head, top)
            self._block(
                *(x.at(batch, head).starting_at(top, 0) for x in (outs, logarithms, queries))
            )
        return k

    def _block(self, out: Matrix, logarithms: Matrix, queries: Matrix) -> None:
        k = self.k
        self.copy_rows(self.queries, queries, self.height, lambda _: self.scale)
        self.find_reaches(lambda _: self.poison.get())
        self.multiply_to_scores(self.scores, self.queries, self.keys)
        with k.loop(0, self.height) as row:
            logarithms.store(row, 0, self._softmax(row))
        self.multiply_to_features(self.out, self.scores, self.values)
        self.copy_rows(out, self.out, self.height, lambda row: 1 / k.load(self.sums + row))

    def _softmax(self, row: Value) -> Value:
        """Leave the division for later. A row that is all masked gives zeros, as in eager."""
        k, scores, lanes = self.k, self.scores, self.lanes
        length = self.mask_row(scores, row)
        largest = k.variable(k.constant(-math.inf, "float", lanes))
        with k.loop(0, length, lanes) as key:
            largest.set(k.maximum(scores.load(row, key, lanes), largest.get()))
        shift = k.reduce(largest.get(), k.maximum)
        shift = k.select(shift.equals(-math.inf), 0, shift)
        total = k.variable(k.constant(0, "float", lanes))
        with k.loop(0, length, lanes) as key:
            weights = _exponential(scores.load(row, key, lanes) - shift)
            total.set(total.get() + weights)
            scores.store(row, key, weights)
        self.clear_row(scores, row, length)
        divisor = k.reduce(total.get(), operator.add)
        divisor = k.select(divisor.equals(0), 1, divisor)
        k.store(self.sums + row, divisor)
        return shift + k.intrinsic("log", divisor)


class _Backward(_Writer):
    """Buffers come in pairs that one piece of code serves in turn, which halves the code.

    The scores pair with their gradient, the keys with the values, and the queries with the
    output's gradient.
    """

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, [variant.dtype] * 8 + [torch.float32])
        sizes = self.sizes
        self.packed = self.head_buffer(), self.head_buffer()
        self.totals = self.head_buffer(), self.head_buffer()
        self.keys = self.head_buffer()
        self.rows = tuple(self.buffer(BLOCK, sizes.padded_features) for _ in range(2))
        self.out = self.buffer(BLOCK, sizes.padded_features)
        self.scores = tuple(self.buffer(BLOCK, sizes.padded_keys) for _ in range(2))
        self.centres = self.k.stack("float", BLOCK)

    @contextlib.contextmanager
    def _in_turn(self, *pairs: tuple[Matrix, ...]) -> Iterator[list[Matrix]]:
        k = self.k

        def pick(first: Matrix, second: Matrix) -> Matrix:
            pointer = k.select(is_first, first.pointer, second.pointer)
            return Matrix(
                pointer, first.dtype, k.select(is_first, first.row_stride, second.row_stride)
            )

        with k.loop(0, 2) as turn:
            is_first = turn.equals(0)
            yield [pick(*pair) for pair in pairs]

    def write(self) -> Kernel:
        k, sizes = self.k, self.sizes
        to_queries, to_keys, to_values, gradients, queries, keys, values, *rest = self.tensors
        shared_heads = sizes.heads // sizes.group
        self._clear(self.rows[0], 2 * BLOCK)
        with self.tasks(sizes.batches * shared_heads) as task:
            batch, shared = task // shared_heads, task % shared_heads
            self.poison.set(0)
            sources = keys.at(batch, shared), values.at(batch, shared)
            with self._in_turn(self.packed, sources, self.totals) as (panels, source, total):
                self.pack_across_keys(panels, source)
                self._clear(total, sizes.padded_keys)
            self.pack_across_features(self.keys, sources[0])
            with (
                k.loop(shared * sizes.group, (shared + 1) * sizes.group) as head,
                k.loop(0, sizes.queries, BLOCK) as top,
            ):
                self.start_block(batch, head, top)
                tensors = to_queries, queries, gradients, *rest
                self._block(*(x.at(batch, head).starting_at(top, 0) for x in tensors))
            results = to_keys.at(batch, shared), to_values.at(batch, shared)
            with self._in_turn(results, self.totals) as (result, total):
                self.copy_rows(result, total, sizes.keys, lambda _: 1)
        return k

    def _clear(self, buffer: Matrix, rows: Value | int) -> None:
        with self.k.loop(0, self.sizes.padded_features * rows, self.lanes) as start:
            buffer.store(0, start, self.k.constant(0, "float", self.lanes))

    def _block(
        self, result: Matrix, queries: Matrix, gradient: Matrix, out: Matrix, logarithms: Matrix
    ) -> None:
        k = self.k
        self.copy_rows(self.rows[0], queries, self.height, lambda _: self.scale)
        self._copy_gradient(gradient, out)
        self.find_reaches(lambda row: self.poison.get() + k.load(self.centres + row) * 0)
        with self._in_turn(self.scores, self.rows, self.packed) as operands:
            self.multiply_to_scores(*operands)
        with k.loop(0, self.height) as row:
            self._softmax_gradient(row, logarithms.load(row, 0))
        with self._in_turn(self.totals, self.scores[::-1], self.rows) as operands:
            self._accumulate(*operands)
        self.multiply_to_features(self.out, self.scores[1], self.keys)
        self.copy_rows(result, self.out, self.height, lambda _: self.scale)

    def _copy_gradient(self, gradient: Matrix, out: Matrix) -> None:
        """Also find each row's centre, the weighted mean of the gradient of its weights."""
        k = self.k
        with k.loop(0, self.height) as row:
            totals = {lanes: k.variable(k.constant(0, "float", lanes)) for lanes in (1, self.lanes)}

            def copy(start: Value, lanes: int) -> None:
                value = gradient.load(row, start, lanes)
                self.rows[1].store(row, start, value)
                totals[lanes].set(k.fma(value, out.load(row, start, lanes), totals[lanes].get()))

            along_row(k, self.sizes.features, copy)
            centre = k.reduce(totals[self.lanes].get(), operator.add) + totals[1].get()
            k.store(self.centres + row, centre)

    def _softmax_gradient(self, row: Value, logarithm: Value) -> None:
        k, lanes, (scores, gradients) = self.k, self.lanes, self.scores
        length, reach, centre = (
            self.mask_row(scores, row),
            self.reach(row),
            k.load(self.centres + row),
        )
        with k.loop(0, length, lanes) as key:
            weights = _exponential(scores.load(row, key, lanes) - logarithm)
            scores.store(row, key, weights)
            gradients.store(row, key, weights * (gradients.load(row, key, lanes) - centre))
        last = length - lanes
        for buffer in self.scores:
            inside = k.first_lanes(reach - last, lanes)
            buffer.store(row, last, k.select(inside, buffer.load(row, last, lanes), 0))
            self.clear_row(buffer, row, length)

    def _accumulate(self, total: Matrix, scores: Matrix, rows: Matrix) -> None:
        """`total += scores.T @ rows`, over the queries that reach each strip of keys."""
        k, tile, reach = self.k, self.variant.feature_tile, self.reach(self.height - 1)
        first = k.variable(0)
        with k.loop(0, reach, tile.rows) as key:
            with k.repeat() as leave_if:
                leave_if(self.reach(first.get()) > key)
                first.set(first.get() + 1)
            top = first.get()
            left = [scores.at(top, key + n) for n in range(tile.rows)]
            with k.loop(0, self.sizes.features, tile.columns) as feature:
                place, panel = total.at(key, feature), rows.at(top, feature)
                sums = tile.load(place, total.row_stride)
                depth = self.height - top
                sums = tile.multiply(sums, left, scores.row_stride, panel, rows.row_stride, depth)
                tile.store(place, total.row_stride, sums)


_POLYNOMIAL = (1.0, 0.999999707, 0.499991492, 0.166676366, 0.0418979761, 0.00829030621)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number plus the exponent's bias


def _exponential(x: Value) -> Value:
    """For arguments that cannot overflow, which saves a third of the general function's work."""
    f = x.function
    biased = f.fma(x, math.log2(math.e), _ROUNDER)
    whole = biased - _ROUNDER
    rest = f.fma(whole, 2.12194440e-4, f.fma(whole, -0.693359375, x))
    series: Any = _POLYNOMIAL[-1]
    for coefficient in reversed(_POLYNOMIAL[:-1]):
        series = f.fma(series, rest, coefficient)
    return f.select(x < -87, 0, series * f.bitcast(f.bitcast(biased, "i32") << 23, "float"))
