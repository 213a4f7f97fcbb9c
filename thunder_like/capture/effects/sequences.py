"""Lists, tuples, deques and sets, whether outside or fresh."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any

import torch

from thunder_like.capture.guards.misses import Change, Describe, changed, changed_keys
from thunder_like.capture.guards.outside import Known, Outside
from thunder_like.capture.guards.prologue import Source, Stability
from thunder_like.capture.stops import Unreadable, natively
from thunder_like.capture.values import MOST_ITEMS, is_constant, is_singleton
from thunder_like.interpreter import Raised
from thunder_like.ir import IntegerProxy, Obstacle, Unsupported
from thunder_like.ir.numbers import current, hint

BASES = (list, tuple, collections.deque, set, frozenset)
_LONG = 64
_ARGUMENTS = {"args": "positional arguments", "kwargs": "keyword arguments"}  # of a jitted call


def base_of(sequence: Any) -> Any:
    kind = type(sequence)
    return kind if kind in BASES else next(base for base in BASES if issubclass(kind, base))


@dataclass
class Shadow:
    """What the segment has done to an outside sequence."""

    known: Known
    contents: Any = None  # a fresh copy, once all of it has been read
    appended: list[Any] = field(default_factory=list)  # until then


class Sequences:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self.shadows: dict[int, Shadow] = {}
        self.argument_names: tuple[str, ...] = ()

    def contents(self, sequence: Any, changing: bool = False) -> Any:
        """A fresh container of the same base type, on which that type's methods can be used."""
        shadow = self._shadow(sequence)
        if shadow is None:
            return sequence
        shadow.known.is_changed |= changing
        if shadow.contents is None:
            base = base_of(sequence)
            items = self._load_all(shadow.known, base) + shadow.appended
            if base in (set, frozenset) and not all(map(_compares_simply, items)):
                raise Unsupported(f"the members of {shadow.known.path} are compared by contents")
            if base is collections.deque:
                limit = shadow.known.reaching(f"{shadow.known.name}.maxlen", ".maxlen")
                self._outside.guards.require_equal(limit, sequence.maxlen)
                shadow.contents = base(items, sequence.maxlen)
            else:
                shadow.contents = base(items)
            shadow.appended = []
        return shadow.contents

    def items(self, sequence: Any) -> list[Any]:
        base, shadow = base_of(sequence), self._shadow(sequence)
        if base in (set, frozenset) and shadow and not shadow.known.is_changed:
            return self._load_all(shadow.known, base)  # a copy could have another order
        return list(base.__iter__(self.contents(sequence)))

    def append(self, sequence: Any, item: Any) -> None:
        """Nothing is read, so a growing log causes no recompilation."""
        shadow = self._shadow(sequence)
        if shadow is None or shadow.contents is not None:
            base_of(sequence).append(self.contents(sequence, changing=True), item)
        else:
            shadow.known.is_changed = True
            shadow.appended.append(item)

    def length(self, sequence: Any) -> Any:
        base, shadow = base_of(sequence), self._shadow(sequence)
        if shadow is None or shadow.contents is not None or (shadow.appended and base is not list):
            return base.__len__(self.contents(sequence))
        return load_length(self._outside, shadow.known, base) + len(shadow.appended)

    def item(self, sequence: Any, index: Any) -> Any:
        index = current(index)
        if type(index) is IntegerProxy and type(sequence) is tuple and is_constant(sequence):
            self._outside.trust(sequence, "items")  # so that a loop over it can close
        base, shadow = base_of(sequence), self._shadow(sequence)
        if shadow is not None and shadow.contents is None:
            count, added = base.__len__(sequence), len(shadow.appended)
            if added and base is list and index < 0:
                if -added <= index:
                    return shadow.appended[index]
                if -count <= hint(index) + added:
                    return self._load_item(shadow.known, base, index + added)
            elif not added and -count <= hint(index) < count:
                return self._load_item(shadow.known, base, index)
        contents = self.contents(sequence)
        try:
            return base.__getitem__(contents, index)
        except IndexError as error:
            raise Raised(error) from None

    def tail(self, sequence: list[Any], count: int) -> list[Any]:
        """`sequence[-count:]`, which does not depend on how long a log has grown."""
        length = self.length(sequence)
        return [self.item(sequence, index) for index in range(-min(count, length), 0)]

    def begin_loop(self, sequence: Any) -> None:
        """A loop over a sequence that keeps growing would be unrolled again for each length."""
        if (shadow := self._shadow(sequence)) is not None:
            count = base_of(sequence).__len__(sequence)
            self._outside.require_settled_length(sequence, count, shadow.known.path, is_data=False)

    def part(self, sequence: Any, part: slice) -> Any:
        """`sequence[part]`. The other items of a long sequence are not read."""
        base, known = base_of(sequence), self.unread(sequence)
        if known is not None and base in (list, tuple):
            positions = natively(range(base.__len__(sequence)).__getitem__, part)
            if len(positions) <= MOST_ITEMS:
                _require_length(self._outside, known, base)
                return base([self._load_item(known, base, index) for index in positions])
        return natively(base.__getitem__, self.contents(sequence), part)

    def unread(self, sequence: Any) -> Known | None:
        """An outside sequence that is as it was, and too long to read for one answer."""
        shadow = self._shadow(sequence)
        if shadow is None or shadow.contents is not None or shadow.appended:
            return None
        return shadow.known if base_of(sequence).__len__(sequence) > _LONG else None

    def _shadow(self, sequence: Any) -> Shadow | None:
        known = self._outside.find(sequence)
        if known is None:
            return None
        if id(sequence) not in self.shadows:
            self.shadows[id(sequence)] = Shadow(known)
        return self.shadows[id(sequence)]

    def _load_item(self, known: Known, base: Any, index: Any) -> Any:
        expression = f"{known.name}[{index}]"
        if type(known.value).__getitem__ is not base.__getitem__:
            expression = f"{self._outside.guards.constant(base)}.__getitem__({known.name}, {index})"
        source = known.reaching(expression, f"[{index if type(index) is int else '...'}]")
        if known.path == "args" and type(index) is int and 0 <= index < len(self.argument_names):
            source = source._replace(path=self.argument_names[index])
        return self._outside.load(base.__getitem__(known.value, hint(index)), source)

    def _load_all(self, known: Known, base: Any) -> list[Any]:
        if base is list or base is tuple:
            count = _settled_length(self._outside, known, base)
            _require_length(self._outside, known, base)
            return [self._load_item(known, base, index) for index in range(count)]
        return load_members(self._outside, known, base)


