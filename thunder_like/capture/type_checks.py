"""The built-in functions that ask about types."""

from __future__ import annotations

import abc
import collections.abc
import functools
import types
import typing
from typing import TYPE_CHECKING, Any

from thunder_like.capture.handlers import handles, handles_each, natively
from thunder_like.capture.polyfills import iterators, protocols
from thunder_like.capture.pure import call_pure, plain
from thunder_like.capture.stops import Unbuildable
from thunder_like.capture.values import DESCRIPTOR_TYPES, is_instance, type_of
from thunder_like.interpreter import NULL, Generator, semantics
from thunder_like.ir import Unsupported

if TYPE_CHECKING:
    from thunder_like.capture.tracer import Tracer

# A protocol with data members refuses this question, unless `abc` or `functools` asks it.
_has_subclass: Any = functools.singledispatch(abc.ABCMeta.__subclasscheck__)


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
        raise Unsupported("a class is defined")
    if (kind := _visible_type(value)) is collections.abc.Iterator:
        raise Unbuildable(value, "the type of a built-in iterator is asked for")
    return kind


@handles(isinstance)
def _is_instance(tracer: Tracer, value: Any, kinds: Any) -> Any:
    kind = _visible_type(value)
    if type(tracer.classes.lookup(kind, "__class__")) is not types.GetSetDescriptorType:
        raise Unsupported(f"a {kind.__name__} pretends to be of another class")
    if type(kinds) is tuple or typing.get_origin(kinds) in (types.UnionType, typing.Union):
        options = tracer.sequences.items(kinds) if type(kinds) is tuple else list(kinds.__args__)
        if any(_is_custom_check(tracer, option) for option in options):
            return tracer.call(protocols.is_any_instance, (value, options), {})
        return any(_is_instance(tracer, value, option) for option in options)
    if kind is kinds:
        return True
    if _is_custom_check(tracer, kinds):
        checker = tracer.classes.lookup(type(kinds), "__instancecheck__")
        return tracer.call(protocols.then, (bool, checker, kinds, value), {})
    if is_instance(kinds, type):
        return _instance_check(tracer, kinds, value)
    if not (answer := natively(issubclass, kind, kinds := plain(tracer, kinds))):
        _forbid_registering(tracer, kind, kinds)
    return answer


def _is_custom_check(tracer: Tracer, kinds: Any) -> bool:
    if type(kinds) is tuple:
        return True
    if type(kinds) is type or not is_instance(kinds, type):
        return False
    checker = tracer.classes.lookup(type(kinds), "__instancecheck__")
    return checker not in (type.__instancecheck__, abc.ABCMeta.__instancecheck__)


@handles(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _instance_check(tracer: Tracer, kind: type, value: Any) -> bool:
    check: Any = _has_subclass if isinstance(kind, abc.ABCMeta) else type.__subclasscheck__
    answer = bool(natively(check, kind, _visible_type(value)))
    if not answer:
        _forbid_registering(tracer, _visible_type(value), kind)
    return answer


@handles_each(issubclass, type.__subclasscheck__)
def _subclass_check(tracer: Tracer, function: Any, *args: Any) -> Any:
    answer = call_pure(tracer, function, args, {})
    if function is issubclass and not answer:
        _forbid_registering(tracer, *plain(tracer, args))
    return answer


def _forbid_registering(tracer: Tracer, kind: type, parents: Any) -> None:
    """A class can be registered with an abstract one at any time, though never taken off it."""
    origin = typing.get_origin(parents)
    if type(parents) is tuple or origin in (types.UnionType, typing.Union):
        for parent in parents if origin is None else parents.__args__:
            _forbid_registering(tracer, kind, parent)
    elif isinstance(parent := origin or parents, abc.ABCMeta):
        check = tracer.guards.constant(_has_subclass, "has_subclass")
        names = ", ".join(map(tracer.guards.constant, (parent, kind)))
        message = f"{kind.__name__} is now a subclass of {parent.__name__}"
        tracer.guards.forbid(f"{check}({names})", message)


@handles(semantics.exception_matches)
def _exception_matches(tracer: Tracer, error: Any, kinds: Any) -> Any:
    return natively(semantics.exception_matches, error, plain(tracer, kinds))
