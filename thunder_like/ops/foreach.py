"""Records the `_foreach` operators of optimizers one tensor at a time, so that they fuse."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ops.registry import EXPANSIONS

_NAMES = (
    "abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log max maximum minimum mul neg "
    "norm pow reciprocal rsqrt sigmoid sign sqrt sub zero"
)
_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _function(name: str, suffix: str) -> Callable[..., Any]:
    if name == "norm":
        return lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype)
    if name == "pow" and not suffix:
        return torch.pow  # the base may be a number
    method: Callable[..., Any] = getattr(torch.Tensor, _METHODS.get(name, name) + suffix)
    if name in ("addcdiv", "addcmul"):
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


for _name in _NAMES.split():
    for _suffix in ("", "_"):
        _packet = getattr(torch.ops.aten, f"_foreach_{_name}{_suffix}", None)
        if _packet is None or (not hasattr(torch.Tensor, _name + _suffix) and _name not in _METHODS):
            continue
        for _operator in (getattr(_packet, overload) for overload in _packet.overloads()):
            if not any(a.name == "out" for a in torch_internals.schema(_operator).arguments):
                EXPANSIONS[_operator] = functools.partial(
                    _one_by_one, _function(_name, _suffix), not _suffix
                )
