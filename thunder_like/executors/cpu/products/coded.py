"""Generated code for a weight of small integers, with a scale for each group down a column."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.toolkit.matrices import Arguments, Matrix

SMALLEST_GROUP = 16  # groups are multiples of this, so that any vector of steps has one scale
_BYTES_AHEAD = 512


class Grouped(NamedTuple):
    """A tensor that has one value for so many steps."""

    dtype: torch.dtype
    steps: int


class Coding(NamedTuple):
    bits: int
    is_signed: bool
    is_high_first: bool  # of the halves of a byte
    scales: Grouped
    zeros: Grouped | float

    @property
    def in_word(self) -> int:
        return 32 // self.bits

    @property
    def groups(self) -> list[int]:
        return [x.steps for x in (self.scales, self.zeros) if isinstance(x, Grouped)]

    def shift(self, step: int) -> int:
        """Where the code of a step lies in its word."""
        return self.bits * (step % self.in_word ^ self.is_high_first)


@dataclass(frozen=True)
class CodedMatrix(Matrix):
    """Its tensors are contiguous along the steps, which are its rows. `load` runs down those."""

    coding: Coding | None = None
    sides: tuple[Matrix, ...] = ()  # the scales, and any tensor of zeros
    first_step: Value | int = 0

    @staticmethod
    def declare(arguments: Arguments, codes: Matrix, coding: Coding) -> CodedMatrix:
        """The next arguments are the scales and any tensor of zeros."""
        kinds = [x for x in (coding.scales, coding.zeros) if isinstance(x, Grouped)]
        sides = tuple(arguments.batch(x.dtype, 0, rank=2).at() for x in kinds)
        return CodedMatrix(codes.pointer, codes.dtype, 1, codes.column_stride, coding, sides)

    def at(self, row: Value | int, column: Value | int) -> Value:
        assert self.coding
        row = self.pointer.function.index(row)
        return super().at(row >> 1 if self.coding.bits == 4 else row, column)

    def starting_at(self, row: Value | int, column: Value | int) -> CodedMatrix:
        """At an even row."""
        sides = tuple(x.starting_at(0, column) for x in self.sides)
        first_step = self.first_step + row
        return replace(self, pointer=self.at(row, column), sides=sides, first_step=first_step)

    def load(self, row: Value | int, column: Value | int, lanes: int = 1) -> Value:
        kernel, coding = self.pointer.function, self.coding
        assert coding
        row = kernel.index(row)
        if coding.bits == 8:
            codes = super().load(row, column, lanes)
        else:
            words = kernel.load(
                self.at(row, column).pointing_to(f"i{min(max(4 * lanes, 8), 32)}"),
                max(lanes // 8, 1),
            )
            words = words if words.element == "i32" else kernel.cast("zext", words, "i32")
            if lanes == 1:
                shifts = kernel.cast("trunc", (row & 1 ^ int(coding.is_high_first)) * 4, "i32")
            else:
                shifts = kernel.constant([*map(coding.shift, range(lanes))], "i32")
            codes = kernel.cast("sitofp", _spread(words, lanes).shifted_right(shifts) & 15, "float")
        scale, *zeros = self.factors(row, column, lanes, lanes)
        return (codes - (zeros[0] if zeros else coding.zeros)) * scale

    def factors(self, row: Value, column: Value | int, steps: int, lanes: int) -> list[Value]:
        """The scales, and any zeros, of a run of steps that is shared out to so many lanes."""
        assert self.coding
        row += self.first_step
        return [
            _spread(
                side.load(row.function.binary("udiv", row, group), column, max(steps // group, 1)),
                lanes,
            )
            for side, group in zip(self.sides, self.coding.groups, strict=True)
        ]


def _spread(values: Value, lanes: int) -> Value:
    if values.lanes == 1:
        return values.function.splat(values, lanes)
    return values.function.shuffle(values, None, [n * values.lanes // lanes for n in range(lanes)])


def lanes_for(target: Target, coding: Coding, depth: int) -> int:
    """How many words of a column are read at once. They hold whole groups, or a part of one."""

    def fits(lanes: int) -> bool:
        steps = lanes * coding.in_word
        return depth % steps == 0 and all(max(steps, n) % min(steps, n) == 0 for n in coding.groups)

    return next(n for n in (16, 8, 4, 2) if n <= target.lanes(4) and fits(n))


def scratch_words(coding: Coding, rows: int, depth: int) -> int:
    return rows * depth * (coding.in_word + 1) // coding.in_word


@functools.cache
def coded_dots_kernel(
    target: Target, dtype: torch.dtype, coding: Coding, rows: int, lanes: int
) -> Callable[..., None]:
    """`launch(workers, numbers, scratch, out, left, codes, scales, zeros)`, for very few rows.

    `numbers` holds the workers, the words of scratch for each, the columns and the depth, and then
    the strides. Each lane of a vector has one word of codes, and masks out one code after another.
    So each worker first copies `left` in that order, and divides it by the codes' place values.
    """
    kernel = Kernel(target)
    arguments, scratch = Arguments(kernel), kernel.pointer("float")
    workers, words, columns, depth = (arguments.number() for _ in range(4))
    out, left = (arguments.batch(kind, 1, rank=2).at() for kind in (torch.float32, dtype))
    right = CodedMatrix.declare(arguments, arguments.batch(torch.uint8, 0, rank=2).at(), coding)
    block = _Block(kernel, coding, rows, lanes, scratch + kernel.first * words)
    with kernel.loop(0, depth, block.steps) as step:
        block.arrange(left, step)
    together = 4 if rows == 1 or target.registers > 16 else 2
    groups = (columns + (together - 1)) // together
    with kernel.loop(kernel.first * groups // workers, kernel.last * groups // workers) as group:
        chosen = [kernel.minimum(group + groups * n, columns - 1) for n in range(together)]
        sources = [right.starting_at(0, column) for column in chosen]
        zero = kernel.constant(0, "float", lanes)
        totals = [[kernel.variable(zero) for _ in chosen] for _ in range(rows)]
        with kernel.loop(0, depth, block.steps) as step:
            for variables, sums in zip(totals, block.multiply(sources, step), strict=True):
                for total, (part, scale) in zip(variables, sums, strict=True):
                    total.set(kernel.fma(part, scale, total.get()))
        for row, variables in enumerate(totals):
            for column, total in zip(chosen, variables, strict=True):
                out.store(row, column, kernel.reduce(total.get(), operator.add))
    return compile_kernel(kernel)


class _Block:
    """The steps whose codes fill one vector."""

    def __init__(self, kernel: Kernel, coding: Coding, rows: int, lanes: int, copy: Value) -> None:
        self.kernel, self.coding, self.rows, self.lanes, self.copy = (
            kernel,
            coding,
            rows,
            lanes,
            copy,
        )
        self.steps = lanes * coding.in_word

    def _place(self, step: Value, row: int, piece: int) -> Value:
        """After the pieces comes their sum, which the zeros multiply."""
        pieces = self.coding.in_word + 1
        start = self.kernel.binary("udiv", step, self.steps) * (self.rows * pieces * self.lanes)
        return self.copy + start + (row * pieces + piece) * self.lanes

    def _is_in_place(self, piece: int) -> bool:
        """Whether a mask alone leaves the code as a positive number."""
        return not self.coding.is_signed and self.coding.shift(piece) + self.coding.bits < 32

    def arrange(self, left: Matrix, step: Value) -> None:
        kernel, coding = self.kernel, self.coding
        for row in range(self.rows):
            values, count = left.load(row, step, self.steps), coding.in_word
            pieces = [
                kernel.shuffle(values, None, range(n, self.steps, count)) for n in range(count)
            ]
            for n, piece in enumerate(pieces):
                factor = math.ldexp(1, -coding.shift(n)) if self._is_in_place(n) else 1
                kernel.store(self._place(step, row, n), piece * factor)
            factor = -1 if isinstance(coding.zeros, Grouped) else -coding.zeros
            kernel.store(
                self._place(step, row, count), functools.reduce(operator.add, pieces) * factor
            )

    def multiply(self, columns: list[CodedMatrix], step: Value) -> list[list[tuple[Value, Value]]]:
        """For each row and column, the sums and their scales."""
        kernel, lanes, count = self.kernel, self.lanes, self.coding.in_word
        for column in columns:
            kernel.prefetch(column.at(step, 0) + _BYTES_AHEAD)
        words = [kernel.load(x.at(step, 0).pointing_to("i32"), lanes) for x in columns]
        factors = [x.factors(step, 0, self.steps, lanes) for x in columns]
        starts = [kernel.load(self._place(step, row, count), lanes) for row in range(self.rows)]
        sums = [[start * n[1] if len(n) > 1 else start for n in factors] for start in starts]
        for piece in range(count):
            codes = [self._codes(word, piece) for word in words]
            for row, parts in enumerate(sums):
                values = kernel.load(self._place(step, row, piece), lanes)
                parts[:] = map(kernel.fma, codes, [values] * len(codes), parts)
        return [[(part, n[0]) for part, n in zip(parts, factors, strict=True)] for parts in sums]

    def _codes(self, words: Value, piece: int) -> Value:
        bits, shift = self.coding.bits, self.coding.shift(piece)
        if self._is_in_place(piece):
            codes = words & ((1 << bits) - 1 << shift)
        elif self.coding.is_signed:
            codes = words << (32 - bits - shift) >> (32 - bits)
        else:
            codes = words.shifted_right(shift)
        return self.kernel.cast("sitofp", codes, "float")
