"""Arithmetic on shapes and strides, following the rules of eager's kernels."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from thunder_like.ir.numbers import Size, hint, is_loose, maximum, same, usual_sizes

Shape: TypeAlias = tuple[Size, ...]


def strides_in_order(shape: Sequence[Size], order: Sequence[int]) -> Shape:
    """Dense strides for dimensions laid out in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(order):
        strides[dim] = step
        size = shape[dim]
        # An empty tensor's strides mean nothing, so a loose size need not be kept from 0.
        is_plain = isinstance(size, int)
        step = step * ((size or 1) if is_plain else size if is_loose(size) else maximum(size, 1))
    return tuple(strides)


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return strides_in_order(shape, range(len(shape)))


def channels_last_strides(shape: Sequence[Size]) -> Shape:
    return strides_in_order(shape, (0, *range(2, len(shape)), 1))


def dimension_order(strides: Sequence[Size]) -> tuple[int, ...]:
    """Dimensions from outermost to innermost, judged by hints."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -hint(strides[dim])))


def last_offset(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How far the last element of a tensor that is not empty lies from its first."""
    return sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def same_layout(shape: Sequence[Size], left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Whether two sets of strides are known to put every element in the same place."""
    return any(same(size, 0) for size in shape) or all(
        same(a, b) or same(size, 1) for size, a, b in zip(shape, left, right, strict=True)
    )


def is_dense(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether the elements are known to fill one block of memory, each once."""
    return same_layout(shape, strides, strides_in_order(shape, dimension_order(strides)))


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size is result[dim] or same(size, 1):
                continue
            if same(result[dim], 1):
                result[dim] = size
            elif size != result[dim]:
                if size != 1 and result[dim] != 1:
                    raise RuntimeError(f"shapes {shapes} do not broadcast")
                result[dim] = result[dim] if size == 1 else size
    return tuple(result)


def broadcast_strides(shape: Sequence[Size], strides: Sequence[Size], target: Shape) -> Shape:
    added = len(target) - len(shape)
    return (0,) * added + tuple(
        0 if not same(size, wanted) and size == 1 else stride
        for size, stride, wanted in zip(shape, strides, target[added:], strict=True)
    )


@usual_sizes()
def iteration_order(shape: Sequence[Size], operands: Sequence[Sequence[Size]]) -> list[int]:
    """The order, outermost first, that eager's pointwise kernels give their result.

    `operands` holds strides broadcast to `shape`. The first operand with an opinion on a pair of
    dimensions decides it, and pairs that nobody decides stay as they are.
    """

    def is_outside(first: int, second: int) -> bool | None:
        for strides in operands:
            if strides[first] == 0 or strides[second] == 0:
                continue
            if strides[first] != strides[second]:
                return strides[first] > strides[second]
            if shape[first] > shape[second]:
                return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = is_outside(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is not None:
                break
    return order[::-1]


@usual_sizes()
def view_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Strides that show a tensor with the shape `target`, or None if that needs a copy."""
    if not shape:
        return (1,) * len(target)
    if math.prod(shape) == 0:
        return strides if shape == target else contiguous_strides(target)
    result: list[Size] = [0] * len(target)
    position = len(target) - 1
    run_stride = strides[-1]
    run: Size = 1
    taken: Size = 1
    for dim in reversed(range(len(shape))):
        run *= shape[dim]
        if dim and (shape[dim - 1] == 1 or strides[dim - 1] == run * run_stride):
            continue
        while position >= 0 and (taken < run or target[position] == 1):
            result[position] = taken * run_stride
            taken *= target[position]
            position -= 1
        if taken != run:
            return None
        run_stride, run, taken = strides[dim - 1], 1, 1
    return tuple(result) if position < 0 else None
