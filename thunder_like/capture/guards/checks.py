"""A prologue's checks as source: one form for people to read, and a denser one to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunder_like.capture.locations import Site
from thunder_like.ir.printing import Listing

_FEW_CHECKS = 200


class Check(NamedTuple):
    """A line of the prologue. It fails if its expression raises, or if a condition holds."""

    variable: str  # that it assigns. Without one, the expression is a condition
    expression: str
    site: Site | None
    # For an assignment, the value's path. For a condition: a `Miss`, its reason, or a `Describe`.
    describe: Any


class Prologue(Listing):
    """Python takes half as long to compile neighbouring conditions when they are one statement."""

    def __init__(
        self, checks: Sequence[Check], parameters: str, result: str, namespace: dict[str, Any]
    ) -> None:
        self.name, self.namespace, self.checks = "prologue", namespace, checks
        self._parameters = parameters
        self._firsts: list[int] = []  # the first check of each line in the body of `function`
        self._start = f"def prologue({parameters}):\n    try:\n"
        self._end = f"    except Absent:\n        return miss()\n    return {result}\n"

    @functools.cached_property
    def text(self) -> str:  # type: ignore[override]
        lines, location = [], None
        for variable, expression, site, _ in self.checks:
            if site and site.location != location:
                location = site.location
                lines.append(f"# {location}")
            lines.append(f"{variable} = {expression}" if variable else _statement([expression]))
        return self._enclosing(lines)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        lines: list[str | list[str]] = []  # assignments, and runs of conditions
        position, checks = 0, self.checks
        while position < len(checks):
            check, count = checks[position], 1
            condition = None if check.variable else check.expression
            if check.variable and position + 1 < len(checks):
                condition = _assigning_inside(checks[position + 1], check)
                count += condition is not None
            if condition is not None and lines and isinstance(lines[-1], list):
                lines[-1].append(condition)
            else:
                self._firsts.append(position)
                lines.append([condition] if condition else f"{check.variable} = {check.expression}")
            position += count
        statements = [line if isinstance(line, str) else _statement(line) for line in lines]
        return Listing(self.name, self._enclosing(statements), self.namespace).function

    def start(self, variable: str, condition: str) -> Callable[..., Any] | None:
        """The checks up to that of a variable's type, and one more. None if that saves little."""
        early = self.checks[: max(len(self.checks) - _FEW_CHECKS, 0) // 3]
        for count, check in enumerate(early, 1):
            if check.expression.startswith(f"type({variable}) "):
                checks = [*self.checks[:count], Check("", condition, None, "")]
                return Prologue(checks, self._parameters, "True", self.namespace).function
        return None

    def checks_on(self, line: int) -> range:
        """The positions of the checks that a line of `function` makes."""
        first, end, *_ = *self._firsts[line - 3 : line - 1], len(self.checks)
        return range(first, end)

    def _enclosing(self, lines: list[str]) -> str:
        return self._start + "".join([f"        {line}\n" for line in lines]) + self._end


def _assigning_inside(following: Check, assignment: Check) -> str | None:
    """One condition for both, if the second starts by asking for the new variable's type."""
    start = f"type({assignment.variable})"
    if following.variable or not following.expression.startswith(start):
        return None
    rest = following.expression.removeprefix(start)
    return f"type({assignment.variable} := {assignment.expression}){rest}"


def _statement(conditions: list[str]) -> str:
    # Only a conditional expression binds more loosely than `or`.
    terms = [f"({x})" if " if " in x else x for x in conditions]
    return f"if {' or '.join(terms)}: return miss()"
