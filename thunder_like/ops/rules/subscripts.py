"""Keeps a symbolic integer in a subscript symbolic. Torch would turn it into a constant."""

import operator
from typing import Any

import torch

from thunder_like.ops.registry import SUBSTITUTES


def _get(x: torch.Tensor, subscript: Any) -> torch.Tensor:
    x, subscript = _select_symbolic(x, subscript)
    return x[subscript]


def _set(x: torch.Tensor, subscript: Any, value: Any) -> None:
    x, subscript = _select_symbolic(x, subscript)
    x[subscript] = value


SUBSTITUTES.update(dict.fromkeys([torch.Tensor.__getitem__, operator.getitem], _get))
SUBSTITUTES.update(dict.fromkeys([torch.Tensor.__setitem__, operator.setitem], _set))


def _select_symbolic(x: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """Apply the symbolic integers first, as torch does with plain ones. Return what is left."""
    items = subscript if type(subscript) is tuple else (subscript,)
    if not any(type(item) is torch.SymInt for item in items):
        return x, subscript
    counts = [_dimensions_taken(item) for item in items]
    spare = x.ndim - sum(counts)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if spare < 0 or len(ellipses) > 1 or min(counts) < 0:
        return x, subscript
    for position in ellipses:
        counts[position] = spare
    for position, item in reversed(list(enumerate(items))):
        if type(item) is torch.SymInt:
            x = x.select(sum(counts[:position]), item)
    return x, tuple(item for item in items if type(item) is not torch.SymInt)


def _dimensions_taken(item: Any) -> int:
    """Negative if only torch can tell."""
    if item is None or item is ... or type(item) is bool:
        return 0
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(item) in (int, slice, torch.SymInt) else -1
