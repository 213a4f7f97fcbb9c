"""The innermost loop of every product: a tile of sums that stays in registers.

Note [Words]
Tiles read 32-bit words, through pointers to "float". A word is one float32, or, in a tile of
`pairs`, two bfloat16 values that are neighbours along the summed dimension. Sums are float32.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from thunder_like.executors.cpu.native import Function, Kernel, Target, Value
from thunder_like.executors.cpu.toolkit import elements
from thunder_like.executors.cpu.toolkit.division import parts
from thunder_like.executors.cpu.toolkit.matrices import Matrix, along_row

Sums: TypeAlias = list[list[Value]]  # by row, then by vector

UNROLL = 4
SUM_DEPTH = 256  # longer sums are added up in parts, so that they round as little as a library's
LINE_WORDS = 16  # in a cache line
_BUSY_SUMS = 8  # fewer independent sums than this leave the multipliers waiting


@dataclass(frozen=True)
class Tile:
    target: Target
    rows: int
    vectors: int
    pairs: bool = False

    @property
    def lanes(self) -> int:
        return self.target.lanes(4)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """An estimate, for one step of all the tiles that cover a result."""
        loads = self.rows + self.vectors
        fetching = 3 * self.vectors  # panels come from the second-level cache
        step = max(self.rows * self.vectors, _BUSY_SUMS, loads, fetching) + loads / 8
        return parts(rows, self.rows) * parts(columns, self.columns) * step / 2

    def zeros(self, function: Function) -> Sums:
        return [
            [function.constant(0, "float", self.lanes)] * self.vectors for _ in range(self.rows)
        ]

    def row_pointers(self, first: Value, stride: Value | int, count: Value) -> list[Value]:
        """Pointers to `count` rows. The last one stands in for those that a full tile would add."""
        last = count - 1
        return [first] + [
            first + first.function.minimum(last, row) * stride for row in range(1, self.rows)
        ]

    def multiply(
        self,
        sums: Sums,
        rows: Sequence[Value],
        row_step: Value | int,
        panel: Value,
        panel_step: Value | int,
        depth: Value | int,
        each_round: Callable[[Value], None] | None = None,
    ) -> Sums:
        """Add `rows[i][n * row_step] * panel[n * panel_step + j]` to sum (i, j), for n < depth.

        `each_round(n)` is emitted once for every `UNROLL` steps, which suits prefetching.
        """
        function = panel.function
        running = [[function.variable(value) for value in row] for row in sums]

        def take_steps(start: Value, count: int) -> None:
            values = [[variable.get() for variable in row] for row in running]
            left = [row + start * row_step for row in rows]
            right = panel + start * panel_step
            for _ in range(count):
                vectors = [
                    function.load(right + n * self.lanes, self.lanes) for n in range(self.vectors)
                ]
                for row, pointer in zip(values, left, strict=True):
                    word = function.splat(function.load(pointer), self.lanes)
                    row[:] = map(self.multiply_add, [word] * len(row), vectors, row)
                left, right = [pointer + row_step for pointer in left], right + panel_step
                function.keep_loads_apart()
            for variables, row in zip(running, values, strict=True):
                for variable, value in zip(variables, row, strict=True):
                    variable.set(value)

        unrolled = depth & -UNROLL
        with function.loop(0, unrolled, UNROLL) as step:
            if each_round:
                each_round(step)
            take_steps(step, UNROLL)
        if isinstance(depth, Value) or depth % UNROLL:
            with function.loop(unrolled, depth) as step:
                take_steps(step, 1)
        return [[variable.get() for variable in row] for row in running]

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        function = total.function
        if not self.pairs:
            return function.fma(left, right, total)
        if multiplies_pairs(self.target):
            halves = f"<{2 * self.lanes} x bfloat>"
            operands = [
                function.instruction(f"bitcast {x} to {halves}", halves) for x in (left, right)
            ]
            name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * self.lanes}"
            return function.call(name, "float", total, *operands, lanes=self.lanes)
        words = [function.bitcast(x, "i32") for x in (left, right)]
        for half in ([word & -0x10000 for word in words], [word << 16 for word in words]):
            total = function.fma(
                function.bitcast(half[0], "float"), function.bitcast(half[1], "float"), total
            )
        return total

    def load(self, pointer: Value, stride: Value | int) -> Sums:
        function, starts = pointer.function, range(0, self.columns, self.lanes)
        rows = [pointer + function.index(stride) * row for row in range(self.rows)]
        return [[function.load(row + start, self.lanes) for start in starts] for row in rows]

    def store(self, pointer: Value, stride: Value | int, sums: Sums) -> None:
        for row in sums:
            for vector, value in enumerate(row):
                pointer.function.store(pointer + vector * self.lanes, value)
            pointer += stride

    def add_to(self, pointer: Value, stride: Value | int, sums: Sums) -> None:
        pairs = zip(sums, self.load(pointer, stride), strict=True)
        self.store(pointer, stride, [list(map(operator.add, new, old)) for new, old in pairs])

    def accumulate(self, pointer: Value, stride: Value | int, sums: Sums, adds: Value) -> None:
        """Store the sums, or add them to what is there."""
        with pointer.function.when(adds) as otherwise:
            self.add_to(pointer, stride, sums)
            otherwise()
            self.store(pointer, stride, sums)

    def finish(
        self,
        sums: Matrix,
        results: list[Matrix],
        height: Value,
        width: Value,
        activation: Callable[[Value], Value] | None = None,
    ) -> None:
        """Write rows of at most a tile's width to the first result, adding the others."""
        kernel, (out, *addends) = sums.pointer.function, results
        assert isinstance(kernel, Kernel)

        def finish(row: Value, column: Value | int, lanes: int) -> None:
            value = sums.load(row, column, lanes)
            for addend in addends:
                value += addend.load(row, column, lanes)
            if activation:  # eager rounds the product first
                value = activation(elements.widen(narrowed_sums(value, out.dtype), out.dtype))
            kernel.store(out.at(row, column), narrowed_sums(value, out.dtype))

        with kernel.when(width.equals(self.columns)) as otherwise:
            with kernel.loop(0, height) as row:
                for column in range(0, self.columns, self.lanes):
                    finish(row, column, self.lanes)
            otherwise()
            with kernel.loop(0, height) as row:
                along_row(kernel, width, functools.partial(finish, row))


