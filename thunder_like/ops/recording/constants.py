"""Computes, while tracing, the tensors that depend on no input."""

from collections.abc import Sequence

import torch

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, NumberProxy, Tag, TensorProxy, Trace, builder
from thunder_like.ir.numbers import is_found, specialize


def evaluate(tensors: Sequence[TensorProxy], for_speed: bool = False) -> list[torch.Tensor] | None:
    """Their values, or None if one of them is not the same on every call.

    If they are wanted only `for_speed`, they may be on a GPU, and no number is made a constant.
    """
    builder().evaluations += 1
    wanted = set(tensors)
    cone: list[BoundSymbol] = []
    for line in reversed(builder().lines):
        if not wanted:
            break
        if wanted.isdisjoint(line.outputs):
            continue
        is_on_host = all(x.device.type == "cpu" for x in line.outputs)
        if (
            line.symbol.is_foreign
            or line.has(Tag.RANDOM | Tag.EFFECT)
            or not (is_on_host or for_speed)
        ):
            return None
        wanted.difference_update(line.outputs)
        wanted.update(line.inputs)
        cone.append(line)
    if wanted:
        return None
    numbers = list({x: x for line in cone for x in line.uses if isinstance(x, NumberProxy)})
    if (numbers and for_speed) or any(map(is_found, numbers)):
        return None
    trace = Trace("constants", [*numbers], cone[::-1], tuple(tensors), builder().names)
    with torch_internals.compiler_context():
        return list(trace(*map(specialize, numbers)))
