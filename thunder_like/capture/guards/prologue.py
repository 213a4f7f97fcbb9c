"""The prologue: one flat function that checks all that a segment read, and fetches its inputs."""

from __future__ import annotations

import builtins
import enum
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.capture.guards.checks import Check, Prologue
from thunder_like.capture.guards.misses import ABSENT, Change, Describe, Miss, changed
from thunder_like.capture.locations import Site
from thunder_like.capture.stops import Unreadable
from thunder_like.capture.values import differs, instance_dict
from thunder_like.interpreter import NULL
from thunder_like.interpreter.semantics import class_attribute
from thunder_like.ir import Names, Obstacle
from thunder_like.ir.numbers import source as number_source
from thunder_like.ir.printing import tuple_text

_HELPERS = {
    "torch": torch,
    "math": math,
    "differs": differs,
    "instance_dict": instance_dict,
    "class_attribute": class_attribute,
    "NULL": NULL,
    "miss": lambda: None,
    "Absent": ABSENT,
}


_NAMED_TYPES = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class Stability(enum.IntEnum):
    """How likely a value is to stay the same. It matters only under `dynamic=True`."""

    FREE = 0
    IN_MODULE = 1  # integers and sizes are the model's architecture
    IN_LIBRARY = 2


class Source(NamedTuple):
    """How the prologue reaches a value."""

    expression: str
    path: str  # the same for people, and the same in every compilation: see Note [Paths]
    stability: Stability = Stability.FREE


class Guards:
    def __init__(self, names: Names, locate: Callable[[], Site | None]) -> None:
        self.names, self.locate = names, locate
        names.reserve(*_HELPERS, "prologue", "epilogue", "found", "outputs", "kept")
        self.namespace: dict[str, Any] = dict(_HELPERS)
        self._constants: dict[int, str] = {id(x): name for name, x in _HELPERS.items()}
        self._checks: dict[str, Check] = {}
        self._variables: dict[str, str] = {}
        self.root: str | None = None  # the variable of the jitted module
        self.is_unknown: Callable[[str], bool] = lambda code: False  # until the trace has run

    def constant(self, value: Any, wish: str = "") -> str:
        """An expression for this very object, which the segment then keeps alive."""
        if id(value) not in self._constants:
            if issubclass(type(value), _NAMED_TYPES):
                own_name = str(value.__name__)
                if vars(builtins).get(own_name) is value:
                    return own_name
                wish = wish or own_name
            name = self._constants[id(value)] = self.names.like(wish or type(value).__name__)
            self.namespace[name] = value
        return self._constants[id(value)]

    def literal(self, value: Any) -> str:
        """An expression for a constant."""
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, float, str, bytes):
            return number_source(value)
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return str(value)
        if kind is tuple and len(value) < 20:
            return tuple_text([self.literal(item) for item in value])
        return self.constant(value)

    def variable(self, source: Source, name: str = "") -> str:
        """Evaluate a source once, at this point of the prologue."""
        if source.expression.isidentifier() and not name:
            return source.expression
        if name or source.expression not in self._variables:
            name = self._variables[source.expression] = name or self.names.like(source.path)
            self._add(f"{name} =", name, source.expression, source.path)
        return self._variables[source.expression]

    def forbid(self, condition: str, describe: str | Miss | Describe) -> None:
        if condition not in self._checks:
            self._add(condition, "", condition, describe)

    def retract(self, condition: str) -> None:
        """Drop a check that a later one implies."""
        self._checks.pop(condition, None)

    def require_identical(self, source: Source, value: Any, name: str) -> None:
        if source.expression != name:
            self.forbid(f"{source.expression} is not {name}", changed(source, value))

    def require_equal(self, source: Source, value: Any, change: Change | None = None) -> None:
        kind, expression = type(value), source.expression
        if kind in (int, str) or (kind is float and value != 0 and math.isfinite(value)):
            condition = f"type(found := {expression}) is not {kind.__name__} or found != {value!r}"
        elif kind is float:
            condition = f"differs({expression}, {self.literal(value)})"
        else:
            same = self.constant(value, "same")
            condition = (
                f"(found := {expression}) is not {same} and differs(found, {self.literal(value)})"
            )
        self.forbid(condition, changed(source, value, change))

    def require_type(self, source: Source, kind: type) -> None:
        subject = Source(f"type({source.expression})", f"the type of {source.path}")
        self.require_identical(subject, kind, self.constant(kind))

    def add_located(self, condition: str, site: Site | None, describe: Describe) -> None:
        self._checks[condition] = Check("", condition, site, describe)

    def _add(self, key: str, variable: str, expression: str, describe: Any) -> None:
        if self.is_unknown(expression):
            raise Unreadable("Python needs a number from a tensor", Obstacle.VALUE)
        self._checks[key] = Check(variable, expression, self.locate(), describe)

    def listing(
        self, parameters: Sequence[str], inputs: Sequence[str], kept: Sequence[str]
    ) -> Prologue:
        result = f"{tuple_text(inputs)}, {tuple_text(kept)}"
        checks = list(self._checks.values())
        return Prologue(checks, ", ".join(parameters), result, self.namespace, self.root)
