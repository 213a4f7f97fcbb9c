"""Why a prologue fails: which check it is, and what has changed, in the user's own names."""

from __future__ import annotations

import enum
import reprlib
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.capture.guards.checks import Check, Prologue
from thunder_like.capture.guards.naming import shown
from thunder_like.capture.locations import Site
from thunder_like.capture.values import is_constant
from thunder_like.interpreter import NULL
from thunder_like.ir import Location

# What reading a missing item, attribute or cell raises, or arithmetic on unsuitable numbers.
ABSENT = (LookupError, AttributeError, ValueError, ArithmeticError)
_PLAINLY_SHOWN = (float, bool, types.NoneType)


class Change(enum.Enum):
    """The kinds of reason for compiling again. `explain` has advice for each."""

    OTHER = enum.auto()
    MODE = enum.auto()  # one of torch's, or any other switch
    TYPE = enum.auto()  # a class, dtype, device or rank
    SIZE = enum.auto()
    SMALL_SIZE = enum.auto()  # from or to 0 or 1
    STRIDE = enum.auto()
    SCALAR = enum.auto()
    CONDITION = enum.auto()  # on symbolic numbers
    CONSTANT = enum.auto()  # a symbolic value was needed as a constant
    LENGTH = enum.auto()
    ARGUMENTS = enum.auto()  # which ones are given
    OBJECT = enum.auto()
    WEIGHT = enum.auto()  # a frozen one


class Miss(NamedTuple):
    reason: str
    change: Change = Change.OTHER
    location: Location | None = None
    site: Site | None = None  # if that ran natively, the code before it would not need the check


# Given the prologue's names, says what has changed.
Describe = Callable[[dict[str, Any]], str | Miss]


def why_missed(prologues: Sequence[Prologue], values: Sequence[Any]) -> Miss | None:
    """Run prologues again, to find the failing check of the one that comes closest to passing.

    The others may differ in more, such as the grad mode, although that is not what is new.
    """
    failures: list[tuple[int, Check, dict[str, Any]]] = []
    for prologue in prologues:
        function = prologue.function
        namespace = {**function.__globals__, "miss": _noting(prologue, failures)}
        types.FunctionType(function.__code__, namespace)(*values)
    if not failures:
        return None
    _, check, names = max(reversed(failures), key=lambda failure: failure[0])
    failures.clear()  # the names hold the program's tensors
    miss = gone(check.describe) if check.variable else check.describe
    miss = miss(names) if callable(miss) else miss
    miss = Miss(miss) if isinstance(miss, str) else miss
    location = check.site.location if check.site else None
    return Miss(shown(miss.reason), miss.change, location, miss.site or check.site)


class _Names(dict[str, Any]):
    """A variable that only watched checks use is evaluated when it is asked for."""

    def __init__(self, prologue: Prologue, variables: Mapping[str, Any]) -> None:
        super().__init__(prologue.namespace, **variables)
        self._sources = {check.variable: check.expression for check in prologue.checks}

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, eval(self._sources[name], self))


def _noting(prologue: Prologue, failures: list[Any]) -> Callable[[], None]:
    def miss() -> None:
        frame = sys._getframe(1)
        traceback = getattr(sys.exception(), "__traceback__", None)
        line = traceback.tb_lineno if traceback and traceback.tb_frame is frame else frame.f_lineno
        names = _Names(prologue, frame.f_locals)
        *others, last = prologue.checks_on(line)
        position = next((x for x in others if _fails(prologue.checks[x], names)), last)
        failures.append((position, prologue.checks[position], names))

    return miss


def _fails(check: Check, names: dict[str, Any]) -> bool:
    try:
        value = eval(check.expression, names)
    except ABSENT:
        return True
    return not check.variable and bool(value)


def changed(
    source: Any, old: Any, change: Change | None = None
) -> Callable[[dict[str, Any]], Miss]:
    """Describes the value of a `Source`. By default the kind of change follows from the values."""
    return _Changed(source.expression, source.path, old, change)


class _Changed:
    """A model has thousands, and a closure would be many objects for the collector to visit."""

    __slots__ = ("_before", "_change", "_expression", "_kind", "_path")

    def __init__(self, expression: str, path: str, old: Any, change: Change | None) -> None:
        self._expression, self._path, self._change = expression, path, change
        self._kind = kind = type(old)
        self._before = repr(old) if kind in _PLAINLY_SHOWN else brief(old)

    def __call__(self, names: dict[str, Any]) -> Miss:
        try:
            value = eval(self._expression, names)
        except ABSENT:
            return gone(self._path)
        if (now := brief(value)) == self._before:
            return Miss(f"{self._path} is another object", Change.OBJECT)
        reason = f"{self._path} was {self._before}, and is now {now}"
        return Miss(reason, self._change or _change_between(self._kind, type(value)))


def gone(path: str) -> Miss:
    if path.endswith("[...]"):  # the index is symbolic, as that of a loop is
        return Miss(f"{path.removesuffix('[...]')} has no further item", Change.CONDITION)
    return Miss(f"{path} is gone")


def _change_between(before: type, now: type) -> Change:
    if before is bool or now is bool or types.NoneType in (before, now):
        return Change.MODE
    if before is not now or issubclass(before, type | torch.dtype | torch.device):
        return Change.TYPE
    if before in (int, float, str):
        return Change.SCALAR
    return Change.OBJECT if before is types.CodeType else Change.OTHER


def changed_keys(source: Any, subject: str, keys: list[str], change: Change) -> Describe:
    """Describes a collection of strings. The source gives a list of them."""

    def describe(names: dict[str, Any]) -> Miss:
        now = list(map(brief, eval(source.expression, names)))
        before = list(map(brief, keys))
        parts = [
            f"{verb} {', '.join(different[:5])}{', ...' * (len(different) > 5)}"
            for verb, these, those in (("gained", now, {*before}), ("lost", before, {*now}))
            if (different := [key for key in these if key not in those])
        ]
        return Miss(f"{subject} {' and '.join(parts) or 'changed order'}", change)

    return describe


def brief(value: Any) -> str:
    """Describe a value without running any code of its own."""
    if type(value) is type:
        return value.__qualname__
    if is_constant(value):
        return reprlib.repr(value) if type(value) is not torch.Size else repr(value)
    if issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
        return str(value.__qualname__)
    if type(value) is types.CodeType:
        return f"the code of {value.co_qualname}"
    return "absent" if value is NULL else f"a {type(value).__name__}"
