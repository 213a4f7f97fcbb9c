"""Dictionaries, whether outside or fresh. Only the keys that are read are guarded."""

from __future__ import annotations

import collections
import enum
import gc
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.classes import Classes
from thunder_like.capture.effects.sequences import Sequences, load_length, load_members
from thunder_like.capture.guards.outside import Known, Outside
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.values import (
    SymbolicSize,
    Varying,
    is_constant,
    is_singleton,
    is_symbolic,
)
from thunder_like.interpreter import NULL, Raised
from thunder_like.ir import NumberProxy, Unsupported
from thunder_like.ir.numbers import specialize
from thunder_like.ir.printing import tuple_text

# Their contents are a module's attributes, as far as paths are concerned.
_MODULE_TABLES = tuple(f".{name}" for name in torch_internals.MODULE_TABLES)
_PLAIN = (dict, collections.OrderedDict)


def base_of(mapping: Any) -> Any:
    kind = type(mapping)
    if kind is types.MappingProxyType:
        return kind
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


@dataclass
class Overlay:
    """What the segment has done to an outside dictionary. A removal is a write of `NULL`."""

    known: Known
    writes: list[tuple[Any, Any]] = field(default_factory=list)
    latest: dict[Any, Any] = field(default_factory=dict)  # those that a read has needed so far
    merged: int = 0
    read: dict[str, Any] = field(default_factory=dict)  # the items that are guarded already

    def changes(self) -> list[tuple[Any, Any]]:
        """The writes, without those that later ones make pointless."""
        if any(is_symbolic(key) for key, _ in self.writes):
            return self.writes  # any two keys could turn out to be equal
        removed: dict[Any, Any] = {}
        final: dict[Any, Any] = {}
        for key, value in self.writes:
            if value is NULL:
                removed[key] = NULL
                final.pop(key, None)
            else:
                final[key] = value
        return [*removed.items(), *final.items()]


