"""Counts the ATen calls that eager makes, forward and backward."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import torch

from benchmarks.operators.database import Call, TensorSpec, has_bound
from thunder_like.torch_internals import DispatchMode


class OperatorRecorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Call] = Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            named = {name: _describe(value) for name, value in kwargs.items()}
            self.counts[Call.of(str(operator), tuple(map(_describe, args)), named)] += 1
        except TypeError as error:
            warnings.warn(f"{operator} is left out: {error}", stacklevel=1)
        return operator(*args, **kwargs)


def _describe(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError("a log holds only dense tensors")
    strides = None if value.is_contiguous() else value.stride()
    bound = max(1, int(value.max()) + 1) if has_bound(value.dtype) and value.numel() else None
    return TensorSpec(value.dtype, tuple(value.shape), strides, bound)
