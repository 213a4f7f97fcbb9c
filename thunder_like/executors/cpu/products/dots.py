"""Generates products with very few rows, which are as fast as `right` can be read.

Nothing is packed. Memory is quickest when read as a few long streams that are far apart.

Note [Siblings]
Streams take microseconds to get up to speed. So products of the same rows, such as a layer's
queries, keys and values, are one launch. Their columns are numbered through, as if the weights lay
side by side.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.executors.cpu.toolkit.matrices import Arguments, Dtypes, Matrix, along_row
from thunder_like.executors.cpu.toolkit.tiles import SUM_DEPTH
from thunder_like.launch.plan import Buffer

MOST_ROWS = 4
MOST_SIBLINGS = 3
BYTES_AHEAD = 2048


class Siblings:
    """See Note [Siblings]. It declares a kernel's last arguments, which `arguments` gives."""

    def __init__(self, kernel: Kernel, matrices: Sequence[Matrix], has_any: bool) -> None:
        """`matrices` are the first product's result, and then its others that have columns."""
        self._kernel = kernel
        self._others = [
            (kernel.integer(), kernel.integer(), [kernel.pointer("i8") for _ in matrices])
            for _ in range(MOST_SIBLINGS - 1 if has_any else 0)
        ]
        # Each is moved back by the columns before it.
        for start, _, pointers in self._others:
            pointers[:] = (
                replace(x, pointer=pointer.pointing_to(x.pointer.pointee)).at(0, -start)
                for x, pointer in zip(matrices, pointers, strict=True)
            )

    @staticmethod
    def arguments(products: Sequence[Sequence[Buffer]]) -> list[Any]:
        """From each product's tensors, in the order of `matrices`."""
        widths = [result.shape[1] for result, *_ in products]
        starts = [*itertools.accumulate(widths)]
        given = [
            (start, result.strides[0], result, *rest)
            for start, (result, *rest) in zip(starts, products[1:], strict=False)
        ]
        absent = [(starts[-1], 0, *[None] * len(products[0]))] * (MOST_SIBLINGS - len(products))
        return [*itertools.chain(*given, *absent)] if given else []

    def at(self, matrices: Sequence[Matrix], column: Value) -> list[Matrix]:
        """The matrices of the product that has a column. They count columns as the first does."""
        kernel, (result, *rest) = self._kernel, matrices
        for start, stride, pointers in self._others:
            is_past = column >= start
            result = replace(result, row_stride=kernel.select(is_past, stride, result.row_stride))
            result, *rest = (
                replace(x, pointer=kernel.select(is_past, pointer, x.pointer))
                for x, pointer in zip((result, *rest), pointers, strict=True)
            )
        return [result, *rest]


