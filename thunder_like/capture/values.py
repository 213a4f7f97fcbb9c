"""The kinds of values in traced frames.

Note [Real objects]
Frames hold the program's real objects. One that existed before the segment is *outside*: it is
read only through guards and never changed while tracing. One that the segment made is *fresh*,
and is used directly. Only what cannot be real has a stand-in: traced tensors, number proxies
and the classes here.
"""

import enum
import re
import sys
import threading
import types
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import FloatProxy, IntegerProxy, NumberProxy
from thunder_like.ops.recording import TracedTensor

# Each item that is read costs a guard on every call. Native code reads so many far sooner.
MOST_ITEMS = 4096


class SymbolicSize(tuple[Any, ...]):
    """A `torch.Size` that holds a number proxy."""


def make_size(items: Any) -> Any:
    symbolic = any(isinstance(item, NumberProxy) for item in items)
    return SymbolicSize(items) if symbolic else torch.Size(items)


@dataclass(eq=False)
class Varying:
    """A string or NumPy number that changes between calls, and how the prologue computes it."""

    expression: str
    hint: Any
    is_restless: bool = False  # see Note [Restless numbers]


class TracedArray:
    """A NumPy array or scalar whose elements the trace computes."""

    __slots__ = ("kind", "tensor")

    def __init__(self, tensor: Any, kind: type) -> None:
        self.tensor, self.kind = tensor, kind

    def __hash__(self) -> int:
        """It has one of its own, so that the tracer never takes it for a key by identity."""
        return id(self)


@dataclass(eq=False)
class View:
    """The keys, values or items of a dictionary."""

    mapping: Any
    part: str
    kind: type


_REAL_TYPES: dict[type, type] = {
    TracedTensor: torch.Tensor,
    IntegerProxy: int,
    FloatProxy: float,
    SymbolicSize: torch.Size,
}


def type_of(value: Any) -> type:
    """The type that the value has in eager."""
    kind = type(value)
    if kind is Varying:
        return type(value.hint)
    return value.kind if kind is View or kind is TracedArray else _REAL_TYPES.get(kind, kind)


def is_instance(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, it never runs code of the value's."""
    return issubclass(type_of(value), kinds)


def is_symbolic(value: Any) -> bool:
    """Whether it stands in for a number or a string."""
    return type(value) is Varying or issubclass(type(value), NumberProxy)


def is_tensor(value: Any) -> bool:
    return torch.Tensor in type(value).__mro__


# By identity, since hashing a class can run its metaclass.
PLAIN_CLASSES = {id(kind): kind for kind in (TracedTensor, torch.nn.Parameter, torch.Tensor)}


def has_plain_class(value: Any) -> bool:
    """Whether it is a tensor whose class has no say in what is done with it."""
    return id(type(value)) in PLAIN_CLASSES


DESCRIPTOR_TYPES = (
    types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType,
)  # fmt: skip
_SINGLETON_TYPES = (
    type, types.ModuleType, enum.Enum, types.CodeType, *DESCRIPTOR_TYPES,
    torch_internals.OpOverload, torch_internals.OpOverloadPacket,
)  # fmt: skip
_UNIQUE_VALUE_TYPES = {
    types.NoneType, bool, types.EllipsisType, types.NotImplementedType,
    torch.dtype, torch.layout, torch.memory_format,
}  # fmt: skip
_VALUE_TYPES = {
    int, float, complex, str, bytes, range, torch.device, torch.Size, torch.finfo, torch.iinfo,
    re.Pattern, re.Match, types.GenericAlias, types.UnionType, *torch_internals.OPTION_TYPES,
    *_UNIQUE_VALUE_TYPES,
}  # fmt: skip
# The commonest types that need no closer look. Only `_VALUE_TYPES` and tuples can be constants.
_PLAIN_TYPES = {
    int, str, tuple, list, dict, types.FunctionType, types.MethodType, types.CellType,
    TracedTensor, torch.Tensor, torch.nn.Parameter,
}  # fmt: skip
_numpy_types: dict[tuple[str, ...], tuple[type, ...]] = {}


def is_native_slot(method: Any, name: str) -> bool:
    """Whether it is a built-in type's special method of that name, not another put in its place."""
    return type(method) is types.WrapperDescriptorType and method.__name__ == name


def is_unique_value(value: Any) -> bool:
    """Whether it is a constant that `is` can compare."""
    return type(value) in _UNIQUE_VALUE_TYPES


def is_singleton(value: Any) -> bool:
    """Whether it is an object, such as a class, that guards know by its identity."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        owner = type(value.__self__)
        is_pybind = owner.__name__.startswith(("pybind11", "PyCapsule"))
        return is_pybind or issubclass(owner, (type, types.ModuleType, types.NoneType))
    if kind in _PLAIN_TYPES:
        return False
    module = kind.__module__
    return (
        issubclass(kind, _SINGLETON_TYPES)
        or module == "typing"
        or (module == "numpy" and callable(value) and not _has_numpy_state(value))
    )


def _has_numpy_state(value: Any) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__enter__")  # as an `errstate` has


def is_constant(value: Any) -> bool:
    """Whether it is immutable all through, so that only its value matters."""
    kind = type(value)
    if kind in _VALUE_TYPES:
        return True
    if kind is tuple or kind is frozenset:
        return len(value) <= MOST_ITEMS and all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return kind not in _PLAIN_TYPES and issubclass(kind, numpy_types("number", "bool_", "dtype"))


def is_scalar(value: Any) -> bool:
    """Whether it is a constant that can be made symbolic."""
    return type(value) in (int, float, str) or issubclass(type(value), numpy_types("number"))


def numpy_types(*names: str) -> tuple[type, ...]:
    if names not in _numpy_types:
        if not (numpy := sys.modules.get("numpy")):  # if the program has not imported it
            return ()
        _numpy_types[names] = tuple([getattr(numpy, name) for name in names])
    return _numpy_types[names]


def differs(value: Any, constant: Any) -> bool:
    """Unlike `!=`, it tells 1 from 1.0 and True, tells the zeros apart, and accepts a NaN."""
    kind = type(constant)
    if type(value) is not kind:
        return True
    if kind is tuple or kind is list:
        return len(value) != len(constant) or any(map(differs, value, constant))
    if kind is int or kind is str or kind is bytes:
        return bool(value != constant)
    if value is constant:
        return False
    return repr(value) != repr(constant) or bool(value != constant and constant == constant)


def instance_dict(value: Any) -> Any:
    """`value.__dict__`, without running code of its class."""
    if issubclass(type(value), threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    return object.__getattribute__(value, "__dict__")


def is_set(field: Any, value: Any) -> bool:
    """Whether a slot, or the like, holds anything."""
    try:
        field.__get__(value)
    except AttributeError:
        return False
    return True


def native_base(kind: type) -> Any:
    """The built-in type that allocates the instances of a class."""
    allocators = (vars(base).get("__new__") for base in kind.__mro__)
    return next(new.__self__ for new in allocators if type(new) is types.BuiltinFunctionType)