def _compares_simply(member: Any) -> bool:
    """Whether the guards on a set's member cover all that the set looks at."""
    by_identity = (object.__hash__, torch.Tensor.__hash__)
    return is_constant(member) or is_singleton(member) or type(member).__hash__ in by_identity


def _length_source(outside: Outside, known: Known, base: Any) -> Source:
    expression = f"len({known.name})"
    if type(known.value).__len__ is not base.__len__:
        expression = f"{outside.guards.constant(base)}.__len__({known.name})"
    return Source(expression, f"len({known.path})")


def _require_length(outside: Outside, known: Known, base: Any) -> None:
    count, source = base.__len__(known.value), _length_source(outside, known, base)
    outside.guards.forbid(f"{source.expression} != {count}", _resized(known, source, count))


def _resized(known: Known, length: Source, count: int) -> Describe:
    if known.path in _ARGUMENTS:
        subject = f"the number of {_ARGUMENTS[known.path]}"
        return changed(length._replace(path=subject), count, Change.ARGUMENTS)
    return changed(length, count, Change.LENGTH)


def _settled_length(outside: Outside, known: Known, base: Any) -> int:
    """The length of a container that is about to be read whole."""
    count: int = base.__len__(known.value)
    if count > MOST_ITEMS and not outside.history.fullgraph:
        raise Unreadable(
            f"all of {known.path} is read, and it has {count:,} items", Obstacle.BUSY_PYTHON
        )
    is_data = known.stability is Stability.FREE and base in BASES
    outside.require_settled_length(known.value, count, known.path, is_data)
    return count


def load_length(outside: Outside, known: Known, base: Any) -> Any:
    count, source = base.__len__(known.value), _length_source(outside, known, base)
    if id(known.value) in outside.history.shared.handover.containers:
        outside.history.expect_change(source.path)
    if outside.history.has_changed(source.path, count):
        return outside.load(count, source)
    _require_length(outside, known, base)
    return count


def load_members(outside: Outside, known: Known, base: Any) -> list[Any]:
    """What iterating over a set, deque or dictionary gives. Constants stay constants."""
    _settled_length(outside, known, base)
    members = list(base.__iter__(known.value))
    if known.stability is Stability.FREE and known.path != "kwargs" and is_constant((*members,)):
        keys = f"the {len(members)} keys of {known.path}"
        if base is not collections.deque and outside.history.keeps_being_replaced(
            keys, hash(repr(members))
        ):
            raise Unreadable(
                f"all of {known.path} is read, and its keys keep changing", Obstacle.RESTLESS
            )
    guards, iterator = outside.guards, known.name
    if type(known.value).__iter__ is not base.__iter__:
        iterator = f"{guards.constant(base)}.__iter__({known.name})"
    source = Source(f"[*{iterator}]", f"list({known.path})", known.stability)
    if all(type(member) is str for member in members):
        subject, change = known.path, Change.LENGTH
        if known.path in _ARGUMENTS:
            subject, change = f"the {_ARGUMENTS[known.path]}", Change.ARGUMENTS
        describe = changed_keys(source, subject, members.copy(), change)
        guards.forbid(f"{source.expression} != {members!r}", describe)
        return members
    name = guards.variable(source)
    guards.forbid(
        f"len({name}) != {len(members)}",
        _resized(known, Source(f"len({name})", f"len({known.path})"), len(members)),
    )
    for index, member in enumerate(members):
        inner = Source(f"{name}[{index}]", f"{source.path}[{index}]", known.stability)
        if is_constant(member) and base is not collections.deque:
            guards.require_equal(inner, member)
        else:
            members[index] = outside.load(member, inner)
            if base is not collections.deque and (found := outside.find(member)):
                found.is_compared = True
    return members
