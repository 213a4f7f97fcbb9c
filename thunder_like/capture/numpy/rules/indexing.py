"""Reading and writing by subscripts."""

import operator
from typing import Any

import torch

from thunder_like.capture.numpy.probing import Probe, refusal, shape_of
from thunder_like.capture.numpy.rules.table import WRITING, cast, rule, stored
from thunder_like.ir.proxies import leaves
from thunder_like.ops.rules.subscripts import assign

Tensor = torch.Tensor


def _is_mask(part: Any) -> bool:
    return type(part) is bool or (isinstance(part, Tensor) and part.dtype == torch.bool)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) is slice


def _subscripts(key: Any) -> list[Any]:
    """The parts of a key, in the form to which torch gives NumPy's meaning."""
    parts = list(key) if type(key) is tuple else [key]
    if not any(isinstance(part, Tensor | list | tuple | bool) for part in parts):
        return parts
    # Beside an array an integer counts as one too, and that decides where the new dimensions go.
    places = [place for place, part in enumerate(parts) if not _is_basic(part)]
    for place in places:
        items = leaves(parts[place])
        is_mask = bool(items) and all(map(_is_mask, items))
        index = cast(parts[place], torch.bool if is_mask else torch.int64)
        if is_mask and not index.ndim:
            raise refusal("a truth value is a subscript")
        parts[place] = torch.atleast_1d(index)
    if any(part is ... for part in parts[max(places[0], 1) : places[-1]]) and places[0]:
        raise refusal("an ellipsis is between two arrays in a subscript")
    return parts


def _dims_taken(part: Any) -> int:
    return 0 if part is None or part is ... else part.ndim if _is_mask(part) else 1


@rule(".__getitem__", operator.getitem)
def _get_item(probe: Probe, a: Tensor, key: Any) -> Tensor:
    parts, dim, key = _subscripts(key), 0, []
    for part in parts:
        if type(part) is slice and part.step is not None and part.step < 0:
            start, stop = (None if x is None else -1 - x for x in (part.start, part.stop))
            a, part = a.flip(dim), slice(start, stop, -part.step)
        if _is_mask(part) and part.shape != a.shape[dim : dim + part.ndim]:
            raise refusal("a mask does not fit its array")
        key += part.nonzero().unbind(1) if _is_mask(part) else [part]  # known, for a constant
        dim += a.ndim - sum(map(_dims_taken, parts)) if part is ... else _dims_taken(part)
    found = a[tuple(key)]
    if found.ndim == probe.result.ndim:
        return found
    shape = shape_of(found)  # each index was a scalar, and has left a dimension of size 1
    return found.squeeze(
        next(x for x in range(found.ndim) if shape[:x] + shape[x + 1 :] == probe.result.shape)
    )


@rule("", operator.setitem, group=WRITING)
def _set_item(probe: Probe, a: Tensor, key: Any, value: Any) -> None:
    # A copy, since NumPy reads all of the value before it writes.
    parts, values = tuple(_subscripts(key)), stored(value, a.dtype).clone()
    indices = [part for part in parts if isinstance(part, Tensor) and not _is_mask(part)]
    if indices and values.ndim:
        if _is_basic(parts[0]) and all(index.numel() == 1 for index in indices):
            raise refusal("a scalar's dimension of size 1 would upset broadcasting")
        values = _last_of_each(a, parts, values)
    if len(parts) == 1 and _is_mask(parts[0]) and not values.ndim:
        mask = parts[0].reshape(*parts[0].shape, *[1] * (a.ndim - parts[0].ndim))
        if parts[0].shape != a.shape[: parts[0].ndim]:
            raise refusal("a mask does not fit its array")
        a.copy_(torch.where(mask, values, a))
    else:
        assign(a, parts, values)


def _last_of_each(a: Tensor, parts: tuple[Any, ...], values: Tensor) -> Tensor:
    """Of the values for one element NumPy keeps the last, and torch any: so make them all that."""
    places = torch.arange(a.numel(), device="cpu").view(a.shape)[parts]
    turns = torch.arange(places.numel(), device="cpu")
    last = turns.new_zeros(a.numel()).scatter_reduce(0, places.reshape(-1), turns, "amax")
    return values.expand(places.shape).reshape(-1)[last[places]]


rule(".fill", group=WRITING)(lambda probe, a, value: _set_item(probe, a, ..., value))
rule("copyto", group=WRITING)(lambda probe, a, /, src: _set_item(probe, a, ..., src))


@rule("fill_diagonal", group=WRITING)
def _fill_diagonal(probe: Probe, a: Tensor, /, val: Any) -> None:
    value = stored(val, a.dtype)
    if a.ndim != 2 or value.ndim:
        raise refusal("fill_diagonal is traced only for a matrix and a scalar")
    rows, columns = (torch.arange(size, device="cpu") for size in a.shape)
    a.copy_(torch.where(rows[:, None] == columns, value, a))


@rule("take .take")
def _take(probe: Probe, a: Tensor, indices: Any, axis: Any = None) -> Tensor:
    x, dim = (a.reshape(-1), 0) if axis is None else (a, axis % a.ndim)
    return _get_item(probe, x, (*[slice(None)] * dim, cast(indices, torch.int64)))


@rule("take_along_axis")
def _take_along_axis(probe: Probe, arr: Tensor, indices: Tensor, axis: Any = -1) -> Tensor:
    x, dim = (arr.reshape(-1), 0) if axis is None else (arr, axis % arr.ndim)
    key = [
        torch.arange(size, device="cpu").view(-1, *[1] * (x.ndim - 1 - other))
        for other, size in enumerate(x.shape)
    ]
    key[dim] = indices.long()
    return x[tuple(key)]
