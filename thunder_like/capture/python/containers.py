"""The methods of lists, tuples, deques and sets, in terms of `Sequences`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.capture.effects import sequences
from thunder_like.capture.guards.misses import brief
from thunder_like.capture.guards.outside import Known
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.handlers import DECLINED, handles, handles_each, methods, substitute
from thunder_like.capture.polyfills import iterators, protocols, updates
from thunder_like.capture.pure import call_pure, computed, plain, spelled
from thunder_like.capture.python.dictionaries import MAPPING_ITERATORS, MAPPINGS, VIEWS
from thunder_like.capture.stops import NotPlain, natively
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    Varying,
    View,
    is_constant,
    is_instance,
    is_symbolic,
    is_tensor,
    make_size,
    type_of,
)
from thunder_like.interpreter import NULL, Raised, semantics
from thunder_like.ir import IntegerProxy, Obstacle, Unsupported

_ORDERED = (list, tuple, deque)
_SETS = (set, frozenset)
_SCALARS = frozenset([str, bytes, int, float, bool, type(None)])  # whose `==` runs no Python
_SEQUENCE_ITERATORS = methods(sequences.BASES, "__iter__")

_POLYFILLS: dict[Any, Any] = {
    enumerate: iterators.enumerate_, zip: iterators.zip_, map: iterators.map_,
    filter: iterators.filter_, any: iterators.any_, all: iterators.all_, sorted: iterators.sorted_,
    functools.reduce: iterators.reduce, list.sort: iterators.sort, list.remove: iterators.remove,
    vars(itertools.chain)["from_iterable"]: iterators.chain_from,
    # These have polyfills of the same name.
    **{kind: vars(iterators)[name] for name, kind in vars(itertools).items()
       if isinstance(kind, type) and name in vars(iterators) and name[0] != "_"},
}  # fmt: skip
for _function, _polyfill in _POLYFILLS.items():
    substitute(_function, _polyfill)


def ready_items(tracer: Tracer, iterable: Any) -> list[Any] | None:
    """What iterating gives, if that takes no code of the program's."""
    kind = type_of(iterable)
    if type(iterable) is View:
        if iterable.part == "keys":
            return tracer.mappings.keys(iterable.mapping)
        items = tracer.mappings.items(iterable.mapping)
        return items if iterable.part == "items" else [value for _, value in items]
    if kind is range or kind is str:
        return list(plain(tracer, iterable))
    method = tracer.classes.lookup(kind, "__iter__")
    if method in _SEQUENCE_ITERATORS:
        return tracer.sequences.items(iterable)
    return tracer.mappings.keys(iterable) if method in MAPPING_ITERATORS else None


