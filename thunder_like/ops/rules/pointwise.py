"""Arithmetic, comparisons, logic and selection."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

import torch

from thunder_like.ir import NumberProxy, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ops import prims
from thunder_like.ops.dtypes import INDICES, promoted_dtype
from thunder_like.ops.inference import infer_pointwise
from thunder_like.ops.registry import aten, gradient, overloads, shape_rule
from thunder_like.ops.terms import Term, as_term, call, elementwise, formula, rounded


def pointwise_rule(*symbols: Symbol, tags: Tag = Tag.NONE, **options: Any) -> None:
    """For operators that torch does not tag, or whose layout `infer_pointwise` needs help with."""
    for symbol in symbols:
        rule = functools.partial(infer_pointwise, symbol.operator, **options)
        shape_rule(symbol, tags=tags | Tag.POINTWISE)(rule)


def _by_prim(name: str) -> Callable[..., Any]:
    return functools.partial(call, getattr(prims, name))


_LOGARITHMS = ("log", "log1p", "log2", "log10")
for _name in ("sqrt", "rsqrt", "exp", "expm1", *_LOGARITHMS, "sin", "cos", "tanh", "erf"):
    elementwise(*overloads(_name), floating=True)(_by_prim(_name))
for _name in ("neg", "bitwise_not"):
    elementwise(*overloads(_name))(_by_prim(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(*overloads(_name))(
        lambda x, name=_name: getattr(x, name)() if x.dtype.is_floating_point else x
    )
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"):
    elementwise(*overloads(_name, "Tensor", "Scalar"), operands=2)(_by_prim(_name))

elementwise(aten.abs.default)(lambda x: x.abs() if x.dtype.is_signed else x)
elementwise(aten.frac.default)(lambda x: x - x.trunc())
elementwise(aten.reciprocal.default, floating=True)(lambda x: 1.0 / x)
elementwise(aten.tan.default, floating=True)(lambda x: x.sin() / x.cos())
elementwise(aten.isnan.default)(lambda x: x.ne(x))
elementwise(aten.logical_not.default)(lambda x: ~x.to(torch.bool))
for _name, _combine in (("and", Term.__and__), ("or", Term.__or__), ("xor", Term.__xor__)):
    elementwise(*overloads(f"logical_{_name}"), operands=2)(
        lambda x, y, combine=_combine: combine(x.to(torch.bool), y.to(torch.bool))
    )


@elementwise(aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)
def _shift_right(x: Term, count: Any) -> Any:
    """Processors disagree about shifts by the whole width or more."""
    is_plain = type(count) is int and 0 <= count < 8 * x.dtype.itemsize
    return x >> count if is_plain and not x.dtype.is_floating_point else NotImplemented


elementwise(aten.exp2.default, floating=True)(lambda x: as_term(2, x).pow(x))


@elementwise(aten.logaddexp.default, operands=2)
def _logaddexp(x: Term, y: Term) -> Any:
    general = x.maximum(y) + (-(x - y).abs()).exp().log1p()
    return (x.abs().eq(math.inf) & x.eq(y)).where(x, general)


@elementwise(aten.xlogy.Tensor, operands=2, floating=True)
def _xlogy(x: Term, y: Any) -> Any:
    y = as_term(y, x)
    return (x.eq(0) & y.eq(y)).where(0, x * y.log())


def _if_floating(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: rule(x, *rest) if x.dtype.is_floating_point else NotImplemented


elementwise(aten.isinf.default)(_if_floating(lambda x: x.abs().eq(math.inf)))
elementwise(aten.isposinf.default)(_if_floating(lambda x: x.eq(math.inf)))
elementwise(aten.isneginf.default)(_if_floating(lambda x: x.eq(-math.inf)))


@elementwise(aten.sign.default, aten.sgn.default)
def sign(x: Term) -> Any:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def scaled(x: Any, factor: Any, like: Term | None = None) -> Any:
    return x if same(factor, 1) else as_term(x, like or x) * factor


@elementwise(aten.add.Tensor, aten.add.Scalar, operands=2)
def _add(x: Term, y: Any, alpha: Any = 1) -> Any:
    return x + scaled(y, alpha, x)


@elementwise(aten.sub.Tensor, aten.sub.Scalar, operands=2)
def _sub(x: Term, y: Any, alpha: Any = 1) -> Any:
    return x - scaled(y, alpha, x)


def _sum_gradient(
    sign: int, needs: Container[TensorProxy], cotangent: TensorProxy, output: Any, x: Any, y: Any,
    alpha: Any = 1,
) -> Any:  # fmt: skip
    """Torch's formula compares `alpha` with 1, which would guard a learning rate."""
    if isinstance(alpha, complex):
        return NotImplemented
    if type(y) is not TensorProxy or y not in needs:
        return (cotangent,)
    if same(alpha, 1):
        return cotangent, cotangent if sign > 0 else aten.neg.default(cotangent)
    return cotangent, aten.mul.Tensor(cotangent, alpha if sign > 0 else -alpha)


