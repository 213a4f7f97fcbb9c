"""Python's attribute protocol."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import types
import weakref
from typing import Any, NamedTuple

from thunder_like import torch_internals
from thunder_like.capture.effects.classes import IMMUTABLE_FLAG
from thunder_like.capture.guards.outside import UNTRACKED, Known
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.handlers import DECLINED, FIELD_READERS, handles, handles_each, substitute
from thunder_like.capture.polyfills import protocols, torch_parts
from thunder_like.capture.pure import plain
from thunder_like.capture.recording import tensor_methods
from thunder_like.capture.stops import Failed, Unbuildable, natively
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    Varying,
    is_constant,
    is_instance,
    is_native_slot,
    is_set,
    is_symbolic,
    is_tensor,
    native_base,
    type_of,
)
from thunder_like.interpreter import NULL, Frame, Generator, Raised, semantics
from thunder_like.ir import Unsupported

_BINDING = (
    types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType,
    type(functools.cache(len)),
)  # fmt: skip
_TupleField = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType, _TupleField)
# Their attributes are another object's, or state that the tracer keeps elsewhere.
_FORWARDING = (
    *weakref.ProxyTypes, types.GenericAlias, types.UnionType, types.FrameType, types.CellType,
)  # fmt: skip
_get_from_object = object.__getattribute__
_get_from_module = types.ModuleType.__getattribute__
_ORDINARY_MODULES = {"builtins", "collections", "functools", "types", "_thread", "itertools",
                     "operator", "_contextvars", "re", "numpy", "torch", "weakref"}  # fmt: skip
_CLASS_FACTS = ("__name__", "__qualname__", "__module__", "__flags__", "__mro__", "__bases__")
_COMPLAINTS = {
    "__call__": "'{}' object is not callable",
    "__getitem__": "'{}' object is not subscriptable",
    "__iter__": "'{}' object is not iterable",
    "__len__": "object of type '{}' has no len()",
    "__next__": "'{}' object is not an iterator",
    "__setitem__": "'{}' object does not support item assignment",
}


class Pending(NamedTuple):
    """A call that will give an attribute, or raise AttributeError."""

    function: Any
    args: tuple[Any, ...]


def finish(tracer: Tracer, found: Any) -> Any:
    return tracer.call(found.function, found.args, {}) if type(found) is Pending else found


def _or_else(found: Any, otherwise: Pending) -> Any:
    if type(found) is Pending:
        return Pending(protocols.unless_absent, (*found, *otherwise))
    return otherwise if found is NULL else found


def _name(tracer: Tracer, name: Any) -> str:
    if not is_instance(name, str):
        raise Raised(TypeError(f"attribute name must be string, not '{type_of(name).__name__}'"))
    return name if type(name) is str else str.__str__(plain(tracer, name))


def _absent(value: Any, name: str) -> Raised:
    owner = f"'{type_of(value).__name__}' object"
    if is_instance(value, type | types.ModuleType):
        owner = f"{'type object' if is_instance(value, type) else 'module'} '{value.__name__}'"
    return Raised(AttributeError(f"{owner} has no attribute '{name}'", name=name, obj=value))


def _find(tracer: Tracer, value: Any, name: str) -> Any:
    """The attribute, a `Pending` call for it, or `NULL`."""
    kind, lookup = type_of(value), tracer.classes.lookup
    getter = lookup(kind, "__getattribute__")
    found: Any
    if getter is _get_from_module:
        natively(semantics.end_laziness, _get_from_object(value, "__dict__"), name)
    if getter is _get_from_object and kind not in _FORWARDING:
        found = _find_in_instance(tracer, value, name)
    elif not is_native_slot(getter, "__getattribute__"):
        found = Pending(getter, (value, name))
    elif getter.__objclass__ is type or any(value is x for x in torch_internals.OPTION_TYPES):
        found = _find_in_class(tracer, value, name)
    elif getter.__objclass__ is super:
        found = _find_in_super(tracer, value, name)
    elif kind in _FORWARDING and is_constant(value) and name in ("__args__", "__origin__"):
        found = getattr(value, name, NULL)
    elif kind in _FORWARDING or getter.__objclass__.__module__ not in _ORDINARY_MODULES:
        raise Unsupported(f"an attribute of a {kind.__name__} is read")
    else:
        found = _find_in_instance(tracer, value, name)
    if found is not NULL and type(found) is not Pending:
        return found
    if found is NULL and kind is Generator and hasattr(types.GeneratorType, name):
        raise Unbuildable(value, f"{name} of a generator is read")
    if found is NULL and kind is types.MethodType:
        return _find(tracer, field(tracer, value, "__func__"), name)
    if found is NULL and issubclass(kind, types.ModuleType):
        fallback = tracer.mappings.get(tracer.outside.dict_of(value), "__getattr__")
        found = NULL if fallback is NULL else Pending(fallback, (name,))
    fallback = lookup(kind, "__getattr__")
    return found if fallback is NULL else _or_else(found, Pending(fallback, (value, name)))


def _is_data_descriptor(tracer: Tracer, found: Any) -> bool:
    if found is NULL or type(found) in _BINDING:
        return False
    kind, lookup = type_of(found), tracer.classes.lookup
    return lookup(kind, "__set__") is not NULL or lookup(kind, "__delete__") is not NULL


def _has_dict(value: Any) -> bool:
    return type_of(value).__dictoffset__ != 0 or is_instance(value, threading.local)


def _dict_of(tracer: Tracer, value: Any) -> Any:
    if is_tensor(value) and tracer.outside.find(value) is None:
        tracer.outside.touch(UNTRACKED)
        return tracer.tensors.attributes.setdefault(id(value), {})
    return tracer.outside.dict_of(value)


def _find_in_instance(tracer: Tracer, value: Any, name: str) -> Any:
    found = tracer.classes.lookup(type_of(value), name)
    # Checking each tensor for an attribute that hides a method would cost more than it is worth.
    is_method = type(found) in _BINDING and is_tensor(value) and name not in vars(value)
    if not is_method and _has_dict(value) and not _is_data_descriptor(tracer, found):
        own = tracer.mappings.get(_dict_of(tracer, value), name)
        if own is not NULL:
            return own
    return bound(tracer, found, value, type_of(value))


def _find_in_class(tracer: Tracer, kind: type, name: str) -> Any:
    in_metaclass = tracer.classes.lookup(type(kind), name)
    if not _is_data_descriptor(tracer, in_metaclass):
        found = tracer.classes.lookup(kind, name)
        if found is not NULL:
            return bound(tracer, found, NULL, kind)
    return bound(tracer, in_metaclass, kind, type(kind))


def _find_in_super(tracer: Tracer, parent: Any, name: str) -> Any:
    start, instance, kind = (
        field(tracer, parent, part) for part in ("__thisclass__", "__self__", "__self_class__")
    )
    found = tracer.classes.lookup_after(kind, start, name)
    return bound(tracer, found, NULL if instance is kind else instance, kind)


def bound(tracer: Tracer, found: Any, instance: Any, owner: type) -> Any:
    """Apply the descriptor protocol to what was found on a class. Without an instance, `NULL`."""
    kind = type(found)
    if found is NULL:
        return NULL
    if kind in (staticmethod, classmethod):
        function = _part(tracer, found, "__func__")
        return function if kind is staticmethod else types.MethodType(function, owner)
    if kind is types.ClassMethodDescriptorType:
        return types.MethodType(found, owner)
    if instance is NULL and (kind in _BINDING or kind in _FIELDS or kind is property):
        return found
    if kind in _BINDING:
        if instance is None:
            return functools.partial(found, None)
        return types.MethodType(found, instance)
    if kind in _FIELDS:
        return _read_field(tracer, found, instance)
    getter = tracer.classes.lookup(type_of(found), "__get__")
    if getter is property.__get__ and found.fget is not None:
        return found if instance is NULL else Pending(_part(tracer, found, "fget"), (instance,))
    if getter is NULL or kind is types.MethodType:
        return found
    return Pending(getter, (found, None if instance is NULL else instance, owner))


def _part(tracer: Tracer, descriptor: Any, name: str) -> Any:
    """The function inside a property or the like, which cannot be replaced."""
    function = getattr(descriptor, name)
    if function is not None and tracer.outside.find(descriptor):
        tracer.outside.trust(function)
    return function


def field(tracer: Tracer, value: Any, name: str) -> Any:
    """An attribute that a built-in type keeps in C."""
    return _read_field(tracer, semantics.class_attribute(type(value), name), value)


def _read_field(tracer: Tracer, descriptor: Any, value: Any) -> Any:
    name = getattr(descriptor, "__name__", "")
    if name == "__class__":
        return type_of(value)
    if name == "__dict__" and not is_instance(value, type):
        return _dict_of(tracer, value)
    if is_tensor(value):
        if tracer.tensors.subclasses.overrides(value):
            return tracer.call(torch_parts.access_on_subclass, (value, name), {})
        return tensor_methods.read_property(tracer, value, name)
    read = FIELD_READERS.get(type(value))
    if read is not None and (found := read(tracer, value, name)) is not DECLINED:
        return found
    if is_symbolic(value):
        value = plain(tracer, value)
    known = tracer.outside.find(value)
    if known is not None and (known, descriptor) in tracer.field_writes:
        return tracer.field_writes[known, descriptor]
    try:
        found = descriptor.__get__(value, type(value))
    except AttributeError:
        found = NULL
    except Exception as error:
        raise Unsupported(f"reading {name} raises {type(error).__name__}") from None
    if known is None or (name in _CLASS_FACTS and is_instance(value, type)):
        return found
    source = _field_source(tracer, known, descriptor, name)
    if found is not NULL:
        return tracer.outside.load(found, source)
    arguments = f"{tracer.guards.constant(descriptor)}, {known.name}"
    tracer.guards.forbid(f"{tracer.guards.constant(is_set)}({arguments})", f"{source.path} is set")
    return NULL


def _field_source(tracer: Tracer, known: Known, descriptor: Any, name: str) -> Source:
    is_builtin = type(known.value).__module__ == "builtins" and name.isidentifier()
    if is_builtin and type(known.value) is not super:
        return known.reaching(f"{known.name}.{name}", f".{name}")
    step = f".{name}" if name else f"[{descriptor.__reduce__()[1][0]}]"
    return known.reaching(f"{tracer.guards.constant(descriptor, name)}.__get__({known.name})", step)


@handles(getattr)
def get_attribute(tracer: Tracer, value: Any, name: Any, *default: Any) -> Any:
    name = name if type(name) is str else _name(tracer, name)
    found = _find(tracer, value, name)
    if found is NULL and not default:
        raise _absent(value, name)
    if found is NULL:
        return default[0]
    return finish(
        tracer, _or_else(found, Pending(protocols.identity, default)) if default else found
    )


@handles(hasattr)
def _has_attribute(tracer: Tracer, value: Any, name: Any) -> Any:
    found = _find(tracer, value, _name(tracer, name))
    if type(found) is Pending:
        return tracer.call(protocols.has_attribute, (value, name), {})
    return found is not NULL


@handles(object.__getattribute__, type.__getattribute__, types.ModuleType.__getattribute__)
def _get_plainly(tracer: Tracer, value: Any, name: Any) -> Any:
    find = _find_in_class if is_instance(value, type) else _find_in_instance
    found = find(tracer, value, _name(tracer, name))
    if found is NULL:
        raise _absent(value, name)
    return finish(tracer, found)


@handles(semantics.class_attribute)
def _class_attribute(tracer: Tracer, kind: type, name: str) -> Any:
    return tracer.classes.lookup(Generator if kind is types.GeneratorType else kind, name)


@handles(semantics.special_method)
def _special_method(tracer: Tracer, value: Any, name: str) -> Any:
    kind = type_of(value)
    return finish(tracer, bound(tracer, tracer.classes.lookup(kind, name), value, kind))


def call_special(tracer: Tracer, value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a special method. If there is none, native code raises the right error."""
    found = tracer.classes.lookup(type_of(value), name)
    if type(found) in _BINDING:
        return tracer.call(found, (value, *args), kwargs)
    method = NULL if found is None else bound(tracer, found, value, type_of(value))
    if method is NULL:
        if name not in _COMPLAINTS:
            raise Failed(f"a {type_of(value).__name__} has no method {name}")
        raise Raised(TypeError(_COMPLAINTS[name].format(type_of(value).__name__)))
    if type(method) is Pending:
        raise Unsupported(f"{type_of(value).__name__}.{name} is a descriptor")
    return tracer.call(method, args, kwargs)