def multiplies_pairs(target: Target) -> bool:
    """Whether tiles of pairs have an instruction. Elsewhere they are slower than widening."""
    return "avx512bf16" in target.features


def choose_tile(target: Target, rows: int, columns: int, pairs: bool = False) -> Tile:
    """The tile that covers a result soonest. Large results all get the same one."""
    if target.registers == 32:
        shapes = [(6, 4), (8, 3), (8, 2), (4, 4), (8, 1), (2, 4), (1, 4)]
    elif target.has_fma:
        shapes = [(6, 2), (4, 3), (4, 2), (8, 1), (2, 4), (1, 4)]
    else:
        shapes = [(4, 2), (8, 1), (1, 4)]
    tiles = [Tile(target, *shape, pairs) for shape in shapes]
    return min(tiles, key=lambda t: t.cycles(rows, columns) * (0.96 if t is tiles[0] else 1))


def usual_tile(target: Target, pairs: bool = False) -> Tile:
    """The tile for a large result."""
    return choose_tile(target, 1 << 20, 1 << 20, pairs)


def has_matrix_unit(target: Target, dtype: torch.dtype) -> bool:
    """Whether the libraries have instructions for `dtype` that beat any that tiles use."""
    features = {torch.bfloat16: ("amx-bf16", "bf16"), torch.float16: ("amx-fp16",)}
    is_apple_silicon = "apple" in target.triple and not target.is_x86
    return is_apple_silicon or not target.features.isdisjoint(features.get(dtype, ()))


def library_keeps_up(target: Target, dtype: torch.dtype) -> bool:
    """Whether the libraries are worth timing. In half precision they need instructions for it."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and multiplies_pairs(target))


def may_narrow(target: Target, dtype: torch.dtype, operation: str) -> bool:
    """Whether the user lets the libraries round float32 operands, and the processor gains by it.

    `operation` is "matmul", which `torch.set_float32_matmul_precision` governs, or "conv".
    """
    features = {"bf16": ("avx512bf16", "amx-bf16", "bf16"), "tf32": ("amx-fp16",)}
    precision = getattr(torch.backends.mkldnn, operation).fp32_precision
    return dtype == torch.float32 and not target.features.isdisjoint(features.get(precision, ()))


def paired(low: Value, high: Value) -> Value:
    """Two vectors of bfloat16 bits as one of words: see Note [Words]."""
    kernel = low.function
    return kernel.bitcast(
        kernel.cast("zext", low, "i32") | kernel.cast("zext", high, "i32") << 16, "float"
    )


def narrowed_sums(sums: Value, dtype: torch.dtype) -> Value:
    """In memory's form. Subnormals may become zeros, as they do in a tile of pairs."""
    kernel = sums.function
    assert isinstance(kernel, Kernel)
    if dtype != torch.bfloat16 or not multiplies_pairs(kernel.target) or sums.lanes != 16:
        return elements.narrow(sums, dtype)
    halves = kernel.call("llvm.x86.avx512bf16.cvtneps2bf16.512", "bfloat", sums, lanes=16)
    return kernel.cast("bitcast", halves, "i16")


def rounded_pairs(low: Value, high: Value) -> Value:
    """Like `paired`, for float32."""
    if low.lanes == 1:
        return paired(*(elements.narrow(x, torch.bfloat16) for x in (low, high)))
    picks = [n + half for n in range(low.lanes) for half in (0, low.lanes)]
    bits = low.function.shuffle(rounded_in_turn(low, high), None, picks)
    return low.function.bitcast(bits, "float")


def rounded_in_turn(first: Value, second: Value) -> Value:
    """The bfloat16 bits of two vectors, as one. Subnormals may become zeros, as in a tile."""
    kernel, lanes = first.function, first.lanes
    assert isinstance(kernel, Kernel)
    if not multiplies_pairs(kernel.target) or lanes not in (4, 8, 16):
        return elements.narrow(kernel.shuffle(first, second, range(2 * lanes)), torch.bfloat16)
    name = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}"
    halves = kernel.call(name, "bfloat", second, first, lanes=2 * lanes)
    return kernel.cast("bitcast", halves, "i16")
