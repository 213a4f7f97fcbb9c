"""Generates the gradient of attention. It computes the weights again from the statistics."""

import operator

import torch

from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.products.attention.writer import (
    SLACK,
    GroupWriter,
    Variant,
    exponential,
    shared_words,
)
from thunder_like.executors.cpu.toolkit.division import round_up
from thunder_like.executors.cpu.toolkit.matrices import Matrix, along_row, transposing
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS, Tile, choose_tile

_CHUNK = 48  # a multiple of every tile's rows


class Backward(GroupWriter):
    """The tensors are the gradients of the queries, keys, values and scores, and then the result's
    gradient, the queries, keys, values, result and statistics. That of the scores may be null.
    """

    def __init__(self, variant: Variant) -> None:
        dtype, width = variant.dtype, variant.tile.columns
        super().__init__(variant, [dtype] * 3 + [torch.float32] + [dtype] * 5 + [torch.float32])
        self.feature_tile, padded = _feature_tile(variant)
        self.to_keys, self.to_values = (
            self.buffer(self.sizes.keys + SLACK, padded) for _ in range(2)
        )
        self.query_rows, self.gradient_rows = (self.buffer(width, padded) for _ in range(2))
        self.queries, self.gradient, self.to_queries = (
            self.buffer(variant.features, width) for _ in range(3)
        )
        self.weights, self.to_scores = (self.buffer(_CHUNK + SLACK, width) for _ in range(2))
        self.statistic_rows, self.centres = self.buffer(2, width), self.buffer(2, width)

    @staticmethod
    def scratch_words(variant: Variant, queries: int, keys: int) -> int:
        width, (_, padded) = variant.tile.columns, _feature_tile(variant)
        by_queries = (3 * variant.features + 2 * (_CHUNK + SLACK) + 4) * width
        return (
            shared_words(variant, queries, keys) + 2 * (keys + SLACK + width) * padded + by_queries
        )

    def write(self) -> Kernel:
        kernel, sizes = self.kernel, self.sizes
        to_queries, to_keys, to_values, to_scores = self.tensors[:4]
        gradients, queries, keys, values, outs, statistics = self.tensors[4:]
        self.wants_scores = to_scores.first.pointer.differs(0)
        shared_heads = sizes.heads // sizes.sharers
        self.clear(self.query_rows, 2 * self.width)
        with self.tasks(sizes.batches * shared_heads) as task:
            batch, shared = task // shared_heads, task % shared_heads
            self.copy_head(keys.at(batch, shared), values.at(batch, shared))
            self.clear(self.to_keys, (sizes.keys + SLACK) * 2)
            with kernel.loop(shared * sizes.sharers, (shared + 1) * sizes.sharers) as head:
                self.start_head(batch, head)
                with kernel.loop(0, self.groups) as group:
                    self.start_group(group)
                    following = (batch * sizes.heads + head) * self.groups + group + 1
                    top = following % self.groups * self.width
                    next_head = (task + 1) * sizes.sharers
                    self.expect(
                        to_queries.at(batch, head).starting_at(self.top, 0),
                        *(
                            x.at(batch, shared).starting_at(self.top, 0)
                            for x in (to_keys, to_values)
                        ),
                        *(
                            self.head(x, following // self.groups).starting_at(top, 0)
                            for x in (gradients, queries, outs)
                        ),
                        *(
                            self.head(x, next_head, sizes.sharers).starting_at(self.top, 0)
                            for x in (keys, values)
                        ),
                    )
                    tensors = to_queries, to_scores, gradients, queries, outs, statistics
                    self._group(*(x.at(batch, head).starting_at(self.top, 0) for x in tensors))
            self.copy_rows(
                to_keys.at(batch, shared), self.to_keys, sizes.keys, lambda x: x * self.scale
            )
            self.copy_rows(to_values.at(batch, shared), self.to_values, sizes.keys, lambda x: x)
        return kernel

    def _group(
        self,
        to_queries: Matrix,
        to_scores: Matrix,
        gradient: Matrix,
        queries: Matrix,
        out: Matrix,
        statistics: Matrix,
    ) -> None:
        kernel, features = self.kernel, self.variant.features
        self.copy_rows(self.query_rows, queries, self.height, lambda x: x)
        self.copy_rows(self.gradient_rows, gradient, self.height, lambda x: x)
        self.read_group(self.queries, self.query_rows, features)
        self.read_group(self.gradient, self.gradient_rows, features)
        self.read_group(self.statistic_rows, statistics, self.variant.statistics)
        self._find_centres(out)
        self.clear(self.to_queries, features)
        reach = kernel.select(self.wants_scores, self.sizes.keys, self.reach())
        with kernel.loop(0, reach, _CHUNK) as start:
            count = kernel.minimum(reach - start, _CHUNK)
            self.multiply_to_scores(self.weights, self.keys, self.queries, start, count)
            self.hide(self.weights, start, count)
            self.multiply_to_scores(self.to_scores, self.values, self.gradient, start, count)
            self._softmax_gradient(start, count)
            if self.variant.mask_dtype == torch.bool:
                self.apply_mask(self.to_scores, start, count, 0)
            elif self.variant.mask_dtype and self.variant.statistics == 2:
                with kernel.when(self.wants_scores):
                    result = to_scores.starting_at(0, start)
                    transposing(kernel, self.to_scores, count, self.height, result.store)
            self._add_to_keys(self.to_values, self.weights, self.gradient_rows, start, count)
            self._add_to_keys(self.to_keys, self.to_scores, self.query_rows, start, count)
            self.add_to_features(self.to_queries, self.keys, self.to_scores, start, count)
        self.write_group(to_queries, self.to_queries, features)

    def _find_centres(self, out: Matrix) -> None:
        """A query's centre is the weighted mean of the gradient of its weights."""
        kernel = self.kernel
        self.clear(self.centres, 1)
        with kernel.loop(0, self.height) as row:
            totals = {
                lanes: kernel.variable(kernel.constant(0, "float", lanes))
                for lanes in (1, self.lanes)
            }

            def add(start: Value, lanes: int) -> None:
                left, right = (x.load(row, start, lanes) for x in (self.gradient_rows, out))
                totals[lanes].set(kernel.fma(left, right, totals[lanes].get()))

            along_row(kernel, self.variant.features, add)
            centre = kernel.reduce(totals[self.lanes].get(), operator.add) + totals[1].get()
            self.centres.store(0, row, self.inspected(centre))

    def _softmax_gradient(self, start: Value, count: Value) -> None:
        kernel = self.kernel
        dropout = self.dropout() if self.variant.drops else None
        with kernel.loop(0, count) as key:
            scores = self.vectors(self.weights, key)
            for row in range(self.variant.statistics):
                scores = list(map(operator.sub, scores, self.vectors(self.statistic_rows, row)))
            kept = weights = list(map(exponential, scores))
            gradients = self.vectors(self.to_scores, key)
            if dropout:
                factors = dropout(start + key)
                kept = list(map(operator.mul, weights, factors))
                gradients = list(map(operator.mul, gradients, factors))
            centred = map(operator.sub, gradients, self.vectors(self.centres, 0))
            self.store_vectors(self.weights, key, kept)
            self.store_vectors(self.to_scores, key, list(map(operator.mul, weights, centred)))
        for buffer in (self.weights, self.to_scores):
            self.clear(buffer.starting_at(count, 0), self.feature_tile.rows)

    def _add_to_keys(
        self, total: Matrix, scores: Matrix, rows: Matrix, start: Value, count: Value
    ) -> None:
        """`total += scores @ rows`."""
        kernel, tile = self.kernel, self.feature_tile
        with (
            kernel.loop(0, count, tile.rows) as key,
            kernel.loop(0, self.variant.features, tile.columns) as feature,
        ):
            first, panel = scores.at(key, 0), rows.at(0, feature)
            left = [first + n * self.width for n in range(tile.rows)]
            place = total.at(start + key, feature)
            for n in range(tile.rows):
                for column in range(0, tile.columns, LINE_WORDS):
                    kernel.prefetch(place + (n * total.row_stride + column))
            sums = tile.multiply(tile.zeros(kernel), left, 1, panel, rows.row_stride, self.height)
            tile.add_to(place, total.row_stride, sums)


def _feature_tile(variant: Variant) -> tuple[Tile, int]:
    """A tile whose columns are features, and the length of the rows that it covers."""
    tile = choose_tile(variant.target, _CHUNK, variant.features)
    return tile, round_up(round_up(variant.features, tile.columns), LINE_WORDS)
