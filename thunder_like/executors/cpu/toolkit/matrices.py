"""How generated code addresses matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.toolkit import elements


class Dtypes(NamedTuple):
    """Of a product's tensors, in the caller's order. Addends have the result's."""

    out: torch.dtype
    left: torch.dtype
    right: torch.dtype


@dataclass(frozen=True)
class Matrix:
    """A matrix in generated code. A stride that is the int 1 allows vector loads along it."""

    pointer: Value
    dtype: torch.dtype
    row_stride: Value | int
    column_stride: Value | int = 1

    def at(self, row: Value | int, column: Value | int) -> Value:
        index = self.pointer.function.index
        return self.pointer + index(row) * self.row_stride + index(column) * self.column_stride

    def starting_at(self, row: Value | int, column: Value | int) -> Matrix:
        return replace(self, pointer=self.at(row, column))

    @property
    def transposed(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def load(self, row: Value | int, column: Value | int, lanes: int = 1) -> Value:
        """Neighbours in memory, as float32."""
        value = elements.widen(self.pointer.function.load(self.at(row, column), lanes), self.dtype)
        return elements.convert(value, self.dtype, torch.float32)

    def store(self, row: Value | int, column: Value | int, value: Value) -> None:
        self.pointer.function.store(self.at(row, column), elements.narrow(value, self.dtype))


@dataclass(frozen=True)
class Batch:
    """Matrices at equal distances."""

    first: Matrix
    strides: tuple[Value, ...]

    def at(self, *indices: Value) -> Matrix:
        pointer = self.first.pointer
        for index, stride in zip(indices, self.strides, strict=True):
            pointer += index * stride
        return replace(self.first, pointer=pointer)


class Arguments:
    """Declares a `Table` of sizes and strides as a kernel's next argument, and reads it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._table, self._count = kernel, kernel.pointer("i64"), 0

    def number(self) -> Value:
        self._count += 1
        with self._kernel.at_entry():
            return self._kernel.load(self._table + (self._count - 1))

    def batch(self, dtype: torch.dtype, unit_axis: int | None, rank: int = 3) -> Batch:
        """The next argument is a tensor, and the next numbers are its strides."""
        pointer = self._kernel.pointer(elements.IN_MEMORY[dtype])
        *outer, row, column = (self.number() for _ in range(rank))
        strides = 1 if unit_axis == 0 else row, 1 if unit_axis == 1 else column
        return Batch(Matrix(pointer, dtype, *strides), tuple(outer))


def is_unit(stride: Value | int) -> bool:
    return isinstance(stride, int) and stride == 1


def along_row(kernel: Kernel, length: Value | int, body: Callable[[Value, int], None]) -> None:
    """Emit `body(start, lanes)` over a row, in vectors and then in scalars."""
    lanes = kernel.target.lanes(4)
    whole = length & -lanes
    for first, last, step in ((0, whole, lanes), (whole, length, 1)):
        if isinstance(length, Value) or first != last:
            with kernel.loop(first, last, step) as start:
                body(start, step)


def transposing(
    kernel: Kernel,
    source: Matrix,
    height: Value | int,
    width: Value | int,
    take: Callable[[Value, Value, Value], None],
) -> None:
    """Emit `take(column, row, values)` over a matrix, with values that run down from `row`."""
    lanes = kernel.target.lanes(4)
    whole_height, whole_width = kernel.index(height & -lanes), kernel.index(width & -lanes)
    if not any(isinstance(size, int) and size < lanes for size in (height, width)):
        with (
            kernel.loop(0, whole_height, lanes) as row,
            kernel.loop(0, whole_width, lanes) as column,
        ):
            square = [source.load(row + n, column, lanes) for n in range(lanes)]
            for n, values in enumerate(kernel.transpose(square)):
                take(column + n, row, values)
    with (
        kernel.loop(kernel.select(whole_width < width, 0, whole_height), height) as row,
        kernel.loop(kernel.select(row < whole_height, whole_width, 0), width) as column,
    ):
        take(column, row, source.load(row, column))
