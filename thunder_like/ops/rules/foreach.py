"""Records the `_foreach` operators of optimizers one tensor at a time, so that they fuse."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.ops.registry import EXPANSIONS

_IN_PLACE_TOO = "abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul"
_IN_PLACE_TOO += " neg pow reciprocal rsqrt sigmoid sign sqrt sub"
_NAMES = ["copy_", "zero_", "max", "norm"]
_NAMES += [name + suffix for name in _IN_PLACE_TOO.split() for suffix in ("", "_")]


def _function(name: str) -> Callable[..., Any]:
    if name == "norm":
        return lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype)
    if name == "pow":
        return torch.pow  # the base may be a number
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    method: Callable[..., Any] = getattr(torch.Tensor, name)
    if name.startswith("addc"):
        return lambda x, y, z, value=1: method(x, y, z, value=value)
    return method


def _one_by_one(function: Callable[..., Any], returns: bool, *args: Any, **kwargs: Any) -> Any:
    lengths = {len(argument) for argument in args if isinstance(argument, list)}
    if len(lengths) != 1 or 0 in lengths:
        raise RuntimeError("the lists must have one length, and not be empty")
    if any(isinstance(argument, torch.Tensor) and argument.ndim for argument in args):
        return NotImplemented
    results = [
        function(*(x[position] if isinstance(x, list) else x for x in args), **kwargs)
        for position in range(lengths.pop())
    ]
    return results if returns else None


for _name in _NAMES:
    _packet = getattr(torch.ops.aten, f"_foreach_{_name}", None)  # without it, none is ever called
    _rule = functools.partial(_one_by_one, _function(_name), not _name.endswith("_"))
    for _overload in _packet.overloads() if _packet else ():
        if not _overload.endswith("out"):
            EXPANSIONS[getattr(_packet, _overload)] = _rule