class Mappings:
    def __init__(self, outside: Outside, classes: Classes, sequences: Sequences) -> None:
        self._outside, self._classes, self._sequences = outside, classes, sequences
        self.overlays: dict[int, Overlay] = {}

    def key(self, value: Any) -> Any:
        """The value in a form that real dictionaries and sets can hash and compare."""
        kind = type(value)
        if kind is str or is_constant(value):
            return value
        if issubclass(kind, NumberProxy):
            return specialize(value)
        if kind is Varying:
            return self._outside.specialize(value)
        hasher = self._classes.lookup(kind, "__hash__")
        if hasher is None:
            raise Raised(TypeError(f"unhashable type: '{kind.__name__}'"))
        if hasher is tuple.__hash__ and self._classes.lookup(kind, "__eq__") is tuple.__eq__:
            items = [self.key(item) for item in self._sequences.items(value)]
            return torch.Size(items) if kind is SymbolicSize else tuple.__new__(kind, items)
        known = self._outside.find(value)
        if is_singleton(value) or (kind is frozenset and known is None):
            return value
        if kind is types.MethodWrapperType and known and known.is_pinned:  # `Tensor.shape.__get__`
            return value
        if hasher not in (object.__hash__, torch.Tensor.__hash__, enum.Enum.__hash__):
            raise Unsupported(f"a {kind.__name__}, which defines its own hash, is used as a key")
        if known is not None:
            known.is_compared = True
        return value

    def get(self, mapping: Any, key: Any) -> Any:
        """`NULL` if the key is absent."""
        overlay = self._overlay(mapping)
        if overlay is None:
            return base_of(mapping).get(mapping, self.key(key), NULL)
        known = overlay.known
        if (symbol := self._symbolic_key(overlay, key)) is not None:
            if not self.contains(mapping, key):
                return NULL
            source = known.reaching(self._item_text(known, symbol.expression), "[...]")
            return self._outside.load(base_of(mapping).get(mapping, symbol.hint), source)
        key = self.key(key)
        if overlay.writes and key in self.latest(overlay):
            return overlay.latest[key]
        if type(key) is str and key in overlay.read:
            return overlay.read[key]
        value = base_of(mapping).get(mapping, key, NULL)
        if value is NULL:
            self._has_really(known, key)
            return NULL
        text = self._key_text(key)
        self._outside.guards.retract(self._membership(known, text, False))
        value = self._outside.load(value, self._item_source(known, key, text))
        if type(key) is str:
            overlay.read[key] = value
        return value

    def contains(self, mapping: Any, key: Any) -> bool:
        overlay = self._overlay(mapping)
        if overlay and (symbol := self._symbolic_key(overlay, key)) is not None:
            present = bool(base_of(mapping).__contains__(mapping, symbol.hint))
            test = self._membership(overlay.known, symbol.expression, not present)
            self._outside.guards.forbid(test, f"the keys of {overlay.known.path} changed")
            return present
        key = self.key(key)
        if overlay is None:
            return bool(base_of(mapping).__contains__(mapping, key))
        if overlay.writes and key in self.latest(overlay):
            return overlay.latest[key] is not NULL
        return (type(key) is str and key in overlay.read) or self._has_really(overlay.known, key)

    def put(self, mapping: Any, key: Any, value: Any) -> None:
        """With `NULL`, remove a key that is there."""
        overlay = self._overlay(mapping)
        if overlay is not None:
            overlay.known.is_changed = True
            overlay.writes.append((key if is_symbolic(key) else self.key(key), value))
        elif value is NULL:
            base_of(mapping).__delitem__(mapping, self.key(key))
        else:
            base_of(mapping).__setitem__(mapping, self.key(key), value)

    def keys(self, mapping: Any) -> list[Any]:
        overlay, base = self._overlay(mapping), base_of(mapping)
        if overlay is None:
            return list(base.__iter__(mapping))
        keys = dict.fromkeys(load_members(self._outside, overlay.known, base))
        for key, value in overlay.writes:
            if value is NULL:
                del keys[self.key(key)]
            else:
                keys[self.key(key)] = None
        return list(keys)

    def items(self, mapping: Any) -> list[tuple[Any, Any]]:
        return [(key, self.get(mapping, key)) for key in self.keys(mapping)]

    def length(self, mapping: Any) -> Any:
        overlay, base = self._overlay(mapping), base_of(mapping)
        if overlay is None:
            return base.__len__(mapping)
        return load_length(self._outside, overlay.known, base) + sum(
            (value is not NULL) - self._has_really(overlay.known, key)
            for key, value in self.latest(overlay).items()
        )

    def has_written(self, mapping: Any, key: Any = NULL) -> bool:
        """Whether the segment has changed an outside dictionary: at all, or at one key."""
        self._outside.touch(mapping)
        overlay = self.overlays.get(id(mapping))
        if overlay is None or not overlay.writes:
            return False
        return key is NULL or key in self.latest(overlay)

    def has_written_any(self, mappings: Sequence[Any]) -> bool:
        if (touched := self._outside.touched) is not None:
            touched += mappings
        for mapping in mappings:
            if (overlay := self.overlays.get(id(mapping))) is not None and overlay.writes:
                return True
        return False

    def _overlay(self, mapping: Any) -> Overlay | None:
        if type(mapping) is types.MappingProxyType:
            (shown,) = gc.get_referents(mapping)
            is_written = any(
                gc.get_referents(vars(kind))[0] is shown for kind, _ in self._classes.writes
            )
            if type(shown) not in _PLAIN or is_written or self.has_written(shown):
                raise Unsupported("a mapping proxy is read, and what it shows may have changed")
        known = self._outside.find(mapping)
        if known is None:
            return None
        if id(mapping) not in self.overlays:
            self.overlays[id(mapping)] = Overlay(known)
        return self.overlays[id(mapping)]

    @staticmethod
    def _symbolic_key(overlay: Overlay, key: Any) -> Varying | None:
        """A loop over the keys can close only if the lookup is left to run time."""
        if overlay.writes or not is_symbolic(key):
            return None
        return key if type(key) is Varying else Varying(f"({key.text})", key.hint)

    def latest(self, overlay: Overlay) -> dict[Any, Any]:
        for key, value in overlay.writes[overlay.merged :]:
            overlay.latest[self.key(key)] = value
        overlay.merged = len(overlay.writes)
        return overlay.latest

    def _has_really(self, known: Known, key: Any) -> bool:
        """Whether the key was there before the segment."""
        present = bool(base_of(known.value).__contains__(known.value, key))
        if (text := self._key_text(key)) is not None:
            path = self._item_path(known, key, text)
            message = f"{path} is gone" if present else f"{path} now exists"
            self._outside.guards.forbid(self._membership(known, text, not present), message)
        return present

    def _key_text(self, key: Any) -> Any:
        """None for a fresh object, which no outside dictionary can hold."""
        if type(key) is str:
            return repr(key)
        if is_constant(key):
            return self._outside.guards.literal(key)
        if known := self._outside.find(key):
            return known.name
        if issubclass(type(key), tuple | frozenset):
            parts = [self._key_text(item) for item in key]
            wrapper = "frozenset" if type(key) is frozenset else ""
            return None if None in parts else wrapper + tuple_text(parts)
        return None

    def _membership(self, known: Known, key: str, present: bool) -> str:
        if type(known.value).__contains__ is base_of(known.value).__contains__:
            return f"{key} {'in' if present else 'not in'} {known.name}"
        return f"{'' if present else 'not '}dict.__contains__({known.name}, {key})"

    def _item_text(self, known: Known, key: str) -> str:
        if type(known.value) in (*_PLAIN, types.MappingProxyType):
            return f"{known.name}[{key}]"
        return f"dict.get({known.name}, {key}, NULL)"

    def _item_source(self, known: Known, key: Any, text: str) -> Source:
        expression = self._item_text(known, text)
        return Source(expression, self._item_path(known, key, text), known.stability)

    def _item_path(self, known: Known, key: Any, text: str) -> str:
        path = known.path
        if type(key) is not str:
            other = self._outside.find(key)
            return f"{path}[{other.path if other else text}]".removeprefix(".")
        if path == "kwargs" or f".{path}".endswith(_MODULE_TABLES):
            path = path.rpartition(".")[0]
        return f"{path}.{key}".removeprefix(".")
