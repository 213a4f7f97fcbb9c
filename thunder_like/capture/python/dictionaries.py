"""The methods of dictionaries and their views, in terms of `Mappings`."""

from __future__ import annotations

import collections
import types
from collections import OrderedDict, defaultdict
from typing import Any

from thunder_like.capture.effects import mappings
from thunder_like.capture.handlers import DECLINED, handles, handles_each, methods, substitute
from thunder_like.capture.polyfills import iterators, protocols, updates
from thunder_like.capture.python.attributes import call_special
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import View, is_instance
from thunder_like.interpreter import NULL, Raised, semantics

MAPPINGS = (dict, OrderedDict, types.MappingProxyType)
MAPPING_ITERATORS = methods(MAPPINGS, "__iter__")
_PARTS = ("keys", "values", "items")
VIEWS = tuple(type(getattr(kind(), part)()) for kind in (dict, OrderedDict) for part in _PARTS)

_POLYFILLS: dict[Any, Any] = {
    dict.__init__: updates.update,
    OrderedDict.__init__: updates.update_ordered,
    OrderedDict.update: updates.update_ordered,
    OrderedDict.copy: updates.copy_ordered,
    defaultdict.__init__: updates.initialize_defaultdict,
    defaultdict.__missing__: updates.fill_missing,
    vars(collections)["_count_elements"]: updates.count_elements,
    **dict.fromkeys(methods(MAPPINGS, "fromkeys"), updates.from_keys),
    **dict.fromkeys(methods((dict, OrderedDict), "__ior__"), updates.merge_into),
}
for _function, _polyfill in _POLYFILLS.items():
    substitute(_function, _polyfill)


@handles(*methods(MAPPINGS, "__len__"))
def _count_keys(tracer: Tracer, mapping: Any) -> Any:
    return tracer.mappings.length(mapping)


@handles(*methods(MAPPINGS, "__contains__"))
def _has_key(tracer: Tracer, mapping: Any, key: Any) -> bool:
    return tracer.mappings.contains(mapping, key)


@handles(*methods(MAPPINGS, "get"))
def _get(tracer: Tracer, mapping: Any, key: Any, default: Any = None, /) -> Any:
    found = tracer.mappings.get(mapping, key)
    return default if found is NULL else found


@handles(*methods(MAPPINGS, "__getitem__"))
def _get_value(tracer: Tracer, mapping: Any, key: Any) -> Any:
    found = tracer.mappings.get(mapping, key)
    if found is not NULL:
        return found
    if tracer.classes.lookup(type(mapping), "__missing__") is not NULL:
        return call_special(tracer, mapping, "__missing__", key)
    raise Raised(KeyError(key))


@handles(*methods(MAPPINGS, "__setitem__"))
def _put(tracer: Tracer, mapping: Any, key: Any, value: Any) -> None:
    tracer.mappings.put(mapping, key, value)


@handles(*methods(MAPPINGS, "__delitem__"))
def _delete(tracer: Tracer, mapping: Any, key: Any) -> None:
    if not tracer.mappings.contains(mapping, key):
        raise Raised(KeyError(key))
    tracer.mappings.put(mapping, key, NULL)


def _honours_overrides(method: Any, mapping: Any) -> bool:
    return method.__objclass__ is OrderedDict and any(
        getattr(type(mapping), name) is not getattr(OrderedDict, name)
        for name in ("__getitem__", "__setitem__", "__delitem__", "__contains__")
    )


@handles_each(*methods(MAPPINGS, "pop setdefault"))
def _get_and_change(
    tracer: Tracer, method: Any, mapping: Any, key: Any, *default: Any, **named: Any
) -> Any:
    if named or _honours_overrides(method, mapping):
        return DECLINED
    found, popping = tracer.mappings.get(mapping, key), method.__name__ == "pop"
    if found is not NULL:
        if popping:
            tracer.mappings.put(mapping, key, NULL)
        return found
    if popping and not default:
        raise Raised(KeyError(key))
    found = default[0] if default else None
    if not popping:
        tracer.mappings.put(mapping, key, found)
    return found


