"""What can be reached from some values through fresh objects, and whether that has changed."""

from __future__ import annotations

import gc
import operator
import types
from typing import Any

from thunder_like.capture.effects.tensors import Tensors
from thunder_like.capture.guards.outside import Outside
from thunder_like.capture.values import (
    instance_dict,
    is_constant,
    is_singleton,
    is_symbolic,
    is_tensor,
)
from thunder_like.interpreter import Deferred, Generator

_IMMUTABLE = (tuple, frozenset, types.FunctionType, types.MethodType)


def reachable(outside: Outside, *roots: Any) -> list[Any]:
    """The fresh objects and the tensors. Of outside objects, only tuples are looked into."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if is_tensor(value):
            found[id(value)] = value
        elif id(value) in found or _is_opaque(value):
            continue
        elif outside.find(value) is None:
            found[id(value)] = value
            pending += _parts(value)
        elif type(value) is tuple:
            pending += filter(is_tensor, value)
    return list(found.values())


class Snapshot:
    """Tells whether any container or tensor that the roots reach now has been written since."""

    def __init__(self, outside: Outside, tensors: Tensors, *roots: Any) -> None:
        values = reachable(outside, *roots)
        self.mutable = [x for x in values if not (is_tensor(x) or issubclass(type(x), _IMMUTABLE))]
        self._contents = list(map(_parts, self.mutable))
        self._write_count = tensors.write_count
        self._writes = [(x, self._write_count(x)) for x in values if is_tensor(x)]

    def has_changed(self) -> bool:
        pairs = zip(map(_parts, self.mutable), self._contents, strict=True)
        return any(self._write_count(x) != count for x, count in self._writes) or not all(
            len(now) == len(before) and all(map(operator.is_, now, before)) for now, before in pairs
        )


def _is_opaque(value: Any) -> bool:
    return (
        type(value) is Deferred or is_constant(value) or is_symbolic(value) or is_singleton(value)
    )


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is Generator:
        return [*value.frame.variables, *value.frame.stack] if value.frame else []
    if kind is dict:
        return [*value, *value.values()]
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    # The garbage collector does not report keys that are strings, nor always an instance's dict.
    keys = dict.keys(value) if issubclass(kind, dict) else ()
    attributes = [instance_dict(value)] if kind.__dictoffset__ else []
    return [*keys, *attributes, *gc.get_referents(value)]
