"""Symbolic integers and floats.

Note [Comparing numbers]
Proxies behave like the numbers they stand for. `==`, `<`, `bool()` and `int()` answer from the
value seen while tracing (the hint) and leave a guard, unless bounds already settle the question.
Once the guards are written the environment is sealed, and an unsettled question raises
`SealedError`. Code that only wants to optimise asks `same` or `bounds`, which never guard.
Equal expressions are one object, so proxies can be dictionary keys.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from thunder_like.ir import polynomials
from thunder_like.ir.polynomials import UNBOUNDED, Bounds, Polynomial

# Python cannot parse deeper expressions, and shared subexpressions would print exponentially.
_LONGEST_EXPRESSION = 1000


class SealedError(RuntimeError):
    """A question about a symbolic number needed a guard after the guards were written."""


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

    def __hash__(self) -> int:
        return id(self) >> 4

    def __eq__(self, other: object) -> bool:
        return _is_number(other) and self.environment.compare("==", self, other)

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
        return -1 * self if isinstance(self, IntegerProxy) else apply("neg", self)

    def __abs__(self) -> Any:
        return maximum(self, -self) if isinstance(self, IntegerProxy) else apply("abs", self)

    def __add__(self, other: Any) -> Any:
        return _arithmetic("+", self, other)

    def __radd__(self, other: Any) -> Any:
        return _arithmetic("+", other, self)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic("*", self, other)

    def __rmul__(self, other: Any) -> Any:
        return _arithmetic("*", other, self)

    def __truediv__(self, other: Any) -> Any:
        return _arithmetic("/", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _arithmetic("/", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _arithmetic("//", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _arithmetic("//", other, self)

    def __mod__(self, other: Any) -> Any:
        return _arithmetic("%", self, other)

    def __rmod__(self, other: Any) -> Any:
        return _arithmetic("%", other, self)

    def __pow__(self, other: Any) -> Any:
        return _arithmetic("**", self, other)

    def __rpow__(self, other: Any) -> Any:
        return _arithmetic("**", other, self)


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

COMPARISONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le}
_OPERATORS: dict[str, Callable[..., Any]] = {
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
    **_OPERATORS,
    "neg": operator.neg,
    **{function.__name__: function for function in (abs, int, float, round, min, max)},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
}
_TOTAL = {"+", "-", "*", "neg", "abs", "min", "max", "float", "&", "|", "^"}


class Environment:
    """The symbolic numbers of one compilation, and what has been assumed about them."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.atom_variables: dict[int, tuple[NumberProxy, ...]] = {}
        self.guards: dict[str, Any] = {}  # Python conditions, in order, each with its location
        self.locate: Callable[[], Any] = lambda: None
        self.sealed = False
        self._interned: dict[Any, Any] = {}
        self._known_bounds: dict[IntegerProxy, Bounds] = {}
        self._answers: dict[Any, bool] = {}
        self._replacements: dict[NumberProxy, Any] = {}

    def integer(self, name: str, hint: int, lower: float = -math.inf) -> IntegerProxy:
        """Make a variable. The caller guards the bound."""
        return self._integer_atom(Atom(name, hint, bounds=(lower, math.inf)))

    def float(self, name: str, hint: Any) -> FloatProxy:
        return FloatProxy(self, Atom(name, hint))

    def polynomial(self, terms: Polynomial) -> Any:
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._interned:
            self._interned[key] = IntegerProxy(self, terms)
        return self._interned[key]

    def operation(self, name: str, operands: tuple[Any, ...], known: Bounds | None = None) -> Any:
        """Return the opaque expression `name(*operands)`. `known` bounds mean it cannot fail."""
        text = _operation_text(name, operands)
        if text in self._interned:
            return self._interned[text]
        value = FUNCTIONS[name](*map(hint, operands))
        if len(text) > _LONGEST_EXPRESSION or type(value) not in (int, float):
            return FUNCTIONS[name](*map(specialize, operands))
        if known is None and name not in _TOTAL:
            # Evaluating it among the guards turns a domain error or an overflow into a miss.
            self._guard(f"type({text}) is {type(value).__name__}")
        atom = Atom(text, value, name, operands, known or UNBOUNDED)
        proxy = self._integer_atom(atom) if type(value) is int else FloatProxy(self, atom)
        self._interned[text] = proxy
        return proxy

    def current(self, value: Any) -> Any:
        """Rewrite a number with the equalities that guards have established."""
        if not isinstance(value, NumberProxy) or not any(
            variable in self._replacements for variable in value.variables
        ):
            return value
        if value.is_variable:
            return self.current(self._replacements[value])
        if isinstance(value, FloatProxy):
            return self._reevaluate(value.atom)
        return sum(
            coefficient * math.prod(map(self._current_atom, monomial))
            for monomial, coefficient in _terms(value).items()
        )

    def bounds(self, value: Size) -> Bounds:
        value = self.current(value)
        if not isinstance(value, IntegerProxy):
            return value, value
        terms, scale, shift = polynomials.normalize(value.terms)
        known = polynomials.intersect(
            polynomials.bounds(terms, lambda atom: self.atoms[atom].bounds),
            self._known_bounds.get(self.polynomial(terms), UNBOUNDED),
        )
        low, high = polynomials.multiply_bounds(known, (scale, scale))
        return low + shift, high + shift

    def settled(self, relation: str, left: Any, right: Any) -> bool | None:
        """Answer a comparison without a new guard, or return None."""
        left, right = self.current(left), self.current(right)
        if not isinstance(left, NumberProxy) and not isinstance(right, NumberProxy):
            return bool(COMPARISONS[relation](left, right))
        if not (_is_integer(left) and _is_integer(right)):
            return self._answers.get((relation, source(left), source(right)))
        difference = right - left - (relation == "<")
        low, high = self.bounds(difference)
        if relation != "==":
            return True if low >= 0 else False if high < 0 else None
        if low == high or low > 0 or high < 0:
            return low == high == 0
        _, scale, shift = polynomials.normalize(difference.terms)
        return False if shift % scale else self._answers.get(difference)

    def compare(self, relation: str, left: Any, right: Any) -> bool:
        """See Note [Comparing numbers]."""
        if not (_is_number(left) and _is_number(right)):
            raise TypeError(f"cannot compare {left!r} with {right!r}")
        answer = self.settled(relation, left, right)
        if answer is not None:
            return answer
        left, right = self.current(left), self.current(right)
        answer = bool(COMPARISONS[relation](hint(left), hint(right)))
        condition = f"{source(left)} {relation} {source(right)}"
        self._guard(condition if answer else f"not {condition}")
        if not (_is_integer(left) and _is_integer(right)):
            self._answers[relation, source(left), source(right)] = answer
        elif relation == "==":
            self._learn_equality(right - left, answer)
        else:
            difference = right - left - (relation == "<")
            self._narrow(difference, (0, math.inf) if answer else (-math.inf, -1))
        return answer

    def specialize(self, value: NumberProxy) -> Any:
        if isinstance(value, IntegerProxy):
            self.compare("==", value, value.hint)
        elif isinstance(value := self.current(value), FloatProxy):
            # `==` would confuse the two zeros and never accept a NaN.
            self._guard(f"({value.text}).hex() == {value.hint.hex()!r}")
            if value.is_variable:
                self._replacements[value] = value.hint
        return hint(value)

    def _guard(self, condition: str) -> None:
        if condition not in self.guards:
            if self.sealed:
                raise SealedError(f"`{condition}` is not known, and it is too late to guard it")
            self.guards[condition] = self.locate()

    def _integer_atom(self, atom: Atom) -> IntegerProxy:
        number = len(self.atoms)
        self.atoms.append(atom)
        if atom.operation:
            self.atom_variables[number] = variables_in(atom.operands)
        proxy: IntegerProxy = self.polynomial({(number,): 1})
        self.atom_variables[number] = proxy.variables
        return proxy

    def _current_atom(self, number: int) -> Any:
        atom = self.atoms[number]
        if atom.operation:
            return self._reevaluate(atom)
        return self.current(self.atom_variables[number][0])

    def _reevaluate(self, atom: Atom) -> Any:
        """The rewritten operation has the old one's value, so it needs no guard of its own."""
        operands = tuple(map(self.current, atom.operands))
        if not variables_in(operands):
            return FUNCTIONS[atom.operation](*operands)
        if all(map(_is_integer, operands)):
            if atom.operation in ("//", "%"):
                return _divide(self, atom.operation, *operands)
            if atom.operation in ("min", "max"):
                return _extreme(atom.operation, *operands)
        return self.operation(atom.operation, operands, atom.bounds)

    def _narrow(self, value: Size, limits: Bounds) -> None:
        if not isinstance(value, IntegerProxy):
            return
        terms, scale, shift = polynomials.normalize(value.terms)
        low, high = (limit - shift for limit in limits)
        if scale < 0:
            low, high, scale = -high, -low, -scale
        limits = -_floor_divide(-low, scale), _floor_divide(high, scale)
        core = self.polynomial(terms)
        self._known_bounds[core] = polynomials.intersect(limits, self.bounds(core))
        (monomial, *others) = terms
        if len(monomial) == 1 and not others:
            self.atoms[monomial[0]].bounds = self._known_bounds[core]

    def _learn_equality(self, difference: IntegerProxy, equal: bool) -> None:
        if not equal:
            self._answers[difference] = self._answers[-difference] = False
            low, high = self.bounds(difference)
            self._narrow(difference, (low + (low == 0), high - (high == 0)))
            return
        terms, scale, shift = polynomials.normalize(difference.terms)
        zero = self.polynomial(terms) + shift // scale
        for variable in sorted(zero.variables, key=self._age, reverse=True):
            sign = isinstance(variable, IntegerProxy) and terms.get(next(iter(variable.terms)))
            if sign in (1, -1):
                replacement = variable - sign * zero
                if not any(other is variable for other in variables_in([replacement])):
                    self._narrow(replacement, self.bounds(variable))  # type: ignore[arg-type]
                    self._replacements[variable] = replacement
                    return
        self._narrow(difference, (0, 0))

    @staticmethod
    def _age(variable: NumberProxy) -> tuple[int, ...]:
        return next(iter(variable.terms)) if isinstance(variable, IntegerProxy) else ()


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
    if isinstance(left, tuple | list):
        return len(left) == len(right) and all(map(same, left, right))
    for value in (left, right):
        if isinstance(value, NumberProxy):
            return value.environment.settled("==", left, right) is True
    return bool(left == right)


