"""How the tensors and numbers of arguments and results are nested, without the library types."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from thunder_like.capture.values import SymbolicSize, differs, make_size
from thunder_like.exporting import constants
from thunder_like.exporting.errors import ExportError

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}
_MAPPINGS = ("dict", "ordered dict", "record")
_WITH_FIELDS = ("named tuple", "dataclass")
_MOST_DEPTH = 50


class Leaf(NamedTuple):
    """Stands for a value that may change from call to call."""

    position: int


class Constant(NamedTuple):
    value: Any


class Container(NamedTuple):
    kind: str
    name: str  # of its class
    items: dict[Any, Node]  # by index, key or field
    absent: tuple[str, ...] = ()  # the attributes of a record that are None, and are no keys


Node: TypeAlias = Leaf | Constant | Container


class Record(collections.OrderedDict[Any, Any]):
    """Stands in for a library's mapping, such as a `ModelOutput` of Hugging Face."""

    _name = "Record"
    _absent: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in self or name in self._absent:
            return self.get(name)
        raise AttributeError(f"{self._name!r} object has no attribute {name!r}")

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice) and all(type(other) is str for other in self):
            return self.to_tuple()[key]
        raise KeyError(key)

    def __getitem__(self, key: Any) -> Any:
        # Before Python 3.12 a slice has no hash.
        return self.__missing__(key) if type(key) is slice else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{key}={item!r}' for key, item in self.items())})"


def _take_apart(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """The kind is empty if the value is no container."""
    kind = type(value)
    if isinstance(value, tuple | list):
        if fields := getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None):
            return "named tuple", dict(zip(fields, value, strict=True))
        name = "tuple" if isinstance(value, tuple) else "list"
        return "size" if kind in (torch.Size, SymbolicSize) else name, dict(enumerate(value))
    if isinstance(value, Mapping):
        plain = {dict: "dict", collections.OrderedDict: "ordered dict"}
        return plain.get(kind, "record"), value
    if dataclasses.is_dataclass(kind):
        attributes = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        return "dataclass", attributes | getattr(value, "__dict__", {})
    return ("dataclass", vars(value)) if kind is types.SimpleNamespace else ("", {})


def _path_of(path: str, kind: str, key: Any) -> str:
    return f"{path}.{key}" if kind in _WITH_FIELDS else f"{path}[{key!r}]"


def describe(
    value: Any, path: str, leaf: Callable[[Any, str], Leaf | None], depth: int = 0
) -> Node:
    """`leaf` is asked about each value with its path, and returns None for one that is fixed."""
    if (found := leaf(value, path)) is not None:
        return found
    if constants.is_storable(value):
        return Constant(value)
    kind, items = _take_apart(value)
    name = "Size" if kind == "size" else type(value).__name__
    if not kind:
        raise ExportError(
            f"{path} is a {name}, which cannot be stored. Arguments and results may be tensors, "
            "numbers, strings and None, in tuples, lists, mappings and dataclasses. "
            "Export a function that takes and returns only those"
        )
    if depth > _MOST_DEPTH:
        raise ExportError(f"{path} is nested too deeply, or contains itself")
    for key in items:
        if not all(map(constants.is_storable, key if type(key) is tuple else [key])):
            raise ExportError(f"a key of {path} is a {type(key).__name__}, which cannot be stored")
    has_fields = kind == "record" and dataclasses.is_dataclass(value)
    fields = [field.name for field in dataclasses.fields(value)] if has_fields else []
    absent = [x for x in fields if x not in items and getattr(value, x, None) is None]
    nodes = {k: describe(x, _path_of(path, kind, k), leaf, depth + 1) for k, x in items.items()}
    return Container(kind, name, nodes, tuple(absent))


def refilled(node: Node, example: Any, leaves: Sequence[Any], rotates: bool = False) -> Any:
    """A copy of what `node` describes, of the very same classes, with other leaves.

    With `rotates`, each mapping has its first key last.
    """
    if not isinstance(node, Container):
        return leaves[node.position] if isinstance(node, Leaf) else example
    _, old = _take_apart(example)
    items = {key: refilled(part, old[key], leaves, rotates) for key, part in node.items.items()}
    if node.kind == "named tuple" and hasattr(example, "_make"):
        return example._make(items.values())
    if node.kind == "size":
        return make_size(list(items.values()))
    if isinstance(example, tuple | list):
        return type(example)(list(items.values()))
    twin, keys = copy.copy(example), list(items)
    if node.kind == "dataclass":
        for key in keys:
            object.__setattr__(twin, key, items[key])  # even if it is frozen
        return twin
    if not isinstance(example, dict | collections.UserDict):  # a copy may share its contents
        raise ExportError(f"an argument is a {node.name}, which cannot be copied: pass a dict")
    twin.clear()
    for key in keys[1:] + keys[:1] if rotates else keys:
        twin[key] = items[key]
    return twin


