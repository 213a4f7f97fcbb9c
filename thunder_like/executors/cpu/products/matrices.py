"""How generated code addresses matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from thunder_like.executors.cpu.native import Kernel, Value

ELEMENTS = {torch.float32: "float", torch.bfloat16: "i16", torch.float16: "half"}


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
        f = self.pointer.function
        value = f.load(self.at(row, column), lanes)
        if self.dtype == torch.bfloat16:
            return f.bitcast(f.cast("zext", value, "i32") << 16, "float")
        return value if self.dtype == torch.float32 else f.cast("fpext", value, "float")

    def store(self, row: Value | int, column: Value | int, value: Value) -> None:
        f = self.pointer.function
        if self.dtype == torch.bfloat16:
            bits = f.bitcast(value, "i32")
            rounded = (bits + 0x7FFF + (bits.shifted_right(16) & 1)).shifted_right(16)
            value = f.cast("trunc", f.select(value.differs(value), 0x7FC0, rounded), "i16")
        elif self.dtype == torch.float16:
            value = f.cast("fptrunc", value, "half")
        f.store(self.at(row, column), value)


@dataclass(frozen=True)
class Batch:
    """Matrices at equal distances."""

    first: Matrix
    strides: tuple[Value, ...]

    @staticmethod
    def declare(pointer: Value, dtype: torch.dtype, unit_axis: int | None, rank: int = 3) -> Batch:
        """Take the strides of a tensor of this rank as the kernel's next arguments."""
        k = pointer.function
        assert isinstance(k, Kernel)
        *outer, row, column = (k.integer() for _ in range(rank))
        matrix = Matrix(
            pointer, dtype, 1 if unit_axis == 0 else row, 1 if unit_axis == 1 else column
        )
        return Batch(matrix, tuple(outer))

    def at(self, *indices: Value) -> Matrix:
        pointer = self.first.pointer
        for index, stride in zip(indices, self.strides, strict=True):
            pointer += index * stride
        return replace(self.first, pointer=pointer)


def is_unit(stride: Value | int) -> bool:
    return isinstance(stride, int) and stride == 1


def along_row(k: Kernel, length: Value, body: Callable[[Value, int], None]) -> None:
    """Emit `body(start, lanes)` over a row, in vectors and then in scalars."""
    lanes = k.target.lanes(4)
    with k.loop(0, length & -lanes, lanes) as start:
        body(start, lanes)
    with k.loop(length & -lanes, length) as start:
        body(start, 1)
