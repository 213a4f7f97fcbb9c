"""Generates products with very few rows, whose operands are both contiguous along the sum.

Such a product is as fast as `right` can be read, so vectors run along the sum. Nothing is packed.
"""

import functools
import operator
from collections.abc import Callable

import torch

from thunder_like.executors.cpu.native import Kernel, Target, Value, compile_kernel
from thunder_like.executors.cpu.products.matrices import Arguments, Matrix

MOST_ROWS = 4


@functools.cache
def dots_kernel(
    target: Target, dtype: torch.dtype, rows: int, addends: int, transposed: bool
) -> Callable[..., None]:
    """`launch(workers, numbers, None, out, *addends, left, right)`.

    `numbers` holds the workers, batches, columns and depth, and then the strides.
    `transposed` means that the kernel's `left` is the last tensor, not the one before.
    """
    k = Kernel()
    arguments, order = Arguments(k), -1 if transposed else 1
    k.pointer("float")  # it needs no scratch memory
    workers, batches, columns, depth = (arguments.number() for _ in range(4))
    operands = [arguments.batch(dtype, None) for _ in range(1 + addends)]
    operands += [arguments.batch(dtype, axis) for axis in (1, 0)[::order]][::order]
    together = 4 if rows <= 2 or target.registers > 16 else 2
    groups = (columns + (together - 1)) // together
    tasks = batches * groups
    with k.loop(k.first * tasks // workers, k.last * tasks // workers) as task:
        out, *extras, left, right = (operand.at(task // groups) for operand in operands)
        first = task % groups * together
        chosen = [k.minimum(first + n, columns - 1) for n in range(together)]
        sums = _dots(k, left, rows, [right.starting_at(0, n) for n in chosen], depth)
        for (row, n), value in sums.items():
            for extra in extras:
                value += extra.load(row, chosen[n])
            out.store(row, chosen[n], value)
    return compile_kernel(k)


def _dots(
    k: Kernel, left: Matrix, rows: int, columns: list[Matrix], depth: Value
) -> dict[tuple[int, int], Value]:
    places = [(row, n) for row in range(rows) for n in range(len(columns))]

    def add_up(start: Value | int, stop: Value, lanes: int, initial: list[Value]) -> list[Value]:
        sums = [k.variable(value) for value in initial]
        with k.loop(start, stop, lanes) as step:
            for column in columns if lanes > 1 else ():
                k.prefetch(column.at(step, len(columns)))
            lefts = [left.load(row, step, lanes) for row in range(rows)]
            rights = [column.load(step, 0, lanes) for column in columns]
            for (row, n), total in zip(places, sums, strict=True):
                total.set(k.fma(lefts[row], rights[n], total.get()))
        return [total.get() for total in sums]

    lanes = k.target.lanes(4) * (2 if rows == 1 else 1)
    vectors = add_up(0, depth & -lanes, lanes, [k.constant(0, "float", lanes)] * len(places))
    scalars = add_up(depth & -lanes, depth, 1, [k.reduce(v, operator.add) for v in vectors])
    return dict(zip(places, scalars, strict=True))
