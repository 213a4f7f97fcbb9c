"""From one call, series of calls in which a size or a number keeps changing."""

import itertools

import torch

from tests.ops.comparing import eager_error, map_tensors, tensors
from thunder_like.ir.proxies import leaves, map_leaves

CALLS = 7


def _stretched(x, sizes, only=None):
    """Elements repeat in order, so indices and offsets stay valid. Floats shrink, to differ."""
    result = x.detach()
    for dim, size in enumerate(x.shape):
        if size in sizes and only in (None, dim):
            result = result.index_select(dim, torch.arange(sizes[size]) * size // sizes[size])
    if result.shape != x.shape and x.is_floating_point() and x.itemsize > 1:
        result = result * torch.empty_like(result).uniform_(0.5, 1)
    return result.requires_grad_(x.requires_grad)


def with_sizes(function, call, sizes, only=None):
    """The call with sizes replaced, or None if eager refuses that. Numbers may have to follow."""
    if any(x.layout != torch.strided for x in tensors(call)):
        return None
    call = map_tensors(lambda x: _stretched(x, sizes, only), call)
    followed = map_leaves(lambda x: sizes.get(x, x) if type(x) is int else x, call)
    return next((one for one in (call, followed) if not eager_error(function, *one)), None)


def sizes_in(call):
    return sorted({size for x in tensors(call) for size in x.shape if size > 1})


def _with_number(call, position, number):
    positions = itertools.count()
    return map_leaves(lambda x: number if next(positions) == position else x, call)


def changing_sizes(function, call):
    """All sizes together, or each in turn if eager refuses that."""
    sizes = sizes_in(call)
    for group in [sizes, *([size] for size in sizes)] if sizes else ():
        steps = ({size: size * (step + 1) for size in group} for step in range(CALLS))
        if max(x.numel() * CALLS ** sum(n in group for n in x.shape) for x in tensors(call)) > 1e6:
            continue
        calls = list(itertools.takewhile(bool, (with_sizes(function, call, s) for s in steps)))
        if len(calls) == CALLS:
            yield f"sizes {group}", calls
            if group is sizes:
                return


def changing_numbers(function, call):
    for position, number in enumerate(leaves(call)):
        if type(number) is int:
            numbers = [max(number, 2) + step for step in range(CALLS)]
        elif type(number) is float and abs(number) < 1e30:
            numbers = [(number or 0.5) * (1 - step / 16) for step in range(CALLS)]
        else:
            continue
        calls = [_with_number(call, position, number) for number in numbers]
        if not any(eager_error(function, *one) for one in calls):
            yield f"number {position}", calls
