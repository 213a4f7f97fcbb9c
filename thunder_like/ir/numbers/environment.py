"""What is known about symbolic numbers, and the guards that it rests on."""

from __future__ import annotations

import contextlib
import contextvars
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from thunder_like.ir.numbers import arithmetic, polynomials
from thunder_like.ir.numbers.polynomials import UNBOUNDED, Bounds, Polynomial
from thunder_like.ir.numbers.values import (
    COMPARISONS,
    FUNCTIONS,
    OPERATORS,
    Atom,
    FloatProxy,
    IntegerProxy,
    NumberProxy,
    Size,
    hint,
    is_integer,
    is_number,
    source,
    specialize,
    terms_of,
    variables_in,
)

# Python cannot parse deeper expressions, and shared subexpressions would print exponentially.
_LONGEST_EXPRESSION = 1000
_OPPOSITES = {"==": "!=", "<": ">=", "<=": ">"}
_TOTAL = {"+", "-", "*", "neg", "abs", "min", "max", "float", "&", "|", "^"}


class SealedError(RuntimeError):
    """A question about a symbolic number needed a guard after the guards were written."""


_are_sizes_usual = contextvars.ContextVar("are_sizes_usual", default=False)


@contextlib.contextmanager
def usual_sizes() -> Iterator[None]:
    """Inside, a loose size compares as if it were 2 or more, and that leaves no guard or check.

    It is for questions of layout, where the usual answer is right for sizes 0 and 1 too.
    """
    token = _are_sizes_usual.set(True)
    try:
        yield
    finally:
        _are_sizes_usual.reset(token)


