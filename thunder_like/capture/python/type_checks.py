"""The built-in functions that ask about types."""

from __future__ import annotations

import abc
import collections.abc
import functools
import types
import typing
from typing import Any

from thunder_like.capture.handlers import handles, handles_each
from thunder_like.capture.polyfills import iterators, protocols
from thunder_like.capture.pure import call_pure, plain
from thunder_like.capture.stops import Unbuildable, natively
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import DESCRIPTOR_TYPES, is_instance, type_of
from thunder_like.interpreter import NULL, Generator, semantics
from thunder_like.ir import Obstacle, Unsupported

# A protocol with data members refuses this question, unless `abc` or `functools` asks it.
_has_subclass: Any = functools.singledispatch(abc.ABCMeta.__subclasscheck__)
_PLAIN_CHECKS = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


@handles(callable)
def _callable(tracer: Tracer, value: Any) -> bool:
    return tracer.classes.lookup(type_of(value), "__call__") is not NULL


def _visible_type(value: Any) -> type:
    """Built-in methods and iterators have stand-ins too."""
    if type(value) is types.MethodType and type(value.__func__) in DESCRIPTOR_TYPES:
        is_slot = type(value.__func__) is types.WrapperDescriptorType
        return types.MethodWrapperType if is_slot else types.BuiltinMethodType
    if type(value) is not Generator:
        return type_of(value)
    is_polyfill = value.frame is not None and value.frame.globals is vars(iterators)
    return collections.abc.Iterator if is_polyfill else types.GeneratorType


@handles(type)
def _type(tracer: Tracer, value: Any, *definition: Any) -> Any:
    if definition:
        raise Unsupported("a class is defined", Obstacle.CLASS)
    if (kind := _visible_type(value)) is collections.abc.Iterator:
        raise Unbuildable(value, "the type of a built-in iterator is asked for")
    return kind


@handles(isinstance)
def _is_instance(tracer: Tracer, value: Any, kinds: Any) -> Any:
    kind = _visible_type(value)
    if type(tracer.classes.lookup(kind, "__class__")) is not types.GetSetDescriptorType:
        if (options := _options(tracer, kinds)) is not None:
            return tracer.call(protocols.holds_for_any, (isinstance, value, options), {})
        if not is_instance(kinds, type) or _may_run_code(tracer, kinds):
            raise Unsupported(f"a {kind.__name__} pretends to be of another class")
        return tracer.call(protocols.is_or_pretends_to_be, (value, kinds), {})
    if (options := _options(tracer, kinds)) is not None:
        if any(_may_run_code(tracer, option) for option in options):
            return tracer.call(protocols.holds_for_any, (isinstance, value, options), {})
        return any(_is_instance(tracer, value, option) for option in options)
    if kind is kinds:
        return True
    if is_instance(kinds, type):
        checker = tracer.classes.lookup(type(kinds), "__instancecheck__")
        if checker in _PLAIN_CHECKS:
            return _instance_check(tracer, checker, kinds, value)
        return tracer.call(protocols.then, (bool, checker, kinds, value), {})
    if not (answer := natively(issubclass, kind, kinds := plain(tracer, kinds))):
        _forbid_registering(tracer, kind, kinds)
    return answer


def _options(tracer: Tracer, kinds: Any) -> list[Any] | None:
    if type(kinds) is tuple:
        return list(tracer.sequences.items(kinds))
    is_union = typing.get_origin(kinds) in (types.UnionType, typing.Union)
    return list(kinds.__args__) if is_union else None


def _may_run_code(tracer: Tracer, kinds: Any) -> bool:
    if type(kinds) is type or not is_instance(kinds, type):
        return _options(tracer, kinds) is not None
    is_plain = tracer.classes.lookup(type(kinds), "__instancecheck__") in _PLAIN_CHECKS
    return not is_plain or _own_subclass_check(tracer, kinds) is not None


def _own_subclass_check(tracer: Tracer, kind: Any) -> Any:
    """A metaclass's answer can depend on anything, so it is traced. That of a protocol cannot."""
    if type(kind) is type or not is_instance(kind, type):
        return None
    checker = tracer.classes.lookup(type(kind), "__subclasscheck__")
    if isinstance(kind, abc.ABCMeta):
        is_standard = getattr(checker, "__module__", None) in ("abc", "typing", "typing_extensions")
    else:
        is_standard = checker is type.__subclasscheck__
    return None if is_standard else checker


@handles_each(*_PLAIN_CHECKS)
def _instance_check(tracer: Tracer, function: Any, kind: type, value: Any) -> Any:
    subclass = _visible_type(value)
    if function is type.__instancecheck__:
        return natively(type.__subclasscheck__, kind, subclass)
    if (checker := _own_subclass_check(tracer, kind)) is not None:
        return tracer.call(protocols.then, (bool, checker, kind, subclass), {})
    return _abstract_subclass_check(tracer, kind, subclass)


@handles(abc.ABCMeta.__subclasscheck__)
def _abstract_subclass_check(tracer: Tracer, kind: type, subclass: type) -> bool:
    if not (answer := bool(natively(_has_subclass, kind, subclass))):
        _forbid_registering(tracer, subclass, kind)
    return answer


@handles(type.__subclasscheck__)
def _inherits(tracer: Tracer, *args: Any) -> Any:
    return call_pure(tracer, type.__subclasscheck__, args, {})


@handles(issubclass)
def _is_subclass(tracer: Tracer, kind: Any, parents: Any) -> Any:
    if (checker := _own_subclass_check(tracer, parents)) is not None:
        return tracer.call(protocols.then, (bool, checker, parents, kind), {})
    options = _options(tracer, parents)
    if options and any(_may_run_code(tracer, option) for option in options):
        return tracer.call(protocols.holds_for_any, (issubclass, kind, options), {})
    if not (answer := call_pure(tracer, issubclass, (kind, parents), {})):
        _forbid_registering(tracer, *plain(tracer, (kind, parents)))
    return answer


def _forbid_registering(tracer: Tracer, kind: type, parents: Any) -> None:
    """A class can be registered with an abstract one at any time, though never taken off it."""
    if (options := _options(tracer, parents)) is not None:
        for option in options:
            _forbid_registering(tracer, kind, option)
    elif isinstance(parent := typing.get_origin(parents) or parents, abc.ABCMeta):
        check = tracer.guards.constant(_has_subclass, "has_subclass")
        names = ", ".join(map(tracer.guards.constant, (parent, kind)))
        message = f"{kind.__name__} is now a subclass of {parent.__name__}"
        tracer.guards.forbid(f"{check}({names})", message)


@handles(semantics.exception_matches)
def _exception_matches(tracer: Tracer, error: Any, kinds: Any) -> Any:
    return natively(semantics.exception_matches, error, plain(tracer, kinds))
