"""Lets a batch norm's backward compute the norm's result again, instead of reading it.

The backward reads the norm's input anyway. An activation's derivative just before it can start from
that too, which spares each of the two passes one tensor, and often the forward a store.
"""

from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.symbols import substitute
from thunder_like.ops import aten
from thunder_like.ops.dtypes import wide_dtype
from thunder_like.ops.rules.norms import normalize_channels
from thunder_like.ops.terms import Term, formula
from thunder_like.transforms.rewrite import Producers, rewrite

_FORWARDS = (aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default)
_BACKWARD = aten.native_batch_norm_backward.default


def _run(x: torch.Tensor, *vectors: Any) -> torch.Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    shaped: list[Any] = [vector if vector is None else vector.view(shape) for vector in vectors]
    mean, inverse, weight, bias = shaped
    y = (x - mean) * (inverse if weight is None else inverse * weight)
    return (y if bias is None else y + bias).to(x.dtype)


_normalize = Symbol(
    "prims.normalize_channels", _run, lambda x, *vectors: x.fresh(strides=x.strides), tags=Tag.CHEAP
)


@formula(_normalize)
def _decompose(x: Term, *vectors: Any) -> Any:
    """The forward's own formula, so that the two agree to the bit."""
    return normalize_channels(x, *vectors)


def recompute_norms(joint: Trace, device_type: str) -> Trace:
    derivatives = {
        line.args[0]: line
        for line in joint.lines
        if line.symbol is _BACKWARD and line.args[0].device.type == device_type
    }

    def recompute(line: BoundSymbol, producers: Producers) -> Any:
        if not line.has(Tag.POINTWISE) or line.outputs[0] not in derivatives:
            return None
        for operand in line.inputs:
            norm = _norm_behind(operand, line, producers)
            if norm is not None and norm.output[1] is derivatives[line.outputs[0]].args[5]:
                again = _normalize(norm.args[0], *norm.output[1:3], *norm.args[1:3])
                return line.symbol(*substitute(line.args, {operand: again}), **line.kwargs)
        return None

    return rewrite(joint, "With norms recomputed", recompute) if derivatives else joint


def _norm_behind(x: TensorProxy, user: BoundSymbol, producers: Producers) -> BoundSymbol | None:
    """The norm in training whose result can stand for `x`, if its statistics were not rounded."""
    line = producers.get(x)
    is_mask = user.symbol is aten.threshold_backward.default and user.args[0] is not x
    if line and line.symbol is aten.relu.default and is_mask and repr(user.args[2]) == "0":
        x = line.args[0]
        line = producers.get(x)
    if line is None or line.symbol not in _FORWARDS or line.output[0] is not x or not line.args[5]:
        return None
    is_exact = line.output[1].dtype == wide_dtype(x.dtype)
    return line if is_exact and x.can_replace(line.args[0]) else None
