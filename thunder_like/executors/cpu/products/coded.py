"""Generated code for a weight of small integers, with a scale for each group down a column."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.executors.cpu.products.dots import BYTES_AHEAD, Siblings
from thunder_like.executors.cpu.toolkit import elements
from thunder_like.executors.cpu.toolkit.matrices import Arguments, Matrix

SMALLEST_GROUP = 16  # groups are multiples of this, so that any vector of steps has one scale
_LARGEST_SHORT = 32767
_PAIR_PRODUCTS = {  # by the lanes of the result: the feature, and its instruction
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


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


def lanes_for(target: Target, coding: Coding, depth: int) -> tuple[int, ...]:
    """How many words of a column are read at once: in most steps, and then in each last one.

    They hold whole groups, or a part of one.
    """
    widths = [
        lanes
        for lanes in (16, 8, 4, 2)
        if lanes <= min(target.lanes(4), max(depth // coding.in_word, 2))
        and all(max(n, x) % min(n, x) == 0 for n in coding.groups for x in [lanes * coding.in_word])
    ]
    return widths[0], *(lanes for lanes in widths[1:] if depth // coding.in_word & lanes)


@functools.cache
def coded_dots_kernel(
    target: Target,
    dtype: torch.dtype,
    coding: Coding,
    rows: int,
    widths: tuple[int, ...],
    has_siblings: bool,
) -> Callable[..., None]:
    """`launch(workers, numbers, scratch, out, left, codes, scales, zeros, *siblings)`.

    `numbers` holds the workers, the words of scratch for each, the columns and the depth, and then
    the strides. Each worker has its own copy of `left`. `widths` come from `lanes_for`.
    """
    kernel = Kernel(target)
    arguments, scratch = Arguments(kernel), kernel.pointer("float")
    workers, words, columns, depth = (arguments.number() for _ in range(4))
    out, left = (arguments.batch(kind, 1, rank=2).at() for kind in (torch.float32, dtype))
    right = CodedMatrix.declare(arguments, arguments.batch(torch.uint8, 0, rank=2).at(), coding)
    matrices = out, right, *right.sides
    siblings = Siblings(kernel, matrices, has_siblings)

    def weight_at(column: Value) -> CodedMatrix:
        _, codes, *sides = siblings.at(matrices, column)
        return replace(right, pointer=codes.pointer, sides=tuple(sides)).starting_at(0, column)

    def block_of(lanes: int) -> _Block:
        has_pairs = lanes in _PAIR_PRODUCTS and _PAIR_PRODUCTS[lanes][0] in target.features
        is_integer = has_pairs and coding.bits == 4 and dtype != torch.float32
        kind = _IntegerBlock if is_integer else _Block
        return kind(kernel, coding, rows, lanes, scratch + kernel.first * words)

    usual, *last_ones = map(block_of, widths)

    def for_each_block(body: Callable[[_Block, Value], None]) -> None:
        with kernel.loop(0, depth & -usual.steps, usual.steps) as step:
            body(usual, step)
        for block in last_ones:
            body(block, depth & -2 * block.steps)

    for_each_block(lambda block, step: block.arrange(left, step))
    together = 4 if rows == 1 or target.registers > 16 else 2
    groups = (columns + (together - 1)) // together
    with shared_loop(kernel, workers, groups) as group:
        chosen = [kernel.minimum(group + groups * n, columns - 1) for n in range(together)]
        sources = [*map(weight_at, chosen)]
        zero = kernel.constant(0, "float", usual.lanes)
        totals = [[kernel.variable(zero) for _ in chosen] for _ in range(rows)]

        def add(block: _Block, step: Value) -> None:
            for variables, sums in zip(totals, block.multiply(sources, step), strict=True):
                for total, pair in zip(variables, sums, strict=True):
                    part, scale = (_padded(x, usual.lanes) for x in pair)
                    total.set(kernel.fma(part, scale, total.get()))

        for_each_block(add)
        for row, variables in enumerate(totals):
            for column, total in zip(chosen, variables, strict=True):
                result, *_ = siblings.at(matrices, column)
                result.store(row, column, kernel.reduce(total.get(), operator.add))
    return compile_kernel(kernel)


def _padded(values: Value, lanes: int) -> Value:
    if values.lanes == lanes:
        return values
    zeros = values.function.constant(0, "float", values.lanes)
    return values.function.shuffle(values, zeros, [min(n, values.lanes) for n in range(lanes)])


class _Block:
    """The steps whose codes fill one vector. Each lane has a word, and takes one code at a time."""

    def __init__(self, kernel: Kernel, coding: Coding, rows: int, lanes: int, copy: Value) -> None:
        self.kernel, self.coding, self.rows, self.lanes = kernel, coding, rows, lanes
        self.copy, self.steps = copy, lanes * coding.in_word

    def arrange(self, left: Matrix, step: Value) -> None:
        """Copy `left` in the order in which the lanes meet its codes."""
        kernel, count = self.kernel, self.coding.in_word
        for row in range(self.rows):
            values = left.load(row, step, self.steps)
            pieces = [
                kernel.shuffle(values, None, range(n, self.steps, count)) for n in range(count)
            ]
            for place, value in enumerate(self._prepared(pieces)):
                kernel.store(self._place(step, row) + place * self.lanes, value)

    def multiply(self, columns: list[CodedMatrix], step: Value) -> list[list[tuple[Value, Value]]]:
        """For each row and column, the sums and their scales."""
        kernel, lanes = self.kernel, self.lanes
        for column in columns:
            kernel.prefetch(column.at(step, 0) + BYTES_AHEAD)
        words = [kernel.load(x.at(step, 0).pointing_to("i32"), lanes) for x in columns]
        factors = [x.factors(step, 0, self.steps, lanes) for x in columns]
        zeros = [n[1] if len(n) > 1 else self.coding.zeros for n in factors]
        sums = self._sums(words, zeros, [self._place(step, row) for row in range(self.rows)])
        return [[(part, n[0]) for part, n in zip(parts, factors, strict=True)] for parts in sums]

    def _place(self, step: Value, row: int) -> Value:
        return self.copy + (step * self.rows + row * self.steps)

    def _prepared(self, pieces: list[Value]) -> list[Value]:
        """What `_sums` will read. It is no more than the pieces."""
        return [x * (1 / self._place_value(n)) for n, x in enumerate(pieces)]

    def _sums(self, words: list[Value], zeros: list[Any], rows: list[Value]) -> list[list[Value]]:
        """Zeros come off each code. Taken off the sum, one large input would swamp the others."""
        kernel = self.kernel
        sums = [[kernel.constant(0, "float", self.lanes)] * len(words) for _ in rows]
        for piece in range(self.coding.in_word):
            codes = [kernel.cast("sitofp", self._codes(word, piece), "float") for word in words]
            if self.coding.zeros:
                value = self._place_value(piece)
                codes = [x - zero * value for x, zero in zip(codes, zeros, strict=True)]
            for parts, row in zip(sums, rows, strict=True):
                values = kernel.load(row + piece * self.lanes, self.lanes)
                parts[:] = map(kernel.fma, codes, [values] * len(codes), parts)
        return sums

    def _place_value(self, piece: int) -> int:
        return 1 << self.coding.shift(piece) if self._is_in_place(piece) else 1

    def _is_in_place(self, piece: int) -> bool:
        """Whether a mask alone leaves a positive number. `left` is divided by its place value."""
        return not self.coding.is_signed and self.coding.shift(piece) + self.coding.bits < 32

    def _codes(self, words: Value, piece: int) -> Value:
        bits, shift = self.coding.bits, self.coding.shift(piece)
        if self._is_in_place(piece):
            return words & ((1 << bits) - 1 << shift)
        if self.coding.is_signed:
            return words << (32 - bits - shift) >> (32 - bits)
        return words.shifted_right(shift)


class _IntegerBlock(_Block):
    """Multiplies 4-bit codes by 16-bit integers, two in each lane, which takes half the time.

    The 8 values of a lane share a factor. That rounds them by at most 2**-16 of their largest, so
    it serves only half precision, where eager rounds each weight by 2**-11 or more.
    """

    def _prepared(self, pieces: list[Value]) -> list[Value]:
        kernel = self.kernel
        magnitudes = [kernel.intrinsic("fabs", x) for x in pieces]
        largest = kernel.maximum(functools.reduce(kernel.maximum, magnitudes), 2.0**-110)
        factor, inverse = largest / _LARGEST_SHORT, _LARGEST_SHORT / largest
        rounded = [kernel.intrinsic("nearbyint", x * inverse) for x in pieces]
        whole = [elements.convert(x, torch.float32, torch.int32) for x in rounded]
        swap = int(self.coding.is_high_first)
        pairs = [whole[n ^ swap] & 0xFFFF | whole[4 + n ^ swap] << 16 for n in range(4)]
        zeros = self.coding.zeros
        total = _sum(rounded) * factor  # it carries any NaN
        return [*pairs, factor, total * (-1 if isinstance(zeros, Grouped) else -zeros)]

    def _sums(self, words: list[Value], zeros: list[Any], rows: list[Value]) -> list[list[Value]]:
        kernel, lanes = self.kernel, self.lanes
        multiply = functools.partial(kernel.call, _PAIR_PRODUCTS[lanes][1], "i32", lanes=lanes)
        sums: list[list[Value]] = [[] for _ in rows]
        for word, zero in zip(words, zeros, strict=True):
            shorts = kernel.bitcast(word, "i16")
            codes = [shorts & 15, *(shorts.shifted_right(n) & 15 for n in (4, 8, 12))]
            for parts, row in zip(sums, rows, strict=True):
                *pairs, factor, start = (kernel.load(row + n * lanes, lanes) for n in range(6))
                products = map(multiply, codes, [kernel.bitcast(x, "i16") for x in pairs])
                total = kernel.cast("sitofp", _sum([*products]), "float")
                start = start * zero if isinstance(zero, Value) else start
                parts.append(kernel.fma(total, factor, start))
        return sums


def _sum(values: list[Value]) -> Value:
    return functools.reduce(operator.add, values)
