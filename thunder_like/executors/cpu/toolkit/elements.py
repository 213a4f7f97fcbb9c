"""How each dtype lies in memory and in registers, and the elementwise prims on registers.

Registers hold float16 and bfloat16 as float32, already rounded, and bool as a single bit.
"""

import operator
from collections.abc import Callable
from typing import TypeAlias

import torch

from thunder_like.executors.cpu.native.emitter import BITS, Value
from thunder_like.executors.cpu.native.target import host_target
from thunder_like.executors.cpu.toolkit import mathematics
from thunder_like.ops.dtypes import HALVES

IN_MEMORY = {
    torch.bool: "i8",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bfloat16: "i16",
    torch.float16: "half",
    torch.float32: "float",
    torch.float64: "double",
}
IN_REGISTERS = IN_MEMORY | {torch.bool: "i1"} | dict.fromkeys(HALVES, "float")
_UNSIGNED = (torch.bool, torch.uint8)


def is_supported(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return not host_target().is_x86 or "f16c" in host_target().features
    return dtype in IN_MEMORY


def widen(stored: Value, dtype: torch.dtype) -> Value:
    """From memory's form to the registers'."""
    function = stored.function
    if dtype == torch.bfloat16:
        return function.bitcast(function.cast("zext", stored, "i32") << 16, "float")
    if dtype == torch.float16:
        return function.cast("fpext", stored, "float")
    return stored.differs(0) if dtype == torch.bool else stored


def narrow(value: Value, dtype: torch.dtype, is_rounded: bool = False) -> Value:
    """From the registers' form to memory's."""
    function = value.function
    if dtype == torch.bfloat16:
        bits = function.bitcast(value if is_rounded else rounded(value, dtype), "i32")
        return function.cast("trunc", bits.shifted_right(16), "i16")
    if dtype == torch.float16:
        return function.cast("fptrunc", value, "half")
    return function.cast("zext", value, "i8") if dtype == torch.bool else value


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """The nearest value that `dtype` has, with ties going to the even one."""
    function = value.function
    if dtype == torch.bfloat16:
        bits = function.bitcast(value, "i32")
        nearest = (bits + 0x7FFF + (bits.shifted_right(16) & 1)) & 0xFFFF0000
        return function.bitcast(function.select(value.differs(value), 0x7FC00000, nearest), "float")
    return widen(narrow(value, dtype), dtype) if dtype == torch.float16 else value


def convert(value: Value, source: torch.dtype, target: torch.dtype) -> Value:
    function, element = value.function, IN_REGISTERS[target]
    grows = BITS[element] > BITS[value.element]
    if target == torch.bool:
        return value.differs(0)
    if element == value.element:
        pass
    elif source.is_floating_point and target.is_floating_point:
        value = function.cast("fpext" if grows else "fptrunc", value, element)
    elif target.is_floating_point:
        value = function.cast("uitofp" if source in _UNSIGNED else "sitofp", value, element)
    elif source.is_floating_point:
        # As in C++, a value out of range gives an arbitrary integer, and does no other harm.
        whole = function.cast(
            "fptosi", value, "i64" if target in (torch.int64, torch.uint8) else "i32"
        )
        value = function.instruction(f"freeze {whole}", whole.element, whole.lanes)
        value = value if value.element == element else function.cast("trunc", value, element)
    else:
        extension = "zext" if source in _UNSIGNED else "sext"
        value = function.cast(extension if grows else "trunc", value, element)
    return rounded(value, target)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].function.intrinsic(name, *operands)


def _unsigned_comparison(predicate: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: left.function.compare(predicate, left, right)


def _extreme(ordinary: str) -> Callable[[Value, Value], Value]:
    """Zeros of opposite sign tie, as they do in eager."""

    def choose(left: Value, right: Value) -> Value:
        function = left.function
        choice = getattr(function, ordinary)
        if not right.text.startswith("%") and right.text.count("0x7ff8") == 0:
            return choice(right, left)  # against a constant, one instruction keeps the NaN
        return function.select(left.differs(left), left, choice(left, right))

    return choose


_Table: TypeAlias = dict[str, Callable[..., Value]]
_COMMON: _Table = {
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Value.equals,
    "ne": Value.differs,
    "where": lambda condition, *branches: condition.function.select(condition, *branches),
}
_FLOAT: _Table = _COMMON | {
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc")},
    **{name: getattr(mathematics, name) for name in ("log", "log1p", "log2", "log10")},
    **{name: getattr(mathematics, name) for name in ("exp", "expm1")},
    **{name: getattr(mathematics, name) for name in ("sin", "cos", "tanh", "sigmoid", "erf")},
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("nearbyint"),
    "rsqrt": lambda x: 1.0 / x.function.intrinsic("sqrt", x),
    "div": operator.truediv,
    "pow": lambda x, y: mathematics.library("pow", *x.function.unify(x, y)),
    "maximum": _extreme("maximum"),
    "minimum": _extreme("minimum"),
}
_SIGNED_INTEGER: _Table = _COMMON | {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "abs": lambda x: x.function.select(x < 0, -x, x),
    "quotient": operator.floordiv,
    "shift_right": operator.rshift,
    "maximum": _intrinsic("smax"),
    "minimum": _intrinsic("smin"),
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_UNSIGNED_INTEGER: _Table = _SIGNED_INTEGER | {
    **{name: _unsigned_comparison(f"u{name}") for name in ("lt", "le", "gt", "ge")},
    "abs": lambda x: x,
    "quotient": lambda x, y: x.function.binary("udiv", x, y),
    "shift_right": Value.shifted_right,
    "maximum": _intrinsic("umax"),
    "minimum": _intrinsic("umin"),
}
_BOOL: _Table = _UNSIGNED_INTEGER | {
    "add": operator.or_,
    "maximum": operator.or_,
    "minimum": operator.and_,
}
_NEVER_ROUNDS = {"where", "neg", "abs", "maximum", "minimum", "floor", "ceil", "trunc", "round"}


def operations(dtype: torch.dtype) -> _Table:
    """The elementwise prims that exist for operands of a dtype, without the final rounding."""
    if dtype.is_floating_point:
        return _FLOAT
    return {torch.bool: _BOOL, torch.uint8: _UNSIGNED_INTEGER}.get(dtype, _SIGNED_INTEGER)


def apply(name: str, dtype: torch.dtype, *operands: Value) -> Value:
    """An elementwise prim on operands of the given dtype."""
    result = operations(dtype)[name](*operands)
    return rounded(result, dtype) if result.is_float and name not in _NEVER_ROUNDS else result
