"""Carries number proxies through torch's argument parser, composites and derivative formulas.

Torch asks a `SymInt` for everything through its `node`, so an object with the right methods
stands in for torch's own node and its sympy expression.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from thunder_like.ir import IntegerProxy, NumberProxy, numbers

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def to_torch(value: Any) -> Any:
    """A `SymInt` or `SymFloat` for a number proxy. Anything else is returned as it is."""
    if not isinstance(value, NumberProxy):
        return value
    value = numbers.current(value)
    if not isinstance(value, NumberProxy):
        return value
    kind: Any = torch.SymInt if isinstance(value, IntegerProxy) else torch.SymFloat
    return kind(_Number(value))


def from_torch(value: Any) -> Any:
    if not isinstance(value, SYMBOLIC_TYPES):
        return value
    node: Any = value.node
    return bool(value) if isinstance(value, torch.SymBool) else numbers.current(node.value)


class _Node:
    shape_env = None
    constant = None

    def is_int(self) -> bool:
        return False

    is_float = is_bool = is_nested_int = is_constant = is_int

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def wrap_int(self, value: Any) -> _Number:
        return _Number(value)

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> _Condition:
        return _Condition(lambda: value, value)

    def clone(self) -> _Node:
        return self

    def nested_int(self) -> None:
        return None

    constant_int = constant_bool = nested_int


def _operation(function: Callable[..., Any]) -> Callable[..., _Number]:
    return lambda *nodes: _Number(function(*(node.value for node in nodes)))


def _named(name: str) -> Callable[..., _Number]:
    return _operation(lambda *values: numbers.apply(name, *values))


def _comparison(name: str, swap: bool = False, negate: bool = False) -> Callable[..., _Condition]:
    def compare(left: _Number, right: _Number) -> _Condition:
        values = (right.value, left.value) if swap else (left.value, right.value)
        function = numbers.COMPARISONS[name]
        proxies = numbers.variables_in(values)
        known = proxies[0].environment.settled(name, *values) if proxies else function(*values)
        condition = _Condition(lambda: function(*values), known, any(map(numbers.is_loose, values)))
        return condition.sym_not() if negate else condition

    return compare


class _Number(_Node):
    def __init__(self, value: Any) -> None:
        self.value = value
        self.hint = numbers.hint(value)

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def maybe_as_int(self) -> int | None:
        value = numbers.current(self.value)
        return value if type(value) is int else None

    def guard_int(self, *where: Any) -> Any:
        return numbers.specialize(self.value)

    int_ = guard_float = guard_int

    def bool_(self) -> bool:
        return bool(self.value)

    def expect_size(self, *where: Any) -> bool:
        return bool(self.value >= 0)

    def _graph_repr(self) -> str:
        return repr(self.value)

    str = __repr__ = _graph_repr
    add, sub, mul = map(_operation, (operator.add, operator.sub, operator.mul))
    truediv = float_truediv = int_truediv = _operation(operator.truediv)
    floordiv = int_floordiv = _operation(operator.floordiv)
    pow = float_pow = pow_by_natural = _operation(operator.pow)
    mod, abs = _operation(operator.mod), _operation(operator.abs)
    neg, pos = _operation(operator.neg), _operation(operator.pos)
    ceil, floor, trunc = map(_named, ("math.ceil", "math.floor", "math.trunc"))
    sym_float, sym_int, sym_sqrt = map(_named, ("float", "int", "math.sqrt"))
    sym_min, sym_max = _operation(numbers.minimum), _operation(numbers.maximum)
    eq, ne = _comparison("=="), _comparison("==", negate=True)
    lt, gt = _comparison("<"), _comparison("<", swap=True)
    le, ge = _comparison("<="), _comparison("<=", swap=True)

    def sym_sum(self, nodes: list[_Number]) -> _Number:
        return _Number(sum(node.value for node in nodes))

    def is_non_overlapping_and_dense(
        self, shape: list[_Number], strides: list[_Number]
    ) -> _Condition:
        @numbers.usual_sizes()
        def decide() -> bool:
            dims = [(b.value, a.value) for a, b in zip(shape, strides, strict=True) if a.value > 1]
            dims.sort(key=lambda dim: numbers.hint(dim[0]))
            return all(
                stride == math.prod(size for _, size in dims[:position])
                for position, (stride, _) in enumerate(dims)
            )

        return _Condition(decide, None)


class _Condition(_Node):
    """A question that leaves a guard only when torch asks for its answer."""

    def __init__(
        self, decide: Callable[[], bool], known: bool | None, is_loose: bool = False
    ) -> None:
        self._decide, self._known, self._is_loose = decide, known, is_loose

    def is_bool(self) -> bool:
        return True

    def guard_bool(self, *where: Any) -> bool:
        return self._decide() if self._known is None else self._known

    bool_ = expect_true = guard_size_oblivious = evaluate = guard_bool

    def guard_or_false(self, *where: Any) -> bool:
        """Torch asks so if it has a way that is right for either answer."""
        return not (self._is_loose and self._known is None) and self.guard_bool()

    def guard_or_true(self, *where: Any) -> bool:
        return not self.sym_not().guard_or_false()

    @property
    def expr(self) -> bool:
        """What torch's Python `statically_known_true` and `statically_known_false` read."""
        return self.guard_bool()

    hint = expr

    def statically_known_true(self, *where: Any) -> bool:
        return self._known is True

    def sym_not(self) -> _Condition:
        known = None if self._known is None else not self._known
        return _Condition(lambda: not self.guard_bool(), known, self._is_loose)

    def sym_and(self, other: _Condition) -> _Condition:
        if self._known is False or other._known is True:
            return self
        if self._known is True or other._known is False:
            return other
        is_loose = self._is_loose or other._is_loose
        return _Condition(lambda: self.guard_bool() and other.guard_bool(), None, is_loose)

    def sym_or(self, other: _Condition) -> _Condition:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    and_, or_ = sym_and, sym_or

    def sym_ite(self, if_true: _Node, if_false: _Node) -> _Node:
        return if_true if self.guard_bool() else if_false

    def _graph_repr(self) -> str:
        return "<condition>" if self._known is None else repr(self._known)

    str = __repr__ = _graph_repr
