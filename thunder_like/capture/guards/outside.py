"""The objects that existed before the segment. See Note [Real objects].

Note [Touching]
A handler calls `Outside.find` on an object before it reads or changes the contents, since it must
know whether the object is fresh. That *touches* the object, and so the touches of a call show what
state it depends on. Code that reads state of any other kind touches `UNTRACKED`.
"""

from __future__ import annotations

import ast
import re
import types
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like.capture.guards.history import History
from thunder_like.capture.guards.misses import Change, Describe, Miss, changed
from thunder_like.capture.guards.prologue import Guards, Source, Stability
from thunder_like.capture.stops import Unreadable
from thunder_like.capture.values import (
    DESCRIPTOR_TYPES,
    Varying,
    instance_dict,
    is_constant,
    is_native_slot,
    is_scalar,
    is_singleton,
    is_unique_value,
    make_size,
)
from thunder_like.interpreter import UNBOUND, Deferred, Generator
from thunder_like.interpreter.semantics import class_attribute
from thunder_like.ir import IntegerProxy, NumberProxy, Obstacle, Unsupported
from thunder_like.ir.numbers import Environment, bounds, is_found

# A loop over so few things that data chooses, such as the experts with tokens, is unrolled.
_MOST_ASSUMED_ROUNDS = 512
_COMPOUND = (tuple, torch.Size, slice)
_BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
UNTRACKED = object()  # see Note [Touching]


@dataclass(eq=False, slots=True)
class Known:
    value: Any
    name: str  # in the prologue
    path: str
    stability: Stability
    is_pinned: bool = False  # whether guards make sure that it is this very object
    is_compared: bool = False  # whether its identity has mattered
    is_changed: bool = False  # whether the segment changes it
    namespace: Any = None  # its `__dict__`, once that is guarded

    def reaching(self, expression: str, step: str) -> Source:
        """The source of something inside it. `step` is what that adds to the path."""
        return Source(expression, (self.path + step).removeprefix("."), self.stability)

    @property
    def source(self) -> Source:
        return Source(self.name, self.path or "the module", self.stability)


