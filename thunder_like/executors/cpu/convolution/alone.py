"""A trace's only convolution has no neighbour to share two changes of layout with."""

from typing import Any

from thunder_like.executors.cpu.convolution.routes import prefers_channels_last
from thunder_like.ir import BoundSymbol, Trace
from thunder_like.ir.numbers import same
from thunder_like.ir.strides import contiguous_strides
from thunder_like.ops import aten, structure
from thunder_like.transforms.rewrite import Producers, rewrite


def without_relayouts(trace: Trace) -> Trace | None:
    """The trace, if its one convolution does too little to be worth moving its images."""
    convolutions = [line for line in trace.lines if prefers_channels_last(line)]
    if len(convolutions) != 1 or convolutions[0].symbol is not aten.convolution.default:
        return None
    (only,) = convolutions
    x, weight, _, stride, padding, _, transposed, _, groups = only.args
    is_planar = all(y.has_layout(contiguous_strides(y.shape)) for y in (x, only.output))
    if transposed or not is_planar or x.ndim != 4 or same(x.strides[1], 1):
        return None
    if not same(groups, 1):
        return trace if same(weight.shape[1], 1) else None
    ones = (*weight.shape[2:], *stride, *(size + 1 for size in padding))
    if not all(same(size, 1) for size in ones):
        return None

    def as_product(line: BoundSymbol, producers: Producers) -> Any:
        return _product(line) if line is only else None

    return rewrite(trace, "A pointwise convolution as a product", as_product)


def _product(line: BoundSymbol) -> Any:
    x, weight, bias = line.args[:3]
    (batch, channels, height, width), filters = x.shape, weight.shape[0]
    matrix = structure.reshaped(weight, (1, filters, channels))
    matrices = aten.expand.default(matrix, [batch, filters, channels])
    planes = structure.reshaped(x, (batch, channels, height * width))
    if bias is None:
        product = aten.bmm.default(matrices, planes)
    else:
        product = aten.baddbmm.default(structure.reshaped(bias, (filters, 1)), matrices, planes)
    return structure.reshaped(product, line.output.shape)
