"""Transcendental functions on scalars and vectors.

For float32 they are inline minimax approximations, good to about three units in the last place,
with the C library's answers for NaN, the infinities and both zeros. float64 goes to a library.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

from thunder_like.executors.cpu.native import Kernel, Target
from thunder_like.executors.cpu.native.emitter import BITS, Function, Value
from thunder_like.executors.cpu.native.libraries import torch_symbol

# Coefficients, from the constant term up, of the function named in each comment.
# (expm1(r) - r) / r^2 for |r| <= log(2) / 2
_EXPM1 = (0.49999997, 0.166665435, 0.0416672006, 0.00836658012, 0.00138825097)
# (log1p(f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG1P = (-0.499999881, 0.333333254, -0.250015825, 0.200019762, -0.166090772, 0.141817793)
_LOG1P_TAIL = (-0.132429764, 0.129046902, -0.0762210861)
# The numerator and denominator of erf(x) / x in x^2, up to where erf(x) rounds to 1
_ERF = (1.12837911, 0.190407708, 0.0527488925, 0.00376567175, 0.000284884212, 2.05008087e-06)
_ERF_BELOW = (1.0, 0.502077162, 0.114109628, 0.0149693256, 0.00116254925, 3.80917263e-05)
_ERF_END = 3.92
# (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in r^2 for |r| <= pi / 4
_SIN = (-0.166666538, 0.00833213143, -0.000195108398)
_COS = (-0.5, 0.0416666158, -0.001388659, 2.4375071e-05)

# Each constant as a sum of parts, whose multiples can be subtracted one by one without loss.
_LOG_2 = (0.693359375, math.log(2) - 0.693359375)
_LOG10_2 = (0.301025390625, math.log10(2) - 0.301025390625)
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
# Adding this rounds to a whole number, which then stands in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_LARGEST_REDUCIBLE_ANGLE = 2e5


def _target_of(x: Value) -> Target:
    return cast(Kernel, x.function).target


def library(name: str, *operands: Value) -> Value:
    """A function of the C library, through the vector version in torch if there is one."""
    first = operands[0]
    function, single = first.function, first.element == "float"
    scalar_name = name + "f" * single
    if first.lanes == 1:
        return function.call(scalar_name, first.element, *operands)
    features = _target_of(first).features
    width = 512 if "avx512f" in features else 256 if "avx2" in features else 128
    lanes = width // BITS[first.element]
    vector_name = f"Sleef_{name}{'f' if single else 'd'}{lanes}_u10"
    if torch_symbol(vector_name):
        return _in_pieces(function, vector_name, lanes, operands)
    result = function.variable(first)
    with function.loop(0, first.lanes) as lane:
        value = function.call(
            scalar_name, first.element, *(function.extract(x, lane) for x in operands)
        )
        result.set(function.insert(result.get(), value, lane))
    return result.get()


def _in_pieces(function: Function, name: str, lanes: int, operands: Sequence[Value]) -> Value:
    total, pieces = operands[0].lanes, []
    for start in range(0, total, lanes):
        picks = [(start + lane) % total for lane in range(lanes)]
        parts = [function.shuffle(operand, None, picks) for operand in operands]
        pieces.append(function.call(name, parts[0].element, *parts, lanes=lanes))
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [function.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
    return function.shuffle(pieces[0], None, range(total))


def _single_precision(inline: Callable[[Value], Value]) -> Callable[[Value], Value]:
    @functools.wraps(inline)
    def choose(x: Value) -> Value:
        return inline(x) if x.element == "float" else library(inline.__name__, x)

    return choose


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.function.like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = x.function.fma(total, x, coefficient)
    return total


def _clamped(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    return x.function.minimum(high, x.function.maximum(low, x))


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """`n` and `q` such that exp(x) = 2^n (1 + q). Only the low bits of `n` count."""
    function = x.function
    rounded = function.fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = function.fma(n, -_LOG_2[1], function.fma(n, -_LOG_2[0], x))
    return function.bitcast(rounded, "i32"), function.fma(r * r, _polynomial(r, _EXPM1), r)


def _power_of_two(n: Value) -> Value:
    return n.function.bitcast((n + 127) << 23, "float")


@_single_precision
def exp(x: Value) -> Value:
    function = x.function
    n, q = _split_exponential(_clamped(x, -104.0, 89.0))
    # Scaling in two steps reaches subnormal results and infinity. Some processors are slow to
    # underflow, so the zeros that masked attention is full of are made exactly.
    half = n >> 1
    scale = _power_of_two(half)
    return function.fma(q, scale, scale) * function.select(
        x < -103.972, 0.0, _power_of_two(n - half)
    )


@_single_precision
def expm1(x: Value) -> Value:
    function = x.function
    n, q = _split_exponential(_clamped(x, -20.0, 89.0))
    half = _power_of_two(n - 1)
    return function.select(
        function.intrinsic("fabs", x) < 1e-10, x, function.fma(q, half, half - 0.5) * 2.0
    )


@_single_precision
def tanh(x: Value) -> Value:
    function = x.function
    size = function.minimum(10.0, function.intrinsic("fabs", x))
    n, q = _split_exponential(size + size)
    scale = _power_of_two(n)
    grown = function.fma(q, scale, scale - 1.0)
    return function.intrinsic("copysign", grown / (grown + 2.0), x)


def sigmoid(x: Value) -> Value:
    if x.element != "float":
        return 1.0 / (exp(-x) + 1.0)
    function = x.function
    n, q = _split_exponential(_clamped(-x, -20.0, 89.0))
    half = _power_of_two(n - 1)
    return 1.0 / function.fma(function.fma(q, half, half), 2.0, 1.0)


@_single_precision
def erf(x: Value) -> Value:
    function = x.function
    size, square = function.intrinsic("fabs", x), x * x
    ratio = size * _polynomial(square, _ERF) / _polynomial(square, _ERF_BELOW)
    return function.intrinsic(
        "copysign", function.select(size > _ERF_END, 1.0, function.minimum(1.0, ratio)), x
    )


def _split_logarithm(x: Value) -> tuple[Value, Value]:
    """A whole number `e` and a small `m` such that log(x) = e log(2) + m, for positive `x`."""
    function = x.function
    subnormal = x < 2.0**-126
    bits = function.bitcast(function.select(subnormal, x * 2.0**24, x), "i32")
    e = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    fraction = function.bitcast(bits - (e << 23), "float") - 1.0
    m = function.fma(fraction * fraction, _polynomial(fraction, _LOG1P + _LOG1P_TAIL), fraction)
    return function.cast("sitofp", function.select(subnormal, e - 24, e), "float"), m


def _within_domain(x: Value, logarithm: Value) -> Value:
    function = x.function
    below = function.select(x.equals(0.0), function.like(-math.inf, x), math.nan)
    return function.select(x > 0.0, function.select(x < math.inf, logarithm, x), below)


@_single_precision
def log(x: Value) -> Value:
    e, m = _split_logarithm(x)
    return _within_domain(x, x.function.fma(e, _LOG_2[0], x.function.fma(e, _LOG_2[1], m)))


@_single_precision
def log2(x: Value) -> Value:
    e, m = _split_logarithm(x)
    return _within_domain(x, x.function.fma(m, 1 / math.log(2), e))


@_single_precision
def log10(x: Value) -> Value:
    """Exact for the powers of ten, which a multiple of `log2` is not. Programs count digits so."""
    e, m = _split_logarithm(x)
    small = x.function.fma(e, _LOG10_2[1], m * math.log10(math.e))
    return _within_domain(x, x.function.fma(e, _LOG10_2[0], small))


@_single_precision
def log1p(x: Value) -> Value:
    function, total = x.function, x + 1.0
    lost = function.select((total > 0.0) & (total < 2.0**24), (x - (total - 1.0)) / total, 0.0)
    return function.select(total.equals(1.0), x, log(total) + lost)


@_single_precision
def sin(x: Value) -> Value:
    return x.function.select(x.equals(0.0), x, _sine(x, 0, "sin"))


@_single_precision
def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    function = x.function
    if not _target_of(x).has_fma:  # which is what makes the reduction exact
        return library(name, x)
    rounded = function.fma(x, 2 / math.pi, _ROUNDER)
    n, r = rounded - _ROUNDER, x
    for part in _HALF_PI:
        r = function.fma(n, -part, r)
    quadrant = function.bitcast(rounded, "i32") + quarter_turns
    square = r * r
    sine = function.fma(r * square, _polynomial(square, _SIN), r)
    size = function.select((quadrant & 1).equals(0), sine, _polynomial(square, (1.0, *_COS)))
    result = function.variable(
        function.bitcast(function.bitcast(size, "i32") ^ ((quadrant & 2) << 30), "float")
    )
    huge = function.intrinsic("fabs", x) > _LARGEST_REDUCIBLE_ANGLE
    with function.when(function.any(huge), is_rare=True):
        result.set(function.select(huge, library(name, x), result.get()))
    return result.get()