class Outside:
    def __init__(self, guards: Guards, history: History) -> None:
        self.guards, self.history = guards, history
        self.environment = Environment()
        guards.is_unknown = self.environment.mentions_found
        self.fixed: list[NumberProxy | Varying] = []  # the symbols that have become constants
        self.fixed_restless: list[NumberProxy | Varying] = []
        self.environment.before_fixing = self._note_fixed
        self.numbers: dict[NumberProxy, str] = {}  # the variables, and their paths
        self._numbers_guarded = 0
        self._symbols: dict[str, str] = {}  # the path of each symbolic value, by its name
        self._known: dict[int, Known] = {}
        self._loaded: dict[str, Any] = {}
        self.owners: dict[int, Any] = {}  # the fresh object that each fresh `__dict__` is of
        self.alive: list[Any] = []  # fresh objects that some table knows by their identity
        self.touched: list[Any] | None = None  # see Note [Touching]. None while nobody asks

    def touch(self, value: Any) -> None:
        if self.touched is not None:
            self.touched.append(value)

    def known(self, value: Any) -> Known | None:
        """Unlike `find`, it has no effect."""
        return self._known.get(id(value))

    def knows(self, value: Any) -> bool:
        return id(value) in self._known

    def find(self, value: Any) -> Known | None:
        """None if the value is fresh or a constant."""
        if self.touched is not None:
            self.touched.append(value)
        known = self._known.get(id(value))
        return self.trust(value) if known is None and is_singleton(value) else known

    def load(self, value: Any, source: Source) -> Any:
        """Guard a value that has just been read, and return what frames hold for it."""
        if source.expression not in self._loaded:
            self._loaded[source.expression] = self._load(value, source)
        return self._loaded[source.expression]

    def defer(self, value: Any, source: Source) -> Any:
        if value is UNBOUND:
            return value
        if type(value) in (Generator, types.GeneratorType):  # even dropping one can run code
            return self.load(value, source)
        return Deferred(source, lambda: self.load(value, source))

    def trust(self, value: Any, path: str = "") -> Known:
        """Know an object whose identity is already certain."""
        known = self._known.get(id(value))
        if known is None:
            name = self.guards.constant(value, path)
            known = Known(value, name, path or name, Stability.IN_LIBRARY, is_pinned=True)
            self._known[id(value)] = known
        return self.pin(known)

    def pin(self, known: Known) -> Known:
        if not known.is_pinned:
            known.is_pinned = True
            self.guards.require_identical(
                known.source, known.value, self.guards.constant(known.value)
            )
        return known

    def namespace(self, namespace: dict[str, Any]) -> Known:
        """The globals of a module or function."""
        if id(namespace) not in self._known:
            name = str(namespace.get("__name__"))
            known = self.trust(namespace, f"{name.rpartition('.')[2]}_globals")
            known.path = "" if name == "__main__" else name
            if name.partition(".")[0] != "torch":
                known.stability = Stability.FREE
        return self.pin(self._known[id(namespace)])

    def dict_of(self, value: Any) -> Any:
        known = self.find(value)
        if known is not None and known.namespace is not None:
            return known.namespace
        namespace = instance_dict(value)
        if known is None:
            self.owners[id(namespace)] = value
        elif issubclass(type(value), types.ModuleType):
            self.namespace(namespace)
        else:
            getter = class_attribute(type(value), "__getattribute__")
            plain = is_native_slot(getter, "__getattribute__")
            expression = f"{known.name}.__dict__" if plain else f"instance_dict({known.name})"
            if expression not in self._loaded:
                self._loaded[expression] = namespace
                self._add(namespace, known.reaching(expression, ""), f"{known.path}_attributes")
            known.namespace = namespace
        return namespace

    def number(
        self, value: Any, source: Source, is_restless: bool, lower: int | None = None
    ) -> NumberProxy:
        """A new variable. The source must give a number of this type."""
        prefix = "f" if type(value) is float else "i" if lower is None else "s"
        name = self.guards.variable(source, self.guards.names.numbered(prefix))
        proxy: NumberProxy
        if lower is not None:
            self.guards.forbid(f"{name} < {lower}", changed(source, value, Change.SMALL_SIZE))
            proxy = self.environment.integer(name, value, lower)
        else:
            proxy = (self.environment.float if prefix == "f" else self.environment.integer)(
                name, value
            )
        self.numbers[proxy] = self._symbols[name] = source.path
        if is_restless:
            self.environment.restless.add(proxy)
        return proxy

    def vary(self, value: Any, source: Source, is_restless: bool) -> Any:
        """Like `load`, for a scalar that is sure to be symbolic."""
        if source.expression not in self._loaded:
            symbol: NumberProxy | Varying
            if type(value) in (int, float):
                name = (symbol := self.number(value, source, is_restless)).name
            else:  # a string is more often one of a few names
                name = self.guards.variable(source)
                symbol = Varying(name, value, is_restless and type(value) is not str)
                self._symbols[name] = source.path
            self.guards.require_type(source._replace(expression=name), type(value))
            self._loaded[source.expression] = symbol
        return self._loaded[source.expression]

    def is_restless(self, symbol: NumberProxy | Varying) -> bool:
        if isinstance(symbol, Varying):
            return symbol.is_restless
        return self.environment.is_restless(symbol)

    def _note_fixed(self, symbol: NumberProxy | Varying) -> None:
        self._require_known(symbol)
        self.fixed.append(symbol)
        if self.is_restless(symbol):
            self.fixed_restless.append(symbol)

    def unrolling(self) -> AbstractContextManager[None]:
        """For the count of a loop. After a break it would be compiled for each value just so."""

        def note(count: NumberProxy) -> None:
            if not (isinstance(count, IntegerProxy) and bounds(count)[1] <= _MOST_ASSUMED_ROUNDS):
                self._require_known(count)
            self.fixed.append(count)

        return self.environment.watching(note)

    @staticmethod
    def _require_known(symbol: NumberProxy | Varying) -> None:
        if is_found(symbol):
            raise Unsupported(
                "Python needs a number that depends on a tensor's values", Obstacle.VALUE
            )

    def specialize(self, value: Varying) -> Any:
        self._note_fixed(value)
        self.guards.require_equal(
            Source(value.expression, _in_paths(value.expression, self._symbols)),
            value.hint,
            Change.CONSTANT,
        )
        return value.hint

    def require_settled_length(self, container: Any, length: int, path: str, is_data: bool) -> None:
        """For a container of which every item is about to be read."""
        is_call = path in ("args", "kwargs")
        if not is_call and self.history.keeps_changing_length(path, id(container), length, is_data):
            raise Unreadable(
                f"all of {path} is read, and its length keeps changing", Obstacle.RESTLESS
            )

    def _is_static(self, constant: Any, source: Source) -> bool:
        """Whether no part of a constant should be symbolic."""
        if is_scalar(constant):
            return not self.history.is_symbolic(source, constant)
        if type(constant) not in _COMPOUND:
            return True
        parts = _parts(constant)
        if type(constant) is tuple:
            self.require_settled_length(constant, len(parts), source.path, is_data=False)
        verdicts = [
            self._is_static(x, source._replace(path=source.path + step)) for x, step in parts
        ]
        return not self.history.has_changed(f"len({source.path})", len(parts)) and all(verdicts)

    def _load(self, value: Any, source: Source) -> Any:
        kind, guards = type(value), self.guards
        if is_unique_value(value):
            guards.require_identical(source, value, guards.literal(value))
        elif is_constant(value):
            if self._is_static(value, source):
                guards.require_equal(source, value)
            elif is_scalar(value):
                return self.vary(value, source, self.history.is_restless(source.path))
            else:
                return self._load_parts(value, source)
        elif kind is slice:
            return self._load_parts(value, source)
        elif id(value) not in self._known and is_singleton(value):
            guards.require_identical(source, value, self.trust(value).name)
        elif kind in _BOUND_BUILTINS and not is_singleton(value):
            return self._load_bound_builtin(value, source)
        else:
            self._add(value, source)
        return value

    def _add(self, value: Any, source: Source, wish: str = "") -> Known:
        """With a `wish` for its name, the source is sure to give an object of this type."""
        known = self._known.get(id(value))
        if known is not None:
            message = f"{source.path} is no longer the same object as {known.source.path}"
            if source.expression != known.name:
                self.guards.forbid(f"{source.expression} is not {known.name}", message)
            return known
        kind, stability, path = type(value), source.stability, source.path
        name = self.guards.variable(Source(source.expression, wish) if wish else source)
        if not wish:
            self.guards.require_type(Source(name, path), kind)
        if issubclass(kind, torch.nn.Module):
            own = kind.__module__.startswith("torch.")
            stability = Stability.IN_LIBRARY if own else Stability.IN_MODULE
            if path in ("function", "function.__self__"):
                path, self.guards.root = "", self.guards.root or name
        elif path == "function.__self__":
            path = "self"
        known = self._known[id(value)] = Known(value, name, path, stability)
        return known

    def _load_parts(self, value: Any, source: Source) -> Any:
        """A fresh copy. In a frame, the original would pass for an unchanging constant."""
        kind, name = type(value), self.guards.variable(source)
        self.guards.require_type(source._replace(expression=name), kind)
        if kind is not slice:
            self.guards.require_equal(
                Source(f"len({name})", f"len({source.path})"), len(value), Change.LENGTH
            )
        items = [
            self.load(item, Source(name + step, source.path + step, source.stability))
            for item, step in _parts(value)
        ]
        return (
            slice(*items) if kind is slice else tuple(items) if kind is tuple else make_size(items)
        )

    def _load_bound_builtin(self, method: Any, source: Source) -> Any:
        """Bind it as a Python method is, so that calls see the object as their first argument."""
        known = self._add(method, source)
        descriptor = class_attribute(type(method.__self__), method.__name__)
        if not isinstance(descriptor, DESCRIPTOR_TYPES):
            return method
        self.load(method.__name__, known.reaching(f"{known.name}.__name__", ".__name__"))
        instance = self.load(method.__self__, known.reaching(f"{known.name}.__self__", ".__self__"))
        return types.MethodType(descriptor, instance)

    def guard_numbers(self) -> None:
        """Add what has been assumed about symbolic numbers since the last time."""
        assumed = list(self.environment.guards.items())
        for condition, site in assumed[self._numbers_guarded :]:
            self.guards.add_located(f"not ({condition})", site, self._describer(condition))
        self._numbers_guarded = len(assumed)

    def _describer(self, condition: str) -> Describe:
        words, symbols = set(re.findall(r"\w+", condition)), self._symbols
        parts = [
            changed(Source(x.name, path), x.hint)
            for x, path in self.numbers.items()
            if x.name in words
        ]

        def describe(names: dict[str, Any]) -> Miss:
            misses = [part(names) for part in parts]
            changes = "; ".join(x.reason for x in misses if x.change is not Change.OBJECT)
            match ast.parse(condition, mode="eval").body:
                case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant()]) if len(parts) == 1:
                    return Miss(changes, Change.CONSTANT)
            reason = f"`{_in_paths(condition, symbols)}` no longer holds: {changes}"
            return Miss(reason, Change.CONDITION)

        return describe

    def guard_distinctness(self) -> None:
        """Objects that were different must stay so, if a change or a comparison could tell."""
        kinds = {type(known.value) for known in self._known.values() if known.is_changed}
        group = [k for k in self._known.values() if k.is_compared or type(k.value) in kinds]
        if len(group) > 1 and not all(known.is_pinned for known in group):
            identities = ", ".join(f"id({known.name})" for known in group)
            self.guards.forbid(
                f"len({{{identities}}}) != {len(group)}", "two objects are now one and the same"
            )


def _in_paths(expression: str, paths: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: paths.get(word[0], word[0]), expression)


def _parts(value: Any) -> list[tuple[Any, str]]:
    """The parts of a tuple or slice, each with the text that selects it."""
    if type(value) is slice:
        return [(getattr(value, name), f".{name}") for name in ("start", "stop", "step")]
    return [(item, f"[{index}]") for index, item in enumerate(value)]
