"""The proxies for numbers, and the questions that can be asked of any number."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from thunder_like.ir.numbers import polynomials
from thunder_like.ir.numbers.polynomials import UNBOUNDED, Bounds, Polynomial

if TYPE_CHECKING:
    from thunder_like.ir.numbers.environment import Environment


COMPARISONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le}
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
_MATH = "sqrt exp log log2 log10 log1p sin cos tan tanh floor ceil trunc pow fabs"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "neg": operator.neg,
    **{function.__name__: function for function in (abs, int, float, round, min, max)},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
}


class NumberProxy:
    """A number that is known only at run time. `text` is the Python that computes it."""

    environment: Environment
    hint: Any
    text: str
    variables: tuple[NumberProxy, ...]

    @property
    def name(self) -> str:
        return self.text

    @property
    def is_variable(self) -> bool:
        return self.variables[0] is self

    def __repr__(self) -> str:
        return self.text

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NumberProxy | numbers.Number) and self.environment.compare(
            "==", self, other
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return self.environment.compare("<", self, other)

    def __le__(self, other: Any) -> bool:
        return self.environment.compare("<=", self, other)

    def __gt__(self, other: Any) -> bool:
        return self.environment.compare("<", other, self)

    def __ge__(self, other: Any) -> bool:
        return self.environment.compare("<=", other, self)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        return float(specialize(self))

    def __int__(self) -> int:
        return int(specialize(self))

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return (
            -1 * self
            if isinstance(self, IntegerProxy)
            else self.environment.operation("neg", (self,))
        )

    def __abs__(self) -> Any:
        return self.environment.absolute(self)

    def __add__(self, other: Any) -> Any:
        return self.environment.arithmetic("+", self, other)

    def __radd__(self, other: Any) -> Any:
        return self.environment.arithmetic("+", other, self)

    def __sub__(self, other: Any) -> Any:
        return self.environment.arithmetic("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self.environment.arithmetic("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return self.environment.arithmetic("*", self, other)

    def __rmul__(self, other: Any) -> Any:
        return self.environment.arithmetic("*", other, self)

    def __truediv__(self, other: Any) -> Any:
        return self.environment.arithmetic("/", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self.environment.arithmetic("/", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self.environment.arithmetic("//", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.environment.arithmetic("//", other, self)

    def __mod__(self, other: Any) -> Any:
        return self.environment.arithmetic("%", self, other)

    def __rmod__(self, other: Any) -> Any:
        return self.environment.arithmetic("%", other, self)

    def __pow__(self, other: Any) -> Any:
        return self.environment.arithmetic("**", self, other)

    def __rpow__(self, other: Any) -> Any:
        return self.environment.arithmetic("**", other, self)


@dataclass(eq=False)
class Atom:
    """A variable, or an operation that polynomials cannot see into."""

    text: str
    hint: Any
    operation: str = ""
    operands: tuple[Any, ...] = ()
    bounds: Bounds = UNBOUNDED


class IntegerProxy(NumberProxy):
    """A polynomial over integer atoms. Build one with `Environment.integer` and arithmetic."""

    def __init__(self, environment: Environment, terms: Polynomial) -> None:
        self.environment, self.terms = environment, terms
        atoms = environment.atoms
        self.hint = sum(
            coefficient * math.prod(atoms[atom].hint for atom in monomial)
            for monomial, coefficient in terms.items()
        )
        self.text = _polynomial_text(terms, atoms)
        self.variables = _distinct(
            variable
            for monomial in terms
            for atom in monomial
            for variable in environment.atom_variables.get(atom, (self,))
        )

    def __index__(self) -> int:
        return int(self)


class FloatProxy(NumberProxy):
    """A float expression. It is never rearranged, since that would change its rounding."""

    def __init__(self, environment: Environment, atom: Atom) -> None:
        self.environment, self.atom = environment, atom
        self.hint, self.text = atom.hint, atom.text
        self.variables = variables_in(atom.operands) or (self,)


Size: TypeAlias = int | IntegerProxy
Number: TypeAlias = bool | int | float | complex | NumberProxy


def hint(value: Any) -> Any:
    """The value seen while tracing. It may steer a heuristic, but never a result."""
    return value.hint if isinstance(value, NumberProxy) else value


def specialize(value: Any) -> Any:
    """Return the plain number, and guard that it stays the same."""
    return value.environment.specialize(value) if isinstance(value, NumberProxy) else value


def current(value: Any) -> Any:
    return value.environment.current(value) if isinstance(value, NumberProxy) else value


def bounds(value: Size) -> Bounds:
    return value.environment.bounds(value) if isinstance(value, IntegerProxy) else (value, value)


def same(left: Any, right: Any) -> bool:
    """Whether two numbers, or two sequences of them, are known to be equal. Never guards."""
    if left is right:
        return True
    if type(left) is int and type(right) is int:
        return left == right
    if isinstance(left, (tuple, list)):
        return len(left) == len(right) and all(map(same, left, right))
    for value in (left, right):
        if isinstance(value, NumberProxy):
            return value.environment.settled("==", left, right) is True
    return bool(left == right)


def is_found(value: Any) -> bool:
    """Whether it depends on a tensor's values. See Note [Found numbers]."""
    if not (isinstance(value, NumberProxy) and value.environment.found):
        return False
    return not value.environment.found.keys().isdisjoint(variables_in([current(value)]))


def is_loose(value: Any) -> bool:
    """Whether it depends on a size that may be 0 or 1. Guards keep other sizes above that."""
    return isinstance(value, NumberProxy) and not value.environment.loose.isdisjoint(
        value.variables
    )


def variables_in(values: Iterable[Any]) -> tuple[NumberProxy, ...]:
    found = [
        variable
        for value in values
        if type(value) is not int and isinstance(value, NumberProxy)
        for variable in value.variables
    ]
    return _distinct(found) if found else ()


def source(value: Any) -> str:
    """Python source for a number."""
    if isinstance(value, complex):
        return f"complex({source(value.real)}, {source(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    return repr(value)


def is_number(value: Any) -> bool:
    return isinstance(value, NumberProxy) or type(value) in (bool, int, float)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | IntegerProxy)


def terms_of(value: Any) -> Polynomial:
    return value.terms if isinstance(value, IntegerProxy) else polynomials.constant(value)


def _distinct(variables: Iterable[NumberProxy]) -> tuple[NumberProxy, ...]:
    return tuple(dict.fromkeys(variables))


def _polynomial_text(terms: Polynomial, atoms: list[Atom]) -> str:
    text = ""
    for monomial in sorted(terms, key=lambda monomial: (-len(monomial), monomial)):
        coefficient = terms[monomial]
        alone = terms == {monomial: 1} and len(monomial) == 1
        factors = [
            f"({atom.text})" if atom.operation in OPERATORS and not alone else atom.text
            for atom in map(atoms.__getitem__, monomial)
        ]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" +") else f"-{text[3:]}"
