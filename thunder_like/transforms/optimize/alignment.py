"""Pads large products so that every row starts at a multiple of 16 bytes.

A GPU's quick kernels need that. With GPT-2's 50,257 words, cuBLAS otherwise takes far slower ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.ir import BoundSymbol, Size, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same
from thunder_like.ops import aten
from thunder_like.ops.dtypes import HALVES
from thunder_like.transforms.rewrite import Producers, rewrite

_ELEMENTS = 8
# Each element that is copied must take part in so many multiplications, for the copy to pay.
_SHORTEST_SIDE = 256


def align_products(trace: Trace, is_chosen: Callable[[BoundSymbol], bool]) -> Trace:
    """For a trace whose gradients are already known."""

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if not any(extra := _extra(line)) or not is_chosen(line):
            return None
        *addend, left, right = line.args
        addend = [aten.constant_pad_nd.default(x, [0, extra[2]]) for x in addend]
        result = line.symbol(*addend, _padded(left, extra[:2]), _padded(right, extra[1:]))
        for dim, size in enumerate(line.output.shape):
            if not same(result.shape[dim], size):
                result = aten.slice.Tensor(result, dim, 0, size)
        return result

    is_needed = any(any(_extra(line)) for line in trace.lines)
    return rewrite(trace, "Products aligned", rule) if is_needed else trace


def _extra(line: BoundSymbol) -> Sequence[int]:
    """How much to add to the rows, the depth and the columns of a product."""
    if line.symbol not in (aten.mm.default, aten.addmm.default) or line.kwargs:
        return ()
    *addend, left, right = line.args
    sizes: Sequence[Size] = (*left.shape, right.shape[1])
    if left.dtype not in HALVES or min(map(hint, sizes)) < _SHORTEST_SIDE:
        return ()
    if not all(same(x.shape, sizes[2:]) for x in addend):
        return ()
    is_row = (_is_transposed(left), not _is_transposed(left) or _is_transposed(right), True)
    return [
        -n % _ELEMENTS if row and type(n) is int else 0
        for n, row in zip(sizes, is_row, strict=True)
    ]


def _is_transposed(x: TensorProxy) -> bool:
    return bool(hint(x.strides[0]) < hint(x.strides[1]))


def _padded(x: TensorProxy, extra: Sequence[int]) -> Any:
    if not any(extra):
        return x
    if _is_transposed(x):  # so that it is not moved in memory, and its other uses share the copy
        return aten.t.default(_padded(aten.t.default(x), extra[::-1]))
    return aten.constant_pad_nd.default(x, [0, extra[1], 0, extra[0]])