@handles(vars)
def _vars(tracer: Tracer, value: Any) -> Any:
    return get_attribute(tracer, value, "__dict__")


@handles_each(object.__reduce_ex__, object.__getstate__)
def _take_apart(tracer: Tracer, method: Any, value: Any, protocol: Any = 2) -> Any:
    """Only for objects whose whole state is their `__dict__` and their items."""
    kind, lookup = type_of(value), tracer.classes.lookup
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if has_slots or native_base(kind) not in (object, dict, list, tuple):
        return DECLINED
    if method is object.__getstate__:
        return tracer.call(protocols.state_of, (value,), {})
    if lookup(kind, "__reduce__") is not object.__reduce__:
        return call_special(tracer, value, "__reduce__")
    if protocol < 2 or lookup(kind, "__getnewargs_ex__") is not NULL:
        return DECLINED
    return tracer.call(protocols.reduce_object, (value,), {})


substitute(functools.cached_property.__get__, protocols.read_cached)
if hasattr(contextlib, "_lookup_special"):  # since 3.15
    substitute(contextlib._lookup_special, protocols.special_method_or)


@handles(super)
def _super(tracer: Tracer, start: type, instance: Any) -> Any:
    return natively(super, start, instance)


@handles(setattr, delattr)
def _set_attribute(tracer: Tracer, value: Any, name: Any, *item: Any) -> Any:
    special = "__setattr__" if item else "__delattr__"
    setter = tracer.classes.lookup(type_of(value), special)
    if not is_native_slot(setter, special):
        return call_special(tracer, value, special, _name(tracer, name), *item)
    if setter.__objclass__.__module__ not in _ORDINARY_MODULES or type(value) in _FORWARDING:
        raise Unsupported(f"an attribute of a {type_of(value).__name__} is written")
    return _set_plainly(tracer, value, name, *item)


