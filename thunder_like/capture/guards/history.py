"""Decides which numbers, sizes and strings are symbolic, from what earlier compilations saw.

Note [Restless numbers]
Much of torch, and all native Python, takes only plain numbers. A symbol that is given to it becomes
a constant, and each new value then costs a compilation. A number that is on its third value is
*restless*: a step that would make a constant of it runs natively instead, and a derivative formula
that would is left to autograd. So the compilations end, whatever asked for the constant.
"""

import re
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from thunder_like.capture.guards.prologue import Source, Stability
from thunder_like.capture.locations import Step
from thunder_like.capture.values import differs
from thunder_like.ir import Location

_MOST_RECOMPILATIONS = 3  # for one cause that a break would remove
_MOST_CONSTANTS = 2  # for one number. Two are common, as for a full batch and the last one
_INNER_INDEX = re.compile(r"\[\d+\](?!\.(size|stride)\()")  # not that of a plain list of tensors


@dataclass
class Handover:
    """What the segments that one call has compiled tell its later ones, once something is restless.

    Without it each place would have to find out for itself, and a program with many breaks would
    compile on as many calls.
    """

    numbers: set[tuple[type, Any]] = field(default_factory=set)  # the values of restless ones
    steady_sizes: set[int] = field(default_factory=set)
    containers: dict[int, int] = field(default_factory=dict)  # the length of each, by identity

    def covers_number(self, source: Source, value: Any, is_new_size: bool) -> bool:
        if isinstance(value, int) and source.stability is not Stability.FREE:
            return False  # small integers coincide, and those in modules are their architecture
        if is_new_size and value not in self.steady_sizes:
            return any(kind is int for kind, _ in self.numbers)
        return (type(value), value) in self.numbers

    def covers_container(self, identity: int, length: int, is_data: bool) -> bool:
        """A native step may have made it from another, with an item more or less."""
        lengths = [*self.containers.values(), *(n for kind, n in self.numbers if kind is int)]
        is_alike = length >= _MOST_RECOMPILATIONS and any(abs(length - n) <= 1 for n in lengths)
        return identity in self.containers or (is_data and is_alike)


@dataclass
class SharedHistory:
    """What all places of one jitted object learn together."""

    native_code: set[CodeType] = field(default_factory=set)  # functions not worth tracing
    native_steps: dict[Step, str] = field(default_factory=dict)  # each with the reason
    assuming: dict[Location, set[Step]] = field(default_factory=dict)  # the steps with checks
    handover: Handover = field(default_factory=Handover)  # a new one for each call


class History:
    """Belongs to one place in the program, and outlives its compilations."""

    def __init__(self, dynamic: bool | None, fullgraph: bool, shared: SharedHistory) -> None:
        self.shared = shared
        self._dynamic, self.fullgraph = dynamic, fullgraph
        self._lengths: dict[tuple[str, bool], list[int]] = {}
        self._identities: dict[str, set[int]] = {}
        self._values: dict[str, list[Any]] = {}  # the first few different ones at each path
        self._current: dict[str, Any] = {}
        self._changed: set[str] = set()
        self._restless: set[str] = set()
        self._uneven: set[str] = set()  # see `siblings`
        self._symbolic_sizes: set[int] = set()  # their values in this compilation
        self._earlier_sizes: set[int] = set()  # and in the one before it
        self._small_sizes: list[set[str]] = []  # for each compilation, the paths of those that vary

    def begin(self) -> None:
        """Values are compared between compilations, never within one."""
        self._current = {}
        self._earlier_sizes, self._symbolic_sizes = self._symbolic_sizes, set()
        self._small_sizes = [*filter(None, self._small_sizes), set()]

    def tolerates_small_sizes(self, path: str, value: int) -> bool:
        """For a size that varies. Code for 0 and 1 is quicker, until they multiply compilations."""
        if value < 2:
            self._small_sizes[-1].add(path)
        return len(self._small_sizes) > _MOST_RECOMPILATIONS + 1 and path in self._changed

    def expect_change(self, path: str) -> None:
        self._changed.add(path)

    def has_changed(self, path: str, value: Any) -> bool:
        if path not in self._current:
            self._current[path] = value
            values = self._values.setdefault(path, [])
            if path not in self._restless and all(differs(value, other) for other in values):
                values.append(value)
            if len(values) > 1:
                self._changed.add(path)
            if len(values) > _MOST_CONSTANTS:
                self._restless.add(path)
        return self._dynamic is not False and path in self._changed

    def is_symbolic(self, source: Source, value: Any, is_size: bool = False) -> bool:
        is_new_size = is_size and source.path not in self._values
        if self.shared.handover.covers_number(source, value, is_new_size):
            self._changed.add(source.path)
            self._restless.add(source.path)
        # A new input, such as a cache, may have a size that was symbolic in the call that made it.
        if is_new_size and source.stability is Stability.FREE and value in self._earlier_sizes:
            self._changed.add(source.path)
        if self.has_changed(source.path, value):
            if is_size and value > 1:
                self._symbolic_sizes.add(value)
            return True
        limit = Stability.IN_MODULE if type(value) is float else Stability.FREE
        return bool(self._dynamic) and type(value) in (int, float) and source.stability <= limit

    def siblings(self, path: str, size: int) -> str | None:
        """A name for the sizes that may share one symbol with this one, or None.

        `cache.layers[0].keys` and `cache.layers[1].keys` are as long as each other. With one symbol
        for both, their layers have the same lines and kernels. Once two differ, each has its own.
        """
        family = _INNER_INDEX.sub("[...]", path)
        if self._dynamic or family == path or family in self._uneven:
            return None
        if self._current.setdefault(f"the siblings {family}", size) != size:
            self._uneven.add(family)
            return None
        return family

    def is_restless(self, path: str) -> bool:
        """See Note [Restless numbers]."""
        return path in self._restless

    def restless_values(self) -> set[tuple[type, Any]]:
        """The numbers at restless paths that this compilation has read."""
        values = [self._current[path] for path in self._restless.intersection(self._current)]
        return {(type(value), value) for value in values if type(value) is not str}

    def keeps_changing_length(self, path: str, identity: int, length: int, is_data: bool) -> bool:
        """Whether what is at a path has had so many lengths that a break is cheaper.

        Unless it is data it must have grown each time, since it may be another module's parts.
        """
        seen = self._lengths.setdefault((path, is_data), [])
        length = self._current.setdefault(f"length of {path}", length)  # one for each compilation
        if len(seen) <= _MOST_RECOMPILATIONS:
            if not is_data and seen and length < seen[-1]:
                seen.clear()
            if length not in seen:
                seen.append(length)
        handover = self.shared.handover
        if self.fullgraph or not (
            len(seen) > _MOST_RECOMPILATIONS or handover.covers_container(identity, length, is_data)
        ):
            return False
        handover.containers[identity] = length
        return True

    def keeps_being_replaced(self, path: str, identity: int) -> bool:
        """Whether a pinned object has been new so often that a break is cheaper."""
        seen = self._identities.setdefault(path, set())
        seen.add(self._current.setdefault(f"id({path})", identity))  # one for each compilation
        return len(seen) > _MOST_RECOMPILATIONS and not self.fullgraph

    @property
    def allows_symbols(self) -> bool:
        return self._dynamic is not False
