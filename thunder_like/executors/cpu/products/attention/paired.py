"""Generates attention in bfloat16 for processors that multiply pairs: see Note [Words].

Keys and queries are paired along their features, as they lie in memory. Values and weights are
paired along the keys, so the weights are rounded to bfloat16, as eager's are.
"""

import math
from dataclasses import replace

import torch

from thunder_like.executors.cpu.native import Value
from thunder_like.executors.cpu.products.attention.forward import Forward
from thunder_like.executors.cpu.products.attention.writer import ROWS_AHEAD, Variant
from thunder_like.executors.cpu.toolkit.matrices import Matrix, along_row
from thunder_like.executors.cpu.toolkit.tiles import paired


class _Words(Matrix):
    """Each of its columns is two of a matrix in bfloat16."""

    def at(self, row: Value | int, column: Value | int) -> Value:
        return super().at(row, column * 2).pointing_to("float")


class PairedForward(Forward):
    """The number of features is even."""

    keys_in_word = 2

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.tile, self.depth = replace(self.tile, pairs=True), variant.features // 2

    def copy_head(self, keys: Matrix, values: Matrix) -> None:
        kernel, count = self.kernel, self.sizes.keys
        self.poison.set(0)
        with kernel.loop(0, count, 2) as key:
            has_second = key + 1 < count
            rows = key, kernel.select(has_second, key + 1, key)

            def copy(start: Value, lanes: int) -> None:
                for offset, row in enumerate(rows):
                    for source in (keys, values):
                        self.inspected(source.load(row, start, lanes))
                        kernel.prefetch(source.at(row + ROWS_AHEAD, start))
                    place = self.keys.at(key + offset, 0).pointing_to("i16") + start
                    kernel.store(place, kernel.load(keys.at(row, start), lanes))
                low, high = (kernel.load(values.at(row, start), lanes) for row in rows)
                self.values.store(key >> 1, start, paired(low, kernel.select(has_second, high, 0)))

            along_row(kernel, self.variant.features, copy)
        self.clear(self.keys.starting_at(count, 0), self.tile.rows)

    def read_group(self, buffer: Matrix, source: Matrix, columns: int) -> None:
        words = _Words(source.pointer, torch.float32, source.row_stride)
        super().read_group(buffer, words, columns // 2)

    def scaled(self, scores: Value) -> Value:
        """Scaling the keys instead would round them to bfloat16 again."""
        return scores * self.scale

    def weigh(self, start: Value, count: Value, shifts: list[Value]) -> None:
        """An odd last key is paired with one whose weight is zero."""
        nothing = self.kernel.constant(-math.inf, "float", self.lanes)
        self.store_vectors(self.scores, count, [nothing] * self.tile.vectors)
        super().weigh(start, count, shifts)
