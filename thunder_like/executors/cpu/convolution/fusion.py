"""Moves the work that follows a convolution into its epilogue, and packs frozen weights once."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_like.executors.base import Context
from thunder_like.executors.cpu.convolution.epilogue import Fields
from thunder_like.executors.cpu.convolution.library import use_library
from thunder_like.executors.cpu.convolution.routes import as_channel_vector
from thunder_like.executors.cpu.convolution.symbols import WITH_EPILOGUE
from thunder_like.executors.cpu.convolution.weights import FrozenWeight
from thunder_like.executors.cpu.toolkit.activations import CURVES, activation_of
from thunder_like.ir import BoundSymbol, Symbol, TensorProxy, Trace
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten, structure
from thunder_like.ops.registry import named_arguments
from thunder_like.transforms.optimize.freeze import frozen_value
from thunder_like.transforms.rewrite import Producers, rewrite

# Takes a line, the convolution's result that it reads and the epilogue so far, and extends that.
Extension = Callable[[BoundSymbol, TensorProxy, Fields], Fields | None]

_AFFINE = {"scale", "shift"}
_LINEAR = _AFFINE | {"residual"}


def fuse_epilogues(trace: Trace, context: Context) -> Trace:
    """Eager rounds after each operator. An epilogue merges factors, and rounds only at its end."""
    if not any(line.symbol in WITH_EPILOGUE for line in trace.lines):
        return trace
    private = {x for x, lines in trace.consumers.items() if len(lines) == 1}
    private.difference_update(tensors_in(trace.output))

    def fuse(line: BoundSymbol, producers: Producers) -> Any:
        if (extend := _EXTENSIONS.get(line.symbol)) is None:
            return None
        for x in reversed(line.inputs):
            source, result = producers.get(x), line.outputs[0]
            if not (source and source.symbol in WITH_EPILOGUE and x in private):
                continue
            may_round = not context.exact and (x.dtype == torch.float32 or bool(context.frozen))
            fits = x.can_replace(result) and line.inputs.count(x) == 1
            is_free = (
                fits and (may_round or extend is _clamp) and source.recompute == line.recompute
            )
            if is_free and (fields := extend(line, x, source.kwargs)):
                fused = source.symbol(*source.args, **(source.kwargs | fields))
                if result in private:
                    private.add(fused)
                return fused, *(structure.filled_like(empty, 0) for empty in line.outputs[1:])
        return None

    return rewrite(trace, "Epilogues fused", fuse)


def _affine(fields: Fields, scale: TensorProxy | None, shift: TensorProxy | None) -> Fields:
    """The scale and the shift of one step that does what an epilogue's does and then this."""
    found = {name: fields[name] for name in _AFFINE & fields.keys()}
    if scale:
        found = {"scale": scale} | {name: aten.mul.Tensor(x, scale) for name, x in found.items()}
    if shift:
        found["shift"] = aten.add.Tensor(found["shift"], shift) if "shift" in found else shift
    return dict(sorted(found.items()))


def _batch_norm(line: BoundSymbol, x: TensorProxy, fields: Fields) -> Fields | None:
    if line.args[0] is not x or not _AFFINE.issuperset(fields):
        return None
    weight, bias, mean, variance = (each and as_channel_vector(each) for each in line.args[1:5])
    scale = aten.rsqrt.default(aten.add.Tensor(variance, line.args[-1]))
    scale = aten.mul.Tensor(scale, weight) if weight else scale
    offset = aten.mul.Tensor(mean, scale)
    return _affine(
        fields, scale, aten.sub.Tensor(bias, offset) if bias else aten.neg.default(offset)
    )


def _arithmetic(line: BoundSymbol, x: TensorProxy, fields: Fields) -> Fields | None:
    others = [other for other in line.inputs if other is not x]
    if line.kwargs or len(line.args) != 2 or not others or not _AFFINE.issuperset(fields):
        return None
    other, adds = others[0], line.symbol is aten.add.Tensor
    if adds and other.can_replace(x):
        return {"residual": other}
    by_channel = (1, x.shape[1], *[1] * (x.ndim - 2))
    if other.dtype != x.dtype or not same(((1,) * x.ndim + other.shape)[-x.ndim :], by_channel):
        return None
    vector = as_channel_vector(other)
    return _affine(fields, None, vector) if adds else _affine(fields, vector, None)


def _clamp(line: BoundSymbol, x: TensorProxy, fields: Fields) -> Fields | None:
    given = named_arguments(line)
    low = 0 if line.symbol is aten.relu.default else given.get("min", given.get("min_val"))
    high = given.get("max", given.get("max_val"))
    bounds = {name: n for name, n in (("low", low), ("high", high)) if n is not None}
    if any(
        type(n) not in (int, float) or not abs(n) <= torch.finfo(x.dtype).max
        for n in bounds.values()
    ):
        return None
    return {name: float(n) for name, n in bounds.items()} if _LINEAR.issuperset(fields) else None


def _curve(line: BoundSymbol, x: TensorProxy, fields: Fields) -> Fields | None:
    name = activation_of(line)
    return {"curve": name} if name and _LINEAR.issuperset(fields) else None


_EXTENSIONS: dict[Symbol, Extension] = {
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    **dict.fromkeys([aten.add.Tensor, aten.mul.Tensor], _arithmetic),
    **dict.fromkeys([aten.relu.default, aten.hardtanh.default, aten.clamp.default], _clamp),
    **{getattr(aten, name).default: _curve for name in CURVES},
}


def with_frozen_weights(trace: Trace, context: Context) -> Trace:
    frozen = context.frozen
    trace = use_library(trace, frozen)
    if not frozen or not any(line.symbol in WITH_EPILOGUE for line in trace.lines):
        return trace
    weights: dict[TensorProxy, FrozenWeight] = {}

    def freeze(line: BoundSymbol, producers: Producers) -> Any:
        if line.symbol not in WITH_EPILOGUE:
            return None
        x, weight, *rest = line.args
        value = frozen_value(trace, frozen, weight)
        if value is None:
            return None
        return line.symbol(x, weights.setdefault(weight, FrozenWeight(value)), *rest, **line.kwargs)

    return rewrite(trace, "Weights packed", freeze)