class Environment:
    """The symbolic numbers of one compilation, and what has been assumed about them."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.atom_variables: dict[int, tuple[NumberProxy, ...]] = {}
        self.guards: dict[str, Any] = {}  # Python conditions, in order, each with its location
        # See Note [Found numbers]. The variables are in order, and checks are like guards.
        self.found: dict[NumberProxy, None] = {}
        self.checks: dict[str, None] = {}
        self.loose: set[NumberProxy] = set()  # the variables that may be sizes of 0 or 1
        self.locate: Callable[[], Any] = lambda: None
        self.sealed = False
        self.restless: set[NumberProxy] = set()  # variables; see Note [Restless numbers]
        self.before_fixing: Callable[[NumberProxy], None] = lambda value: None
        self.sizes: set[NumberProxy] = set()
        self._found_names: set[str] = set()
        self._interned: dict[Any, Any] = {}
        self._known_bounds: dict[IntegerProxy, Bounds] = {}
        self._answers: dict[Any, bool] = {}
        self._replacements: dict[NumberProxy, Any] = {}
        # Torch asks the same few things about sizes for every tensor that it makes.
        self._results: dict[Any, Size] = {}
        self._verdicts: dict[Any, bool | None] = {}  # since the last guard

    def integer(self, name: str, hint: int, lower: float = -math.inf) -> IntegerProxy:
        """Make a variable. One with a bound, which the caller guards, is a size or a stride."""
        variable = self._integer_atom(Atom(name, hint, bounds=(lower, math.inf)))
        if lower > -math.inf:
            self.sizes.add(variable)
        if -math.inf < lower < 2:
            self.loose.add(variable)
        return variable

    def float(self, name: str, hint: Any) -> FloatProxy:
        return FloatProxy(self, Atom(name, hint))

    def find(self, name: str, hint: Any, limits: Bounds = UNBOUNDED) -> NumberProxy:
        """Make a variable that a line of the trace defines."""
        atom = Atom(name, hint, bounds=limits)
        variable = self._integer_atom(atom) if type(hint) is int else FloatProxy(self, atom)
        self.found[variable] = None
        self.loose.add(variable)
        self.restless.add(variable)
        self._found_names.add(name)
        return variable

    def mentions_found(self, text: str) -> bool:
        return bool(self.found) and not self._found_names.isdisjoint(re.findall(r"\w+", text))

    def assumptions(self) -> list[Any]:
        """All that is known of the numbers follows from these: variables' bounds, and guards."""
        variables = [(x.text, x.bounds) for x in self.atoms if not x.operation]
        return [*variables, *self.guards, *self.checks]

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
        # Once sealed it is too late to specialize, and executors add only a level or two.
        is_too_long = len(text) > _LONGEST_EXPRESSION and not self.sealed
        if is_too_long or type(value) not in (int, float):
            return FUNCTIONS[name](*map(specialize, operands))
        if known is None and name not in _TOTAL:
            # Evaluating it among the guards turns a domain error or an overflow into a miss.
            self._guard(f"type({text}) is {type(value).__name__}")
        atom = Atom(text, value, name, operands, known or UNBOUNDED)
        proxy = self._integer_atom(atom) if type(value) is int else FloatProxy(self, atom)
        self._interned[text] = proxy
        return proxy

    def arithmetic(self, name: str, left: Any, right: Any) -> Any:
        if name not in ("+", "-", "*") or not (is_integer(left) and is_integer(right)):
            return arithmetic.binary(name, left, right)
        key = name, left, right
        if key not in self._results:
            self._results[key] = arithmetic.binary(name, left, right)
        return self._results[key]

    def absolute(self, value: Any) -> Any:
        if isinstance(value, IntegerProxy):
            return arithmetic.maximum(value, -value)
        return self.operation("abs", (value,))

    def current(self, value: Any) -> Any:
        """Rewrite a number with the equalities that guards have established."""
        if not (self._replacements and isinstance(value, NumberProxy)):
            return value
        if self._replacements.keys().isdisjoint(value.variables):
            return value
        if value.is_variable:
            return self.current(self._replacements[value])
        if isinstance(value, FloatProxy):
            return self._reevaluate(value.atom)
        return sum(
            coefficient * math.prod(map(self._current_atom, monomial))
            for monomial, coefficient in terms_of(value).items()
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
        key = relation, left, right, type(left), type(right)
        if key not in self._verdicts:
            self._verdicts[key] = self._settle(relation, *self._reduced(left, right))
        if self.loose and self._verdicts[key] is None and _are_sizes_usual.get():
            return self._settle_for_usual_sizes(relation, self.current(left), self.current(right))
        return self._verdicts[key]

    def _settle_for_usual_sizes(self, relation: str, left: Any, right: Any) -> bool | None:
        if not (is_integer(left) and is_integer(right)):
            return None

        def limits(atom: int) -> Bounds:
            low, high = self.atoms[atom].bounds
            is_loose = not self.atoms[atom].operation and self.atom_variables[atom][0] in self.loose
            is_size = is_loose and low >= 0 and high > 1
            return (max(low, 2), high) if is_size else (low, high)

        first, second = polynomials.cancel(
            terms_of(left), terms_of(right), lambda n: limits(n)[0] > 0
        )
        low, high = polynomials.bounds(polynomials.add(second, first, -1), limits)
        if relation == "==":
            return False if low > 0 or high < 0 else None
        least = relation == "<"
        return True if low >= least else False if high < least else None

    def _reduced(self, left: Any, right: Any) -> tuple[Any, Any]:
        """Two sides that compare alike, without the positive factors that they share."""
        left, right = self.current(left), self.current(right)
        if not (isinstance(left, IntegerProxy) and isinstance(right, IntegerProxy)):
            return left, right
        sides = polynomials.cancel(left.terms, right.terms, lambda n: self.atoms[n].bounds[0] > 0)
        return self.polynomial(sides[0]), self.polynomial(sides[1])

    def _settle(self, relation: str, left: Any, right: Any) -> bool | None:
        if not isinstance(left, NumberProxy) and not isinstance(right, NumberProxy):
            return bool(COMPARISONS[relation](left, right))
        if not (is_integer(left) and is_integer(right)):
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
        if not (is_number(left) and is_number(right)):
            # Such as an IntEnum or a NumPy number. Anything else raises Python's own error.
            return bool(COMPARISONS[relation](specialize(left), specialize(right)))
        answer = self.settled(relation, left, right)
        if answer is not None:
            return answer
        left, right = self._reduced(left, right)
        answer = bool(COMPARISONS[relation](hint(left), hint(right)))
        self._guard(_condition_text(relation, left, right, answer))
        if not (is_integer(left) and is_integer(right)):
            self._answers[relation, source(left), source(right)] = answer
        elif relation == "==":
            self._learn_equality(right - left, answer)
        else:
            difference = right - left - (relation == "<")
            self._narrow(difference, (0, math.inf) if answer else (-math.inf, -1))
        self._verdicts.clear()
        return answer

    def is_restless(self, value: Any) -> bool:
        """Whether making a constant of it would cost one compilation after another."""
        value = self.current(value)
        if self.restless.isdisjoint(variables_in([value])):
            return False
        low, high = self.bounds(value) if isinstance(value, IntegerProxy) else UNBOUNDED
        return high - low > 1

    @contextlib.contextmanager
    def watching(self, before_fixing: Callable[[NumberProxy], None]) -> Iterator[None]:
        """Call a function with each number that is about to become a constant."""
        outer, self.before_fixing = self.before_fixing, before_fixing
        try:
            yield
        finally:
            self.before_fixing = outer

    def specialize(self, value: NumberProxy) -> Any:
        if isinstance(value, IntegerProxy):
            if not self.settled("==", value, value.hint):
                self.before_fixing(value)
                self.compare("==", value, value.hint)
        elif isinstance(value := self.current(value), FloatProxy):
            self.before_fixing(value)
            # `==` would confuse the two zeros and never accept a NaN.
            self._guard(f"({value.text}).hex() == {value.hint.hex()!r}")
            if value.is_variable:
                self._replacements[value] = value.hint
                self._verdicts.clear()
        return hint(value)

    def _guard(self, condition: str) -> None:
        if condition in self.guards or condition in self.checks:
            return
        if self.sealed:
            raise SealedError(f"`{condition}` is not known, and it is too late to guard it")
        if self.mentions_found(condition):
            self.checks[condition] = None
        else:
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
        if all(map(is_integer, operands)):
            if atom.operation in ("//", "%"):
                return arithmetic.divide(self, atom.operation, *operands)
            if atom.operation in ("min", "max"):
                return arithmetic.extreme(atom.operation, *operands)
        return self.operation(atom.operation, operands, atom.bounds)

    def _narrow(self, value: Size, limits: Bounds) -> None:
        if not isinstance(value, IntegerProxy):
            return
        terms, scale, shift = polynomials.normalize(value.terms)
        low, high = (limit - shift for limit in limits)
        if scale < 0:
            low, high, scale = -high, -low, -scale
        limits = -arithmetic.floor_bound(-low, scale), arithmetic.floor_bound(high, scale)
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
        # Only the last number to be found can be spelt in the others wherever it is used.
        found = [x for x in self.found if any(x is other for other in zero.variables)]
        for variable in found[-1:] or sorted(zero.variables, key=self._age, reverse=True):
            sign = isinstance(variable, IntegerProxy) and terms.get(next(iter(variable.terms)))
            if sign in (1, -1):
                replacement = variable - sign * zero
                if not any(other is variable for other in variables_in([replacement])):
                    # What a check will show must not be known before it.
                    if not found and isinstance(variable, IntegerProxy):
                        self._narrow(replacement, self.bounds(variable))
                    self._replacements[variable] = replacement
                    return
        self._narrow(difference, (0, 0))

    @staticmethod
    def _age(variable: NumberProxy) -> tuple[int, ...]:
        return next(iter(variable.terms)) if isinstance(variable, IntegerProxy) else ()


def _condition_text(relation: str, left: Any, right: Any, holds: bool) -> str:
    if not (is_integer(left) and is_integer(right)):  # a NaN is neither less nor greater
        return f"{'' if holds else 'not '}{source(left)} {relation} {source(right)}"
    shared = terms_of(left).get((), 0) if isinstance(left, IntegerProxy) else 0
    return f"{left - shared} {relation if holds else _OPPOSITES[relation]} {right - shared}"


def _operation_text(name: str, operands: tuple[Any, ...]) -> str:
    texts = [source(operand) for operand in operands]
    if name not in OPERATORS and name != "neg":
        return f"{name}({', '.join(texts)})"
    texts = [text if text.replace(".", "").isalnum() else f"({text})" for text in texts]
    return f"-{texts[0]}" if name == "neg" else f" {name} ".join(texts)
