"""The elementwise prims as Triton expressions, with eager's rounding, NaNs and signed zeros."""

import math
from typing import Any

import torch

from thunder_like.fusion.expressions import COMPARISONS
from thunder_like.ops.dtypes import HALVES

# Each dtype's name in a kernel, and in its signature.
TYPES = {
    torch.bool: ("tl.int1", "i1"),
    torch.uint8: ("tl.uint8", "u8"),
    torch.int8: ("tl.int8", "i8"),
    torch.int16: ("tl.int16", "i16"),
    torch.int32: ("tl.int32", "i32"),
    torch.int64: ("tl.int64", "i64"),
    torch.bfloat16: ("tl.bfloat16", "bf16"),
    torch.float16: ("tl.float16", "fp16"),
    torch.float32: ("tl.float32", "fp32"),
    torch.float64: ("tl.float64", "fp64"),
}

# What every kernel may call. Triton's own maximum and minimum ignore a NaN.
PRELUDE = """\
@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
"""

_SIGNS = dict(zip(COMPARISONS, ("==", "!=", "<", "<=", ">", ">="), strict=True))
_SIGNS |= {"add": "+", "sub": "-", "mul": "*"}
_COMMON = {name: f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()}
_COMMON |= {"where": "tl.where({}, {}, {})", "abs": "tl.abs({})"}
# Triton's own versions of these are the hardware's approximations. Eager calls this library too.
LIBRARY = "rsqrt exp expm1 log log1p log2 log10 sin cos tanh erf trunc".split()  # noqa: SIM905
_FLOAT64 = _COMMON | {
    **{name: f"libdevice.{name}({{}})" for name in LIBRARY},
    **{name: f"tl.{name}({{}})" for name in ("floor", "ceil", "sqrt")},
    "round": "libdevice.nearbyint({})",
    "pow": "libdevice.pow({}, {})",
    "neg": "{} * -1",  # Triton's `-x` is `0 - x`, which loses the sign of a zero
    "div": "{} / {}",
    "sigmoid": "1 / (1 + libdevice.exp(-{}))",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
}
_FLOAT32 = _FLOAT64 | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_INTEGER = _COMMON | {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{}"),
    "neg": "-{}",
    "quotient": "{} // {}",  # Triton rounds toward zero, as the prim does
    "shift_right": "{} >> {}",
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
    "bitwise_not": "~{}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
}
_BOOL = _INTEGER | dict.fromkeys(("add", "maximum"), "{} | {}")
_BOOL |= dict.fromkeys(("mul", "minimum"), "{} & {}") | {"abs": "{}", "bitwise_not": "{} == 0"}


def operations(dtype: torch.dtype) -> dict[str, str]:
    """The templates of the prims that exist for operands of a dtype."""
    if dtype.is_floating_point:
        return _FLOAT64 if dtype == torch.float64 else _FLOAT32
    return _BOOL if dtype == torch.bool else _INTEGER


def apply(name: str, dtype: torch.dtype, *operands: str) -> str:
    if dtype not in HALVES or name == "where":
        return operations(dtype)[name].format(*operands)
    result = _FLOAT32[name].format(*(f"{x}.to(tl.float32)" for x in operands))
    return result if name in COMPARISONS else f"({result}).to({TYPES[dtype][0]})"


def convert(value: str, source: torch.dtype, target: torch.dtype) -> str:
    """By the same steps as in C++, which decide the rounding and what a large value wraps to."""
    steps = [torch.float32] if source in HALVES or target in HALVES else []
    if source.is_floating_point and target in (torch.uint8, torch.int8, torch.int16):
        steps.append(torch.int64 if target == torch.uint8 else torch.int32)
    for step in dict.fromkeys([*steps, target]):
        if step != source:
            value += " != 0" if step == torch.bool else f".to({TYPES[step][0]})"
    return value


def as_dtype(value: Any, dtype: torch.dtype) -> Any:
    """The Python number that a tensor of the dtype would hold."""
    wide = torch.float64 if isinstance(value, float) or dtype.is_floating_point else torch.int64
    return torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()


def literal(value: Any, dtype: torch.dtype) -> str | None:
    """The bare number, if Triton reads it as that dtype beside a tensor of it."""
    if dtype == torch.float32:
        is_usual = 2**-126 <= abs(value) < math.inf or repr(value) == "0.0"
        return repr(value) if is_usual else None
    return repr(value) if dtype in (torch.int32, torch.int64) and abs(value) < 2**31 else None


def constant(value: Any, dtype: torch.dtype) -> str:
    if dtype in HALVES:
        return convert(constant(value, torch.float32), torch.float32, dtype)
    if repr(value) == "-0.0":  # Triton makes every zero positive
        return f"{constant(0.0, dtype)} * -1"
    text = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full([], {text}, {TYPES[dtype][0]})"


def identity(combine: str, dtype: torch.dtype) -> Any:
    """The value that a reduction ignores."""
    if combine == "add":
        return as_dtype(0, dtype)
    if dtype.is_floating_point:
        return -math.inf if combine == "maximum" else math.inf
    return torch.iinfo(dtype).min if combine == "maximum" else torch.iinfo(dtype).max


def reduce(combine: str, dtype: torch.dtype, tile: str, dim: int) -> str:
    if combine != "add" and dtype.is_floating_point:
        return f"tl.reduce({tile}, {dim}, {combine}, keep_dims=True)"
    function = {"add": "sum", "maximum": "max", "minimum": "min"}[combine]
    result = f"tl.{function}({tile}, {dim}, keep_dims=True)"
    return result if dtype.itemsize >= 4 else f"{result}.to({TYPES[dtype][0]})"
