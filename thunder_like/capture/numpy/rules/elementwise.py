"""Ufuncs and operators."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thunder_like.capture.numpy.probing import Probe, refusal
from thunder_like.capture.numpy.rules.table import cast, is_integer, rule

Tensor = torch.Tensor

# These compute in the dtype of their result.
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in (
        "sqrt", "square", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos",
        "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh",
        "arctanh", "floor", "ceil", "trunc", "deg2rad", "rad2deg", "reciprocal", "negative",
        "absolute", "logical_not",
    )},
    "fabs": torch.abs, "rint": torch.round, "radians": torch.deg2rad, "degrees": torch.rad2deg,
    "invert": torch.bitwise_not, "positive": lambda x: x, "conjugate": lambda x: x,
    "sign": lambda x: torch.where(x != x, x, x.sign()),
}  # fmt: skip
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    name: getattr(torch, name) for name in (
        "add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "fmin", "arctan2",
        "hypot", "copysign", "logaddexp", "bitwise_and", "bitwise_or", "bitwise_xor",
        "logical_and", "logical_or", "logical_xor", "matmul",
    )
}  # fmt: skip
_COMPARISONS = {
    "equal": operator.eq, "not_equal": operator.ne, "less": operator.lt,
    "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
}  # fmt: skip
_OPERATORS: dict[str, tuple[Any, ...]] = {
    "negative": (operator.neg,), "positive": (operator.pos,), "absolute": (abs, operator.abs),
    "invert": (operator.invert,), "add": (operator.add,), "subtract": (operator.sub,),
    "multiply": (operator.mul,), "divide": (operator.truediv,), "matmul": (operator.matmul,),
    "bitwise_and": (operator.and_,), "bitwise_or": (operator.or_,), "bitwise_xor": (operator.xor,),
}  # fmt: skip


def _unary(function: Callable[[Tensor], Tensor]) -> Any:
    return lambda probe, x: function(cast(x, probe.dtype))


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Any:
    return lambda probe, x, y: function(cast(x, probe.dtype), cast(y, probe.dtype))


def _comparison(function: Callable[[Tensor, Tensor], Tensor]) -> Any:
    def compare(probe: Probe, x: Any, y: Any) -> Tensor:
        # An integer that the array's dtype cannot hold is still compared by its value.
        dtype = torch.int64 if is_integer(probe.common_dtype) else probe.common_dtype
        return function(cast(x, dtype), cast(y, dtype))

    return compare


def _predicate(function: Callable[[Tensor], Tensor]) -> Any:
    return lambda probe, x: function(x)


for _name, _function in _UNARY.items():
    rule(_name, *_OPERATORS.get(_name, ()))(_unary(_function))
for _name, _pairwise in _BINARY.items():
    rule(_name, *_OPERATORS.get(_name, ()))(_binary(_pairwise))
for _name, _pairwise in _COMPARISONS.items():
    rule(_name, _pairwise)(_comparison(_pairwise))
for _name in ("isnan", "isinf", "isfinite", "signbit"):
    rule(_name)(_predicate(getattr(torch, _name)))


def _divided(function: Callable[..., Tensor], x: Tensor, y: Any) -> Tensor:
    """An integer divided by 0 gives 0. Torch would raise, and trap on the least divided by -1."""
    divisor = cast(y, x.dtype)
    if x.dtype.is_floating_point:
        return function(x, divisor)
    if isinstance(y, int | torch.SymInt) and y > 0:
        return function(x, y)
    is_special = (divisor == 0) | (divisor.long() == -1)
    return function(torch.where(is_special, x * divisor, x), torch.where(is_special, 1, divisor))


@rule("floor_divide", operator.floordiv)
def _floor_divide(probe: Probe, x: Any, y: Any) -> Tensor:
    return _divided(torch.floor_divide, cast(x, probe.dtype), y)


@rule("remainder", operator.mod)
def _remainder(probe: Probe, x: Any, y: Any) -> Tensor:
    rest = _divided(torch.remainder, cast(x, probe.dtype), y)
    return rest.copysign(cast(y, rest.dtype)) if rest.is_floating_point() else rest


@rule("divmod", divmod)
def _divmod(probe: Probe, x: Any, y: Any) -> tuple[Tensor, Tensor]:
    return _floor_divide(probe, x, y), _remainder(probe, x, y)


@rule("power", operator.pow, pow)
def _power(probe: Probe, x: Any, y: Any) -> Tensor:
    base = cast(x, probe.dtype)
    if base.is_floating_point():
        return base ** (y if type(y) in (int, float) else cast(y, base.dtype))
    if not isinstance(y, int | torch.SymInt):
        raise refusal("NumPy raises if an integer's exponent is negative")
    return base ** int(y)


def _shift(function: Callable[[Tensor, int], Tensor]) -> Any:
    def shift(probe: Probe, x: Any, count: Any) -> Tensor:
        if type(count) is not int or not 0 <= count < 8 * probe.dtype.itemsize:
            raise refusal("a shift may be wider than its dtype")
        return function(cast(x, probe.dtype), count)

    return shift


rule("left_shift", operator.lshift)(_shift(operator.lshift))
rule("right_shift", operator.rshift)(_shift(operator.rshift))


@rule("where")
def _where(probe: Probe, condition: Any, x: Any, y: Any) -> Tensor:
    return torch.where(cast(condition, torch.bool), cast(x, probe.dtype), cast(y, probe.dtype))


@rule("clip .clip")
def _clip(
    probe: Probe, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    x = cast(a, probe.dtype)
    for function, bounds in ((torch.maximum, (a_min, min)), (torch.minimum, (a_max, max))):
        for bound in bounds:
            x = x if bound is None else function(x, cast(bound, x.dtype))
    return x


@rule("round around .round")
def _round(probe: Probe, a: Any, decimals: int = 0) -> Tensor:
    x = cast(a, probe.dtype)
    if not 0 <= decimals <= 22:  # past which a power of ten is itself rounded
        raise refusal(f"rounding to {decimals} decimals is not traced")
    if not x.is_floating_point():
        return x
    scale = cast(10.0 ** int(decimals), x.dtype)
    return (x * scale).round() / scale


@rule("isclose")
def _is_close(probe: Probe, a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    if any(np.asarray(x).dtype.kind != "f" for x in probe.args[:2]):
        raise refusal("isclose is traced only for floats")
    x, y = cast(a, probe.common_dtype), cast(b, probe.common_dtype)
    return ((x - y).abs() <= atol + rtol * y.abs()) & y.isfinite() | (x == y)


@rule("nan_to_num")
def _nan_to_num(
    probe: Probe, x: Tensor, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    return torch.nan_to_num(x, nan, posinf, neginf)
