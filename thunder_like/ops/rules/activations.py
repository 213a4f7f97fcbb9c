"""Activation functions and their derivatives."""

import math
from typing import Any

from thunder_like.ir import Tag, TensorProxy
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.inference import infer_pointwise
from thunder_like.ops.registry import aten, shape_rule
from thunder_like.ops.rules.pointwise import clamp, pointwise_rule, scaled
from thunder_like.ops.terms import Term, elementwise, formula, rounded

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_SIXTH = 0.1666666716337204  # eager rounds it to float32, whatever the dtype

pointwise_rule(
    aten.hardswish.default,
    aten.hardswish_backward.default,
    aten.hardsigmoid_backward.default,
    aten.hardtanh_backward.default,
    aten.elu_backward.default,
    aten.softplus_backward.default,
    aten.mish_backward.default,
    aten._prelu_kernel.default,
)
pointwise_rule(aten.threshold_backward.default, aten.leaky_relu_backward.default, reverse=True)

elementwise(aten.relu.default)(lambda x: clamp(x, 0))
elementwise(aten.sigmoid.default, floating=True)(lambda x: x.sigmoid())
elementwise(aten.sigmoid_backward.default, operands=2)(lambda grad, y: grad * (1 - y) * y)
elementwise(aten.tanh_backward.default, operands=2)(lambda grad, y: grad * (1 - y * y))
elementwise(aten.silu.default)(lambda x: x * x.sigmoid())
elementwise(aten.hardsigmoid.default)(lambda x: clamp(x + 3, 0, 6) / 6)
elementwise(aten.hardswish.default)(lambda x: x * clamp(x + 3, 0, 6) / 6)
elementwise(aten.mish.default)(lambda x: x * x.exp().log1p().tanh())


@elementwise(aten.threshold.default)
def _threshold(x: Term, threshold: Any, value: Any) -> Any:
    return (x <= threshold).where(value, x)


@elementwise(aten.threshold_backward.default, operands=2)
def _threshold_backward(grad: Term, x: Term, threshold: Any) -> Any:
    return (x <= threshold).where(0, grad)


@formula(aten.hardtanh.default)
def _hardtanh(x: Term, low: Any = -1, high: Any = 1) -> Any:
    if x.dtype not in FLOATS:
        return NotImplemented
    return clamp(x.wide(), rounded(low, x.dtype, x.device), rounded(high, x.dtype, x.device))


@elementwise(aten.hardtanh_backward.default, operands=2)
def _hardtanh_backward(grad: Term, x: Term, low: Any, high: Any) -> Any:
    return ((x <= low) | (x >= high)).where(0, grad)


@elementwise(aten.hardsigmoid_backward.default, operands=2)
def _hardsigmoid_backward(grad: Term, x: Term) -> Any:
    return ((x > -3) & (x < 3)).where(grad * _SIXTH, 0)


@elementwise(aten.hardswish_backward.default, operands=2)
def _hardswish_backward(grad: Term, x: Term) -> Any:
    return (x <= -3).where(0, (x < 3).where(grad * (x / 3 + 0.5), grad))


@elementwise(aten.leaky_relu.default)
def _leaky_relu(x: Term, slope: Any = 0.01) -> Any:
    return (x > 0).where(x, x * slope)


@elementwise(aten.leaky_relu_backward.default, operands=2)
def _leaky_relu_backward(grad: Term, x: Term, slope: Any, is_result: bool) -> Any:
    return (x > 0).where(grad, grad * slope)


elementwise(aten._prelu_kernel.default, operands=2)(_leaky_relu)


@shape_rule(aten._prelu_kernel_backward.default, tags=Tag.POINTWISE)
def _infer_prelu_backward(grad: TensorProxy, x: TensorProxy, slope: TensorProxy) -> Any:
    """`x` has the first say in the layout."""
    return infer_pointwise(aten._prelu_kernel_backward.default.operator, x, slope, grad)


@elementwise(aten._prelu_kernel_backward.default, operands=3)
def _prelu_backward(grad: Term, x: Term, slope: Term) -> Any:
    return (x > 0).where(grad, grad * slope), (x > 0).where(0, x * grad)


@elementwise(aten.elu.default)
def _elu(x: Term, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    return (x > 0).where(scaled(x, scale), scaled(scaled(x, input_scale).expm1(), alpha * scale))


@elementwise(aten.celu.default)
def _celu(x: Term, alpha: Any = 1.0) -> Any:
    return _elu(x, alpha, 1, 1 / alpha)


@formula(aten.elu_backward.default)
def _elu_backward(
    grad: Term, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Term
) -> Any:
    if grad.dtype != x.dtype:
        return NotImplemented
    grad, x, limit = grad.wide(), x.wide(), alpha * scale
    slope = x + limit if is_result else scaled(scaled(x, input_scale).exp(), limit)
    return (x <= 0).where(scaled(grad, input_scale) * slope, scaled(grad, scale))


@elementwise(aten.softplus.default)
def _softplus(x: Term, beta: Any = 1, threshold: Any = 20) -> Any:
    steep = scaled(x, beta)
    return (steep > threshold).where(x, steep.exp().log1p() / beta)


@elementwise(aten.softplus_backward.default, operands=2)
def _softplus_backward(grad: Term, x: Term, beta: Any, threshold: Any) -> Any:
    steep = scaled(x, beta)
    return (steep > threshold).where(grad, grad * steep.sigmoid())


@elementwise(aten.silu_backward.default, operands=2)
def _silu_backward(grad: Term, x: Term) -> Any:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


@elementwise(aten.mish_backward.default, operands=2)
def _mish_backward(grad: Term, x: Term) -> Any:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


def _gelu_curve(x: Term, approximate: str) -> Any:
    """Twice the normal distribution's cumulative probability, less 1."""
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).tanh()
    return (x * math.sqrt(0.5)).erf()


@elementwise(aten.gelu.default)
def _gelu(x: Term, *, approximate: str = "none") -> Any:
    return 0.5 * x * (1 + _gelu_curve(x, approximate))


@elementwise(aten.gelu_backward.default, operands=2)
def _gelu_backward(grad: Term, x: Term, *, approximate: str = "none") -> Any:
    curve = _gelu_curve(x, approximate)
    if approximate == "tanh":
        density = (1 - curve * curve) * (0.5 * _GELU_SCALE) * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + curve) + x * density)


def log_sigmoid(x: Term) -> Any:
    return x.minimum(0) - (-x.abs()).exp().log1p()


@shape_rule(aten.log_sigmoid_forward.default, tags=Tag.CHEAP)
def _infer_log_sigmoid(x: TensorProxy) -> Any:
    """The second result is scratch space for the CPU's backward kernel."""
    ordinary = x.dtype in FLOATS and x.device.type == "cpu"
    return (x.fresh(), x.fresh()) if ordinary else NotImplemented


@formula(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: Term) -> Any:
    x = x.wide()
    return (log_sigmoid(x), (-x.abs()).exp()) if x.device.type == "cpu" else NotImplemented


@formula(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(grad: Term, x: Term, scratch: Term) -> Any:
    return grad.wide() * (-x.wide()).sigmoid()
