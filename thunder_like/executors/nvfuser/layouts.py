"""Describes a tensor's memory in nvFuser's terms."""

from typing import NamedTuple

from thunder_like.ir import Size, TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ir.strides import dimension_order

_SYMBOLIC = -1


class Layout(NamedTuple):
    """It is part of a definition. Note [Strides are a promise] makes it the same on every call."""

    shape: list[int]
    contiguity: list[bool | None]  # in the order of memory, outermost first
    stride_order: list[int]  # each axis's rank in memory, 0 being innermost


def layout_of(x: TensorProxy) -> Layout:
    # An axis of size 1 can have any stride, so it keeps its place, as does a repeated one.
    spanning = [
        not (same(n, 1) or same(step, 0)) for n, step in zip(x.shape, x.strides, strict=True)
    ]
    ranked = (dim for dim in dimension_order(x.strides) if spanning[dim])
    order = [next(ranked) if spanning[dim] else dim for dim in range(x.ndim)]
    contiguity: list[bool | None] = []
    reach: Size = 1
    for dim in reversed(order):
        contiguity.append(same(x.strides[dim], reach) if spanning[dim] else None)
        if spanning[dim]:
            reach = x.strides[dim] * x.shape[dim]
    return Layout(
        [size if isinstance(size, int) else 1 if same(size, 1) else _SYMBOLIC for size in x.shape],
        contiguity[::-1],
        [x.ndim - 1 - order.index(dim) for dim in range(x.ndim)],
    )
