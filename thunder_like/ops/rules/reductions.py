"""Reductions, scans, sorts and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import Size, Symbol, TensorProxy
from thunder_like.ir.numbers import hint, maximum
from thunder_like.ir.proxies import map_leaves
from thunder_like.ops import prims, structure
from thunder_like.ops.dtypes import FLOATS, wide_dtype
from thunder_like.ops.inference import probe_dtypes
from thunder_like.ops.layouts import is_empty, preserved_strides
from thunder_like.ops.registry import aten, bind, gradient, overloads, shape_rule
from thunder_like.ops.terms import Term, formula, positions, reduced_shape
from thunder_like.ops.views import replaced, wrap_dim


def reduced_dims(x: TensorProxy | Term, dims: Any) -> list[int]:
    """No dimensions stand for all of them."""
    dims = dims if isinstance(dims, list | tuple) else [] if dims is None else [dims]
    chosen = sorted({wrap_dim(dim, x.ndim) for dim in dims})
    if len(chosen) != len(dims):
        raise RuntimeError("a dimension is named twice")
    return chosen if chosen and x.ndim else list(range(x.ndim))


def count_of(x: Term, dims: Sequence[int]) -> Size:
    return math.prod(x.shape[dim] for dim in dims)


def _infer_reduction(operator: Any, x: TensorProxy, *args: Any, **kwargs: Any) -> Any:
    named = dict(bind(operator, (x, *args), kwargs))
    dims = named.get("dim")
    if is_empty(x):
        return NotImplemented
    reduced = [] if operator in _EMPTY_MEANS_NONE and dims == [] else reduced_dims(x, dims)
    if operator not in _WITH_IDENTITY and any(x.shape[dim] == 0 for dim in reduced):
        return NotImplemented
    shape = reduced_shape(x.shape, reduced, named.get("keepdim", False))
    if "correction" in named:
        kwargs = {**kwargs, "correction": 0}  # or the probe would warn of too few elements
    return map_leaves(
        lambda dtype: x.fresh(shape, dtype), probe_dtypes(operator, (x, *args), kwargs)
    )


_EMPTY_MEANS_NONE = (aten.any.dims.operator, aten.all.dims.operator)
_SUMS = overloads("sum", "default", "dim_IntList")
_MEANS = overloads("mean", "default", "dim")
_WITH_IDENTITY = {symbol.operator for symbol in (*_SUMS, *_MEANS)}  # right over no elements too
_ANY, _ALL = (overloads(name, "default", "dim", "dims") for name in ("any", "all"))
for _symbol in (
    *_SUMS, *_MEANS, *_ANY, *_ALL,
    *(overloads(name, "correction")[0] for name in ("var", "std", "var_mean", "std_mean")),
    *overloads("max", "default", "dim"), *overloads("min", "default", "dim"),
    *overloads("prod", "default", "dim_int"),
    aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default,
    aten.logsumexp.default, aten.linalg_vector_norm.default,
):  # fmt: skip
    shape_rule(_symbol)(functools.partial(_infer_reduction, _symbol.operator))


@formula(*_SUMS)
def _sum(x: Term, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    if dtype == torch.bool:
        return NotImplemented
    return x.to(dtype).wide().total(reduced_dims(x, dims), keepdim)


@formula(*_MEANS)
def _mean(x: Term, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _sum(x, dims, keepdim, dtype=wide_dtype(dtype or x.dtype)) / count_of(
        x, reduced_dims(x, dims)
    )


def _extreme(prim: Symbol, x: Term, dims: Any = None, keepdim: bool = False) -> Any:
    x = x.to(torch.int32) if x.dtype == torch.bool else x.wide()
    return x.reduce(prim, reduced_dims(x, dims), keepdim)


def _truth(prim: Symbol, x: Term, dims: Any = None, keepdim: bool = False) -> Any:
    truths = x.to(torch.bool)
    return truths if dims == [] else _extreme(prim, truths, dims, keepdim)


formula(aten.amax.default, aten.max.default)(functools.partial(_extreme, prims.amax))
formula(aten.amin.default, aten.min.default)(functools.partial(_extreme, prims.amin))
formula(*_ANY)(functools.partial(_truth, prims.amax))
formula(*_ALL)(functools.partial(_truth, prims.amin))


def _extreme_and_place(prim: Symbol, x: Term, dim: Any = None, keepdim: bool = False) -> Any:
    """The first of several winners is chosen, and a NaN always wins."""
    shape = reduced_shape(x.shape, reduced_dims(x, dim), keepdim)
    if dim is None or not x.ndim:
        x, dim = x.shaped((x.proxy.numel,)), 0
    dim, x = wrap_dim(dim, x.ndim), x.to(torch.int32) if x.dtype == torch.bool else x.wide()
    peak = x.reduce(prim, [dim])
    places = (x.eq(peak) | x.ne(x)).where(positions(x, dim), x.shape[dim])
    return peak.shaped(shape), places.reduce(prims.amin, [dim]).shaped(shape)


formula(aten.max.dim)(functools.partial(_extreme_and_place, prims.amax))
formula(aten.min.dim)(functools.partial(_extreme_and_place, prims.amin))
formula(aten.argmax.default)(lambda *args: _extreme_and_place(prims.amax, *args)[1])
formula(aten.argmin.default)(lambda *args: _extreme_and_place(prims.amin, *args)[1])


@gradient(aten.max.dim, aten.min.dim)
def _extreme_gradient(
    needs: Any, cotangents: Any, results: Any, x: TensorProxy, dim: int, keepdim: bool = False
) -> Any:
    """Torch's formula scatters, which does not fuse."""
    if not x.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    cotangent, place = (
        structure.reshaped(y, replaced(x.shape, dim, 1)) for y in (cotangents[0], results[1])
    )
    steps = aten.arange.default(x.shape[dim], device=x.device)
    steps = structure.reshaped(steps, (x.shape[dim], *[1] * (x.ndim - 1 - dim)))
    zero = structure.filled((), (), 0, x.dtype, x.device)
    return (aten.where.self(aten.eq.Tensor(steps, place), cotangent, zero),)


