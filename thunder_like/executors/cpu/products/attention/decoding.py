"""Generates attention for very few queries, which is as fast as keys and values can be read.

Nothing is copied, and vectors run along the features.
"""

import math
import operator

import torch

from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.products.attention.writer import (
    ROWS_AHEAD,
    SLACK,
    Variant,
    Writer,
    exponential,
)
from thunder_like.executors.cpu.toolkit import mathematics
from thunder_like.executors.cpu.toolkit.division import round_up
from thunder_like.executors.cpu.toolkit.matrices import Matrix, along_row
from thunder_like.executors.cpu.toolkit.tiles import LINE_WORDS

_VECTORS_TOGETHER = 8


class Decoding(Writer):
    """It takes the same tensors as `Forward`."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, [variant.dtype, torch.float32] + [variant.dtype] * 3)
        self.scores = self.buffer(1, 0)
        whole = variant.features - variant.features % self.lanes
        self.pieces = [(start, self.lanes) for start in range(0, whole, self.lanes)]
        self.pieces += [(start, 1) for start in range(whole, variant.features)]

    @staticmethod
    def scratch_words(variant: Variant, queries: int, keys: int) -> int:
        return round_up(keys + SLACK, LINE_WORDS)

    def write(self) -> Kernel:
        kernel, sizes = self.kernel, self.sizes
        outs, statistics, queries, keys, values = self.tensors
        with self.tasks(sizes.batches * sizes.heads) as task, kernel.loop(0, sizes.queries) as row:
            batch, head = task // sizes.heads, task % sizes.heads
            out, found, query, mask = (
                x.at(batch, head).starting_at(row, 0)
                for x in (outs, statistics, queries, self.masks)
            )
            self.reach = kernel.select(
                sizes.is_causal.differs(0), kernel.minimum(row + 1, sizes.keys), sizes.keys
            )
            self._score(query, keys.at(batch, head // sizes.sharers), mask)
            shift, divisor = self._softmax()
            for column, value in enumerate(self.statistics(shift, mathematics.log(divisor))):
                found.store(0, column, value)
            self._sum(out, values.at(batch, head // sizes.sharers), 1 / divisor)
        return kernel

    def _score(self, query: Matrix, keys: Matrix, mask: Matrix) -> None:
        kernel, scores = self.kernel, self.scores
        parts = [query.load(0, start, lanes) for start, lanes in self.pieces]
        with kernel.loop(0, self.reach) as key:
            totals = {lanes: kernel.constant(0, "float", lanes) for _, lanes in self.pieces}
            for part, value in zip(parts, self._row(keys, key, self.pieces), strict=True):
                totals[part.lanes] = kernel.fma(part, value, totals[part.lanes])
            first, *rest = (kernel.reduce(total, operator.add) for total in totals.values())
            scores.store(0, key, sum(rest, first) * self.scale)
        if self.variant.mask_dtype:

            def apply(key: Value, lanes: int) -> None:
                plain, change = (x.load(0, key, lanes) for x in (scores, mask))
                scores.store(0, key, self.masked(plain, change, self.fill))

            along_row(kernel, self.reach, apply)
        scores.store(0, self.reach, kernel.constant(-math.inf, "float", self.lanes))

    def _softmax(self) -> tuple[Value, Value]:
        """Leave the division for later."""
        kernel, scores, lanes = self.kernel, self.scores, self.lanes
        largest = kernel.variable(kernel.constant(-math.inf, "float", lanes))
        with kernel.loop(0, self.reach, lanes) as key:
            largest.set(kernel.maximum(scores.load(0, key, lanes), largest.get()))
        shift = kernel.reduce(largest.get(), kernel.maximum)
        shift = kernel.select(shift.equals(-math.inf), 0, shift)
        total = kernel.variable(kernel.constant(0, "float", lanes))
        with kernel.loop(0, self.reach, lanes) as key:
            weights = exponential(scores.load(0, key, lanes) - shift)
            total.set(total.get() + weights)
            scores.store(0, key, weights)
        return shift, self.divisor(kernel.reduce(total.get(), operator.add))

    def _sum(self, out: Matrix, values: Matrix, factor: Value) -> None:
        kernel = self.kernel
        for first in range(0, len(self.pieces), _VECTORS_TOGETHER):
            pieces = self.pieces[first : first + _VECTORS_TOGETHER]
            totals = [kernel.variable(kernel.constant(0, "float", lanes)) for _, lanes in pieces]
            with kernel.loop(0, self.reach) as key:
                weight = self.scores.load(0, key)
                for total, value in zip(totals, self._row(values, key, pieces), strict=True):
                    total.set(kernel.fma(weight, value, total.get()))
            for (start, _), total in zip(pieces, totals, strict=True):
                out.store(0, start, total.get() * factor)

    def _row(self, head: Matrix, key: Value, pieces: list[tuple[int, int]]) -> list[Value]:
        for start, _ in pieces:
            if start * head.dtype.itemsize % 64 == 0:
                self.kernel.prefetch(head.at(key + ROWS_AHEAD, start))
        return [head.load(key, start, lanes) for start, lanes in pieces]
