"""Skips the checks on a model's modules while none of their dictionaries has changed.

Note [Watched checks]
Most checks of a model only look up a string in a dictionary that is reached from the jitted module
by such lookups, or ask for the type of what they found. These are *watched*. Once they have passed,
they must pass again as long as those dictionaries keep their versions and those objects their
types. Finding that out touches far less memory, all of which a large model has pushed out of the
processor's caches since the last call.

Only the jitted module itself is watched, because the jitted object keeps that one alive anyway.
"""

from __future__ import annotations

import collections
import functools
import operator
import re
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards.stamps import stamp_of
from thunder_like.ir.printing import tuple_text

_HOOKED = " or ".join(
    [f"attributes[{table!r}]" for table in torch_internals.MODULE_HOOKS]
    + [f"{part!r} in attributes" for part in torch_internals.MODULE_CALL_PARTS]
)
# Spelled out for each module, this would be a third of the work of compiling a prologue.
has_hooks = eval(f"lambda attributes: {_HOOKED}")

_TABLES = "|".join(torch_internals.MODULE_TABLES)
_ITEM = rf"(?P<dict>\w+)(?:\['(?P<table>{_TABLES})'\])?\['(?P<key>\w+)'\]"
_SOURCES = [re.compile(x) for x in (_ITEM, r"(?P<owner>\w+)\.__dict__")]
_CONDITIONS = [
    re.compile(x)
    for x in (
        r"'\w+' (?:not )?in (?P<dict>\w+)",
        r"type\((?P<object>\w+)\) is not (?P<other>\w+)",
        r"(?P<hooks>has_hooks)\((?P<dict>\w+)\)",
        rf"{_ITEM} is not (?P<other>\w+)",
        rf"type\(found := {_ITEM}\) is not (?:int|float|str) or found != (?:[-+\w.]+|'[^'\\]*')",
        rf"\(found := {_ITEM}\) is not \w+ and differs\(found, [-\w(), .]+\)",
    )
]
_DISTINCT = re.compile(r"len\(\{((?:id\(\w+\)(?:, )?)+)\}\) != \d+")
IDENTITIES = "_identities"  # the prologue's name for those of `Watched.distinct`
_LONGEST_WAIT = 1024  # calls, before a model that keeps changing is watched again
_HOOK_TYPES = {dict, collections.OrderedDict}


class Place(NamedTuple):
    """Where a value lies: in a variable's dictionary, or in a module's table inside that."""

    dictionary: str
    table: str | None
    key: str


class Watched:
    """Picks out the watched checks, given all in order."""

    def __init__(self, root: str, variables: Container[str], namespace: dict[str, Any]) -> None:
        self.root, self._variables = root, variables
        self._knows_hooks = namespace.get("has_hooks") is has_hooks
        self.places: dict[str, Place] = {}  # of the variables that are items
        self.owners: dict[str, str] = {}  # of those that are a `__dict__`
        self.dictionaries: set[str] = set()
        self.tables: set[tuple[str, str]] = set()
        self.hooked: list[str] = []
        self.distinct: list[str] = []  # the variables that must be different objects

    def takes(self, variable: str, expression: str) -> bool:
        for pattern in _SOURCES if variable else _CONDITIONS:
            if match := pattern.fullmatch(expression):
                return self._takes(variable, match.groupdict())
        return False

    def shortened(self, condition: str) -> str:
        """Take the watched objects out of the check that some objects are all different.

        The watch compares those with one another, and gives the set of their identities.
        """
        if self.distinct or not (match := _DISTINCT.fullmatch(condition)):
            return condition
        names = re.findall(r"id\((\w+)\)", match[1])
        self.distinct = [x for x in names if x in self.places or x in self.owners]
        others = [f"id({x})" for x in names if x not in self.places and x not in self.owners]
        return f"len({{*{tuple_text(others)}}} - {IDENTITIES}) != {len(others)}"

    def _takes(self, variable: str, parts: dict[str, Any]) -> bool:
        other = parts.get("other")
        if other and other in self._variables and not self._is_reached(other):
            return False
        if owner := parts.get("owner"):
            if not self._is_reached(owner):
                return False
            self.owners[variable] = owner
            self.dictionaries.add(variable)
        elif typed := parts.get("object"):
            if typed not in self.places:
                return False
            if other == "dict":
                self.dictionaries.add(typed)
        elif (dictionary := parts["dict"]) not in self.dictionaries:
            return False
        elif "hooks" in parts:
            self.hooked += [dictionary] * self._knows_hooks
            return self._knows_hooks
        else:
            if table := parts.get("table"):
                self.tables.add((dictionary, table))
            if variable:
                self.places[variable] = Place(dictionary, table, parts["key"])
        return True

    def _is_reached(self, variable: str) -> bool:
        return variable == self.root or variable in self.places