def has_order(node: Node) -> bool:
    """Whether some mapping in it has several keys."""
    return isinstance(node, Container) and (
        (node.kind in _MAPPINGS and len(node.items) > 1) or any(map(has_order, node.items.values()))
    )


def collect(node: Node, value: Any, path: str, leaves: dict[int, Any], in_order: bool) -> None:
    """Add the leaves of a value, or raise if it is not nested as `node` says."""
    if isinstance(node, Leaf):
        if leaves.setdefault(node.position, value) is not value:
            raise ValueError(
                f"{path} must be the same tensor as another argument, as in the example"
            )
        return
    if isinstance(node, Constant):
        if type(value) is not type(node.value) or differs(value, node.value):
            given = repr(value) if constants.is_storable(value) else f"a {type(value).__name__}"
            raise ValueError(f"{path} is {given}, but was exported as the constant {node.value!r}")
        return
    kind, items = _take_apart(value)
    if kind != node.kind and not (kind in _MAPPINGS and node.kind in _MAPPINGS):
        expected = "mapping" if node.kind in _MAPPINGS else node.kind
        raise TypeError(f"{path} is a {type(value).__name__}, but a {expected} was expected")
    if kind in _SEQUENCES and len(items) != len(node.items):
        raise ValueError(f"{path} has {len(items)} items, but {len(node.items)} were expected")
    if set(items) != set(node.items) or (in_order and list(items) != list(node.items)):
        order = ", in that order," if set(items) == set(node.items) else ""
        keys = f"the keys {list(items)}, but {list(node.items)}{order} were expected"
        raise ValueError(f"{path} has {keys}")
    for key, part in node.items.items():
        collect(part, items[key], _path_of(path, kind, key), leaves, in_order)


def builder(node: Node) -> Callable[[Sequence[Any]], Any]:
    """A function from leaves to a value like the one that was described."""
    if isinstance(node, Leaf):
        return lambda leaves: leaves[node.position]
    if isinstance(node, Constant):
        return lambda leaves: node.value
    make, parts = _maker(node), [builder(part) for part in node.items.values()]
    return lambda leaves: make([part(leaves) for part in parts])


def _maker(node: Container) -> Callable[[list[Any]], Any]:
    keys, name = list(node.items), node.name if node.name.isidentifier() else "Result"

    def record(items: list[Any]) -> Record:
        made = Record(zip(keys, items, strict=True))
        made._name, made._absent = name, node.absent
        return made

    match node.kind:
        case "dict":
            return lambda items: dict(zip(keys, items, strict=True))
        case "ordered dict":
            return lambda items: collections.OrderedDict(zip(keys, items, strict=True))
        case "record":
            return record
        case "named tuple":
            known = vars(torch.return_types).get(name)
            if isinstance(known, type) and getattr(known, "__match_args__", ()) == tuple(keys):
                return known
            return collections.namedtuple(name, keys, rename=True)._make  # type: ignore[attr-defined]
        case "dataclass":
            kind = dataclasses.make_dataclass(name, [(key, Any) for key in keys])
            return lambda items: kind(*items)
    return _SEQUENCES[node.kind]


def encode(node: Node) -> dict[str, Any]:
    if isinstance(node, Leaf):
        return {"leaf": node.position}
    if isinstance(node, Constant):
        return {"constant": constants.encode(node.value)}
    items = [[constants.encode(key), encode(part)] for key, part in node.items.items()]
    return {"kind": node.kind, "name": node.name, "items": items, "absent": list(node.absent)}


def decode(encoded: dict[str, Any]) -> Node:
    if "leaf" in encoded:
        return Leaf(int(encoded["leaf"]))
    if "constant" in encoded:
        return Constant(constants.decode(encoded["constant"]))
    items = {constants.decode(key): decode(part) for key, part in encoded["items"]}
    return Container(encoded["kind"], encoded["name"], items, tuple(encoded["absent"]))
