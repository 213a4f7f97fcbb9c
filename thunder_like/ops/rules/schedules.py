"""Random operators whose options change from step to step, as a scheduled dropout's does."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from thunder_like.ir import FloatProxy
from thunder_like.ir.numbers import apply
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.recording.passing import passes
from thunder_like.ops.registry import OPENED_FOR_NUMBERS, SUBSTITUTES, aten
from thunder_like.ops.symbolic import from_torch, to_torch

_SELU_SATURATION = 1.7580993408473766

passes(torch.bernoulli, aten.bernoulli.p, "p")
passes(torch.Tensor.bernoulli, aten.bernoulli.p, "p")
passes(torch.Tensor.bernoulli_, aten.bernoulli_.float, "p")
passes(torch.Tensor.uniform_, aten.uniform_.default, "from", "to")
passes(torch.Tensor.normal_, aten.normal_.default, "mean", "std")
passes(torch.Tensor.log_normal_, aten.log_normal_.default, "mean", "std")
passes(torch.Tensor.cauchy_, aten.cauchy_.default, "median", "sigma")
passes(torch.Tensor.exponential_, aten.exponential_.default, "lambd")
passes(torch.Tensor.geometric_, aten.geometric_.default, "p")


def _contiguous(draw: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The operator's rule keeps its operand's layout, as the in-place form needs."""
    result = draw(*args, **kwargs)
    return result if "out" in kwargs else result.contiguous()


for _draw in (torch.bernoulli, torch.Tensor.bernoulli):
    SUBSTITUTES[_draw] = functools.partial(_contiguous, SUBSTITUTES[_draw])


def _dropout(name: str, /, input: torch.Tensor, p: Any, train: bool) -> Any:
    """The operators that a CPU's dropout calls, with a chance that stays symbolic."""
    x, chance, function = input, from_torch(p), getattr(torch, name)
    is_ordinary = x.is_cpu and x.dtype in FLOATS and x.ndim >= 2 * ("feature" in name)
    if not (isinstance(chance, FloatProxy) and is_ordinary and 0 < chance < 1):
        return function(x, p, train)
    if not train or x.numel() == 0:
        return function(x, chance.hint, train)  # which ignores it
    channels = (*x.shape[:2], *[1] * (x.ndim - 2))
    noise = x.new_empty(channels) if "feature" in name else torch.empty_like(x)
    noise = SUBSTITUTES[torch.Tensor.bernoulli_](noise, to_torch(1 - chance))
    multiply = x.mul_ if name.endswith("_") else x.mul
    if "alpha" not in name:
        return multiply(noise / to_torch(1 - chance))
    scale = 1 / apply("math.sqrt", (_SELU_SATURATION**2 * chance + 1) * (1 - chance))
    step = _SELU_SATURATION * scale
    shift = (noise - 1) * to_torch(step) + to_torch(step * chance)
    return multiply(noise * to_torch(scale)).add_(shift)


for _kind in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    for _name in (_kind, f"{_kind}_"):
        SUBSTITUTES[getattr(torch, _name)] = functools.partial(_dropout, _name)
OPENED_FOR_NUMBERS.update(
    [F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout]
)
