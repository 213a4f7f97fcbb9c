"""How the values in one run of a block are compared with those in another."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.capture.guards.outside import Outside
from thunder_like.capture.values import (
    SymbolicSize,
    View,
    differs,
    is_constant,
    is_singleton,
    is_symbolic,
    is_unique_value,
    type_of,
)
from thunder_like.interpreter import NULL, UNBOUND, Deferred, Frame, Raised
from thunder_like.ir import TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ops.recording import TracedTensor

# A fresh one of these never changes, so its parts say all about it.
IMMUTABLE = frozenset([tuple, torch.Size, SymbolicSize, slice, types.MethodType, View])
_WITH_PARTS = IMMUTABLE | {Frame, Raised}
# The first item of a description.
FIXED = 0  # must be the same in every run: `None`, a truth value, a class, a function's code
VALUE = 1  # a number, string or other constant, or a symbol for one
OBJECT = 2


def flattened(values: Sequence[Any], outside: Outside) -> list[Any]:
    """The values, followed by the parts that the interpreter can reach without making a call."""
    found = list(values)
    for value in found:
        if type(value) in _WITH_PARTS and not outside.knows(value):
            found += parts(value)
    return found


def parts(value: Any) -> Sequence[Any]:
    kind = type(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is Frame:
        return value.variables
    if kind is Raised:
        return value.error, *value.error.args
    if kind is slice:
        return value.start, value.stop, value.step
    return (value.mapping, value.part) if kind is View else value


def description(value: Any, outside: Outside) -> tuple[Any, ...]:
    """All that the interpreter or a handler can learn of a value without touching it."""
    kind = type(value)
    if is_unique_value(value) or value is NULL or value is UNBOUND:
        return FIXED, id(value)
    if kind is Frame:
        return FIXED, value.code, id(value.globals)
    if kind is Raised:
        return FIXED, len(value.error.args)
    if kind is Deferred:
        return FIXED, value.origin.expression
    size = len(parts(value)) if kind in IMMUTABLE else 0
    if is_value(value):
        return VALUE, type_of(value), size
    if is_singleton(value):
        return FIXED, id(value)
    if kind is not TracedTensor and issubclass(kind, torch.Tensor):
        return OBJECT, kind, tuple(vars(value))  # an attribute may hide a method
    return OBJECT, kind, size, outside.knows(value)


def is_value(value: Any) -> bool:
    return is_constant(value) or is_symbolic(value)


def is_same_value(left: Any, right: Any) -> bool:
    """Unlike `==`, it never adds a guard."""
    return left is right or not (is_symbolic(left) or is_symbolic(right) or differs(left, right))


def holds_another_value(left: Any, right: Any) -> bool:
    """Whether two values differ by a number or the like, in themselves or in their parts."""
    if left is right:
        return False
    if type(right) in IMMUTABLE and type(left) is type(right):
        before, after = parts(left), parts(right)
        return len(before) != len(after) or any(map(holds_another_value, before, after))
    return (is_value(left) or is_value(right)) and not is_same_value(left, right)


class TensorState:
    """All that a torch call can see of a tensor that has not been written."""

    __slots__ = ("_facts", "_layout", "proxy")

    def __init__(self, wrapper: TracedTensor) -> None:
        self.proxy: TensorProxy = wrapper.alias.read()
        x = self.proxy
        self._layout = x.shape, x.strides, x.offset
        autograd = wrapper.requires_grad, wrapper.is_leaf, wrapper.is_inference()
        self._facts = x.dtype, x.device, autograd

    def has_symbols_of(self, other: TensorState) -> bool:
        """Each layer may bring a size of its own, which only a later guard makes equal."""
        return set(map(id, self.proxy.variables)) == set(map(id, other.proxy.variables))

    def matches(self, other: TensorState) -> bool:
        if self.proxy.variables or other.proxy.variables:
            return self._facts == other._facts and same(self._layout, other._layout)
        return self._facts == other._facts and self._layout == other._layout


def has_plain_state(wrapper: TracedTensor) -> bool:
    """Whether a `TensorState` says all about it, and taking one adds no line."""
    alias = wrapper.alias
    return alias.writes == alias.root.writes == 0 and alias.origin is None and not wrapper.is_conj()