gradient(aten.add.Tensor)(functools.partial(_sum_gradient, 1))
gradient(aten.sub.Tensor)(functools.partial(_sum_gradient, -1))
pointwise_rule(aten.rsub.Tensor, reverse=True)
pointwise_rule(aten.polar.default, aten.complex.default)


@elementwise(aten.rsub.Tensor, aten.rsub.Scalar, operands=2)
def _rsub(x: Term, y: Any, alpha: Any = 1) -> Any:
    return y - scaled(x, alpha)


elementwise(aten.mul.Tensor, aten.mul.Scalar, operands=2, exact_scalar=True)(Term.__mul__)
elementwise(aten.div.Tensor, aten.div.Scalar, operands=2, floating=True, exact_scalar=True)(
    Term.__truediv__
)


def _divides_safely(x: Term, divisor: Any) -> bool:
    """Whether this is an integer division that can neither trap nor wrap its divisor."""
    return x.dtype in INDICES and type(divisor) is not Term and divisor > 0 and (
        (isinstance(divisor, NumberProxy) and x.dtype == torch.int64) or divisor < 2**31
    )  # fmt: skip


@elementwise(aten.fmod.Scalar, operands=2)
def _fmod(x: Term, y: Any) -> Any:
    return x - x.quotient(y) * y if _divides_safely(x, y) else NotImplemented


@elementwise(aten.remainder.Scalar, operands=2)
def _remainder(x: Term, y: Any) -> Any:
    rest = _fmod(x, y)
    return rest if rest is NotImplemented else (rest < 0).where(rest + y, rest)


@elementwise(aten.floor_divide.default, aten.floor_divide.Scalar, operands=2)
@elementwise(aten.div.Tensor_mode, aten.div.Scalar_mode, operands=2)
def _divide_rounding(x: Term, y: Any, *, rounding_mode: str | None = "floor") -> Any:
    if rounding_mode is None or not _divides_safely(x, y):
        return NotImplemented
    quotient = x.quotient(y)
    return quotient if rounding_mode == "trunc" else quotient - (quotient * y > x).to(x.dtype)


# An integer division by zero raises.
pointwise_rule(
    *overloads("div", "Tensor_mode", "Scalar_mode"),
    *overloads("floor_divide", "default", "Scalar"),
    *overloads("fmod", "Tensor", "Scalar"),
    *overloads("remainder", "Tensor", "Scalar", "Scalar_Tensor"),
    tags=Tag.MAY_RAISE,
)