def minimum(left: Size, right: Size) -> Any:
    return _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Any:
    return _extreme("max", left, right)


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


def variables_in(values: Iterable[Any]) -> tuple[NumberProxy, ...]:
    return _distinct(
        variable
        for value in values
        if isinstance(value, NumberProxy)
        for variable in value.variables
    )


def source(value: Any) -> str:
    """Python source for a number."""
    if isinstance(value, complex):
        return f"complex({source(value.real)}, {source(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    return repr(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, NumberProxy) or type(value) in (bool, int, float)


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | IntegerProxy)


def _terms(value: Any) -> Polynomial:
    return value.terms if isinstance(value, IntegerProxy) else polynomials.constant(value)


def _distinct(variables: Iterable[NumberProxy]) -> tuple[NumberProxy, ...]:
    return tuple(dict.fromkeys(variables))


def _floor_divide(bound: float, divisor: float) -> float:
    return bound if abs(bound) == math.inf else bound // divisor


def _arithmetic(name: str, left: Any, right: Any) -> Any:
    if not (_is_number(left) and _is_number(right)):
        return NotImplemented
    environment = (left if isinstance(left, NumberProxy) else right).environment
    if _is_integer(left) and _is_integer(right):
        if name in ("+", "-"):
            sign = 1 if name == "+" else -1
            return environment.polynomial(polynomials.add(_terms(left), _terms(right), sign))
        if name == "*":
            return environment.polynomial(polynomials.multiply(_terms(left), _terms(right)))
        if name == "**" and isinstance(right, int) and 0 <= right <= 8:
            return math.prod([left] * right)
        if name in ("//", "%"):
            if right == 0:
                raise ZeroDivisionError("integer division or modulo by zero")
            return _divide(environment, name, environment.current(left), environment.current(right))
    if name == "/" and not isinstance(right, NumberProxy):
        return environment.operation(name, (left, right), UNBOUNDED)
    return environment.operation(name, (left, right))


