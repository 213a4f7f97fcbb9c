"""Integer polynomials over opaque atoms: the algebra behind `IntegerProxy`.

A polynomial maps monomials to non-zero coefficients. A monomial is a sorted tuple of atom
numbers, with repeats for powers; the empty one is the constant term.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable

Monomial = tuple[int, ...]
Polynomial = dict[Monomial, int]
Bounds = tuple[float, float]  # inclusive; each end is an int or an infinity

UNBOUNDED: Bounds = (-math.inf, math.inf)


def constant(value: int) -> Polynomial:
    return {(): int(value)} if value else {}


def add(left: Polynomial, right: Polynomial, scale: int = 1) -> Polynomial:
    """Return `left + scale * right`."""
    total = dict(left)
    for monomial, coefficient in right.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for first, first_coefficient in left.items():
        for second, second_coefficient in right.items():
            monomial = tuple(sorted(first + second))
            total[monomial] = total.get(monomial, 0) + first_coefficient * second_coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def degree_order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Return a quotient and a rest with `dividend == quotient * divisor + rest`."""
    leading = max(divisor, key=degree_order)
    quotient: Polynomial = {}
    rest: Polynomial = {}
    while dividend:
        monomial = max(dividend, key=degree_order)
        factors = list(monomial)
        if dividend[monomial] % divisor[leading] == 0 and all(
            monomial.count(atom) >= leading.count(atom) for atom in leading
        ):
            for atom in leading:
                factors.remove(atom)
            term = {tuple(factors): dividend[monomial] // divisor[leading]}
            quotient = add(quotient, term)
            dividend = add(dividend, multiply(term, divisor), -1)
        else:
            rest[monomial] = dividend[monomial]
            dividend = add(dividend, {monomial: dividend[monomial]}, -1)
    return quotient, rest


def normalize(polynomial: Polynomial) -> tuple[Polynomial, int, int]:
    """Write a non-constant polynomial as `core * scale + shift`. Multiples share a core."""
    terms = {monomial: coefficient for monomial, coefficient in polynomial.items() if monomial}
    scale = math.gcd(*terms.values())
    if terms[max(terms, key=degree_order)] < 0:
        scale = -scale
    core = {monomial: coefficient // scale for monomial, coefficient in terms.items()}
    return core, scale, polynomial.get((), 0)


def cancel(
    left: Polynomial, right: Polynomial, is_positive: Callable[[int], bool]
) -> tuple[Polynomial, Polynomial]:
    """Divide two polynomials by the positive factors that all of their terms have."""
    shared = functools.reduce(operator.and_, map(Counter, (*left, *right)))
    monomial = tuple(sorted(filter(is_positive, shared.elements())))
    factor = {monomial: math.gcd(*left.values(), *right.values())}
    return divide(left, factor)[0], divide(right, factor)[0]


def multiply_bounds(left: Bounds, right: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def intersect(left: Bounds, right: Bounds) -> Bounds:
    return max(left[0], right[0]), min(left[1], right[1])


def bounds(polynomial: Polynomial, atom_bounds: Callable[[int], Bounds]) -> Bounds:
    """Bound a polynomial, given bounds for its atoms.

    Intervals alone cannot show that `s0 * s1 - s0` is positive, which comparing strides needs.
    Measuring each atom from its lower bound cancels such terms first.
    """
    ranges = {atom: atom_bounds(atom) for monomial in polynomial for atom in monomial}
    plain = _interval(polynomial, ranges)
    if all(len(monomial) < 2 for monomial in polynomial):
        return plain
    origins = {atom: 0 if low == -math.inf else int(low) for atom, (low, _) in ranges.items()}
    shifted: Polynomial = {}
    for monomial, coefficient in polynomial.items():
        term = constant(coefficient)
        for atom in monomial:
            term = multiply(term, add({(atom,): 1}, constant(origins[atom])))
        shifted = add(shifted, term)
    ranges = {
        atom: (low - origins[atom], high - origins[atom]) for atom, (low, high) in ranges.items()
    }
    return intersect(plain, _interval(shifted, ranges))


def _interval(polynomial: Polynomial, ranges: dict[int, Bounds]) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in polynomial.items():
        term: Bounds = (coefficient, coefficient)
        for atom in monomial:
            term = multiply_bounds(term, ranges[atom])
        low, high = low + term[0], high + term[1]
    return low, high
