"""Guarded lookups of the attributes of classes."""

import ctypes
import functools
from typing import Any

from thunder_like.capture.guards.outside import Outside
from thunder_like.capture.guards.prologue import Source, Stability
from thunder_like.capture.values import is_constant
from thunder_like.interpreter import NULL
from thunder_like.interpreter.semantics import class_attribute
from thunder_like.ir import Unsupported

IMMUTABLE_FLAG = 1 << 8
_VERSION_TAG_OFFSET = 48 * ctypes.sizeof(ctypes.c_void_p)


def _version_tag(kind: type) -> ctypes.c_uint:
    """CPython clears it when a class or a base changes, and sets a new one at the next lookup."""
    return ctypes.c_uint.from_address(id(kind) + _VERSION_TAG_OFFSET)


@functools.cache
def _has_version_tags() -> bool:
    probe: Any = type("Probe", (), {})
    tags = []
    for count in range(2):
        probe.count = count
        tags.append(_version_tag(probe).value)
        hasattr(probe, "count")
        tags.append(_version_tag(probe).value)
    return tags[2] == 0 and 0 < tags[1] < tags[3]


class ClassWatch:
    """One check for all the methods that a segment looked up on a class, or found absent."""

    def __init__(self, kind: type) -> None:
        self.kind, self._order = kind, kind.__mro__
        self.expected: dict[str, Any] = {}
        self._tag = _version_tag(kind) if _has_version_tags() else ctypes.c_uint()
        self._checked_at = -1

    def has_changed(self) -> bool:
        if self._tag.value == self._checked_at:
            return False
        type.__getattribute__(self.kind, "__init__")
        tag = self._tag.value
        if self._differences():
            return True
        self._checked_at = tag or -1
        return False

    def describe(self, names: dict[str, Any]) -> str:
        return f"{self.kind.__name__}.{' and '.join(self._differences())} has changed"

    def _differences(self) -> list[str]:
        if self.kind.__mro__ is not self._order:
            return ["__mro__"]
        expected = self.expected.items()
        return [name for name, found in expected if class_attribute(self.kind, name) is not found]


class Classes:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._watches: dict[type, ClassWatch] = {}
        self._found: dict[tuple[type, str], Any] = {}
        self.writes: dict[tuple[type, str], Any] = {}

    def lookup(self, kind: type, name: str) -> Any:
        """Like `class_attribute`, but guarded, and aware of the segment's own writes."""
        for position, base in enumerate(kind.__mro__ if self.writes else ()):
            if (base, name) in self.writes:
                for nearer in kind.__mro__[:position]:
                    test = f"{name!r} in {self._outside.guards.constant(nearer)}.__dict__"
                    self._outside.guards.forbid(test, f"{nearer.__name__}.{name} now exists")
                return self.writes[base, name]
            if name in vars(base):
                break
        if (kind, name) not in self._found:
            self._found[kind, name] = self._guarded(kind, name)
        return self._found[kind, name]

    def lookup_after(self, kind: type, start: type, name: str) -> Any:
        """What `super(start, instance)` finds, for an instance of `kind`."""
        for base in kind.__mro__[kind.__mro__.index(start) + 1 :]:
            found = self.lookup(base, name)
            if name in vars(base):
                return found
        return NULL

    def refuse_finalizer(self, kind: type) -> None:
        """Before making an instance. Its `__del__` would run for the tracer's copy too."""
        if self.lookup(kind, "__del__") is not NULL:
            raise Unsupported(f"a {kind.__name__}, which has a finalizer, is made")

    def _guarded(self, kind: type, name: str) -> Any:
        found, guards = class_attribute(kind, name), self._outside.guards
        is_code = found is NULL or callable(found) or hasattr(type(found), "__get__")
        if not kind.__flags__ & IMMUTABLE_FLAG:
            if not (is_code or found is None):
                expression = f"class_attribute({guards.constant(kind)}, {name!r})"
                source = Source(expression, f"{kind.__name__}.{name}", Stability.IN_LIBRARY)
                return self._outside.load(found, source)
            if kind not in self._watches:
                watch = self._watches[kind] = ClassWatch(kind)
                check = guards.constant(watch.has_changed, f"{kind.__name__}_has_changed")
                guards.forbid(f"{check}()", watch.describe)
            self._watches[kind].expected[name] = found
        if found is not NULL and not is_constant(found):
            self._outside.trust(found, f"{kind.__name__}.{name}")
        return found
