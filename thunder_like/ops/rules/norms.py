"""Batch, layer, group and RMS normalisation."""

import math
from collections.abc import Container, Sequence
from typing import Any

import torch

from thunder_like.ir import Shape, Size, TensorProxy
from thunder_like.ir.strides import channels_last_strides, contiguous_strides
from thunder_like.ops import prims
from thunder_like.ops.dtypes import FLOATS, HALVES, wide_dtype
from thunder_like.ops.layouts import is_empty, preserved_strides, suggested_strides
from thunder_like.ops.recording.passing import passes
from thunder_like.ops.registry import OPENED_FOR_NUMBERS, aten, gradient, shape_rule
from thunder_like.ops.rules.reductions import count_of
from thunder_like.ops.terms import Term, formula, reduced_shape


def _statistics_dtype(x: TensorProxy, shape: Sequence[Size], *parameters: Any) -> torch.dtype:
    """Checks the parameters, which may be float32 where `x` has half precision."""
    given = [parameter for parameter in parameters if parameter is not None]
    dtypes = {parameter.dtype for parameter in given} or {x.dtype}
    mixed = x.dtype in HALVES and dtypes == {torch.float32}
    if x.dtype not in FLOATS or not (mixed or dtypes == {x.dtype}):
        raise RuntimeError("the dtypes of a normalisation's operands do not match")
    if any(parameter.shape != tuple(shape) or parameter.device != x.device for parameter in given):
        raise RuntimeError(f"the parameters must have the shape {shape}, and be on {x.device}")
    return x.dtype if x.device.type == "cpu" and not mixed else wide_dtype(x.dtype)


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _masked(mask: Sequence[bool], *results: Any) -> tuple[Any, ...]:
    """Each result is a function, which is called if the mask asks for it."""
    return tuple(result() if wanted else None for wanted, result in zip(mask, results, strict=True))


def _by_channel(x: Term, *vectors: Term | None) -> list[Any]:
    return [None if vector is None else vector.wide().along(1, x.ndim) for vector in vectors]


def _batch_dims(x: Term) -> list[int]:
    return [0, *range(2, x.ndim)]


def _batch_norm_strides(x: TensorProxy, *others: TensorProxy) -> Shape:
    formats = [contiguous_strides(x.shape)]
    formats += [channels_last_strides(x.shape)] if x.ndim in (4, 5) else []
    for strides in formats:
        if all(tensor.has_layout(strides) for tensor in (x, *others)):
            return strides
    return suggested_strides(x)


def _infer_batch_norm(
    x: TensorProxy, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    if x.ndim < 2 or x.numel == 0 or not (training or (mean and variance)):
        return NotImplemented
    dtype = _statistics_dtype(x, x.shape[1:2], weight, bias, mean, variance)
    saved = x.shape[1:2] if training or x.device.type != "cpu" else (0,)
    strides = preserved_strides(x) if x.device.type == "cuda" else _batch_norm_strides(x)
    return x.fresh(strides=strides), x.fresh(saved, dtype), x.fresh(saved, dtype)


_STATELESS = aten.native_batch_norm.default
_TRAINING = aten._native_batch_norm_legit_functional.default
_EVALUATION = aten._native_batch_norm_legit_no_training.default
shape_rule(_STATELESS)(_infer_batch_norm)
shape_rule(_EVALUATION)(lambda *args: _infer_batch_norm(*args[:5], False))


@shape_rule(_TRAINING)
def _infer_batch_norm_training(*args: Any) -> Any:
    results = _infer_batch_norm(*args)
    return results if results is NotImplemented else (*results, args[3].fresh(), args[4].fresh())


# A schedule changes the momentum, and so does a cumulative average.
passes(torch.batch_norm, _STATELESS, "momentum")
OPENED_FOR_NUMBERS.add(torch.nn.functional.batch_norm)


def normalize_channels(x: Term, mean: Term, inverse: Term, weight: Any, bias: Any) -> Any:
    mean, inverse, weight, bias = _by_channel(x, mean, inverse, weight, bias)
    return _affine(x.wide() - mean, _affine(inverse, weight, None), bias)


@formula(_STATELESS, _TRAINING)
def _batch_norm(
    x: Term, weight: Any, bias: Any, running_mean: Any, running_variance: Any, training: bool,
    momentum: Any, eps: Any,
) -> Any:  # fmt: skip
    if not training:
        return NotImplemented
    variance, mean = x.wide().reduce(prims.var_mean, _batch_dims(x), keepdim=False)
    inverse = (variance + eps).rsqrt()
    results = normalize_channels(x, mean, inverse, weight, bias), mean, inverse
    if running_mean is None:
        return results
    count = count_of(x, _batch_dims(x))
    updates = ((running_mean, mean), (running_variance, variance * count / (count - 1)))
    return *results, *(new * momentum + old.wide() * (1 - momentum) for old, new in updates)


@formula(_EVALUATION)
def _batch_norm_evaluation(
    x: Term, weight: Any, bias: Any, mean: Term, variance: Term, momentum: Any, eps: Any
) -> Any:
    inverse = (variance.wide() + eps).rsqrt()
    y = normalize_channels(x, mean, inverse, weight, bias)
    if x.device.type != "cpu":
        return y, mean.convert(mean.dtype), inverse
    return y, *(Term(prims.full((0,), 0, x.dtype, x.device)) for _ in range(2))


@gradient(_TRAINING)
def _batch_norm_gradient(
    needs: Container[TensorProxy], cotangents: Any, results: Any, x: TensorProxy, weight: Any,
    bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: Any,
) -> Any:  # fmt: skip
    if cotangents[0] is None:
        return ()
    running = (None, None) if training else (mean, variance)
    mask = [operand in needs for operand in (x, weight, bias)]
    return aten.native_batch_norm_backward.default(
        cotangents[0], x, weight, *running, *results[1:3], training, eps, mask
    )


@shape_rule(aten.native_batch_norm_backward.default)
def _infer_batch_norm_backward(grad: TensorProxy, x: TensorProxy, weight: Any, *rest: Any) -> Any:
    *statistics, training, _, mask = rest
    if grad.shape != x.shape or grad.dtype != x.dtype or x.numel == 0:
        return NotImplemented
    channels = x.shape[1:2]
    used = statistics[2:] if training else statistics[:2]
    dtype = (weight or used[0]).dtype

    def vector() -> TensorProxy:
        return x.fresh(channels, dtype)

    return _masked(mask, lambda: x.fresh(strides=_batch_norm_strides(x, grad)), vector, vector)


@formula(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Term, x: Term, weight: Any, running_mean: Any, running_variance: Any, mean: Any,
    inverse: Any, training: bool, eps: Any, mask: Sequence[bool],
) -> Any:  # fmt: skip
    if not training:
        mean, inverse = running_mean, (running_variance.wide() + eps).rsqrt()
    dims, channels = _batch_dims(x), x.shape[1:2]
    mean, inverse, weight = _by_channel(x, mean, inverse, weight)
    grad, centred = grad.wide(), x.wide() - mean
    total, projection = grad.total(dims), (grad * centred).total(dims) * inverse

    def input_gradient() -> Any:
        count = count_of(x, dims)
        own = grad - total / count - centred * (projection * inverse / count) if training else grad
        return own * _affine(inverse, weight, None)

    return _masked(
        mask, input_gradient, lambda: projection.shaped(channels), lambda: total.shaped(channels)
    )


def _trailing_dims(x: TensorProxy | Term, shape: Sequence[Size]) -> list[int]:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"the shape {x.shape} does not end in {shape}")
    return list(range(x.ndim - len(shape), x.ndim))