def _takes_items(position: int, *functions: Any, lazily: Any = None) -> Any:
    """Register a handler whose argument at `position` is an iterable that it wants as a list.

    Iterating may run the program's code, which could see what the function has done so far. If it
    does anything before the last item, `lazily(function, *args)` must stand in for it then.
    """

    def register(handler: Any) -> Any:
        @handles_each(*functions)
        def collect(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if len(args) <= position:
                return handler(tracer, function, *args, **kwargs)
            items = ready_items(tracer, args[position])
            if items is None and lazily is not None:
                return tracer.call(lazily, (function, *args), kwargs)
            if items is None:
                later = functools.partial(function, **kwargs) if kwargs else function
                return tracer.call(protocols.collecting, (later, position, args), {})
            return handler(
                tracer, function, *args[:position], items, *args[position + 1 :], **kwargs
            )

        return handler

    return register


# Making containers


@handles_each(semantics.build_tuple, semantics.build_list, slice)
def _build(tracer: Tracer, function: Any, *items: Any) -> Any:
    return natively(function, *items)


@handles(semantics.build_set)
def _build_set(tracer: Tracer, *items: Any) -> Any:
    return set(map(tracer.mappings.key, items))


@handles(semantics.build_dict)
def _build_dict(tracer: Tracer, *items: Any) -> Any:
    return dict(zip(map(tracer.mappings.key, items[::2]), items[1::2], strict=True))


@handles(semantics.build_dict_from_keys)
def _build_dict_from_keys(tracer: Tracer, *items: Any) -> Any:
    return dict(zip(plain(tracer, items[-1]), items, strict=False))


@_takes_items(0, list, tuple, set, frozenset, torch.Size)
def _from_items(tracer: Tracer, kind: Any, items: Any = ()) -> Any:
    if kind is torch.Size:
        is_plain = all(type_of(item) is int for item in items)
        return make_size(items) if is_plain else call_pure(tracer, kind, (items,), {})
    return kind(map(tracer.mappings.key, items) if kind in _SETS else items)


@_takes_items(1, tuple.__new__)
def _new_tuple(tracer: Tracer, function: Any, kind: type, items: Any = ()) -> Any:
    return natively(function, kind, items)


@_takes_items(1, *methods((list, deque, set), "__init__"), lazily=updates.initialize_each)
def _initialize(
    tracer: Tracer, method: Any, container: Any, items: Any = (), /, *args: Any, **kwargs: Any
) -> Any:
    if tracer.outside.find(container):
        return DECLINED
    items = map(tracer.mappings.key, items) if method is set.__init__ else items
    return natively(method, container, items, *plain(tracer, args), **plain(tracer, kwargs))


@handles(semantics.unpack, semantics.unpack_with_star)
def _unpack(tracer: Tracer, iterable: Any, count: int, *after: int) -> Any:
    items = ready_items(tracer, iterable)
    if items is None:
        return DECLINED
    return natively(semantics.unpack_with_star if after else semantics.unpack, items, count, *after)


@handles(semantics.call_unpacked)
def _call_unpacked(tracer: Tracer, first: Any, second: Any, args: Any, kwargs: Any = NULL) -> Any:
    function, kwargs = second if first is NULL else first, {} if kwargs is NULL else kwargs
    items = ready_items(tracer, args)
    if items is None or type(kwargs) is not dict:
        return tracer.call(protocols.call_with_copies, (function, args, kwargs), {})
    keywords = dict(tracer.mappings.items(kwargs))
    if not all(is_instance(key, str) for key in keywords):
        raise Raised(TypeError("keywords must be strings"))
    if not all(type(key) is str for key in keywords):
        raise Unsupported("a keyword is of a subclass of str")
    return tracer.call(function, items, keywords)


@_takes_items(0, sum, math.prod, lazily=iterators.fold)
def _fold(tracer: Tracer, function: Any, items: list[Any], start: Any = NULL) -> Any:
    start = int(function is math.prod) if start is NULL else start
    if is_constant((start, *items)) or is_instance(start, str | bytes):
        return natively(function, items, start=start)
    step = operator.add if function is sum else operator.mul
    return tracer.call(iterators.reduce, (step, items, start), {})


@_takes_items(1, str.join)
def _join(tracer: Tracer, method: Any, *args: Any) -> Any:
    return call_pure(tracer, method, args, {})


# Lists, tuples and deques


@handles(*methods(sequences.BASES, "__len__"))
def _length(tracer: Tracer, sequence: Any) -> Any:
    return tracer.sequences.length(sequence)


def _index(tracer: Tracer, value: Any) -> Any:
    if is_tensor(value):
        raise Unsupported(
            "a tensor's value is used as an index of a Python sequence", Obstacle.VALUE
        )
    return plain(tracer, value)


@handles_each(*methods((*_ORDERED, torch.Size), "__getitem__"))
def _get_item(tracer: Tracer, method: Any, sequence: Any, index: Any) -> Any:
    if type(index) is int or type(index) is IntegerProxy:
        return tracer.sequences.item(sequence, index)
    is_open = type(index) is slice and index.stop is None and index.step is None
    if is_open and method.__objclass__ is list and type(index.start) is int and index.start < 0:
        return tracer.sequences.tail(sequence, -index.start)
    if type(index) is not slice:
        contents = tracer.sequences.contents(sequence)
        return natively(sequences.base_of(sequence).__getitem__, contents, _index(tracer, index))
    found = tracer.sequences.part(sequence, _index(tracer, index))
    return make_size(found) if method.__objclass__ is torch.Size else found


@handles(list.append, deque.append)
def _append(tracer: Tracer, sequence: Any, item: Any) -> None:
    tracer.sequences.append(sequence, item)


@_takes_items(1, *methods((list, deque), "extend __iadd__"), lazily=updates.extend_each)
def _extend(tracer: Tracer, method: Any, sequence: Any, items: list[Any]) -> Any:
    for item in items:
        tracer.sequences.append(sequence, item)
    return sequence if method.__name__ == "__iadd__" else None


@handles_each(*methods((list, deque), "pop popleft clear reverse rotate __delitem__ __imul__"))
def _rearrange(tracer: Tracer, method: Any, sequence: Any, *args: Any) -> Any:
    indices = [_index(tracer, argument) for argument in args]
    result = natively(method, tracer.sequences.contents(sequence, changing=True), *indices)
    return sequence if method.__name__ == "__imul__" else result


@handles_each(*methods((list, deque), "insert __setitem__ appendleft"))
def _place(tracer: Tracer, method: Any, sequence: Any, *args: Any) -> Any:
    indices, item = [_index(tracer, argument) for argument in args[:-1]], args[-1]
    if indices and type(indices[0]) is slice and (item := ready_items(tracer, item)) is None:
        return tracer.call(protocols.collecting, (method, 2, (sequence, *args)), {})
    return natively(method, tracer.sequences.contents(sequence, changing=True), *indices, item)


@handles(list.copy)
def _copy(tracer: Tracer, sequence: Any) -> Any:
    return tracer.sequences.items(sequence)


@handles(deque.copy, deque.__copy__)
def _copy_deque(tracer: Tracer, sequence: Any) -> Any:
    return tracer.sequences.contents(sequence).copy() if type(sequence) is deque else DECLINED


@handles_each(*methods((list, tuple, torch.Size), "__add__ __radd__ __mul__ __rmul__"))
def _combine(tracer: Tracer, method: Any, sequence: Any, other: Any) -> Any:
    base, items = sequences.base_of(sequence), tracer.sequences.items(sequence)
    if is_tensor(other):
        return DECLINED
    if "mul" in method.__name__:
        if tracer.classes.lookup(type_of(other), "__index__") is NULL:
            return NotImplemented
        items *= natively(operator.index, plain(tracer, other))
    elif not is_instance(other, base):
        return NotImplemented
    else:
        more = tracer.sequences.items(other)
        items = items + more if method.__name__ == "__add__" else more + items
    is_size = method.__objclass__ is torch.Size and all(type_of(item) is int for item in items)
    return make_size(items) if is_size else base(items)


@handles(torch.Size.numel)
def _number_of_elements(tracer: Tracer, size: Any) -> Any:
    return math.prod(size)


def _search_in_guards(tracer: Tracer, method: Any, known: Known, args: Sequence[Any]) -> Any:
    """A vocabulary is searched on each call, as in eager, and only the answer is guarded."""
    container, guards = known.value, tracer.guards
    items = sequences.base_of(container).__iter__(container)
    is_simple = method.__objclass__ in _SETS or _SCALARS.issuperset(map(type, items))
    if not (is_simple and all(is_constant(x) or is_symbolic(x) for x in args)):
        return NULL
    texts, hints = spelled(tracer, args, [])
    try:
        found = method(container, *hints)
    except (ValueError, TypeError):
        return NULL
    expression = f"{guards.constant(method)}({', '.join([known.name, *texts])})"
    path = f"a search of {known.path}"
    return tracer.outside.load(found, Source(expression, path))


@handles_each(*methods(_ORDERED, "__contains__ index count"))
def _search(tracer: Tracer, method: Any, sequence: Any, *args: Any) -> Any:
    known = tracer.sequences.unread(sequence)
    if known and (found := _search_in_guards(tracer, method, known, args)) is not NULL:
        return found
    items, name = tracer.sequences.items(sequence), method.__name__
    is_varying = Varying in map(type, args)
    if (
        is_varying
        and (found := computed(tracer, getattr(list, name), (items, *args), {})) is not NULL
    ):
        return found
    try:
        return natively(getattr(list, name), *plain(tracer, (items, *args), comparing=True))
    except NotPlain:
        if len(args) != 1:
            raise
    searches = {"__contains__": iterators.contains, "index": iterators.index_of}
    return tracer.call(searches.get(name, iterators.count_of), (items, *args), {})


@handles_each(*methods((list, tuple), "__eq__ __ne__"))
def _equal(tracer: Tracer, method: Any, left: Any, right: Any) -> Any:
    if not is_instance(right, method.__objclass__):
        return NotImplemented
    operands = tracer.sequences.items(left), tracer.sequences.items(right)
    return tracer.call(iterators.sequences_equal, (*operands, method.__name__ == "__eq__"), {})


@handles(*_SEQUENCE_ITERATORS)
def _iterate(tracer: Tracer, sequence: Any) -> Any:
    base = sequences.base_of(sequence)
    if base in _SETS:
        arguments = sequence, base, tracer.sequences.items(sequence), "keys"
        return tracer.call(iterators.iterate_mapping, arguments, {})
    tracer.sequences.begin_loop(sequence)
    return tracer.call(iterators.iterate_sequence, (sequence, base), {})


@handles(range)
def _make_range(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    with tracer.outside.unrolling():
        return call_pure(tracer, range, args, kwargs)


@handles(range.__iter__)
def _iterate_range(tracer: Tracer, numbers: range) -> Any:
    return tracer.call(iterators.iterate_range, (numbers.start, numbers.stop, numbers.step), {})


@handles(*methods((list, deque, *MAPPINGS, *VIEWS), "__reversed__"))
def _iterate_backwards(tracer: Tracer, container: Any) -> Any:
    items = container if type(container) is list else ready_items(tracer, container)
    if items is None:
        return DECLINED
    return tracer.call(iterators.iterate_backwards, (items, tracer.sequences.length(items)), {})


# Sets


@handles_each(*methods(_SETS, "__contains__"))
def _has_member(tracer: Tracer, method: Any, members: Any, item: Any) -> Any:
    known = tracer.outside.find(members)
    if is_symbolic(item) and (known is None or not known.is_changed):
        if known is not None:
            return _search_in_guards(tracer, method, known, [item])
        if type(members) in _SETS and is_constant(frozenset(members)):
            return call_pure(tracer, frozenset.__contains__, (frozenset(members), item), {})
    key = tracer.mappings.key(item)
    if known and not known.is_changed and type(members) in _SETS and is_constant(key):
        test = f"{tracer.guards.literal(key)} {'not in' if key in members else 'in'} {known.name}"
        verb = "lost" if key in members else "gained"
        tracer.guards.forbid(test, f"{known.path} {verb} {brief(key)}")
        return key in members
    return bool(sequences.base_of(members).__contains__(tracer.sequences.contents(members), key))


@handles_each(*methods(set, "add discard remove pop clear"))
def _change_set(tracer: Tracer, method: Any, members: Any, *items: Any) -> Any:
    keys = [tracer.mappings.key(item) for item in items]
    return natively(method, tracer.sequences.contents(members, changing=True), *keys)


_SET_CHANGES = "update difference_update intersection_update __ior__ __iand__ __isub__ __ixor__"
_SET_ALGEBRA = """copy union difference intersection symmetric_difference isdisjoint issubset
issuperset __or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"""
_LAZY_SET_METHODS = {
    **dict.fromkeys(("update", "difference_update"), updates.extend_each),
    **dict.fromkeys(("isdisjoint", "issuperset"), iterators.holds_for_each),
}


@handles_each(*methods((*_SETS, *VIEWS), f"{_SET_CHANGES} {_SET_ALGEBRA}"))
def _set_algebra(tracer: Tracer, method: Any, members: Any, *others: Any) -> Any:
    name, operands = method.__name__, []
    for position, other in enumerate(others, 1):
        if name.startswith("__") and method.__objclass__ in _SETS and not is_instance(other, _SETS):
            return NotImplemented
        items = ready_items(tracer, other)
        if items is None and name in _LAZY_SET_METHODS:
            return tracer.call(_LAZY_SET_METHODS[name], (method, members, *others), {})
        if items is None:
            return tracer.call(protocols.collecting, (method, position, (members, *others)), {})
        # The order of a result depends on whether the operand is a set.
        kind = set if name.startswith("__") or is_instance(other, _SETS) else list
        operands.append(kind(map(tracer.mappings.key, items)))
    if type(members) is View:
        keys = set(map(tracer.mappings.key, ready_items(tracer, members) or ()))
        return natively(getattr(keys, name), *operands)
    if method.__objclass__ in VIEWS:
        return DECLINED
    contents = tracer.sequences.contents(members, changing=name in _SET_CHANGES.split())
    result = natively(method, contents, *operands)
    return members if result is contents else result
