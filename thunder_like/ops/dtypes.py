"""Kinds of dtypes, and eager's type promotion."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import TensorProxy
from thunder_like.ir.numbers import hint

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, torch.float64, *HALVES)
SUMMED_AS_FLOAT32 = (torch.float32, *HALVES)
INDICES = (torch.int64, torch.int32)
ORDINARY = frozenset([*FLOATS, *INDICES, torch.int16, torch.int8, torch.uint8, torch.bool])


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def is_ordinary(leaf: Any) -> bool:
    """Whether prims cover an argument, which they do not if it is complex or quantised."""
    dtype = leaf.dtype if type(leaf) is TensorProxy else leaf
    return dtype in ORDINARY if isinstance(dtype, torch.dtype) else not isinstance(leaf, complex)


def promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Tensors with dimensions outrank those without, which outrank numbers, kind for kind."""
    ranked: dict[int, torch.dtype] = {}
    for operand in operands:
        if hasattr(operand, "dtype"):
            rank, dtype = int(operand.ndim == 0), operand.dtype
        else:
            numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
            rank, dtype = 2, numbers[type(hint(operand))]
        ranked[rank] = torch.promote_types(ranked.get(rank, dtype), dtype)
    dtypes = [ranked[rank] for rank in sorted(ranked)]
    return max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))
