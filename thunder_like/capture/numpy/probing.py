"""Asks NumPy what a call gives, and makes torch's result the same. See Note [NumPy decides]."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from thunder_like.capture.stops import Failed
from thunder_like.ir import Obstacle, Unsupported
from thunder_like.ir.numbers import hint, specialize
from thunder_like.ir.strides import last_offset
from thunder_like.ops.symbolic import from_torch

# Not float16, whose sums NumPy rounds at every step.
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
TORCH_DTYPES: dict[type, torch.dtype] = {getattr(np, x): getattr(torch, x) for x in _NAMES}
NUMPY_TYPES = {dtype: kind for kind, dtype in TORCH_DTYPES.items()}


def refusal(reason: str) -> Unsupported:
    return Unsupported(reason, Obstacle.NUMPY)


def has_torch_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.type in TORCH_DTYPES and dtype.isnative and dtype.metadata is None


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    if not has_torch_dtype(dtype):
        raise refusal(f"NumPy's {dtype} is not traced")
    return TORCH_DTYPES[dtype.type]


def owner(array: Any) -> Any:
    """The array that it is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """For a probe, which stands for all sizes that the guards admit: so never for 1 and for 2."""
    sizes = map(from_torch, tensor.shape)
    return tuple([hint(size) if size > 1 else specialize(size) for size in sizes])


def strides_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple([hint(from_torch(stride)) for stride in tensor.stride()])


def zeros_for(tensor: torch.Tensor) -> Any:
    shape, strides = shape_of(tensor), strides_of(tensor)
    memory = np.zeros(
        last_offset(shape, strides) + 1 if all(shape) else 0, NUMPY_TYPES[tensor.dtype]
    )
    steps = [stride * memory.itemsize for stride in strides]
    return np.ndarray(shape, memory.dtype, memory, 0, steps)


class Probe:
    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.args, self.name = args, (name := function.__name__)
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                self.result = function(*args, **kwargs)
        except Exception as error:
            raise Failed(f"{name} raised {type(error).__name__}: {error}", Obstacle.NUMPY) from None
        if warned:
            raise refusal(f"{name} warns: {warned[0].message}")

    @property
    def results(self) -> Sequence[Any]:
        return self.result if type(self.result) in (list, tuple) else [self.result]

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.results[0].dtype)

    @property
    def common_dtype(self) -> torch.dtype:
        """That of the first two operands together, in which Python's numbers count for less."""
        operands = [x if type(x) in (int, float) else np.asarray(x) for x in self.args[:2]]
        return torch_dtype(np.result_type(*operands))


def require_alike(tensor: torch.Tensor, like: Any) -> None:
    if tensor.dtype != torch_dtype(like.dtype) or shape_of(tensor) != like.shape:
        raise refusal("torch's result has another shape or dtype than NumPy's")


def has_strides_of(tensor: torch.Tensor, like: Any) -> bool:
    dims = zip(like.shape, strides_of(tensor), like.strides, strict=True)
    return all(size < 2 or ours * like.itemsize == theirs for size, ours, theirs in dims)


def laid_out(tensor: torch.Tensor, like: Any, copy: bool) -> torch.Tensor:
    """Dense, with its dimensions in memory in the order of the array's."""
    if has_strides_of(tensor, like):
        return tensor.clone() if copy else tensor
    order = sorted(range(like.ndim), key=lambda dim: -abs(like.strides[dim]))
    if order == sorted(order):
        return tensor.clone(memory_format=torch.contiguous_format)
    dense = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(like.ndim)])
