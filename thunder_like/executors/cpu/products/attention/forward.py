"""Generates attention for many queries. The softmax is corrected as each chunk of keys arrives."""

import math

import torch

from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.products.attention.writer import (
    SLACK,
    GroupWriter,
    Variant,
    exponential,
    shared_words,
)
from thunder_like.executors.cpu.toolkit import mathematics
from thunder_like.executors.cpu.toolkit.division import parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.tiles import rounded_pairs

_CHUNK = 96


class Forward(GroupWriter):
    """The tensors are the result, the statistics, the queries, the keys and the values."""

    keys_in_word = 1  # of the weights, and of the copy of the values

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant, [variant.dtype, torch.float32] + [variant.dtype] * 3)
        self.queries, self.out = (self.buffer(variant.features, self.width) for _ in range(2))
        self.scores = self.buffer(_CHUNK + SLACK, self.width)

    @staticmethod
    def scratch_words(variant: Variant, queries: int, keys: int) -> int:
        own = (2 * variant.features + _CHUNK + SLACK) * variant.tile.columns
        return shared_words(variant, queries, keys) + own

    def write(self) -> Kernel:
        kernel, sizes, groups = self.kernel, self.sizes, self.groups
        outs, statistics, queries, keys, values = self.tensors
        copied = kernel.variable(-1)
        with self.tasks(sizes.batches * sizes.heads * groups) as task:
            batch, head = task // groups // sizes.heads, task // groups % sizes.heads
            shared = task // groups // sizes.sharers
            with kernel.when(shared.differs(copied.get())):
                copied.set(shared)
                self.copy_head(*(x.at(batch, head // sizes.sharers) for x in (keys, values)))
            self.start_head(batch, head)
            self.start_group(self._group_of(task))
            following, next_head = task + 1, (shared + 1) * sizes.sharers
            self.expect(
                outs.at(batch, head).starting_at(self.top, 0),
                self.head(queries, following // groups).starting_at(
                    self._group_of(following) * self.width, 0
                ),
                *(
                    self.head(x, next_head, sizes.sharers).starting_at(self.top, 0)
                    for x in (keys, values)
                ),
            )
            self._group(
                *(x.at(batch, head).starting_at(self.top, 0) for x in (outs, statistics, queries))
            )
        return kernel

    def _group_of(self, task: Value) -> Value:
        """Early and late groups alternate, so that a part of a causal head is a fair share."""
        turn = task % self.groups
        return self.kernel.select((turn & 1).equals(0), turn >> 1, self.groups - 1 - (turn >> 1))

    def _group(self, out: Matrix, statistics: Matrix, queries: Matrix) -> None:
        kernel, features, vectors = self.kernel, self.variant.features, self.tile.vectors
        self.read_group(self.queries, queries, features)
        self.clear(self.out, features)
        self.largest = [
            kernel.variable(kernel.constant(-math.inf, "float", self.lanes)) for _ in range(vectors)
        ]
        self.totals = [
            kernel.variable(kernel.constant(0, "float", self.lanes)) for _ in range(vectors)
        ]
        reach = self.reach()
        with kernel.loop(0, reach, _CHUNK) as start:
            count = kernel.minimum(reach - start, _CHUNK)
            self.multiply_to_scores(self.scores, self.keys, self.queries, start, count)
            self.hide(self.scores, start, count)
            self.weigh(start, count, self._shift(start, count))
            words = (n // self.keys_in_word for n in (start, count + (self.keys_in_word - 1)))
            self.add_to_features(self.out, self.values, self.scores, *words)
        divisors = [self.divisor(total.get()) for total in self.totals]
        self._scale_out([1 / divisor for divisor in divisors])
        self.write_group(out, self.out, features)
        for vector, (largest, divisor) in enumerate(zip(self.largest, divisors, strict=True)):
            found = self.statistics(_finite(largest.get()), mathematics.log(divisor))
            for row, value in enumerate(found):
                self.scores.store(row, vector * self.lanes, value)
        self.write_group(statistics, self.scores, self.variant.statistics)

    def _shift(self, start: Value, count: Value) -> list[Value]:
        """Find the largest scores so far, and scale down what was summed under smaller ones."""
        kernel, earlier = self.kernel, [largest.get() for largest in self.largest]
        with kernel.loop(0, count, 2) as key:
            pairs = (
                self.vectors(self.scores, n) for n in (key, kernel.minimum(key + 1, count - 1))
            )
            for largest, *scores in zip(self.largest, *pairs, strict=True):
                largest.set(kernel.maximum(kernel.maximum(*scores), largest.get()))
        shifts = [_finite(largest.get()) for largest in self.largest]
        with kernel.when(start > 0):
            factors = [exponential(old - new) for old, new in zip(earlier, shifts, strict=True)]
            for total, factor in zip(self.totals, factors, strict=True):
                total.set(total.get() * factor)
            self._scale_out(factors)
        return shifts

    def weigh(self, start: Value, count: Value, shifts: list[Value]) -> None:
        """Put the words of the weights in the place of the scores."""
        kernel, together = self.kernel, self.keys_in_word
        dropout = self.dropout() if self.variant.drops else None
        # Summing each chunk on its own keeps long rows accurate.
        sums = [kernel.variable(kernel.constant(0, "float", self.lanes)) for _ in shifts]

        def weights_of(key: Value) -> list[Value]:
            scores = self.vectors(self.scores, key)
            weights = [exponential(x - shift) for x, shift in zip(scores, shifts, strict=True)]
            for total, weight in zip(sums, weights, strict=True):
                total.set(total.get() + weight)
            return [*map(Value.__mul__, weights, dropout(start + key))] if dropout else weights

        with kernel.loop(0, parts(count, together)) as word:
            rows = [weights_of(word * together + n) for n in range(together)]
            words = [*map(rounded_pairs, *rows)] if self.tile.pairs else rows[0]
            self.store_vectors(self.scores, word, words)
        for total, part in zip(self.totals, sums, strict=True):
            total.set(total.get() + part.get())

    def _scale_out(self, factors: list[Value]) -> None:
        with self.kernel.loop(0, self.variant.features) as feature:
            scaled = list(map(Value.__mul__, self.vectors(self.out, feature), factors))
            self.store_vectors(self.out, feature, scaled)


def _finite(largest: Value) -> Value:
    return largest.function.select(largest.equals(-math.inf), 0, largest)