@shape_rule(aten.native_layer_norm.default)
def _infer_layer_norm(x: TensorProxy, shape: Shape, weight: Any, bias: Any, eps: Any) -> Any:
    if is_empty(x) or 0 in shape:
        return NotImplemented
    dtype = _statistics_dtype(x, shape, weight, bias)
    rows = reduced_shape(x.shape, _trailing_dims(x, shape), True)
    return x.fresh(), x.fresh(rows, dtype), x.fresh(rows, dtype)


@formula(aten.native_layer_norm.default)
def _layer_norm(x: Term, shape: Shape, weight: Any, bias: Any, eps: Any) -> Any:
    x = x.wide()
    variance, mean = x.reduce(prims.var_mean, _trailing_dims(x, shape))
    inverse = (variance + eps).rsqrt()
    y = _affine((x - mean) * inverse, weight and weight.wide(), bias and bias.wide())
    return y, mean, inverse


@shape_rule(aten.native_layer_norm_backward.default)
def _infer_layer_norm_backward(
    grad: TensorProxy, x: TensorProxy, shape: Shape, mean: Any, inverse: Any, weight: Any,
    bias: Any, mask: Sequence[bool],
) -> Any:  # fmt: skip
    if grad.shape != x.shape or grad.dtype != x.dtype:
        return NotImplemented
    return _masked(mask, x.fresh, lambda: weight.fresh(), lambda: bias.fresh())


def _through_normalization(
    grad: Term, normal: Term, inverse: Term, dims: Sequence[int], centred: bool = True
) -> Any:
    """The gradient of the input, from that of the normalised values."""
    count = count_of(grad, dims)
    own = grad - grad.total(dims) / count if centred else grad
    return (own - normal * ((grad * normal).total(dims) / count)) * inverse


@formula(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    grad: Term, x: Term, shape: Shape, mean: Term, inverse: Term, weight: Any, bias: Any,
    mask: Sequence[bool],
) -> Any:  # fmt: skip
    dims, grad, inverse = _trailing_dims(x, shape), grad.wide(), inverse.wide()
    normal = (x.wide() - mean.wide()) * inverse
    weighted = _affine(grad, weight and weight.wide(), None)
    return _masked(
        mask,
        lambda: _through_normalization(weighted, normal, inverse, dims),
        lambda: (grad * normal).total(range(dims[0]), keepdim=False),
        lambda: grad.total(range(dims[0]), keepdim=False),
    )