def _divide(environment: Environment, name: str, left: Any, right: Any) -> Any:
    """Floor division or modulo by a divisor that is known not to be zero."""
    if isinstance(left, int) and isinstance(right, int):
        return FUNCTIONS[name](left, right)
    whole, rest = map(environment.polynomial, polynomials.divide(_terms(left), _terms(right)))
    if isinstance(right, int):
        carry = _terms(rest).get((), 0) // right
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
        limits = (_floor_divide(low, right), _floor_divide(high, right))
    else:
        limits = (min(low, 0), max(high, 0))
    remaining = environment.operation(name, (rest, right), limits)
    return whole + remaining if name == "//" else remaining


def _extreme(name: str, left: Any, right: Any) -> Any:
    low, high = bounds(left - right)
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (name == "max") else right
    choose = FUNCTIONS[name]
    lower, upper = map(choose, bounds(left), bounds(right))
    environment = (left if isinstance(left, NumberProxy) else right).environment
    return environment.operation(name, (left, right), (lower, upper))


def _operation_text(name: str, operands: tuple[Any, ...]) -> str:
    texts = [source(operand) for operand in operands]
    if name not in _OPERATORS and name != "neg":
        return f"{name}({', '.join(texts)})"
    texts = [text if text.replace(".", "").isalnum() else f"({text})" for text in texts]
    return f"-{texts[0]}" if name == "neg" else f" {name} ".join(texts)


def _polynomial_text(terms: Polynomial, atoms: list[Atom]) -> str:
    text = ""
    for monomial in sorted(terms, key=lambda monomial: (-len(monomial), monomial)):
        coefficient = terms[monomial]
        alone = terms == {monomial: 1} and len(monomial) == 1
        factors = [
            f"({atom.text})" if atom.operation in _OPERATORS and not alone else atom.text
            for atom in map(atoms.__getitem__, monomial)
        ]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" +") else f"-{text[3:]}"