@functools.cache
def dots_kernel(
    target: Target, dtypes: Dtypes, rows: int, addends: int, transposed: bool, has_siblings: bool
) -> Callable[..., None]:
    """`launch(workers, numbers, None, out, *addends, left, right, *siblings)`.

    Both operands are contiguous along the sum. `numbers` holds the workers, batches, columns and
    depth, and then the strides. If `transposed`, the kernel's `left` is the last tensor.
    """
    kernel = Kernel(target)
    arguments, order = Arguments(kernel), -1 if transposed else 1
    kernel.pointer("float")  # it needs no scratch memory
    workers, batches, columns, depth = (arguments.number() for _ in range(4))
    operands = [arguments.batch(dtypes.out, None) for _ in range(1 + addends)]
    operands += [*map(arguments.batch, dtypes[1:], (1, 0)[::order])][::order]
    together = 3 if rows <= 3 or target.registers > 16 else 2
    groups = (columns + (together - 1)) // together
    left = operands.pop(-2)
    siblings = Siblings(kernel, [operand.first for operand in operands], has_siblings)
    with shared_loop(kernel, workers, batches * groups) as task:
        matrices = [operand.at(task // groups) for operand in operands]
        chosen = [kernel.minimum(task % groups + groups * n, columns - 1) for n in range(together)]
        rights = [siblings.at(matrices, n)[-1].starting_at(0, n) for n in chosen]
        for (row, n), value in _dots(kernel, left.at(task // groups), rows, rights, depth).items():
            out, *extras, _ = siblings.at(matrices, chosen[n])
            for extra in extras:
                value += extra.load(row, chosen[n])
            out.store(row, chosen[n], value)
    return compile_kernel(kernel)


def _dots(
    kernel: Kernel, left: Matrix, rows: int, columns: list[Matrix], depth: Value
) -> dict[tuple[int, int], Value]:
    places = [(row, n) for row in range(rows) for n in range(len(columns))]
    totals = [kernel.variable(kernel.constant(0, "double")) for _ in places]

    def add_up(start: Value, stop: Value, lanes: int) -> None:
        sums = [kernel.variable(kernel.constant(0, "float", lanes)) for _ in places]
        with kernel.loop(start, stop, lanes) as step:
            for column in columns if lanes > 1 else ():
                for line in range(0, lanes * column.dtype.itemsize, 64):
                    kernel.prefetch(column.at(step, 0).pointing_to("i8") + (BYTES_AHEAD + line))
            lefts = [left.load(row, step, lanes) for row in range(rows)]
            rights = [column.load(step, 0, lanes) for column in columns]
            for (row, n), total in zip(places, sums, strict=True):
                total.set(kernel.fma(lefts[row], rights[n], total.get()))
        for total, part in zip(totals, sums, strict=True):
            wide = kernel.cast("fpext", kernel.reduce(part.get(), operator.add), "double")
            total.set(total.get() + wide)

    lanes = kernel.target.lanes(4) * (2 if rows == 1 else 1)
    whole = depth & -lanes
    with kernel.loop(0, whole, SUM_DEPTH * lanes) as start:
        add_up(start, kernel.minimum(start + SUM_DEPTH * lanes, whole), lanes)
    with kernel.when(whole < depth):
        add_up(whole, depth, 1)
    results = [kernel.cast("fptrunc", total.get(), "float") for total in totals]
    return dict(zip(places, results, strict=True))


@functools.cache
def weighted_rows_kernel(target: Target, dtypes: Dtypes, rows: int) -> Callable[..., None]:
    """`launch(workers, numbers, None, partial_sums, left, right)`, for a `right` stored by rows.

    Each worker does a part of the sum. `numbers` holds the workers, columns and depth, and then
    the strides of the operands.
    """
    kernel = Kernel(target)
    arguments, _, partial_sums = Arguments(kernel), kernel.pointer("float"), kernel.pointer("float")
    workers, columns, depth = (arguments.number() for _ in range(3))
    left = arguments.batch(dtypes.left, None, rank=2).at()
    right = arguments.batch(dtypes.right, 1, rank=2).at()
    streams = 4 if rows < 4 or target.registers > 16 else 3

    def add_rows(sums: Matrix, steps: list[Value]) -> None:
        weights = [[left.load(row, step) for step in steps] for row in range(rows)]
        sources = [right.starting_at(step, 0) for step in steps]

        def add(column: Value, lanes: int) -> None:
            for source in sources if lanes > 1 else ():
                kernel.prefetch(source.at(0, column + BYTES_AHEAD // right.dtype.itemsize))
            values = [source.load(0, column, lanes) for source in sources]
            for row, (first, *others) in enumerate(weights):
                total = first * values[0]
                for weight, value in zip(others, values[1:], strict=True):
                    total = kernel.fma(weight, value, total)
                sums.store(row, column, sums.load(row, column, lanes) + total)

        along_row(kernel, columns, add)

    with kernel.loop(kernel.first, kernel.last) as worker:
        sums = Matrix(partial_sums + worker * rows * columns, torch.float32, columns)
        along_row(
            kernel,
            columns * rows,
            lambda n, lanes: sums.store(0, n, kernel.constant(0, "float", lanes)),
        )
        first, last = (n * depth // workers for n in (worker, worker + 1))
        length = (last - first) // streams
        with kernel.loop(first, first + length) as step:
            add_rows(sums, [step + length * n for n in range(streams)])
        with kernel.loop(first + length * streams, last) as step:
            add_rows(sums, [step])
    return compile_kernel(kernel)


@functools.cache
def total_kernel(target: Target, dtype: torch.dtype, addends: int) -> Callable[..., None]:
    """`launch(workers, numbers, None, out, *addends, partial_sums)` adds up float32 matrices.

    `numbers` holds the workers, how many matrices there are, their rows and columns, and then the
    strides of the result and of the addends.
    """
    kernel = Kernel(target)
    arguments, _ = Arguments(kernel), kernel.pointer("float")
    workers, count, rows, columns = (arguments.number() for _ in range(4))
    out, *extras = (arguments.batch(dtype, 1, rank=2).at() for _ in range(1 + addends))
    partial_sums = Matrix(kernel.pointer("float"), torch.float32, columns)
    with kernel.loop(kernel.first * rows // workers, kernel.last * rows // workers) as row:

        def add(column: Value, lanes: int) -> None:
            total = kernel.variable(partial_sums.load(row, column, lanes))
            with kernel.loop(1, count) as part:
                total.set(total.get() + partial_sums.load(part * rows + row, column, lanes))
            out.store(row, column, sum((x.load(row, column, lanes) for x in extras), total.get()))

        along_row(kernel, columns, add)
    return compile_kernel(kernel)
