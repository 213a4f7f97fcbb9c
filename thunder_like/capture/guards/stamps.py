"""A stamp is a value that changes whenever some objects' types or dictionaries do."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like import torch_internals

Stamp = Callable[[], Any]

# Where CPython keeps things, in bytes from an object's address. Only until 3.13 is there a version.
_TYPE, _VERSION, _MANAGED_DICT = 8, 24, -24
_HAS_MANAGED_DICT = 1 << 4
_attributes_of = operator.attrgetter("__dict__")


def has_stamps() -> bool:
    return _follows_writes(torch_internals.dict_version)


def stamp_of(owners: Sequence[Any], tables: Sequence[dict[Any, Any]]) -> Stamp:
    """For the types and attributes of `owners`, and the items of `tables`. It keeps them alive."""
    attributes, version = list(map(_attributes_of, owners)), torch_internals.dict_version
    pointers = list(map(_dict_pointer, owners))
    if _can_read_words() and list(map(_word, pointers)) == list(map(id, attributes)):
        addresses = [*pointers, *(id(x) + _TYPE for x in owners)]
        read = _reader([*addresses, *(id(x) + _VERSION for x in (*attributes, *tables))])
        return functools.partial(read, (owners, attributes, tables))
    return lambda: (
        list(map(type, owners)),
        list(map(version, map(_attributes_of, owners))),
        list(map(version, tables)),
        len(attributes),  # a version is that of an address, which must not be used again
    )


def _reader(addresses: list[int]) -> Callable[[Any], bytes]:
    """NumPy reads thousands of scattered words side by side, as no loop in Python can."""
    numpy, first = sys.modules["numpy"], min(addresses)
    length = max(addresses) + 8 - first
    memory = numpy.frombuffer((ctypes.c_char * length).from_address(first), "int64")
    places = numpy.array([(address - first) // 8 for address in sorted(addresses)], "int64")
    return lambda kept_alive: memory.take(places).tobytes()


def _dict_pointer(owner: Any) -> int:
    """Where an object points to its `__dict__`. If that is not known, some other word of it."""
    kind = type(owner)
    is_managed = kind.__flags__ & _HAS_MANAGED_DICT
    return id(owner) + (_MANAGED_DICT if is_managed else max(kind.__dictoffset__, 0))


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _can_read_words() -> bool:
    is_known = sys.version_info < (3, 14) and object.__basicsize__ == _TYPE + 8
    return is_known and sys.modules.get("numpy") is not None and _follows_writes(_version_word)


def _version_word(dictionary: dict[Any, Any]) -> int:
    return _word(id(dictionary) + _VERSION)


@functools.cache
def _follows_writes(version: Callable[[dict[Any, Any]], int]) -> bool:
    """Even those of an instruction that has run so often that CPython has specialised it."""
    probe: Any = type("Probe", (), {})()
    versions = set()
    for count in range(200):
        probe.count = count
        versions.add(version(vars(probe)))
    return len(versions) == 200
