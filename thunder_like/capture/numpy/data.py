"""The tensor that holds an array's elements.

An array is *data* if the trace computes it, if it existed before the segment, or once data has been
written to it. Any other is a constant, and NumPy computes with it while tracing.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from thunder_like.capture.guards.outside import UNTRACKED
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.numpy.probing import has_torch_dtype, owner, refusal, torch_dtype
from thunder_like.capture.recording.torch_calls import trace_torch_call
from thunder_like.capture.stops import Unbuildable
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import TracedArray
from thunder_like.ir.strides import contiguous_strides


def tensor_over(array: Any) -> torch.Tensor | None:
    """The prologue calls this for each array that is an input."""
    flags = array.flags
    if not (has_torch_dtype(array.dtype) and flags.writeable and flags.aligned):
        return None
    try:
        return torch.from_numpy(array)
    except ValueError:  # a stride is negative, or no whole number of elements
        return None


def data_of(tracer: Tracer, value: Any) -> TracedArray | None:
    """None for a constant, and for all that is no array or that a tensor cannot stand for."""
    if type(value) is np.ndarray:
        known = tracer.outside.find(value)
        if known is None:
            value = _in_adopted_memory(tracer, value)
        else:
            expression = f"{tracer.guards.constant(tensor_over)}({known.name})"
            tensor = tracer.outside.load(tensor_over(value), Source(expression, known.path))
            value = None if tensor is None else TracedArray(tensor, np.ndarray)
    if type(value) is not TracedArray:
        return None
    tracer.outside.touch(UNTRACKED)
    tracer.arrays.has_data = True
    return value


def constant_tensor(tracer: Tracer, array: Any) -> Any:
    dtype, elements = torch_dtype(array.dtype), tracer.arrays.read(array).tobytes()
    if array.size and array.flags.c_contiguous and elements == array.flat[0].tobytes() * array.size:
        args = array.shape, array.item(0)
        return trace_torch_call(tracer, torch.full, args, {"dtype": dtype, "device": "cpu"})
    return trace_torch_call(tracer, torch.tensor, (array,), {"device": "cpu"})


def adopt(tracer: Tracer, array: Any) -> None:
    """Make data of a constant that is about to be written, with all that shares its memory."""
    if type(array) is not np.ndarray or tracer.outside.find(array) or data_of(tracer, array):
        return
    _require_outer_trace(tracer)
    whole = owner(tracer.arrays.use(array))
    if whole.base is not None or not whole.flags.writeable:
        raise refusal("an array that does not own its memory is written")
    tensor = constant_tensor(tracer, tracer.arrays.use(whole))
    tracer.arrays.adopted[id(whole)] = whole, TracedArray(tensor, np.ndarray)


def _require_outer_trace(tracer: Tracer) -> None:
    if tracer.is_nested:  # as in a branch, whose values the rest of the trace cannot see
        raise refusal("data is written to a constant array in a function that is traced apart")


def _in_adopted_memory(tracer: Tracer, array: Any) -> TracedArray | None:
    adopted = tracer.arrays.adopted
    if id(array) not in adopted:
        if id(whole := owner(array)) not in adopted:
            return None
        if array.dtype != whole.dtype or tensor_over(array) is None:
            raise Unbuildable(array, "a tensor cannot stand for a view of a NumPy array")
        _require_outer_trace(tracer)
        strides = [stride // array.itemsize for stride in array.strides]
        offset = (array.ctypes.data - whole.ctypes.data) // array.itemsize
        args = adopted[id(whole)][1].tensor, array.shape, strides, offset
        view = trace_torch_call(tracer, _view, args, {})
        adopted[id(array)] = array, TracedArray(view, np.ndarray)
    return adopted[id(array)][1]


def _view(whole: torch.Tensor, shape: Any, strides: list[int], offset: int) -> torch.Tensor:
    """`as_strided`, but where possible in views that the trace can write through."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    dense = contiguous_strides(shape)
    if whole.is_contiguous() and all(strides[dim] == dense[dim] for dim in dims):
        return whole.view(-1)[offset : offset + math.prod(shape)].view(shape)
    key: list[Any] = []
    order = []
    for size, stride in zip(whole.shape, whole.stride(), strict=True):
        key.append(start := offset // max(stride, 1) % size)
        for dim in dims:
            step, rest = divmod(strides[dim], max(stride, 1))
            if step and not rest and start + step * (shape[dim] - 1) < size:
                key[-1] = slice(start, start + step * (shape[dim] - 1) + 1, step)
                order.append(dim)
                break
    if sorted(order) != dims or not all(shape):
        return whole.as_strided(shape, strides, offset)
    return whole[tuple(key)].permute([order.index(dim) for dim in dims]).view(shape)
