"""The table of rules, and how a rule gets a tensor for an operand."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from thunder_like.capture.handlers import methods
from thunder_like.capture.numpy.probing import refusal
from thunder_like.ir.proxies import leaves

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
WRITING: set[Any] = set()  # they change their first argument, and return nothing
CONSTRUCTORS: set[Any] = set()  # they make an array from numbers alone


def rule(names: str, *others: Any, group: set[Any] | None = None) -> Callable[[Rule], Rule]:
    """`"sum .sum"` names NumPy's function, and the method of arrays and scalars."""

    def register(implementation: Rule) -> Rule:
        functions = list(others)
        for name in names.split():
            is_method = name.startswith(".")
            functions += (
                methods((np.ndarray, np.generic), name[1:]) if is_method else [getattr(np, name)]
            )
        RULES.update(dict.fromkeys(functions, implementation))
        if group is not None:
            group.update(functions)
        return implementation

    return register


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def cast(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """A tensor for an array, a number, or nested sequences of those."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    if type(value) in (list, tuple):
        if all(type(x) in (bool, int, float) for x in leaves(value)):
            return torch.tensor(value, dtype=dtype, device="cpu")
        return torch.stack([stored(item, dtype) for item in value])
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        raise refusal(f"a {type(value).__name__} is an operand")
    if is_integer(dtype) and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise refusal(f"a number does not fit {dtype}")
    return torch.full((), bool(value) if dtype == torch.bool else value, dtype=dtype, device="cpu")


def stored(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Like `cast`, for the places where NumPy raises if a scalar's value does not fit."""
    is_scalar = isinstance(value, torch.Tensor) and not value.ndim
    if is_scalar and is_integer(dtype) and torch.promote_types(value.dtype, dtype) != dtype:
        raise refusal(f"a scalar may not fit {dtype}")
    return cast(value, dtype)
