"""Products in groups, as a mixture of experts has them. `ends` says where each group ends.

With a stack of matrices on the right, a group is a run of the left operand's rows, which meets its
own matrix. With one matrix on the right, it is a run of the terms of the sums, and gives a matrix.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.ir import Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import hint
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.registry import FOREIGN_GRADIENTS, aten, gradient, shape_rule

# Transformers calls this instead of torch's operator whenever it is being compiled in float32.
_LIBRARY_NAME = "torch.ops.transformers.grouped_mm_fallback.default"


def result_shape(left: Any, right: Any, ends: Any) -> tuple[Any, ...]:
    return (*ends.shape[: right.ndim == 2], left.shape[0], right.shape[-1])


def multiply_groups(
    multiply: Callable[..., Any], result: torch.Tensor, left: Any, right: Any, ends: torch.Tensor
) -> torch.Tensor:
    """`multiply` takes where to write, and then two matrices. Rows of no group become zeros."""
    bounds = [0, *ends.tolist()]
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if right.ndim == 2:
            multiply(result[group], left[:, start:end], right[start:end])
        elif start != end:
            multiply(result[start:end], left[start:end], right[group])
    if right.ndim == 3:
        result[max(bounds) :].zero_()
    return result


def _run(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    result = left.new_empty(result_shape(left, right, ends))
    return multiply_groups(lambda out, a, b: torch.mm(a, b, out=out), result, left, right, ends)


grouped_mm = Symbol(
    "prims.grouped_mm",
    _run,
    lambda left, right, ends: left.fresh(result_shape(left, right, ends)),
    tags=Tag.EXACT_LAYOUT,
)
NAMES = frozenset({grouped_mm.name, aten._grouped_mm.default.name, _LIBRARY_NAME})


def is_plain(left: TensorProxy, right: TensorProxy, ends: Any = None, *rest: Any) -> bool:
    """Whether a call on a CPU is of one of the two kinds."""
    if ends is None or any(x is not None for x in rest) or (left.ndim, ends.ndim) != (2, 1):
        return False
    if left.dtype != right.dtype or any(x.device.type != "cpu" for x in (left, right, ends)):
        return False
    return left.dtype in SUMMED_AS_FLOAT32 and right.ndim in (2, 3)


def _has_aligned_lines(x: TensorProxy) -> bool:
    """Torch wants rows, or columns, that do not overlap and start at multiples of 16 bytes."""
    for along, across in ((-2, -1), (-1, -2)):
        if x.strides[along] == 1 and (step := x.strides[across]) >= 1 and step >= x.shape[along]:
            return bool(step % (16 // x.dtype.itemsize) == 0)
    return False


@shape_rule(aten._grouped_mm.default, tags=Tag.EXACT_LAYOUT | Tag.MAY_RAISE)
def _infer(left: TensorProxy, right: TensorProxy, *rest: Any, **options: Any) -> Any:
    """Torch's meta kernel takes only bfloat16."""
    if options or not is_plain(left, right, *rest):
        return NotImplemented
    ends = rest[0]
    fits = right.shape[:-1] == (*ends.shape[: right.ndim == 3], left.shape[1])
    is_valid = fits and ends.dtype == torch.int32 and ends.strides[0] == 1
    result = left.fresh(result_shape(left, right, ends))
    is_unpadded = right.shape[-1] % (16 // left.dtype.itemsize) == 0
    is_usual = is_valid and is_unpadded and all(map(_has_aligned_lines, (left, right)))
    return result if is_usual else NotImplemented


@gradient(aten._grouped_mm.default)
def _gradient(needs: Any, cotangent: Any, output: Any, left: Any, right: Any, *rest: Any) -> Any:
    if not is_plain(left, right, *rest) or right.ndim == 2:
        return NotImplemented
    ends, transpose = rest[0], aten.transpose.int
    of_left = grouped_mm(cotangent, transpose(right, 1, 2), ends) if left in needs else None
    if right not in needs:
        return (of_left,)
    if hint(right.strides[1]) == 1:  # so that the gradient is laid out like the weights
        return of_left, transpose(grouped_mm(aten.t.default(cotangent), left, ends), 1, 2)
    return of_left, grouped_mm(aten.t.default(left), cotangent, ends)


FOREIGN_GRADIENTS[_LIBRARY_NAME] = _gradient
