"""The prologue: one flat function that checks all that a segment read, and fetches its inputs."""

from __future__ import annotations

import builtins
import enum
import math
import reprlib
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.capture.values import differs, instance_dict, is_constant
from thunder_like.interpreter import NULL
from thunder_like.interpreter.semantics import class_attribute
from thunder_like.ir import Location, Names
from thunder_like.ir.numbers import source as number_source
from thunder_like.ir.printing import Listing, tuple_text

_HELPERS = {
    "torch": torch,
    "math": math,
    "differs": differs,
    "instance_dict": instance_dict,
    "class_attribute": class_attribute,
    "NULL": NULL,
    "miss": lambda: None,
    # What reading a missing item, attribute or cell raises, or arithmetic on unsuitable numbers.
    "Absent": (LookupError, AttributeError, ValueError, ArithmeticError),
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
    path: str  # the same for people, and the same in every compilation
    stability: Stability = Stability.FREE


class Check(NamedTuple):
    """A line of the prologue."""

    statement: str
    location: Location | None
    # Given the prologue's names, says what has changed.
    describe: Callable[[dict[str, Any]], str]


class Miss(NamedTuple):
    reason: str
    location: Location | None


class Guards:
    def __init__(self, names: Names, locate: Callable[[], Location | None]) -> None:
        self.names, self.locate = names, locate
        names.reserve(*_HELPERS, "prologue", "epilogue", "found", "outputs", "kept")
        self.namespace: dict[str, Any] = dict(_HELPERS)
        self._constants: dict[int, str] = {id(x): name for name, x in _HELPERS.items()}
        self._checks: dict[str, Check] = {}
        self._variables: dict[str, str] = {}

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
            self._add(f"{name} = {source.expression}", _saying(f"{source.path} is gone"))
        return self._variables[source.expression]

    def forbid(self, condition: str, describe: str | Callable[[dict[str, Any]], str]) -> None:
        describe = _saying(describe) if isinstance(describe, str) else describe
        self._add(f"if {condition}: return miss()", describe)

    def retract(self, condition: str) -> None:
        """Drop a check that a later one implies."""
        self._checks.pop(f"if {condition}: return miss()", None)

    def require_identical(self, source: Source, value: Any, name: str) -> None:
        if source.expression != name:
            self.forbid(f"{source.expression} is not {name}", changed(source, value))

    def require_equal(self, source: Source, value: Any) -> None:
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
        self.forbid(condition, changed(source, value))

    def require_type(self, source: Source, kind: type) -> None:
        subject = Source(f"type({source.expression})", f"the type of {source.path}")
        self.require_identical(subject, kind, self.constant(kind))

    def add_located(self, condition: str, location: Any, describe: Any) -> None:
        statement = f"if {condition}: return miss()"
        self._checks[statement] = Check(statement, location, describe)

    def _add(self, statement: str, describe: Callable[[dict[str, Any]], str]) -> None:
        if statement not in self._checks:
            self._checks[statement] = Check(statement, self.locate(), describe)

    def listing(
        self, parameters: Sequence[str], inputs: Sequence[str], kept: Sequence[str]
    ) -> Listing:
        text = [f"def prologue({', '.join(parameters)}):", "    try:"]
        origins: dict[int, Any] = {}
        location = None
        for check in self._checks.values():
            if check.location not in (None, location):
                location = check.location
                text.append(f"        # {location}")
            text.append(f"        {check.statement}")
            origins[len(text)] = check
        text += ["    except Absent:", "        return miss()"]
        text.append(f"    return {tuple_text(inputs)}, {tuple_text(kept)}")
        return Listing("prologue", "\n".join(text) + "\n", self.namespace, origins)


def why_missed(prologue: Listing, values: Sequence[Any]) -> Miss | None:
    """Run a prologue again, to find the check that fails."""
    misses = []

    def miss() -> None:
        frame = sys._getframe(1)
        traceback = getattr(sys.exception(), "__traceback__", None)
        raised = traceback is not None and traceback.tb_frame is frame
        check: Check = prologue.origins[traceback.tb_lineno if raised else frame.f_lineno]  # type: ignore[union-attr]
        misses.append(
            Miss(check.describe({**prologue.namespace, **frame.f_locals}), check.location)
        )

    function = prologue.function
    types.FunctionType(function.__code__, {**function.__globals__, "miss": miss})(*values)
    return misses[0] if misses else None


def changed(source: Source, old: Any) -> Callable[[dict[str, Any]], str]:
    before = brief(old)

    def describe(names: dict[str, Any]) -> str:
        try:
            now = brief(eval(source.expression, names))
        except _HELPERS["Absent"]:  # type: ignore[misc]
            now = "gone"
        if now == before:
            return f"{source.path} is another object"
        return f"{source.path} was {before}, and is now {now}"

    return describe


def brief(value: Any) -> str:
    """Describe a value without running any code of its own."""
    if is_constant(value):
        return reprlib.repr(value) if type(value) is not torch.Size else repr(value)
    if issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
        return str(value.__qualname__)
    if type(value) is types.CodeType:
        return f"the code of {value.co_qualname}"
    return "absent" if value is NULL else f"a {type(value).__name__}"


def _saying(text: str) -> Callable[[dict[str, Any]], str]:
    return lambda names: text