@handles(object.__setattr__, object.__delattr__, type.__setattr__, type.__delattr__)
def _set_plainly(tracer: Tracer, value: Any, name: Any, item: Any = NULL) -> Frame | None:
    """With `NULL`, delete."""
    name, kind = _name(tracer, name), type_of(value)
    found = tracer.classes.lookup(kind, name)
    args = (value,) if item is NULL else (value, item)
    if type(found) in _FIELDS:
        _write_field(tracer, found, value, item)
    elif _is_data_descriptor(tracer, found):
        setter = tracer.classes.lookup(type(found), "__delete__" if item is NULL else "__set__")
        if setter is property.__set__ or setter is property.__delete__:
            function = _part(tracer, found, "fdel" if item is NULL else "fset")
            if function is None:
                raise Raised(
                    AttributeError(f"property '{name}' of '{kind.__name__}' has no setter")
                )
            return tracer.call(protocols.discarding, (function, *args), {})
        return tracer.call(protocols.discarding, (setter, found, *args), {})
    elif issubclass(kind, type):
        if item is NULL or name.startswith("__") or value.__flags__ & IMMUTABLE_FLAG:
            raise Unsupported(f"the class {value.__name__} is changed")
        tracer.classes.writes[value, name] = item
    elif not _has_dict(value):
        raise _absent(value, name)
    else:
        namespace = _dict_of(tracer, value)
        if item is NULL and not tracer.mappings.contains(namespace, name):
            raise _absent(value, name)
        tracer.mappings.put(namespace, name, item)
    return None


