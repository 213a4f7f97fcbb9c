"""Decides which numbers, sizes and strings are symbolic, from what earlier compilations saw."""

from types import CodeType
from typing import Any

from thunder_like.capture.guards import Source, Stability
from thunder_like.capture.values import differs

_MOST_RECOMPILATIONS = 3  # for one cause that a break would remove


class History:
    """Belongs to one place in the program, and outlives its compilations."""

    def __init__(self, dynamic: bool | None, fullgraph: bool, native_code: set[CodeType]) -> None:
        self.native_code = native_code  # functions that were not worth tracing, in any place
        self._dynamic, self.fullgraph = dynamic, fullgraph
        self._lengths: dict[str, tuple[int, int, int]] = {}  # identity, length, times grown
        self._identities: dict[str, set[int]] = {}
        self._first: dict[str, Any] = {}
        self._current: dict[str, Any] = {}
        self._changed: set[str] = set()

    def begin(self) -> None:
        """Values are compared between compilations, never within one."""
        self._first = self._current | self._first
        self._current = {}

    def expect_change(self, path: str) -> None:
        self._changed.add(path)

    def has_changed(self, path: str, value: Any) -> bool:
        if path not in self._current:
            self._current[path] = value
            if differs(value, self._first.get(path, value)):
                self._changed.add(path)
        return self._dynamic is not False and path in self._changed

    def is_symbolic(self, source: Source, value: Any) -> bool:
        if self.has_changed(source.path, value):
            return True
        limit = Stability.IN_MODULE if type(value) is float else Stability.FREE
        return bool(self._dynamic) and type(value) in (int, float) and source.stability <= limit

    def keeps_growing(self, path: str, identity: int, length: int) -> bool:
        """Whether one container has been longer at each compilation, so that a break is cheaper."""
        before, shorter, times = self._lengths.get(path, (identity, length, 0))
        if times < _MOST_RECOMPILATIONS:
            times = times + (length > shorter) if before == identity and length >= shorter else 0
        self._lengths[path] = identity, length, times
        return times >= _MOST_RECOMPILATIONS and not self.fullgraph

    def keeps_being_replaced(self, path: str, identity: int) -> bool:
        """Whether a pinned object has been new so often that a break is cheaper."""
        seen = self._identities.setdefault(path, set())
        seen.add(self._current.setdefault(f"id({path})", identity))  # one for each compilation
        return len(seen) > _MOST_RECOMPILATIONS and not self.fullgraph

    @property
    def allows_symbols(self) -> bool:
        return self._dynamic is not False
