"""Loss functions and their derivatives."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_like.ir import Size, Symbol, Tag, TensorProxy
from thunder_like.ops import finding
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.inference import probe_dtypes
from thunder_like.ops.layouts import pointwise_strides
from thunder_like.ops.registry import OPENED, aten, bind, gradient, shape_rule
from thunder_like.ops.rules.activations import log_sigmoid
from thunder_like.ops.rules.factories import new_like
from thunder_like.ops.rules.pointwise import clamp
from thunder_like.ops.terms import Term, as_term, elementwise, formula, positions
from thunder_like.ops.views import replaced

_NONE, _MEAN, _SUM = range(3)
_NLL = aten.nll_loss_forward.default, aten.nll_loss2d_forward.default
_NLL_BACKWARD = aten.nll_loss_backward.default, aten.nll_loss2d_backward.default


def _reduced(losses: Term, reduction: int) -> Any:
    if reduction == _NONE:
        return losses
    total = losses.total(range(losses.ndim), keepdim=False)
    return total / losses.proxy.numel if reduction == _MEAN else total


def _class_dim(x: TensorProxy | Term) -> int:
    return min(x.ndim - 1, 1)


def _is_classification(x: Any, target: Any, weight: Any) -> bool:
    """Whether the operands are those of an ordinary call, and not one of eager's special cases."""
    dim = _class_dim(x)
    return (
        x.ndim in (1, 2, 4)
        and x.dtype in FLOATS
        and (target.dtype, target.device) == (torch.int64, x.device)
        and target.shape == replaced(x.shape, dim)
        and (weight is None or (weight.shape, weight.dtype) == ((x.shape[dim],), x.dtype))
    )


@shape_rule(*_NLL, tags=Tag.MAY_RAISE)
def _infer_nll_loss(
    x: TensorProxy, target: TensorProxy, weight: Any, reduction: int, _: Any
) -> Any:
    if not _is_classification(x, target, weight):
        return NotImplemented
    return x.fresh(target.shape if reduction == _NONE else ()), x.fresh(())


def _class_weights(x: Term, target: Term, weight: Any, ignored: Size) -> tuple[Any, Any, Any]:
    """Whether each sample counts, its class or else 0, and its weight, to broadcast with `x`."""
    dim = _class_dim(x)
    target = target.shaped(replaced(x.shape, dim, 1))
    counts = target.ne(ignored)
    classes = counts.where(target, 0)
    if weight is None:
        return counts, classes, counts.to(x.dtype)
    weights = weight.wide().along(dim, x.ndim).spread(x.shape).gather(dim, classes)
    return counts, classes, counts.where(weights, 0)


@formula(*_NLL)
def _nll_loss(x: Term, target: Term, weight: Any, reduction: int, ignored: Size) -> Any:
    if not _is_classification(x, target, weight):
        return NotImplemented
    x = x.wide()
    counts, classes, weights = _class_weights(x, target, weight, ignored)
    losses = counts.where(-x.gather(_class_dim(x), classes) * weights, 0).shaped(target.shape)
    if reduction == _NONE and x.ndim > 1:
        return losses, as_term(0, x)
    total, total_weight = _reduced(losses, _SUM), _reduced(weights, _SUM)
    return total / total_weight if reduction == _MEAN else total, total_weight


@shape_rule(*_NLL_BACKWARD, tags=Tag.CHEAP)
def _infer_nll_loss_backward(grad: TensorProxy, x: TensorProxy, *rest: Any) -> Any:
    return x.fresh()


@formula(*_NLL_BACKWARD)
def _nll_loss_backward(
    grad: Term, x: Term, target: Term, weight: Any, reduction: int, ignored: Size, total: Term
) -> Any:
    if not _is_classification(x, target, weight):
        return NotImplemented
    counts, classes, weights = _class_weights(x.wide(), target, weight, ignored)
    grad = grad.wide().shaped(classes.shape if reduction == _NONE else ())
    share = counts.where(-(grad / total.wide() if reduction == _MEAN else grad) * weights, 0)
    return positions(x, _class_dim(x)).eq(classes).where(share, 0)