def _write_field(tracer: Tracer, descriptor: Any, value: Any, item: Any) -> None:
    name, known = getattr(descriptor, "__name__", ""), tracer.outside.find(value)
    is_slot = type(descriptor) is types.MemberDescriptorType and (
        "__slots__" in vars(descriptor.__objclass__)
    )
    if is_tensor(value) and tracer.tensors.subclasses.overrides(value):
        tracer.call(torch_parts.access_on_subclass, (value, name, item), {})
    elif is_tensor(value):
        tensor_methods.write_property(tracer, value, name, item)
    elif (
        name in ("__class__", "__dict__")
        or is_constant(value)
        or type_of(value) is not type(value)
        or id(value) in tracer.arrays.adopted
    ):
        raise Unsupported(f"{name} of a {type_of(value).__name__} is written")
    elif known is None:
        if item is NULL:
            natively(descriptor.__delete__, value)
        else:
            natively(descriptor.__set__, value, item if is_slot else _for_field(tracer, name, item))
    elif is_slot and item is not NULL:
        known.is_changed = True
        tracer.field_writes[known, descriptor] = item
    else:
        raise Unsupported(f"{name} of a {type(value).__name__} is written")


def _for_field(tracer: Tracer, name: str, item: Any) -> Any:
    """Native code checks the type of some fields, and reads through an exception's `args`."""
    if name == "args" and is_instance(item, list | tuple):
        return tracer.sequences.items(item)
    return plain(tracer, item) if type(item) is Varying else item
