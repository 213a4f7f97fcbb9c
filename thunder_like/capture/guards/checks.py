"""A prologue's checks as source: one form for people to read, and a denser one to run."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunder_like.capture.guards.stamps import has_stamps
from thunder_like.capture.guards.watching import IDENTITIES, Watch, Watched, forget_stale_snapshots
from thunder_like.capture.locations import Site
from thunder_like.ir.printing import Listing

_FEW_CHECKS = 200
_UNWATCHED_PART = 1 / 8  # of the checks, at the start
_MISS = "return miss()"
_WATCH = -1  # in place of a position
_WORDS = re.compile(r"\w+")


class Check(NamedTuple):
    """A line of the prologue. It fails if its expression raises, or if a condition holds."""

    variable: str  # that it assigns. Without one, the expression is a condition
    expression: str
    site: Site | None
    # For an assignment, the value's path. For a condition: a `Miss`, its reason, or a `Describe`.
    describe: Any


class Prologue(Listing):
    def __init__(
        self,
        checks: Sequence[Check],
        parameters: str,
        result: str,
        namespace: dict[str, Any],
        root: str | None = None,
    ) -> None:
        """`root` is the variable of the jitted module, if there is one."""
        self.name, self.namespace, self.checks = "prologue", namespace, checks
        self._parameters, self._root = parameters, root
        self._running: list[int] = []  # the positions of the checks that `function` has
        self._firsts: list[int] = []  # where each line of its body begins, among those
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
        forget_stale_snapshots()
        running, namespace = dict(enumerate(self.checks)), self.namespace
        if self._root and len(self.checks) > _FEW_CHECKS and has_stamps():
            running, namespace = self._with_watch(self._root)
        self._running = list(running)
        statements = _dense(list(running.values()))
        self._firsts = list(statements)
        return Listing(self.name, self._enclosing([*statements.values()]), namespace).function

    def _with_watch(self, root: str) -> tuple[dict[int, Check], dict[str, Any]]:
        """The checks to run, by their positions. See Note [Watched checks].

        The first ones stay as they are, since that is where a call for another segment fails.
        """
        checks = dict(enumerate(self.checks))
        variables = {*self._parameters.split(", "), *(x.variable for x in self.checks)}
        watched = Watched(root, variables, self.namespace)
        taken = {n: x for n, x in checks.items() if watched.takes(x.variable, x.expression)}
        if len(taken) < _FEW_CHECKS:
            return checks, self.namespace
        start = next((n for n in taken if n >= _UNWATCHED_PART * len(checks)), min(taken))
        later = {n: x for n, x in checks.items() if n >= start and n not in taken}
        later = {
            n: x._replace(expression=watched.shortened(x.expression)) for n, x in later.items()
        }
        read = set(_WORDS.findall(" ".join([self._end, *(x.expression for x in later.values())])))
        for n, check in taken.items():  # a dictionary is taken from its owner again
            if n >= start and check.variable in read and check.variable in watched.owners:
                later[n] = check
                read.add(watched.owners[check.variable])
        assigned = [x.variable for n, x in taken.items() if n >= start and n not in later]
        wanted = [x for x in assigned if x in read]
        lines = [*_dense([*taken.values()], "raise LookupError").values(), "return locals()"]
        text = "\n    ".join([f"def watched({root}):", *lines])
        watch = Watch(watched, wanted, types.FunctionType(_code_of(text), dict(self.namespace)))
        running = {n: checks[n] for n in range(start)}
        running[_WATCH] = Check(f"[{', '.join(wanted)}], {IDENTITIES}", f"_watch({root})", None, "")
        return running | dict(sorted(later.items())), self.namespace | {"_watch": watch}

    def start(self, variable: str, condition: str) -> Callable[..., Any] | None:
        """The checks up to that of a variable's type, and one more. None if that saves little."""
        early = self.checks[: max(len(self.checks) - _FEW_CHECKS, 0) // 3]
        for count, check in enumerate(early, 1):
            if check.expression.startswith(f"type({variable}) "):
                checks = [*self.checks[:count], Check("", condition, None, "")]
                return Prologue(checks, self._parameters, "True", self.namespace).function
        return None

    def checks_on(self, line: int) -> Sequence[int]:
        """The positions of the checks that may have failed, if a line of `function` has."""
        index = line - 1 - self._start.count("\n")
        first, end, *_ = *self._firsts[index : index + 2], len(self._running)
        if self._running[first] == _WATCH:
            return range(first, len(self.checks))
        return self._running[first:end]

    def _enclosing(self, lines: list[str]) -> str:
        return self._start + "".join([f"        {line}\n" for line in lines]) + self._end


@functools.lru_cache(8)
def _code_of(text: str) -> types.CodeType:
    """Of one function. The segments of a model often watch just the same."""
    code: types.CodeType = Listing("watched", text, {}).function.__code__
    return code


def _dense(checks: Sequence[Check], failing: str = _MISS) -> dict[int, str]:
    """The statements, each by the position of its first check.

    Python takes half as long to compile neighbouring conditions when they are one statement.
    """
    lines: dict[int, str | list[str]] = {}  # assignments, and runs of conditions
    conditions: list[str] = []
    position = 0
    while position < len(checks):
        check, count = checks[position], 1
        condition = None if check.variable else check.expression
        if check.variable and position + 1 < len(checks):
            condition = _assigning_inside(checks[position + 1], check)
            count += condition is not None
        if condition is None:
            lines[position], conditions = f"{check.variable} = {check.expression}", []
        else:
            if not conditions:
                lines[position] = conditions
            conditions.append(condition)
        position += count
    return {n: x if isinstance(x, str) else _statement(x, failing) for n, x in lines.items()}


def _assigning_inside(following: Check, assignment: Check) -> str | None:
    """One condition for both, if the second starts by asking for the new variable's type."""
    start = f"type({assignment.variable})"
    if following.variable or not following.expression.startswith(start):
        return None
    rest = following.expression.removeprefix(start)
    return f"type({assignment.variable} := {assignment.expression}){rest}"


def _statement(conditions: list[str], failing: str = _MISS) -> str:
    # Only a conditional expression binds more loosely than `or`.
    terms = [f"({x})" if " if " in x else x for x in conditions]
    return f"if {' or '.join(terms)}: {failing}"