def _loss_rule(symbol: Symbol, backward: bool = False) -> None:
    """For a loss that compares each element of its input with the same one of its target."""

    @shape_rule(symbol, tags=Tag.CHEAP if backward else Tag.NONE)
    def infer(*args: Any) -> Any:
        named = dict(bind(symbol.operator, args, {}))
        x, target = named["self"], named["target"]
        if x.shape != target.shape or x.dtype != target.dtype or x.numel == 0:
            return NotImplemented
        probe_dtypes(symbol.operator, args, {})
        if backward or named["reduction"] != _NONE:
            return x.fresh(x.shape if backward else ())
        if symbol is aten.huber_loss.default:
            return new_like(x)
        return x.fresh(strides=pointwise_strides(x.shape, [x, target]))


def _distance_loss(
    forward: Symbol, backward: Symbol, loss: Callable[..., Any], slope: Callable[..., Any]
) -> None:
    """`loss` and its `slope` are functions of the input less the target."""
    _loss_rule(forward)
    _loss_rule(backward, backward=True)

    @elementwise(forward, operands=2)
    def decompose(x: Term, target: Term, reduction: int = _MEAN, *rest: Any) -> Any:
        return _reduced(loss(x - target, *rest), reduction)

    @elementwise(backward, operands=3)
    def decompose_backward(grad: Term, x: Term, target: Term, reduction: int, *rest: Any) -> Any:
        share = grad / x.proxy.numel if reduction == _MEAN else grad
        return slope(x - target, *rest) * share


def _huber(error: Term, delta: Any = 1.0) -> Any:
    return (error.abs() < delta).where(0.5 * error * error, (error.abs() - 0.5 * delta) * delta)


def _smooth_l1(error: Term, beta: Any = 1.0) -> Any:
    return (error.abs() < beta).where(0.5 * error * error / beta, error.abs() - 0.5 * beta)


_distance_loss(
    aten.mse_loss.default, aten.mse_loss_backward.default, lambda e: e * e, lambda e: 2 * e
)
_distance_loss(
    aten.huber_loss.default, aten.huber_loss_backward.default, _huber,
    lambda error, delta: clamp(error, -delta, delta),
)  # fmt: skip
_distance_loss(
    aten.smooth_l1_loss.default, aten.smooth_l1_loss_backward.default, _smooth_l1,
    lambda error, beta: (error <= -beta).where(-1, (error >= beta).where(1, error / beta)),
)  # fmt: skip


def _is_weighting(x: Any, *weights: Any) -> bool:
    given = [weight for weight in weights if weight is not None]
    return all((w.dtype, w.shape) == (x.dtype, x.shape[x.ndim - w.ndim :]) for w in given)


@shape_rule(aten.binary_cross_entropy_with_logits.default)
def _infer_logistic_loss(
    x: TensorProxy, target: TensorProxy, weight: Any = None, positive: Any = None,
    reduction: int = _MEAN,
) -> Any:  # fmt: skip
    ordinary = x.dtype in FLOATS and x.shape == target.shape
    if not (ordinary and _is_weighting(x, target, weight, positive)):
        return NotImplemented
    return new_like(target) if reduction == _NONE else x.fresh(())


@formula(aten.binary_cross_entropy_with_logits.default)
def _logistic_loss(
    x: Term, target: Term, weight: Any = None, positive: Any = None, reduction: int = _MEAN
) -> Any:
    if not (x.shape == target.shape and _is_weighting(x, target, weight, positive)):
        return NotImplemented
    x, target = x.wide(), target.wide()
    likelihood = log_sigmoid(x)
    if positive is not None:
        likelihood = likelihood * ((positive.wide() - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return _reduced(losses if weight is None else losses * weight.wide(), reduction)


OPENED.add(torch.nn.functional.gaussian_nll_loss)  # so that its test of the variances is a check


@gradient(finding.SHAPED[aten._ctc_loss.Tensor.operator])
def _ctc_gradient(needs: Any, cotangent: Any, output: Any, *args: Any, **options: Any) -> Any:
    given = dict(bind(aten._ctc_loss.Tensor.operator, args, options))
    settings = given["blank"], given["zero_infinity"]
    return (aten._ctc_loss_backward.Tensor(cotangent[0], *args[:4], *output[:2], *settings),)


@shape_rule(aten._ctc_loss_backward.Tensor, tags=Tag.MAY_RAISE)
def _infer_ctc_backward(cotangent: TensorProxy, log_probabilities: TensorProxy, *rest: Any) -> Any:
    return log_probabilities.fresh()
