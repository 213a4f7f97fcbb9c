"""The strides that eager gives a result."""

from collections.abc import Sequence

from thunder_like.ir import Shape, Size, TensorProxy
from thunder_like.ir.numbers import is_loose, same, usual_sizes
from thunder_like.ir.strides import (
    broadcast_strides,
    channels_last_strides,
    contiguous_strides,
    is_dense,
    iteration_order,
    strides_in_order,
)


def is_empty(x: TensorProxy) -> bool:
    """For a rule that leaves empty tensors to torch, but is right for one that only may be."""
    return same(x.numel, 0) if is_loose(x.numel) else x.numel == 0


def preserved_strides(x: TensorProxy) -> Shape:
    """Dense strides with the dimensions in the order that they have in `x`."""
    if is_dense(x.shape, x.strides):
        return x.strides
    return strides_in_order(x.shape, iteration_order(x.shape, [x.strides]))


def pointwise_strides(
    shape: Shape, operands: Sequence[TensorProxy], numbers: bool = False
) -> Shape:
    """The strides that eager's pointwise kernels give. `numbers` says if one is an operand too."""
    dense = contiguous_strides(shape)
    if len(shape) < 2 or all(same(x.strides, dense) and same(x.shape, shape) for x in operands):
        return dense
    if not numbers and all(same(x.shape, shape) for x in operands):
        formats = [dense, channels_last_strides(shape)] if len(shape) == 4 else [dense]
        for strides in formats:
            if all(x.has_layout(strides) for x in operands):
                return strides
        first = operands[0].strides
        if is_dense(shape, first) and all(same(x.strides, first) for x in operands):
            return first
    aligned = [broadcast_strides(x.shape, x.strides, shape) for x in operands]
    return strides_in_order(shape, iteration_order(shape, aligned))


@usual_sizes()
def looks_channels_last(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether eager takes a tensor for channels-last, which it decides from the strides' order."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    reach = strides[1]
    for dim in (1, *reversed(range(2, len(shape))), 0):
        if shape[dim] == 0 or strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True


def suggested_strides(x: TensorProxy, shape: Shape | None = None) -> Shape:
    """The layout of a result that follows its operand into channels-last."""
    last = looks_channels_last(x.shape, x.strides)
    return (channels_last_strides if last else contiguous_strides)(shape or x.shape)


def dense_strides(x: TensorProxy) -> Shape:
    """The layout of a tensor's gradient."""
    return x.strides if is_dense(x.shape, x.strides) else contiguous_strides(x.shape)
