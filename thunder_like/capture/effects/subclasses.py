"""The instances of tensor subclasses that a segment meets or makes.

Note [Subclasses]
A trace holds only plain tensors. A subclass changes what torch calls mean in two ways, and the
interpreter steps through both:

- Its `__torch_function__` is given the call. Under that, the instance is a plain tensor.
- Its `__torch_dispatch__` is given the ATen operators. Such a *wrapper* has no values of its own,
  so torch gets a `Shell` with its metadata, and the trace only the tensors among its attributes.

`Tensors.wrapper` raises `Subclassed` for either, so code that knows of neither ends in a break.
An instance that the segment makes is an empty *stand-in* of the real class until the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.classes import Classes
from thunder_like.capture.guards.outside import Known, Outside
from thunder_like.capture.values import has_plain_class
from thunder_like.interpreter import NULL
from thunder_like.ir import Obstacle, Unsupported
from thunder_like.ir.proxies import map_leaves
from thunder_like.ops.symbolic import from_torch


class Subclassed(Unsupported):
    """A tensor's class has a say in what is done with it."""


class Shell(torch.Tensor):
    """What torch is given in place of a wrapper."""

    __torch_function__ = torch_internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        raise Unsupported(f"{operator} needs the values of a tensor that wraps others")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<shell {tuple(self.shape)}>"


class _StandIn(NamedTuple):
    value: Any
    make: Callable[..., Any]  # the real one, from its class and its payload


class Subclasses:
    def __init__(self, outside: Outside, classes: Classes) -> None:
        self._outside, self._classes = outside, classes
        self.are_overrides_on = torch_internals.is_torch_function_enabled()
        self.switches: list[Any] = []  # the context managers that have turned them off
        self._stand_ins: dict[int, _StandIn] = {}
        self._payloads: dict[int, Any] = {}
        self._holders: dict[int, Any] = {}

    def has_override(self, value: Any) -> bool:
        if has_plain_class(value):
            return False
        found = self._classes.lookup(type(value), "__torch_function__")
        return found is not NULL and found is not torch_internals.no_torch_function

    def overrides(self, value: Any) -> bool:
        """Whether its `__torch_function__` would be called now."""
        return self.are_overrides_on and self.has_override(value)

    def is_wrapper(self, tensor: Any) -> bool:
        return not has_plain_class(tensor) and self.dispatches(type(tensor))

    def dispatches(self, kind: type) -> bool:
        found = self._classes.lookup(kind, "__torch_dispatch__")
        return found is not torch_internals.no_torch_dispatch

    def bind(self, holder: Any, payload: Any) -> None:
        """From now on frames hold `holder`, and torch is given `payload` for it."""
        self._payloads[id(holder)], self._holders[id(payload)] = payload, holder
        self._outside.alive.append(payload)

    def payload(self, holder: Any) -> Any:
        return self._payloads.get(id(holder))

    def holder(self, payload: Any) -> Any:
        return self._holders.get(id(payload), payload)

    def stand_in(self, kind: Any, payload: Any, make: Callable[..., Any]) -> Any:
        if not issubclass(kind, torch.Tensor) or self.dispatches(kind) != (type(payload) is Shell):
            raise Unsupported(f"a {kind.__name__} is made", Obstacle.UNUSUAL_TENSOR)
        self._classes.refuse_finalizer(kind)
        with torch_internals.compiler_context():
            value = (
                torch_internals.make_wrapper_subclass(kind, (0,))
                if type(payload) is Shell
                else torch_internals.make_subclass(kind, torch.empty(0, device="meta"))
            )
        self._stand_ins[id(value)] = _StandIn(value, make)
        self.bind(value, payload)
        return value

    def is_stand_in(self, value: Any) -> bool:
        return id(value) in self._stand_ins

    def recipe(self, stand_in: Any) -> tuple[Any, ...]:
        """The function that makes the real instance, and then its arguments."""
        payload, make = self.payload(stand_in), self._stand_ins[id(stand_in)].make
        if type(payload) is Shell:
            return make, type(stand_in), *map_leaves(from_torch, _layout(payload))
        return make, type(stand_in), payload

    def untagged(self, known: Known) -> Known:
        """A plain view of an outside tensor, so that neither guards nor kernels run its code."""
        expression = f"{self._outside.guards.constant(untagged)}({known.name})"
        plain = self._outside.load(untagged(known.value), known.reaching(expression, ""))
        if plain is None:
            raise Unsupported(f"{known.path} is sparse or the like", Obstacle.UNUSUAL_TENSOR)
        found = self._outside.find(plain)
        assert found is not None
        return found

    def shell(self, wrapper: Any) -> Any:
        known = self._outside.find(wrapper)
        if self.payload(wrapper) is None:
            module, guards = type(wrapper).__module__, self._outside.guards
            # Torch's own, such as `DTensor` and `FakeTensor`, are partly written in C++.
            is_torchs = module.startswith("torch.") and not module.startswith("torch.testing.")
            if known is None or is_torchs:
                raise Unsupported(f"a {type(wrapper).__name__} is used", Obstacle.UNUSUAL_TENSOR)
            layout = _layout(wrapper)
            guards.forbid(
                f"{guards.constant(_layout)}({known.name}) != {guards.constant(layout, 'layout')}",
                f"the shape, strides, dtype or device of {known.path} has changed",
            )
            if layout is None:
                raise Unsupported(f"{known.path} is sparse or the like", Obstacle.UNUSUAL_TENSOR)
            self.bind(wrapper, make_wrapper(Shell, *layout))
        return self.payload(wrapper)


def _layout(x: torch.Tensor) -> tuple[Any, ...] | None:
    with torch_internals.without_overrides():
        if x.layout is not torch.strided or x.is_nested or x.is_conj() or x.is_neg():
            return None
        return tuple(x.shape), x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad


def make_wrapper(
    kind: type, shape: Any, strides: Any, offset: Any, dtype: Any, device: Any, requires_grad: bool
) -> Any:
    return torch_internals.make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device, requires_grad=requires_grad
    )


def tagged(kind: Any, x: torch.Tensor) -> Any:
    """A view that has the history of `x`, whatever the grad mode has become."""
    with torch.set_grad_enabled(x.grad_fn is not None):
        return x.as_subclass(kind)


def untagged(x: torch.Tensor) -> torch.Tensor | None:
    with torch_internals.without_overrides():
        if not torch_internals.is_dense_data(x):
            return None
        if torch.is_grad_enabled() or not x.requires_grad:
            return torch_internals.TensorBase.as_subclass(x, torch.Tensor)
        with torch.enable_grad():  # the segment may turn it on
            return torch_internals.TensorBase.as_subclass(x, torch.Tensor)


def read_plainly(x: torch.Tensor, name: str) -> Any:
    with torch_internals.without_overrides():
        return getattr(torch_internals.TensorBase, name).__get__(x)


def write_plainly(x: torch.Tensor, name: str, value: Any) -> None:
    with torch_internals.without_overrides():
        getattr(torch_internals.TensorBase, name).__set__(x, value)