@shape_rule(aten._fused_rms_norm.default)
def _infer_rms_norm(x: TensorProxy, shape: Shape, weight: Any, eps: Any) -> Any:
    _statistics_dtype(x, shape, weight)
    rows = reduced_shape(x.shape, _trailing_dims(x, shape), True)
    return x.fresh(), x.fresh(rows, wide_dtype(x.dtype))


@formula(aten._fused_rms_norm.default)
def _rms_norm(x: Term, shape: Shape, weight: Any, eps: Any) -> Any:
    x, dims = x.wide(), _trailing_dims(x, shape)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    inverse = ((x * x).total(dims) / count_of(x, dims) + eps).rsqrt()
    return _affine(x * inverse, weight and weight.wide(), None), inverse


@shape_rule(aten._fused_rms_norm_backward.default)
def _infer_rms_norm_backward(
    grad: TensorProxy, x: TensorProxy, shape: Shape, inverse: Any, weight: Any, mask: Sequence[bool]
) -> Any:
    return _masked(mask, x.fresh, lambda: weight.fresh())


@formula(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(
    grad: Term, x: Term, shape: Shape, inverse: Term, weight: Any, mask: Sequence[bool]
) -> Any:
    dims, grad, normal = _trailing_dims(x, shape), grad.wide(), x.wide() * inverse
    weighted = _affine(grad, weight and weight.wide(), None)
    return _masked(
        mask,
        lambda: _through_normalization(weighted, normal, inverse, dims, centred=False),
        lambda: (grad * normal).total(range(dims[0]), keepdim=False),
    )


def _is_grouped(
    x: TensorProxy | Term, batch: Size, channels: Size, area: Size, groups: int
) -> bool:
    return (
        x.shape[:2] == (batch, channels)
        and math.prod(x.shape[2:]) == area
        and batch * channels * area != 0
        and groups > 0
        and channels % groups == 0
    )


@shape_rule(aten.native_group_norm.default)
def _infer_group_norm(x: TensorProxy, weight: Any, bias: Any, *rest: Any) -> Any:
    batch, channels, _, groups, _ = rest
    if not (_is_grouped(x, *rest[:4]) and x.device.type == "cpu"):
        return NotImplemented
    dtype, rows = _statistics_dtype(x, (channels,), weight, bias), (batch, groups)
    return x.fresh(strides=suggested_strides(x)), x.fresh(rows, dtype), x.fresh(rows, dtype)


def _in_groups(x: Term, groups: int) -> Any:
    """Splits the channels of an activation, or of a vector that has been made to broadcast."""
    return x.wide().shaped((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _grouped_vector(vector: Term | None, x: Term, groups: int) -> Any:
    return vector and _in_groups(vector.shaped((1, *vector.shape, *[1] * (x.ndim - 2))), groups)


@formula(aten.native_group_norm.default)
def _group_norm(x: Term, weight: Any, bias: Any, *rest: Any) -> Any:
    batch, _, _, groups, eps = rest
    if not _is_grouped(x, *rest[:4]):
        return NotImplemented
    grouped = _in_groups(x, groups)
    variance, mean = grouped.reduce(prims.var_mean, range(2, grouped.ndim))
    inverse = (variance + eps).rsqrt()
    weight, bias = (_grouped_vector(vector, x, groups) for vector in (weight, bias))
    y = _affine(grouped - mean, _affine(inverse, weight, None), bias)
    return y.shaped(x.shape), mean.shaped((batch, groups)), inverse.shaped((batch, groups))


@shape_rule(aten.native_group_norm_backward.default)
def _infer_group_norm_backward(
    grad: TensorProxy, x: TensorProxy, mean: Any, inverse: Any, weight: Any, *rest: Any
) -> Any:
    if not (_is_grouped(x, *rest[:4]) and x.device.type == "cpu" and grad.shape == x.shape):
        return NotImplemented

    def vector() -> Any:
        return (weight or mean).fresh(x.shape[1:2])

    return _masked(rest[4], lambda: x.fresh(strides=suggested_strides(x)), vector, vector)


@formula(aten.native_group_norm_backward.default)
def _group_norm_backward(
    grad: Term, x: Term, mean: Term, inverse: Term, weight: Any, *rest: Any
) -> Any:
    """One pass takes two sums for each sample and channel, and all else follows from those."""
    batch, channels, area, groups, mask = rest
    if not _is_grouped(x, *rest[:4]):
        return NotImplemented
    rows = (batch, groups, *[1] * (x.ndim - 1))
    mean, inverse = mean.wide().shaped(rows), inverse.wide().shaped(rows)
    grad, centred = _in_groups(grad, groups), _in_groups(x, groups) - mean
    weight, space = _grouped_vector(weight, x, groups), range(3, x.ndim + 1)
    total, projection = grad.total(space), (grad * centred).total(space) * inverse

    def input_gradient() -> Any:
        share = inverse / (channels // groups * area)
        shift, slope = (_affine(s, weight, None).total([2]) * share for s in (total, projection))
        own = grad * _affine(inverse, weight, None)
        return (own - shift - centred * (slope * inverse)).shaped(x.shape)

    return _masked(
        mask,
        input_gradient,
        lambda: projection.total([0]).shaped((channels,)),
        lambda: total.total([0]).shaped((channels,)),
    )