def _moments(
    root: bool, with_mean: bool, x: Term, dims: Any = None, *, correction: Any = None,
    keepdim: bool = False,
) -> Any:  # fmt: skip
    dims, correction = reduced_dims(x, dims), 1 if correction is None else correction
    variance, mean = x.wide().reduce(prims.var_mean, dims, keepdim)
    if correction != 0:
        count = count_of(x, dims)
        whole = type(hint(correction)) is int
        variance = variance * count / (maximum if whole else max)(count - correction, 0)
    spread = variance.sqrt() if root else variance
    return (spread, mean) if with_mean else spread


formula(aten.var.correction)(functools.partial(_moments, False, False))
formula(aten.std.correction)(functools.partial(_moments, True, False))
formula(aten.var_mean.correction)(functools.partial(_moments, False, True))
formula(aten.std_mean.correction)(functools.partial(_moments, True, True))


@formula(aten.linalg_vector_norm.default)
def _vector_norm(
    x: Term, order: Any = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x, dims = x.to(dtype or x.dtype).wide(), reduced_dims(x, dims)
    if order == 0:
        return x.ne(0).to(x.dtype).total(dims, keepdim)
    if order == 1 or hint(count_of(x, dims)) == 1 == count_of(x, dims):
        return x.abs().total(dims, keepdim)
    if order == 2:
        return (x * x).total(dims, keepdim).sqrt()
    if abs(order) == math.inf:
        return x.abs().reduce(prims.amax if order > 0 else prims.amin, dims, keepdim)
    return x.abs().pow(order).total(dims, keepdim).pow(1 / order)


@formula(aten.logsumexp.default)
def _logsumexp(x: Term, dims: Any, keepdim: bool = False) -> Any:
    x = (x if x.dtype.is_floating_point else x.to(torch.get_default_dtype())).wide()
    dims = reduced_dims(x, dims)
    peak = x.reduce(prims.amax, dims)
    peak = peak.abs().eq(math.inf).where(0, peak)
    return ((x - peak).exp().total(dims).log() + peak).shaped(reduced_shape(x.shape, dims, keepdim))


def _infer_scan(operator: Any, x: TensorProxy, *args: Any, **kwargs: Any) -> Any:
    return x.fresh(dtype=probe_dtypes(operator, (x, *args), kwargs))


def _infer_softmax(operator: Any, x: TensorProxy, dim: int, half_to_float: bool) -> Any:
    if half_to_float and x.dtype == torch.float16 and x.device.type == "cuda":
        x, half_to_float = x.fresh(dtype=torch.float32), False
    return _infer_scan(operator, x, dim, half_to_float)


for _symbol in (aten.cumsum.default, aten.cumprod.default, aten._safe_softmax.default):
    shape_rule(_symbol)(functools.partial(_infer_scan, _symbol.operator))
for _symbol in (aten._softmax.default, aten._log_softmax.default):
    shape_rule(_symbol)(functools.partial(_infer_softmax, _symbol.operator))


@shape_rule(aten.sort.default, aten.sort.stable)
def _infer_sort(x: TensorProxy, dim: int = -1, descending: bool = False, **options: Any) -> Any:
    wrap_dim(dim, x.ndim)
    strides = preserved_strides(x)
    return x.fresh(strides=strides), x.fresh(dtype=torch.int64, strides=strides)


@shape_rule(aten.topk.default)
def _infer_topk(x: TensorProxy, count: Size, dim: int = -1, *options: bool) -> Any:
    if not x.ndim or not 0 <= count <= x.shape[dim]:
        return NotImplemented
    shape = replaced(x.shape, wrap_dim(dim, x.ndim), count)
    return x.fresh(shape), x.fresh(shape, torch.int64)


def _shifted(x: Term, dim: int) -> tuple[Any, Any, list[int]]:
    x, dims = x.wide(), reduced_dims(x, dim)
    peak = x.reduce(prims.amax, dims)
    return x - peak, peak, dims


@formula(aten._softmax.default)
def _softmax(x: Term, dim: int, half_to_float: bool) -> Any:
    shifted, _, dims = _shifted(x, dim)
    weights = shifted.exp()
    return weights * (1.0 / weights.total(dims))


@formula(aten._safe_softmax.default)
def _safe_softmax(x: Term, dim: int, dtype: Any = None) -> Any:
    shifted, peak, dims = _shifted(x.to(dtype or x.dtype), dim)
    weights = shifted.exp()
    return peak.eq(-math.inf).where(0, weights * (1.0 / weights.total(dims)))


@formula(aten._log_softmax.default)
def _log_softmax(x: Term, dim: int, half_to_float: bool) -> Any:
    shifted, _, dims = _shifted(x, dim)
    return shifted - shifted.exp().total(dims).log()


@shape_rule(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def _infer_softmax_backward(grad: TensorProxy, y: TensorProxy, dim: int, dtype: torch.dtype) -> Any:
    if grad.shape != y.shape or grad.dtype != y.dtype or y.dtype not in FLOATS:
        raise RuntimeError("the gradient does not match the result")
    wrap_dim(dim, y.ndim)
    narrowed = dtype == torch.float16 and y.dtype == torch.float32 and y.device.type == "cuda"
    return y.fresh(dtype=dtype if narrowed else None)


@formula(aten._softmax_backward_data.default)
def _softmax_backward(grad: Term, y: Term, dim: int, dtype: torch.dtype) -> Any:
    grad, y = grad.wide(), y.wide()
    return y * (grad - (grad * y).total(reduced_dims(y, dim)))


@formula(aten._log_softmax_backward_data.default)
def _log_softmax_backward(grad: Term, y: Term, dim: int, dtype: torch.dtype) -> Any:
    grad = grad.wide()
    return grad - y.wide().exp() * grad.total(reduced_dims(y, dim))
