"""Keeps a number symbolic in a subscript, or in `int(x)`. Torch would turn it into a constant."""

import contextlib
import functools
import operator
from typing import Any

import torch

from thunder_like.ir.numbers import usual_sizes
from thunder_like.ir.proxies import leaves
from thunder_like.ops.dtypes import INDICES
from thunder_like.ops.recording import TracedTensor
from thunder_like.ops.registry import SUBSTITUTES


def _get(x: torch.Tensor, subscript: Any) -> torch.Tensor:
    x, subscript = _select_symbolic(x, subscript)
    return x[subscript]


def _set(x: torch.Tensor, subscript: Any, value: Any) -> None:
    x, subscript = _select_symbolic(x, subscript)
    items = subscript if type(subscript) is tuple else (subscript,)
    is_by_tensors = all(isinstance(item, torch.Tensor) or item is ... for item in items)
    # Torch asks which of the value's leading sizes are 1, only to drop them.
    with (
        usual_sizes()
        if is_by_tensors and getattr(value, "ndim", 0) <= x.ndim
        else contextlib.nullcontext()
    ):
        assign(x, subscript, value)


def assign(x: torch.Tensor, subscript: Any, value: Any) -> None:
    is_one_element = type(value) is TracedTensor and not value.ndim and type(subscript) is tuple
    if is_one_element and (value.dtype, value.device) == (x.dtype, x.device):
        value = value[None]  # or newer releases of torch would ask for its address
    x[subscript] = value


SUBSTITUTES.update(dict.fromkeys([torch.Tensor.__getitem__, operator.getitem], _get))
SUBSTITUTES.update(dict.fromkeys([torch.Tensor.__setitem__, operator.setitem], _set))


def _select_symbolic(x: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """Apply the symbolic integers first, as torch does with plain ones. Return what is left."""
    items = subscript if type(subscript) is tuple else (subscript,)
    if any(map(_is_one_integer, leaves(items))):
        subscript = items = tuple(map(_with_numbers, items))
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


def _with_numbers(item: Any) -> Any:
    if type(item) is slice:
        return slice(*map(_with_numbers, (item.start, item.stop, item.step)))
    return item.item() if _is_one_integer(item) else item


def _is_one_integer(item: Any) -> bool:
    """Torch reads such a tensor as it does an int."""
    return type(item) is TracedTensor and not item.ndim and item.dtype in INDICES


def _dimensions_taken(item: Any) -> int:
    """Negative if only torch can tell."""
    if item is None or item is ... or type(item) is bool:
        return 0
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(item) in (int, slice, torch.SymInt) else -1


def _as_number(convert: Any, plain: Any, x: Any, /, *rest: Any, **options: Any) -> Any:
    """Torch's own conversions would make a constant of the value."""
    is_one = type(x) is TracedTensor and not (rest or options) and x.numel() == 1
    if not is_one or x.is_complex() or (plain is operator.index and x.is_floating_point()):
        return plain(x, *rest, **options)
    return convert(x.item())


for _plain, _convert in [
    (int, torch.sym_int),
    (operator.index, torch.sym_int),
    (float, torch.sym_float),
]:
    SUBSTITUTES[_plain] = functools.partial(_as_number, _convert, _plain)
