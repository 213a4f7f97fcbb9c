"""Arithmetic on number proxies, with the simplifications that bounds allow."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from thunder_like.ir.numbers import polynomials
from thunder_like.ir.numbers.polynomials import UNBOUNDED
from thunder_like.ir.numbers.values import (
    FUNCTIONS,
    IntegerProxy,
    NumberProxy,
    Size,
    bounds,
    hint,
    is_integer,
    is_number,
    same,
    terms_of,
)

if TYPE_CHECKING:
    from thunder_like.ir.numbers.environment import Environment


def minimum(left: Size, right: Size) -> Any:
    return extreme("min", left, right)


def maximum(left: Size, right: Size) -> Any:
    return extreme("max", left, right)


def apply(name: str, *operands: Any) -> Any:
    """Apply one of `FUNCTIONS`, keeping the result symbolic."""
    proxies = [operand for operand in operands if isinstance(operand, NumberProxy)]
    if not proxies:
        return FUNCTIONS[name](*operands)
    if len(operands) == 1:
        whole = name in ("int", "round", "math.floor", "math.ceil", "math.trunc")
        if whole if isinstance(operands[0], IntegerProxy) else name == "float":
            return operands[0]
    if name in ("min", "max") and len({type(hint(operand)) for operand in operands}) > 1:
        return FUNCTIONS[name](*operands)  # the winner decides the type, so guard on which wins
    return proxies[0].environment.operation(name, operands)


def floor_bound(bound: float, divisor: float) -> float:
    return bound if abs(bound) == math.inf else bound // divisor


def binary(name: str, left: Any, right: Any) -> Any:
    if not (is_number(left) and is_number(right)):
        return NotImplemented
    environment = (left if isinstance(left, NumberProxy) else right).environment
    if is_integer(left) and is_integer(right):
        if name in ("+", "-"):
            sign = 1 if name == "+" else -1
            return environment.polynomial(polynomials.add(terms_of(left), terms_of(right), sign))
        if name == "*":
            return environment.polynomial(polynomials.multiply(terms_of(left), terms_of(right)))
        if name == "**" and isinstance(right, int) and 0 <= right <= 8:
            return math.prod([left] * right)
        if name in ("//", "%"):
            if right == 0:
                raise ZeroDivisionError("integer division or modulo by zero")
            return divide(environment, name, environment.current(left), environment.current(right))
    if name == "/" and not isinstance(right, NumberProxy):
        return environment.operation(name, (left, right), UNBOUNDED)
    return environment.operation(name, (left, right))


def divide(environment: Environment, name: str, left: Any, right: Any) -> Any:
    """Floor division or modulo by a divisor that is known not to be zero."""
    if isinstance(left, int) and isinstance(right, int):
        return FUNCTIONS[name](left, right)
    if bounds(left)[0] >= 0 and bounds(right - left)[0] > 0:
        return 0 if name == "//" else left
    if name == "//" and isinstance(right, int) and right > 0:
        for monomial, coefficient in terms_of(left).items():
            atom = (
                environment.atoms[monomial[0]] if (len(monomial), coefficient) == (1, 1) else None
            )
            if atom and atom.operation == "//" and _is_positive_constant(atom.operands[1]):
                inner, divisor = atom.operands  # as when strided layers follow one another
                others = left - environment.polynomial({monomial: 1})
                if is_integer(inner):
                    return divide(environment, name, inner + others * divisor, divisor * right)
    whole, rest = map(environment.polynomial, polynomials.divide(terms_of(left), terms_of(right)))
    if isinstance(right, int):
        carry = terms_of(rest).get((), 0) // right
        whole, rest = whole + carry, rest - carry * right
    low, high = bounds(rest)
    smallest, largest = bounds(right)
    if same(rest, 0) or (isinstance(rest, int) and isinstance(right, int)):
        return whole if name == "//" else rest
    if low >= 0 and bounds(right - rest)[0] > 0:
        return whole if name == "//" else rest
    if smallest <= 0:
        limits = UNBOUNDED
    elif name == "%":
        limits = (0, largest - 1)
    elif isinstance(right, int):
        limits = (floor_bound(low, right), floor_bound(high, right))
    else:
        limits = (min(low, 0), max(high, 0))
    remaining = environment.operation(name, (rest, right), limits)
    return whole + remaining if name == "//" else remaining


def _is_positive_constant(value: Any) -> bool:
    return type(value) is int and value > 0


def extreme(name: str, left: Any, right: Any) -> Any:
    low, high = bounds(left - right)
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (name == "max") else right
    choose = FUNCTIONS[name]
    lower, upper = map(choose, bounds(left), bounds(right))
    environment = (left if isinstance(left, NumberProxy) else right).environment
    return environment.operation(name, (left, right), (lower, upper))