# The exponents that eager's kernel has formulas of its own for.
_POWERS: dict[float, Callable[[Term], Any]] = {
    0: lambda x: as_term(1, x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


@formula(aten.pow.Tensor_Scalar)
def _pow_by_number(x: Term, exponent: Any) -> Any:
    dtype = promoted_dtype((x, exponent))
    if isinstance(exponent, NumberProxy) or dtype == torch.float16:
        return NotImplemented
    x = x.to(dtype).wide()
    if exponent in _POWERS:
        return _POWERS[exponent](x)
    return x.pow(rounded(exponent, dtype, x.device)) if dtype.is_floating_point else NotImplemented


@shape_rule(aten.pow.Scalar, tags=Tag.POINTWISE)
def _infer_power_of_number(base: Any, x: TensorProxy) -> Any:
    return infer_pointwise(aten.pow.Scalar.operator, base, x).fresh()


elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, operands=2)(_if_floating(_by_prim("pow")))


@elementwise(aten.maximum.default, operands=2)
def maximum(x: Term, y: Any) -> Any:
    return x | y if x.dtype == torch.bool else x.maximum(y)


@elementwise(aten.minimum.default, operands=2)
def minimum(x: Term, y: Any) -> Any:
    return x & y if x.dtype == torch.bool else x.minimum(y)


def _is_plain(bound: Any) -> bool:
    """Against such a bound a comparison keeps NaN and -0.0, and is one instruction."""
    return isinstance(bound, int | float) and not math.isnan(bound)


@elementwise(*overloads("clamp", "default", "Tensor"), operands=3)
@elementwise(*overloads("clamp_min", "default", "Tensor"), operands=2)
def clamp(x: Term, low: Any = None, high: Any = None) -> Any:
    if low is not None:
        x = (x < low).where(low, x) if _is_plain(low) else maximum(x, low)
    if high is not None:
        x = (x > high).where(high, x) if _is_plain(high) else minimum(x, high)
    return x


elementwise(*overloads("clamp_max", "default", "Tensor"), operands=2)(
    lambda x, high: clamp(x, None, high)
)


@formula(aten.nan_to_num.default)
def _nan_to_num(x: Term, nan: Any = None, high: Any = None, low: Any = None) -> Any:
    if not x.dtype.is_floating_point:
        return x
    largest, x = torch.finfo(x.dtype).max, x.wide()
    result = x.ne(x).where(0.0 if nan is None else nan, x)
    result = x.eq(math.inf).where(largest if high is None else high, result)
    return x.eq(-math.inf).where(-largest if low is None else low, result)


@elementwise(aten.addcmul.default, operands=3)
def _addcmul(x: Term, y: Term, z: Term, *, value: Any = 1) -> Any:
    return x + scaled(y, value) * z


@elementwise(aten.addcdiv.default, operands=3)
def _addcdiv(x: Term, y: Term, z: Term, *, value: Any = 1) -> Any:
    return x + scaled(y, value) / z


@gradient(aten.lerp.Scalar)
def _lerp_gradient(
    needs: Any, cotangent: Any, output: Any, start: Any, end: Any, weight: Any
) -> Any:
    """Torch's formula would turn a symbolic weight into a constant."""
    if isinstance(weight, complex):
        return NotImplemented
    return aten.mul.Tensor(cotangent, 1 - weight), aten.mul.Tensor(cotangent, weight)


@elementwise(aten.lerp.Scalar, operands=2)
@elementwise(aten.lerp.Tensor, operands=3)
def _lerp(start: Term, end: Term, weight: Any) -> Any:
    """It steps from the nearer end, so that both ends are met exactly."""
    if isinstance(weight, int | float):
        near = abs(weight) < 0.5
        return (start if near else end) + (end - start) * (weight if near else weight - 1)
    weight = as_term(weight, start)
    near = weight.abs() < 0.5
    return near.where(start, end) + (end - start) * near.where(weight, weight - 1)


@formula(aten.where.self)
def _where(condition: Term, x: Term, y: Term) -> Any:
    dtype = promoted_dtype((x, y))
    return condition.to(torch.bool).where(x.to(dtype).wide(), y.to(dtype).wide())


def _infer_masked_fill(operator: Any, x: TensorProxy, mask: TensorProxy, value: Any) -> Any:
    if type(value) is TensorProxy and value.ndim:
        raise RuntimeError("the value must have no dimensions")
    return infer_pointwise(operator, x, mask, value).fresh()


for _symbol in overloads("masked_fill", "Scalar", "Tensor"):
    shape_rule(_symbol, tags=Tag.POINTWISE | Tag.EXACT_LAYOUT, run=torch.masked_fill)(
        functools.partial(_infer_masked_fill, _symbol.operator)
    )


@formula(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(x: Term, mask: Term, value: Any) -> Any:
    if type(value) is Term and value.dtype != x.dtype:
        return NotImplemented  # eager refuses a value that overflows
    return mask.where(rounded(value, x.dtype, x.device), x.wide())
