"""Keeps symbolic numbers within the ranges where generated kernels treat them as eager does."""

from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import IntegerProxy, NumberProxy
from thunder_like.ir.numbers import specialize
from thunder_like.ops.registry import bind


def guard_ranges(operator: Any, args: Any, kwargs: dict[str, Any], result: torch.dtype) -> None:
    """Eager refuses a fill value, bound or factor that overflows the result's type."""
    parameters = torch_internals.schema(operator).arguments
    for parameter, (name, number) in zip(parameters, bind(operator, args, kwargs), strict=True):
        kind = str(parameter.type)
        if not isinstance(number, NumberProxy) or not ("number" in kind or "Tensor" in kind):
            continue
        fits = not isinstance(number, IntegerProxy) or _fits(number, torch.int64)
        is_operand = name == "other" or "Tensor" in kind  # which wraps around or becomes infinite
        if not (fits and (is_operand or _fits(number, result))):
            specialize(number)


def _fits(number: NumberProxy, dtype: torch.dtype) -> bool:
    if dtype == torch.bool:
        return True
    if dtype == torch.int64 and number.environment.sizes.issuperset(number.variables):
        return True  # memory runs out first
    if dtype.is_floating_point or dtype.is_complex:
        largest = torch.finfo(dtype).max
        if isinstance(number, IntegerProxy):
            return largest >= 2**63 or bool(-int(largest) <= number <= int(largest))
        return dtype == torch.float64 or bool(abs(number) <= largest)
    return bool(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)
