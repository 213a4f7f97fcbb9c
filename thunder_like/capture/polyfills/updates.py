"""Filling containers. `OrderedDict` honours its subclasses' methods, and `dict` does not."""

import collections
from collections.abc import Callable
from typing import Any


def extend_each(method: Any, container: Any, *iterables: Any) -> Any:
    """One item at a time, since `y.extend(f(y[-1]) for f in layers)` reads what it has added."""
    for iterable in iterables:
        for item in list(iterable) if iterable is container else iterable:
            method(container, (item,))
    return method(container, ())


def initialize_each(method: Any, container: Any, iterable: Any, /, *args: Any, **more: Any) -> None:
    method(container, (), *args, **more)
    base = method.__objclass__
    extend_each(base.update if base is set else base.extend, container, iterable)


def update(mapping: Any, source: Any = (), /, **more: Any) -> None:
    _fill(mapping, source, more, dict.__setitem__)


def update_ordered(mapping: Any, source: Any = (), /, **more: Any) -> None:
    _fill(mapping, source, more, type(mapping).__setitem__)


def _fill(mapping: Any, source: Any, more: dict[str, Any], put: Callable[..., None]) -> None:
    is_dict = isinstance(source, dict) if put is dict.__setitem__ else type(source) is dict
    if is_dict and type(source).__iter__ is dict.__iter__:
        source = dict.items(source)
    elif hasattr(source, "keys"):
        source = [(key, source[key]) for key in source.keys()]  # noqa: SIM118
    for key, value in source:
        put(mapping, key, value)
    for key, value in more.items():
        put(mapping, key, value)


def initialize_defaultdict(mapping: Any, factory: Any = None, /, *args: Any, **more: Any) -> None:
    mapping.default_factory = factory
    update(mapping, *args, **more)


def fill_missing(mapping: collections.defaultdict[Any, Any], key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


def from_keys(kind: Any, keys: Any, value: Any = None) -> Any:
    mapping = kind()
    for key in keys:
        mapping[key] = value
    return mapping


def count_elements(mapping: Any, iterable: Any) -> None:
    for item in iterable:
        mapping[item] = mapping.get(item, 0) + 1


def merge_into(mapping: Any, other: Any) -> Any:
    (update_ordered if isinstance(mapping, collections.OrderedDict) else update)(mapping, other)
    return mapping


def merged(base: Any, mapping: Any, other: Any) -> Any:
    return merge_into(base.copy(mapping), other)


def copy_ordered(mapping: Any) -> Any:
    return type(mapping)(mapping)