@handles(*methods(MAPPINGS, "popitem"))
def _pop_item(tracer: Tracer, mapping: Any, last: bool = True) -> Any:
    keys = tracer.mappings.keys(mapping)
    if not keys:
        raise Raised(KeyError("dictionary is empty"))
    key = keys[-1 if last else 0]
    return key, _get_and_change(tracer, dict.pop, mapping, key)


@handles(*methods(MAPPINGS, "clear"))
def _clear(tracer: Tracer, mapping: Any) -> None:
    for key in tracer.mappings.keys(mapping):
        tracer.mappings.put(mapping, key, NULL)


@handles(dict.copy, types.MappingProxyType.copy)
def _copy_dict(tracer: Tracer, mapping: Any) -> Any:
    return dict(tracer.mappings.items(mapping))


@handles_each(dict, dict.update, semantics.update_dict, semantics.merge_keywords)
def _update(tracer: Tracer, function: Any, /, *args: Any, **more: Any) -> Any:
    target, *sources = ({}, *args) if function is dict else args
    if len(sources) > 1 or any(type(source) is not dict for source in sources):
        if function is dict:
            return tracer.call(protocols.construct, (dict, *args), more)
        return tracer.call(updates.update, args, more) if function is dict.update else DECLINED
    for key, value in (*(tracer.mappings.items(*sources) if sources else ()), *more.items()):
        if function is semantics.merge_keywords and tracer.mappings.contains(target, key):
            raise Raised(TypeError(f"got multiple values for keyword argument '{key}'"))
        tracer.mappings.put(target, key, value)
    return target if function is dict else None


@handles_each(*methods(MAPPINGS, " ".join(_PARTS)))
def _view(tracer: Tracer, method: Any, mapping: Any) -> View:
    kind = VIEWS[_PARTS.index(method.__name__) + 3 * (method.__objclass__ is OrderedDict)]
    return View(mapping, method.__name__, kind)


@handles(*MAPPING_ITERATORS, *methods(VIEWS, "__iter__"))
def _iterate_mapping(tracer: Tracer, source: Any) -> Any:
    if is_instance(source, VIEWS) and type(source) is not View:
        return DECLINED
    mapping, part = (source.mapping, source.part) if type(source) is View else (source, "keys")
    arguments = mapping, mappings.base_of(mapping), tracer.mappings.keys(mapping), part
    return tracer.call(iterators.iterate_mapping, arguments, {})


@handles(*methods(VIEWS, "__len__"))
def _count_view(tracer: Tracer, view: Any) -> Any:
    return tracer.mappings.length(view.mapping) if type(view) is View else DECLINED


@handles(*methods(VIEWS, "__contains__"))
def _is_in_view(tracer: Tracer, view: Any, item: Any) -> Any:
    if type(view) is View and view.part == "keys":
        return tracer.mappings.contains(view.mapping, item)
    return tracer.call(iterators.contains, (view, item), {})


@handles(*methods((dict, OrderedDict), "__or__"))
def _merge(tracer: Tracer, mapping: Any, other: Any) -> Any:
    if not is_instance(other, dict):
        return NotImplemented
    return tracer.call(updates.merged, (mappings.base_of(mapping), mapping, other), {})


@handles(OrderedDict.move_to_end)
def _move_to_end(tracer: Tracer, mapping: Any, key: Any, last: Any = True) -> Any:
    if last is not True or (found := tracer.mappings.get(mapping, key)) is NULL:
        return DECLINED
    tracer.mappings.put(mapping, key, NULL)
    tracer.mappings.put(mapping, key, found)
    return None


@handles_each(*methods((dict, OrderedDict), "__eq__ __ne__"))
def _equal(tracer: Tracer, method: Any, left: Any, right: Any) -> Any:
    if not is_instance(right, dict):
        return NotImplemented
    first, second = (dict(tracer.mappings.items(mapping)) for mapping in (left, right))
    is_ordered = method.__objclass__ is OrderedDict and is_instance(right, OrderedDict)
    is_equality = method.__name__ == "__eq__"
    if (list(first) != list(second)) if is_ordered else (first.keys() != second.keys()):
        return not is_equality
    values = list(first.values()), [second[key] for key in first]
    return tracer.call(iterators.sequences_equal, (*values, is_equality), {})