class _Snapshot:
    """It holds the submodules and the dictionaries. So a tensor that is replaced is still freed."""

    def __init__(self, watched: Watched, wanted: Sequence[str], values: dict[str, Any]) -> None:
        """Raises TypeError for a model that cannot be watched."""
        names = dict.fromkeys(watched.owners.values())
        owners = [values[name] for name in names if name != watched.root]
        tables = [values[name][table] for name, table in watched.tables]
        tables += [values[name] for name in watched.dictionaries.difference(watched.owners)]
        hooks = [values[x][table] for x in watched.hooked for table in torch_internals.MODULE_HOOKS]
        kinds = {*map(type, tables), *(type(values[name]) for name in watched.owners)}
        if kinds - {dict} or not _HOOK_TYPES.issuperset(map(type, hooks)):
            raise TypeError("a subclass of dict may keep its items elsewhere")
        if any(issubclass(type(x), torch.Tensor) for x in owners):
            raise TypeError("a tensor that is replaced must be freed")
        # What is not held is looked up again each time, for its type or to be returned.
        others = watched.places.keys() - {*names, *watched.dictionaries, *wanted}
        places = [watched.places[name] for name in (*wanted, *others)]
        self._containers = [values[x][table] if table else values[x] for x, table, _ in places]
        self._keys, self._count = [place.key for place in places], len(wanted)
        self._types = list(map(type, map(operator.getitem, self._containers, self._keys)))
        self._attributes = values[watched.root].__dict__
        self._stamp = stamp_of(owners, [self._attributes, *tables, *hooks])
        self._stamped = self._stamp()

    def wanted(self, root: Any) -> list[Any] | None:
        """None if anything has changed."""
        try:
            if root.__dict__ is not self._attributes or self._stamp() != self._stamped:
                return None
            items = list(map(operator.getitem, self._containers, self._keys))
        except (KeyError, AttributeError, TypeError):
            return None
        return items[: self._count] if list(map(type, items)) == self._types else None


class Watch:
    """Given the root, it returns the `wanted` variables and the identities of the distinct ones.

    It raises LookupError if a check fails.
    """

    def __init__(
        self, watched: Watched, wanted: Sequence[str], check: Callable[[Any], dict[str, Any]]
    ) -> None:
        """`check` makes the watched checks on a root, and returns all their variables."""
        self._watched, self._wanted, self._check = watched, wanted, check
        self._kept: tuple[weakref.ref[Any], _Snapshot, set[int]] | None = None
        self._calls, self._wait = 0, 1
        _watches.add(weakref.ref(self, _watches.discard))

    def __call__(self, root: Any) -> tuple[list[Any], set[int]]:
        if (kept := self._kept) is not None:
            if kept[0]() is root and (found := kept[1].wanted(root)) is not None:
                self._wait = 1
                return found, kept[2]
            self._kept = None
            forget_stale_snapshots()
        values = self._check(root)
        identities = {id(values[name]) for name in self._watched.distinct}
        if len(identities) < len(self._watched.distinct):
            raise LookupError
        self._calls += 1
        if self._calls > self._wait:
            self._calls, self._wait = 0, min(4 * self._wait, _LONGEST_WAIT)
            self._keep(root, values, identities)
        return [values[name] for name in self._wanted], identities

    def _keep(self, root: Any, values: dict[str, Any], identities: set[int]) -> None:
        forget_stale_snapshots()
        try:
            snapshot = _Snapshot(self._watched, self._wanted, values)
        except TypeError:
            return
        # Another thread may have changed something between the checks and the snapshot.
        if all(map(operator.is_, values.values(), self._check(root).values())):
            forget = functools.partial(_forget, weakref.ref(self))
            self._kept = weakref.ref(root, forget), snapshot, identities

    def forget_if_stale(self) -> None:
        if (kept := self._kept) is not None and kept[1].wanted(kept[0]()) is None:
            self._kept = None


_watches: set[weakref.ref[Watch]] = set()  # unlike a `WeakSet`, it can be copied in one step


def forget_stale_snapshots() -> None:
    """The watch of a segment that no longer runs must not keep a removed module alive."""
    for reference in _watches.copy():
        if (watch := reference()) is not None:
            watch.forget_if_stale()


def _forget(reference: weakref.ref[Watch], root: Any) -> None:
    if (watch := reference()) is not None:
        watch._kept = None
