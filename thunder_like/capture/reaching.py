"""Watches what a custom function keeps in its `ctx`.

Its backward is traced at once, and eager runs it much later. The two agree only if nothing that
the backward can reach changes in between, or gets out to where it could be changed.
"""

from __future__ import annotations

import gc
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from thunder_like.capture.values import (
    instance_dict,
    is_constant,
    is_singleton,
    is_symbolic,
    is_tensor,
)
from thunder_like.interpreter import Generator
from thunder_like.ir import Unsupported

if TYPE_CHECKING:
    from thunder_like.capture.tracer import Tracer

_IMMUTABLE = (tuple, frozenset, types.FunctionType, types.MethodType)


class ContextWatch:
    """Outside objects need no watching, since a traced backward may not read them."""

    def __init__(self, tracer: Tracer, name: str, context: Any, results: dict[int, Any]) -> None:
        """`results` are what the caller gets for the forward's tensors, by their identities."""
        self.name, self.step = name, tracer.steps
        self._tensors = tracer.tensors
        self._contents: dict[int, tuple[Any, list[Any]]] = {}
        self._write_counts: list[tuple[Any, int]] = []
        pending = [context]
        while pending:
            value = pending.pop()
            if is_tensor(value):
                aliases = value, results.get(id(value), value)
                self._write_counts += [(x, self._tensors.write_count(x)) for x in aliases]
            elif id(value) in self._contents or _is_fixed(value):
                continue
            elif tracer.outside.find(value) is None:
                self._contents[id(value)] = value, _parts(value)
                pending += self._contents[id(value)][1]
            elif type(value) is tuple:
                pending += filter(is_tensor, value)

    def has_changed(self) -> bool:
        return any(self._tensors.write_count(x) != n for x, n in self._write_counts) or not all(
            len(now := _parts(value)) == len(parts) and all(map(operator.is_, now, parts))
            for value, parts in self._contents.values()
        )

    def gets_out(self, is_rebuilt: Callable[[Any], bool]) -> bool:
        values = (value for value, _ in self._contents.values())
        return any(is_rebuilt(x) for x in values if not issubclass(type(x), _IMMUTABLE))


def _is_fixed(value: Any) -> bool:
    return is_constant(value) or is_symbolic(value) or is_singleton(value)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is Generator:
        raise Unsupported("its ctx holds an iterator")
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    # The garbage collector does not report keys that are strings, nor always an instance's dict.
    keys = dict.keys(value) if issubclass(kind, dict) else ()
    attributes = [instance_dict(value)] if kind.__dictoffset__ else []
    return [*keys, *attributes, *gc.get_referents(value)]
